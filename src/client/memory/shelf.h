/* Keeps a few small pinned allocations after they are freed, with their mirrors, for the next of the same size. XLA
 * allocates a word for each result that it checks, and opening and closing a mirror each take a round trip. The caller
 * holds the client's lock. */
#pragma once

#include "client/model/ranges.h"

typedef struct ob_shelved {
    uint64_t base;
    size_t size;
    uint32_t mirror;
    ob_context *context;
} ob_shelved;

/* For an allocation that is being freed, when the session has no work left. If true, its pages and its mirror are the
 * shelf's, and only its record is left to remove. */
bool ob_shelf_keep(const ob_thread *thread, ob_range *range);

/* Takes one that fits, if there is any. */
bool ob_shelf_take(const ob_thread *thread, size_t size, ob_shelved *taken);

/* Whether one lies at any of these addresses. */
bool ob_shelf_overlaps(const ob_session *session, uint64_t base, size_t size);

/* Call before a context ends. May pause. */
void ob_shelf_clear(ob_thread *thread, ob_context *context);
