/* Commands about arenas: see client/model/arena.h. A chunk's number is its place from the arena's base. */
#pragma once

#include <stddef.h>

#include "protocol/cuda/types.h"

/* NVIDIA's pools grow and shrink by this much. */
enum { OB_CHUNK_SIZE = 32 << 20 };

/* The most that a device's arenas hold beyond what their pools have reserved. */
#define OB_MAX_SPARE_CHUNKS 64

typedef struct ob_arena_wish {
    size_t span;       /* of the arena's addresses */
    uint32_t needed;   /* the call fails without these first chunks of the list */
    uint32_t expected; /* so many of the next were in use a moment ago */
    uint32_t spare;    /* chunks that the device's arenas already hold */
} ob_arena_wish;

typedef struct ob_arena_growth {
    uint32_t made;      /* from the start of the list */
    uint32_t allowance; /* how many spare chunks the device can afford */
    size_t available;   /* what the device had free beforehand; SIZE_MAX if that is not known */
} ob_arena_growth;

/* Maps memory at some of `chunks`, for `device` and for `peers`. If `*base` is zero, it reserves the addresses first.
 */
CUresult obArenaGrow(CUdeviceptr *base, CUdevice device, ob_arena_wish wish, const uint32_t *chunks, unsigned count,
                     const CUmemAccessDesc *peers, size_t peer_count, ob_arena_growth *growth);

/* No work uses these chunks any longer. A `span` that is not zero frees the addresses too. */
CUresult obArenaShrink(CUdeviceptr base, const uint32_t *chunks, unsigned count, size_t span);

/* The session has up to this many spare chunks, and gives them back on OB_NOTICE_RECALL. */
CUresult obArenaNoteSpare(uint32_t count);

CUresult obArenaSetAccess(CUdeviceptr base, const uint32_t *chunks, unsigned count, const CUmemAccessDesc *peers,
                          size_t peer_count);
