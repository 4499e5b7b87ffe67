/* Copies of one run of bytes, between any two kinds of memory. The caller holds the session's lock. */
#pragma once

#include "client/model/ranges.h"

enum {
    /* A larger upload is taken for data, not pointers: scanning it would cost the calling thread more than sending. */
    OB_COPY_MAX_SCANNED = 64 << 10,
    /* Each piece of a late upload holds its stream for a round trip. */
    OB_COPY_LATE_PIECE = 8 << 20,
};

typedef enum ob_place_kind {
    OB_PLACE_WORKER,   /* the worker can address it: device memory, or host memory with a mirror */
    OB_PLACE_PINNED,   /* only the client has it, and a copy uses it in stream order */
    OB_PLACE_PAGEABLE, /* only the client has it, and a copy is done with it on return */
} ob_place_kind;

/* One end of a copy. */
typedef struct ob_place {
    uint64_t address;
    ob_place_kind kind;
    ob_range *range; /* null if there is no record */
    bool sure;       /* the driver is known to accept all its bytes */
} ob_place;

/* Fails if the driver would refuse these addresses at once. */
CUresult ob_place_find(uint64_t address, size_t size, ob_place *place);

/* Makes it OB_PLACE_WORKER, for work that the client takes no part in, such as a graph's. */
CUresult ob_place_share(ob_thread *thread, ob_place *place, size_t size);

bool ob_place_is_host(const ob_place *place);

/* A hash of what the driver may judge a graph node by, short of the address; zero if that is not known. */
uint64_t ob_place_form(const ob_place *place);

/* Whether this pinned memory may be written before `stream` gets to the work that is queued next. */
bool ob_place_may_change(const ob_place *place, const ob_stream *stream);

/* Whether a copy or memset without Async waits for its work on account of this end. */
bool ob_place_makes_calls_wait(const ob_place *place);

/* Comes before a copy that the worker's driver makes from this place. */
CUresult ob_copy_keep_order(ob_thread *thread, const ob_stream *stream, const ob_place *from);

/* As cuMemcpyAsync, or cuMemcpy if `blocking`. */
CUresult ob_copy(ob_thread *thread, uint64_t to, uint64_t from, size_t size, CUstream handle, bool blocking);

/* The same, once the stream and both places are found. */
CUresult ob_copy_between(ob_thread *thread, ob_stream *stream, ob_place *to, ob_place *from, size_t size,
                         bool blocking);

/* Waits for the stream and for the `pending` pieces of a download that was queued with this `result`. */
CUresult ob_copy_await_download(ob_thread *thread, ob_stream *stream, _Atomic unsigned *pending, CUresult result);

/* Whether a copy outside a capture must finish before it returns. Counts it if so, and may make `to` unsure. */
bool ob_copy_must_wait(ob_place *to, const ob_place *from, bool blocking);
