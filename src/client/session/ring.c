#include "client/session/ring.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/thread.h"
#include "client/session/interrupt.h"
#include "client/session/parcel.h"
#include "client/session/session.h"
#include "client/session/transfer_progress.h"
#include "content/codec.h"
#include "protocol/wire.h"

/* Entries that stay in the ring. */
enum { ENTRY_WRAP = 0xfff0, ENTRY_LOAN };

/* Small enough that the worker starts on one batch while the next is encrypted. */
enum { BATCH_SIZE = 64 << 10 };
enum { SMALLEST_PACKED_BATCH = 512 };

#define LINGER (3 * OB_MICROSECOND)
/* About what a send takes. A wait that comes sooner after the first command would queue behind that one's send. */
#define SHORT_RUN (12 * OB_MICROSECOND)

typedef struct loan {
    const uint8_t *bytes;
    size_t size;
    uint64_t context;
    ob_thread *poster;
} loan;

static bool is_long_upload(const loan *lent)
{
    return lent->context != 0 && lent->size >= OB_TRANSFER_MIN;
}

static ob_session *session_of(ob_ring *ring)
{
    return (ob_session *)((uint8_t *)ring - offsetof(ob_session, ring));
}

static bool has_ended(ob_ring *ring)
{
    return ob_session_has_ended(session_of(ring));
}

/* A position or an amount that a thread waits for. */
typedef struct goal {
    ob_ring *ring;
    uint64_t bytes;
} goal;

static bool has_shipped(void *argument)
{
    const goal *until = argument;
    return atomic_load(&until->ring->tail) >= until->bytes || has_ended(until->ring);
}

static ob_command_head head_in(const uint8_t *entry)
{
    ob_command_head head;
    memcpy(&head, entry, sizeof head);
    return head;
}

static void wait_until_shipped(ob_ring *ring, uint64_t position)
{
    ob_wait wait = ob_wait_begin(session_of(ring));
    ob_ring_wake_sender(ring);
    ob_pause_at_once();
    if (!ob_spin_until(has_shipped, &(goal){ring, position}))
        ob_interrupt_sleep(&ring->shipped, has_shipped, &(goal){ring, position}, -1);
    ob_resume();
    ob_wait_end_sending(wait);
}

/* Makes room for `size` bytes in one piece and returns zero, or else says up to where the ring must first be shipped.
 */
static uint64_t make_room(ob_ring *ring, size_t size)
{
    uint64_t lap_end = ob_align_up(ring->written + 1, OB_RING_SIZE);
    uint64_t start = ring->written + size < lap_end ? ring->written : lap_end;
    uint64_t free_end = atomic_load(&ring->tail) + OB_RING_SIZE;
    if (start + size >= free_end)
        return start + size + 1 - OB_RING_SIZE;
    if (start != ring->written) {
        ob_command_head wrap = {.op = ENTRY_WRAP};
        memcpy(ring->bytes + ring->written % OB_RING_SIZE, &wrap, sizeof wrap);
        ring->written = start;
        lap_end += OB_RING_SIZE;
    }
    ring->limit = ob_min(lap_end, free_end);
    return 0;
}

uint8_t *ob_ring_reserve_slowly(ob_ring *ring, size_t size)
{
    if (has_ended(ring))
        return NULL;
    if (ring->overflow.size == 0 && !ob_pause_is_forced() && make_room(ring, size) == 0)
        return ring->bytes + ring->written % OB_RING_SIZE;
    ring->limit = 0; /* so that nothing overtakes the overflow */
    ob_lock_note_overflow(session_of(ring)->number);
    uint8_t *at = ob_buffer_extend(&ring->overflow, size);
    if (at == NULL)
        ob_session_end(session_of(ring), "out of memory for the commands to the server; raise this process's limit");
    return at;
}

void ob_ring_clear_overflow(ob_session *session)
{
    ob_ring *ring = &session->ring;
    ob_buffer *overflow = &ring->overflow;
    if (ob_pause_is_forced())
        wait_until_shipped(ring, 0);
    while (ring->overflow_start < overflow->size && !has_ended(ring)) {
        const uint8_t *entry = overflow->bytes + ring->overflow_start;
        size_t size = sizeof(ob_command_head) + head_in(entry).size;
        uint64_t needed = make_room(ring, size);
        ring->limit = 0;
        if (needed != 0) {
            wait_until_shipped(ring, needed);
            continue;
        }
        ob_ring_advance(ring, mempcpy(ring->bytes + ring->written % OB_RING_SIZE, entry, size));
        ring->overflow_start += size;
    }
    ring->overflow_start = 0;
    ob_buffer_reset(overflow);
    ob_ring_wake_sender(ring);
}

bool ob_ring_lend(ob_ring *ring, const void *bytes, size_t size, uint64_t context)
{
    ob_command_head head = {.op = ENTRY_LOAN, .size = sizeof(loan)};
    uint8_t *at = ob_ring_reserve(ring, sizeof head + sizeof(loan));
    if (at == NULL)
        return false;
    ob_put_value(&at, &head, sizeof head);
    ob_put_value(&at, &(loan){bytes, size, context, ob_this_thread}, sizeof(loan));
    ob_ring_commit(ring, at);
    if (context != 0 && size > OB_COPY_PIECE)
        ring->long_uploads_end = ring->written;
    return true;
}

