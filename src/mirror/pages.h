/* What the two parties say about the pages of a paged range. Requests keep their order with the host's diffs, and
 * replies with the device's. Pages count from the range's first whole one. */
#pragma once

#include <stdint.h>

enum { OB_PAGE_BYTES = 4096, OB_FETCH_MAX_PAGES = 1024 };

typedef enum ob_page_verb {
    OB_PAGES_UNWATCH, /* the host has given them up, so the device need not look for changes */
    OB_PAGES_WATCH,
    OB_PAGES_WATCH_ZEROS, /* no kernel can have written them, and the host has taken them to be zeros */
    OB_PAGES_FETCH,       /* watch them, and reply with those that differ from the twin */
    OB_PAGES_FETCH_IDLE,  /* the same, and the host has all that the device's work has written to watched pages */
} ob_page_verb;

typedef struct ob_page_request {
    uint32_t range;
    uint32_t verb;
    uint64_t first, count;
    uint64_t asked_at, window; /* the host's own notes on a fetch */
} ob_page_request;

/* The changed pages follow, one after another. */
typedef struct ob_page_reply {
    ob_page_request request;
    uint64_t changed[OB_FETCH_MAX_PAGES / 64]; /* a bit a page */
} ob_page_reply;

/* How many of the reply's first `words` × 64 pages have changed. */
static inline uint64_t ob_page_reply_changed(const ob_page_reply *reply, uint64_t words)
{
    uint64_t count = 0;
    for (uint64_t i = 0; i < words; i++)
        count += (uint64_t)__builtin_popcountll(reply->changed[i]);
    return count;
}

static inline uint64_t ob_page_reply_bytes(const ob_page_reply *reply)
{
    return ob_page_reply_changed(reply, OB_FETCH_MAX_PAGES / 64) * OB_PAGE_BYTES;
}
