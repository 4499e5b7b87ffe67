/* The inside of a pager. pager.c asks for pages, arrival.c makes them resident, and eviction.c gives them up. */
#pragma once

#include "base/buffer.h"
#include "base/doorbell.h"
#include "memwatch/demand_paging.h"
#include "mirror/page_policy.h"
#include "mirror/pager.h"

enum { OB_PAGER_MAX_BORROWED = 64, OB_LANDING_SLOTS = 31, OB_LANDING_SLOT_BYTES = OB_FETCH_MAX_PAGES * OB_PAGE_BYTES };

typedef struct ob_addresses {
    uintptr_t start, end;
} ob_addresses;

typedef struct ob_bounds {
    _Atomic uintptr_t start, end;
} ob_bounds;

typedef struct ob_stall {
    uintptr_t page; /* that a thread sleeps on, or zero */
    int64_t since;
    bool has_asked; /* else the page was on its way already */
} ob_stall;

struct ob_pager {
    ob_replica *replica;
    ob_pager_hooks hooks;
    ob_paging paging;

    /* Our own ranges lie where nothing else does, so one pair of bounds serves them all. */
    ob_bounds own, borrowed[OB_PAGER_MAX_BORROWED];

    ob_buffer requests;         /* under `send_lock`: not yet sent */
    _Atomic uint32_t publishes; /* that came before commands */
    _Atomic size_t coming;      /* pages */
    ob_doorbell arrived;
    uint8_t *landing;               /* OB_LANDING_SLOTS of huge pages, or null */
    _Atomic uint32_t landing_taken; /* a bit a slot */

    /* Under the replica's lock. */
    ob_page_policy policy;
    ob_buffer holds; /* of ob_addresses */
    int64_t last_arrival;
    ob_stall stall;
};

/* Both of the replica's locks. The second function sends the requests that were added meanwhile. */
void ob_pager_begin(ob_pager *pager);
void ob_pager_end(ob_pager *pager);
void ob_pager_request(ob_pager *pager, ob_page_request request);

_Noreturn void ob_pager_lack_memory(void);

/* The whole pages of a paged range that these addresses touch. */
ob_page_span ob_pager_span(const ob_replica_range *range, ob_addresses addresses);

/* Call once, with the process's only pager. */
void ob_pager_serve_forks(ob_pager *pager);

// NOLINTBEGIN(bugprone-macro-parentheses): `each` is a name to declare
#define OB_EACH_PAGED_RANGE(each, pager)                                                                               \
    for (ob_replica_range *each = (pager)->replica->ranges; each < (pager)->replica->ranges + (pager)->replica->count; \
         each++)                                                                                                       \
        if (each->pages != NULL)
// NOLINTEND(bugprone-macro-parentheses)
