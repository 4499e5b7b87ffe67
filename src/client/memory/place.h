/* One end of a copy or a memset: what kind of memory an address is. The caller holds the lock. */
#pragma once

#include "client/model/ranges.h"

typedef enum ob_place_kind {
    OB_PLACE_WORKER,   /* the worker can address it: device memory, or host memory with a mirror */
    OB_PLACE_PINNED,   /* only the client has it, and a copy uses it in stream order */
    OB_PLACE_PAGEABLE, /* only the client has it, and a copy is done with it on return */
} ob_place_kind;

typedef struct ob_place {
    uint64_t address;
    ob_place_kind kind;
    ob_range *range; /* null if there is no record */
    bool sure;       /* the driver is known to accept all its bytes */
} ob_place;

/* Fails if the driver would refuse these addresses at once. */
CUresult ob_place_find(const ob_thread *thread, uint64_t address, size_t size, ob_place *place);

/* Makes it OB_PLACE_WORKER, for work that the client takes no part in, such as a graph's. */
CUresult ob_place_share(ob_thread *thread, ob_place *place);

bool ob_place_is_host(const ob_place *place);

/* A hash of what the driver may judge a graph node by, short of the address; zero if that is not known. */
uint64_t ob_place_form(const ob_place *place);

/* Call for the source of each upload. Whether it is pinned memory that may be written before `stream` gets to the work
 * that is queued next. */
bool ob_place_may_change(const ob_thread *thread, const ob_place *place, const ob_stream *stream);

/* Whether a copy or memset without Async waits for its work on account of this end. */
bool ob_place_makes_calls_wait(const ob_place *place);
