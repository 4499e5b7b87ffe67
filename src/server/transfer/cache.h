/* The worker's use of its key's content cache. Writing happens behind the session's back, and may be skipped. */
#pragma once

#include <stdatomic.h>

#include "base/compiler.h"
#include "content/digest.h"
#include "content/thread_pool.h"

/* The bytes of a parcel. */
typedef struct ob_piece {
    ob_task task; /* the cache's */
    _Atomic unsigned references;
    _Atomic int verdict;
    int64_t admitted_at;
    ob_digest digest; /* what the client claims */
    size_t size;
    OB_CACHE_ALIGNED uint8_t bytes[OB_CONTENT_PIECE];
} ob_piece;

/* With one reference. Ends the session when out of memory. */
ob_piece *ob_piece_new(size_t size);
void ob_piece_release(ob_piece *piece);

/* Opens the cache if it is `wanted`, and tells the client what it holds. Does not wait. Call at most once. */
void ob_cache_start(bool wanted);

/* False while there is no room. */
bool ob_cache_takes_more(void);

/* Says that the piece, whose bytes need not be there yet, is to be stored. If the answer is true, give a helper a
 * task at once, which calls `ob_cache_check` when they are. */
bool ob_cache_admit(ob_piece *piece);
void ob_cache_check(ob_piece *piece);

/* Finding takes two steps. The first is for the thread that admits, and may give null. The second is for a helper's
 * task that is given after it, and so after the one whose check it may wait for. It takes over the first one's result,
 * and gives a reference to bytes that do have this digest, or null. */
ob_piece *ob_cache_find_unwritten(const ob_digest *digest);
ob_piece *ob_cache_find(ob_piece *unwritten_piece, const ob_digest *digest, size_t size);

/* Before the worker exits: waits for what is still to be written, unless another session needs this one's memory. */
void ob_cache_finish(void);
