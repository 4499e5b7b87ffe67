/* Copies of one run of bytes, between any two kinds of memory. The caller holds the client's lock. */
#pragma once

#include "client/memory/place.h"

enum {
    /* A larger upload is taken for data, not pointers: scanning it would cost the calling thread more than sending. */
    /* Each piece of a late upload holds its stream for a round trip. */
    OB_COPY_LATE_PIECE = 8 << 20,
};

/* Long copies take larger pieces, which cost fewer calls. */
size_t ob_copy_piece_for(size_t size);

/* Comes before a copy that the worker's driver makes from this place. */
CUresult ob_copy_keep_order(ob_thread *thread, const ob_stream *stream, const ob_place *from);

/* The ends of a copy that may not be pageable memory. */
enum { OB_ANY_ENDS = 0, OB_TO_DEVICE = 1, OB_FROM_DEVICE = 2 };

/* As cuMemcpyAsync, or cuMemcpy if `blocking`. */
CUresult ob_copy(ob_thread *thread, uint64_t to, uint64_t from, size_t size, CUstream handle, bool blocking,
                 unsigned required);

/* The same, once the stream and both places are found. */
CUresult ob_copy_between(ob_thread *thread, ob_stream *stream, ob_place *to, ob_place *from, size_t size,
                         bool blocking);

/* Whether a copy outside a capture must finish before it returns. Counts it if so, and may make `to` unsure. */
bool ob_copy_must_wait(const ob_thread *thread, ob_place *to, const ob_place *from, bool blocking);
