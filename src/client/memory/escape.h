/* Finds the addresses of pinned and registered memory in bytes that are on their way to the device. A kernel could
 * follow such an address, so its memory then needs a mirror. The index here has a lock of its own, for the threads that
 * send. */
#pragma once

#include "client/model/ranges.h"

/* The caller of these two holds the client's lock. The first is false when memory runs out. */
bool ob_escape_watch(ob_range *range);
void ob_escape_forget(ob_range *range);

/* A quick look, for short data: false only if `ob_escape_find` would find nothing. */
bool ob_escape_is_possible(const void *bytes, size_t size);

/* Adds to `bases`, once each, the starts of the watched ranges that the bytes point into and that lack a mirror in this
 * session. False when memory runs out. */
bool ob_escape_find(const ob_session *session, const void *bytes, size_t size, bool skips_opening, ob_buffer *bases);

/* The same in steps, for a long upload. Its first fields are those arguments, and the rest start as zeroes. */
typedef struct ob_escape_search {
    const ob_session *session;
    const uint8_t *bytes;
    size_t size;
    bool skips_opening;
    ob_buffer *bases;

    _Atomic bool has_failed;
    _Atomic bool *is_taken; /* for each slice */
    _Atomic size_t previewed;
} ob_escape_search;

/* From the first of these on, any thread that is about to read some of the bytes may search them with the second. One
 * of the last two must follow: to search the rest, or to give up. */
void ob_escape_offer(ob_escape_search *search);
void ob_escape_preview(const void *bytes, size_t size);
bool ob_escape_finish(ob_escape_search *search);
void ob_escape_withdraw(ob_escape_search *search);

/* No range is forgotten between these two, and no other thread gives one its mirror without the client's lock. */
void ob_escape_freeze(void);
void ob_escape_thaw(void);

/* The first watched range that ends after `address`, or null. The caller has frozen them. */
ob_range *ob_escape_range_from(uint64_t address);
