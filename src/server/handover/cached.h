/* Pieces that the standby's cache holds, and that therefore cross as their digests: docs/internals/move.md. */
#pragma once

#include "content/digest.h"
#include "server/handover/record.h"

typedef struct ob_cached_piece {
    ob_digest digest;
    uint64_t size;
} ob_cached_piece;

/* For the worker that leaves, between rounds. Takes over a list as in OB_MOVE_HOLDINGS, and forgets the one before. */
void ob_cached_adopt(ob_buffer holdings);

/* Whether the standby is said to hold these bytes. Any thread may ask. */
bool ob_cached_find(const void *bytes, size_t size, ob_cached_piece *found);

/* For the one that arrives. The first tells the client what its key's cache holds. */
void ob_cached_open(void);
void ob_cached_read(const ob_cached_piece *piece, ob_buffer *appended_to);
void ob_cached_close(void);