bool ob_ring_drain(ob_session *session)
{
    ob_ring *ring = &session->ring;
    ob_ring_clear_overflow(session);
    wait_until_shipped(ring, atomic_load(&ring->head));
    if (!has_ended(ring)) {
        ob_wait wait = ob_wait_begin(session_of(ring));
        ob_pause();
        ob_link_recall(session->connection.link);
        ob_resume();
        ob_wait_end_sending(wait);
    }
    return !has_ended(ring);
}

void ob_ring_await_sending(ob_session *session, int64_t patience)
{
    ob_ring *ring = &session->ring;
    ob_ring_clear_overflow(session);
    goal sent = {ring, atomic_load(&ring->head)};
    ob_wait wait = ob_wait_begin(session);
    ob_ring_wake_sender(ring);
    ob_pause_at_once();
    if (!ob_spin_until(has_shipped, &sent))
        ob_doorbell_sleep(&ring->shipped, has_shipped, &sent, patience);
    ob_resume();
    ob_wait_end_sending(wait);
}

static bool has_credit(void *argument)
{
    const goal *total = argument;
    return total->bytes <= total->ring->credited_bytes + OB_COMMAND_WINDOW || has_ended(total->ring);
}

/* False if the session has ended. */
static bool take_credit(ob_ring *ring, size_t size)
{
    ring->sent_bytes += size;
    ob_doorbell_wait(&ring->credited, has_credit, &(goal){ring, ring->sent_bytes});
    return !has_ended(ring);
}

static void send_with_credit(ob_ring *ring, ob_message_type type, const uint8_t *bytes, size_t size,
                             ob_link_terms terms)
{
    if (take_credit(ring, size))
        ob_session_submit(session_of(ring), (ob_message_head){.type = type}, bytes, size, terms, NULL);
}

/* A framework's launches have kilobytes of parameters each, most of them zeros. */
static void send_batch(ob_ring *ring, const uint8_t *bytes, size_t size)
{
    ob_session *session = session_of(ring);
    if (!take_credit(ring, size))
        return;
    bool gains =
        size >= SMALLEST_PACKED_BATCH && size <= 2 * (size_t)BATCH_SIZE && ob_parcels_pack_commands(session->parcels);
    ob_codec *codec = gains ? ob_codec_borrow() : NULL;
    size_t packed = codec != NULL ? ob_codec_pack(codec, OB_PACKING_WHOLE, bytes, size, ob_codec_buffer(codec)) : 0;
    ob_message_head head = {packed > 0 ? OB_MESSAGE_PACKED_COMMANDS : OB_MESSAGE_COMMANDS,
                            packed > 0 ? (uint32_t)size : 0};
    ob_session_submit(session, head, packed > 0 ? ob_codec_buffer(codec) : bytes, packed > 0 ? packed : size,
                      (ob_link_terms){0}, NULL);
    if (codec != NULL)
        ob_codec_return(codec);
}

static ob_command_head head_at(ob_ring *ring, uint64_t position)
{
    return head_in(ring->bytes + position % OB_RING_SIZE);
}

static loan loan_at(ob_ring *ring, uint64_t position)
{
    loan lent;
    memcpy(&lent, ring->bytes + position % OB_RING_SIZE + sizeof(ob_command_head), sizeof lent);
    return lent;
}

/* Shipping goes on meanwhile, but nothing is overwritten, since the caller holds the lock. */
uint64_t ob_ring_abandon(ob_session *session)
{
    ob_ring *ring = &session->ring;
    uint64_t size = 0, head = ring->head;
    for (uint64_t at = ob_max(ring->tail, ring->abandoned_until); at < head;) {
        ob_command_head entry = head_at(ring, at);
        loan lent = entry.op == ENTRY_LOAN ? loan_at(ring, at) : (loan){0};
        if (is_long_upload(&lent)) {
            ob_interrupt_tell(session, lent.poster);
            size += lent.size;
        }
        at = entry.op == ENTRY_WRAP ? ob_align_up(at + 1, OB_RING_SIZE) : at + sizeof entry + entry.size;
    }
    ring->abandoned_until = head;
    return size;
}

static void ship_loan(ob_ring *ring, uint64_t position)
{
    loan lent = loan_at(ring, position);
    bool is_abandoned = is_long_upload(&lent) && position < ring->abandoned_until;
    ob_link_terms terms = {
        .loan = OB_LINK_RECALLABLE, .tag = lent.context, .preview = session_of(ring)->hooks->preview_upload};
    for (size_t done = 0; done < lent.size && !is_abandoned; done += OB_COPY_LARGEST_PIECE)
        send_with_credit(ring, OB_MESSAGE_BULK, lent.bytes + done, ob_min(lent.size - done, OB_COPY_LARGEST_PIECE),
                         terms);
    if (is_long_upload(&lent))
        ob_transfer_advance(OB_UP, lent.size);
}

