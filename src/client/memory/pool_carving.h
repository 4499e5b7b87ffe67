/* Allocations that the client carves out of a pool's arena. The caller holds the client's lock. */
#pragma once

#include "client/model/arena.h"
#include "client/model/ranges.h"

/* `stream` is not being captured, and `size` is not zero. Pauses only if the arena has to grow. */
CUresult ob_carve(ob_thread *thread, ob_arena *arena, size_t size, ob_stream *stream, CUdeviceptr *address);

/* As cuMemFreeAsync, in a stream that is not being captured. */
CUresult ob_carved_free(ob_thread *thread, ob_range *range, ob_stream *stream);

/* As cuMemFree, for any address in an arena. */
CUresult ob_carved_free_now(ob_thread *thread, CUdeviceptr address);

/* An address at which the driver has nothing, so that it refuses a call in its own way. */
static inline CUdeviceptr ob_address_of_nothing(const ob_thread *thread)
{
    return thread->session->window.start;
}

/* That one for an address in an arena that is not allocated, where the driver may have a chunk. Any other stays. */
static inline CUdeviceptr ob_carved_address_for_driver(const ob_thread *thread, CUdeviceptr address)
{
    return ob_range_at(address) == NULL && ob_arenas_hold(address) ? ob_address_of_nothing(thread) : address;
}

/* A pointer attribute in which a carved allocation differs from its chunks. False for any other, and for null. */
bool ob_carved_attribute(const ob_range *range, CUpointer_attribute attribute, uint64_t *value);
