/* The command ring. The holder of the client's lock appends; a sending thread ships, so that appending takes no system
 * call. Each send carries all that gathered during the one before it. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "base/buffer.h"
#include "base/doorbell.h"
#include "client/session/lock.h"
#include "client/session/thread.h"
#include "protocol/cuda/copy.h"

#define OB_RING_SIZE ((size_t)8 << 20)
#define OB_RING_LOOKAHEAD 256
#define OB_RING_MAX_ENTRY (OB_COPY_PIECE + 4096)

/* Positions count all bytes ever appended. */
typedef struct ob_ring {
    uint8_t *bytes;
    uint64_t written; /* the writer's copy of `head` */
    uint64_t limit;   /* up to here is known to be free, and in one piece */
    /* Entries for which there was no room, from `overflow_start` on. They move into the ring as it empties. */
    ob_buffer overflow;
    size_t overflow_start;
    OB_CACHE_ALIGNED _Atomic uint64_t head;
    OB_CACHE_ALIGNED ob_doorbell appended;
    OB_CACHE_ALIGNED _Atomic uint64_t tail;
    ob_doorbell shipped;
    OB_CACHE_ALIGNED pthread_mutex_t shipping;
    uint64_t sent_bytes; /* under `shipping` */
    _Atomic uint64_t credited_bytes;
    ob_doorbell credited;
    _Atomic int64_t lingering_until;
    _Atomic int64_t run_began;  /* when the sender saw the first command since the last wait; zero until then */
    atomic_bool runs_are_short; /* the last run of commands ended in a wait almost at once */
    _Atomic uint64_t long_uploads_end;
    _Atomic uint64_t abandoned_until; /* uploads that are lent before here stay unsent */
} ob_ring;

bool ob_ring_start(ob_session *session);
uint8_t *ob_ring_reserve_slowly(ob_ring *ring, size_t size);

/* Where to write up to `size` bytes; null if the session has ended. Never pauses. */
static inline uint8_t *ob_ring_reserve(ob_ring *ring, size_t size)
{
    if (ob_unlikely(ring->written + size >= ring->limit) || ob_pause_is_forced())
        return ob_ring_reserve_slowly(ring, size);
    return ring->bytes + ring->written % OB_RING_SIZE;
}

static inline void ob_ring_advance(ob_ring *ring, const uint8_t *end)
{
    ring->written += (size_t)(end - ring->bytes) - ring->written % OB_RING_SIZE;
    /* The sender's core had these lines last. */
    __builtin_prefetch(end + OB_RING_LOOKAHEAD - 64, 1);
    __builtin_prefetch(end + OB_RING_LOOKAHEAD, 1);
    atomic_store_explicit(&ring->head, ring->written, memory_order_release); /* pairs with the load in ship() */
}

static inline void ob_ring_commit(ob_ring *ring, const uint8_t *end)
{
    if (ob_likely(ring->overflow.size == 0))
        ob_ring_advance(ring, end);
    else
        ring->overflow.size = (size_t)(end - ring->overflow.bytes);
}

/* Pauses until the overflow is empty, or the session has ended. */
void ob_ring_clear_overflow(ob_session *session);

static inline void ob_ring_wake_sender(ob_ring *ring)
{
    ob_doorbell_tap(&ring->appended);
}

/* Has the sending thread hold back for a moment, because a wait is likely to follow and should share its message. */
void ob_ring_linger(ob_ring *ring);

/* Appends a reference to bulk bytes. If they are for an upload,
 * `context` is its own, and the worker has them land in pinned memory; otherwise it is 0. An upload of
 * OB_TRANSFER_MIN bytes or more counts as the transfer's progress when it leaves. */
bool ob_ring_lend(ob_ring *ring, const void *bytes, size_t size, uint64_t context);

/* Pauses until all that was appended has been sent, and no lent byte will be read again. False if the
 * session has ended. */
bool ob_ring_drain(ob_session *session);

/* Pauses until all that was appended has been sent, or for `patience` nanoseconds. */
void ob_ring_await_sending(ob_session *session, int64_t patience);

/* Gives up the lent uploads that have not left, and tells their posters. Returns their size. */
uint64_t ob_ring_abandon(ob_session *session);

/* The rest need no lock. */

/* Ships on the calling thread, unless the sending thread is at it, or a long upload would keep the caller from
 * noticing Ctrl-C. */
void ob_ring_send_now(ob_session *session);

/* Call when that wait is over. If it came right after the first command before it, the next commands linger. */
void ob_ring_end_wait(ob_ring *ring);

/* The worker has consumed `total` bytes. */
void ob_ring_take_credit(ob_ring *ring, uint64_t total);

void ob_ring_wake_all(ob_ring *ring);
