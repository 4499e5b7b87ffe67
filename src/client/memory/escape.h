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

/* No range is forgotten between these two, and no other thread gives one its mirror without the client's lock. */
void ob_escape_freeze(void);
void ob_escape_thaw(void);

/* The first watched range that ends after `address`, or null. The caller has frozen them. */
ob_range *ob_escape_range_from(uint64_t address);