/* Sends what starts at `tail`: a loan, or a run of commands. Returns where that ends. */
static uint64_t ship_next(ob_ring *ring, uint64_t tail, uint64_t head)
{
    const uint8_t *start = ring->bytes + tail % OB_RING_SIZE;
    ob_command_head first = head_at(ring, tail);
    if (first.op == ENTRY_WRAP)
        return ob_align_up(tail + 1, OB_RING_SIZE);
    if (first.op == ENTRY_LOAN) {
        ship_loan(ring, tail);
        return tail + sizeof first + sizeof(loan);
    }
    uint64_t end = tail;
    while (end < head && end - tail < BATCH_SIZE && head_at(ring, end).op < ENTRY_WRAP)
        end += sizeof first + head_at(ring, end).size;
    send_batch(ring, start, end - tail);
    return end;
}

static bool may_read_host_memory(ob_ring *ring, uint64_t tail, uint64_t head)
{
    for (ob_command_head next; tail != head; tail += sizeof next + next.size) {
        next = head_at(ring, tail);
        if (next.op != OB_COMMAND_SELECT && (next.op >= OB_OP_COUNT || !ob_ops[next.op].blind))
            return true;
    }
    return false;
}

/* The caller holds `shipping`. */
static void ship(ob_ring *ring)
{
    uint64_t head = atomic_load_explicit(&ring->head, memory_order_acquire);
    uint64_t tail = atomic_load_explicit(&ring->tail, memory_order_relaxed);
    /* After reading `head`: it then sees all that was written before those calls. */
    if (may_read_host_memory(ring, tail, head))
        session_of(ring)->hooks->publish(session_of(ring), true);
    while (tail != head) {
        tail = ship_next(ring, tail, head);
        atomic_store(&ring->tail, tail);
        ob_doorbell_ring(&ring->shipped);
    }
}

static bool has_entries(void *argument)
{
    ob_ring *ring = argument;
    return atomic_load(&ring->head) != atomic_load(&ring->tail);
}

static bool begin_shipping(void *argument)
{
    ob_ring *ring = argument;
    return has_entries(ring) && pthread_mutex_trylock(&ring->shipping) == 0;
}

void ob_ring_linger(ob_ring *ring)
{
    atomic_store_explicit(&ring->lingering_until, ob_now() + LINGER, memory_order_relaxed);
}

static bool begin_shipping_when_due(void *argument)
{
    ob_ring *ring = argument;
    if (!has_entries(ring))
        return false;
    int64_t now = ob_now();
    if (atomic_load_explicit(&ring->run_began, memory_order_relaxed) == 0) {
        atomic_store_explicit(&ring->run_began, now, memory_order_relaxed);
        if (atomic_load_explicit(&ring->runs_are_short, memory_order_relaxed))
            atomic_store_explicit(&ring->lingering_until, now + SHORT_RUN, memory_order_relaxed);
    }
    return now >= atomic_load_explicit(&ring->lingering_until, memory_order_relaxed) && begin_shipping(ring);
}

void ob_ring_send_now(ob_session *session)
{
    ob_ring *ring = &session->ring;
    int64_t now = ob_now();
    if (ring->long_uploads_end <= ring->tail && begin_shipping(ring)) {
        ship(ring);
        pthread_mutex_unlock(&ring->shipping);
    }
    int64_t began = atomic_load_explicit(&ring->run_began, memory_order_relaxed);
    atomic_store_explicit(&ring->runs_are_short, now - began < SHORT_RUN, memory_order_relaxed);
    atomic_store_explicit(&ring->lingering_until, 0, memory_order_relaxed);
    if (has_entries(ring))
        ob_ring_wake_sender(ring);
}

void ob_ring_end_wait(ob_ring *ring)
{
    atomic_store_explicit(&ring->run_began, 0, memory_order_relaxed);
}

static bool doze_and_begin_shipping(void *argument, int64_t timeout)
{
    ob_ring *ring = argument;
    bool has_any = ob_doorbell_doze(&ring->appended, has_entries, ring, timeout);
    if (has_any)
        pthread_mutex_lock(&ring->shipping);
    return has_any;
}

static void *keep_shipping(void *argument)
{
    ob_ring *ring = argument;
    while (!has_ended(ring)) {
        ob_await_patiently(begin_shipping_when_due, doze_and_begin_shipping, ring);
        ship(ring);
        pthread_mutex_unlock(&ring->shipping);
    }
    return NULL;
}

bool ob_ring_start(ob_session *session)
{
    ob_ring *ring = &session->ring;
    if (ring->bytes == NULL)
        ring->bytes = malloc(OB_RING_SIZE + OB_RING_LOOKAHEAD);
    return ring->bytes != NULL && ob_thread_start("ob-send", keep_shipping, ring);
}

void ob_ring_take_credit(ob_ring *ring, uint64_t total)
{
    ring->credited_bytes = total;
    ob_doorbell_ring(&ring->credited);
}

void ob_ring_wake_all(ob_ring *ring)
{
    ob_doorbell_ring(&ring->credited);
    ob_doorbell_ring(&ring->shipped);
}
