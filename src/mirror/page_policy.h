/* Which pages a touch fetches, and how long they then stay. A resident page costs a comparison at each publish, and an
 * absent one a round trip at its next touch. So pages stay until the first has cost about as much as the second would.
 * The caller holds the replica's lock. Sizes are in pages. */
#pragma once

#include "mirror/replica_state.h"

typedef struct ob_page_policy {
    int64_t round_trip;
    bool is_hasty;
    uint32_t publishes;
    size_t largest;            /* read-ahead: as much as the link brings in a moment */
    size_t scattered;          /* what a touch fetches if nothing before it is resident */
    unsigned scattered_faults; /* since the last publish */
} ob_page_policy;

typedef struct ob_page_span {
    size_t first, end;
    size_t behind; /* how many the program has just read on its way to it */
} ob_page_span;

void ob_page_policy_init(ob_page_policy *policy, int64_t round_trip);

/* For a touch of a page that is not resident. The absent pages in the span are to be fetched. */
ob_page_span ob_page_policy_plan(ob_page_policy *policy, ob_replica_range *range, size_t page);

/* The most that one request should ask for: a power of two. */
size_t ob_page_policy_piece(const ob_page_policy *policy);

void ob_page_policy_note_reply(ob_page_policy *policy, const ob_page_request *request, int64_t latency);
void ob_page_policy_note_publish(ob_page_policy *policy);

/* The page has become resident, as one of `window` that the program reads together. */
void ob_page_policy_lease(const ob_page_policy *policy, ob_page *page, size_t window, bool had_changed);

/* It could not be evicted. */
void ob_page_policy_extend(const ob_page_policy *policy, ob_page *page);

/* Whether a resident page is to be evicted. */
bool ob_page_policy_is_due(const ob_page_policy *policy, const ob_replica_range *range, size_t page, int64_t now);
