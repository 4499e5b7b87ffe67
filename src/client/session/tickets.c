#include "client/session/tickets.h"

#include <stdlib.h>

#include "client/session/entry.h"
#include "client/session/interrupt.h"
#include "client/session/packed_download.h"
#include "client/session/transfer_progress.h"

/* A ticket is a slot's number and, above it, the slot's turn: odd while it is out, so a finished one never matches. */
enum { SLOT_BITS = 22, BLOCK_SIZE = 1024, MAX_SLOTS = 1 << SLOT_BITS };

typedef struct slot {
    _Atomic uint64_t turn;
    uint32_t next_free; /* a slot's number plus one */
    atomic_bool is_placed;
    ob_session *session;
    ob_ticket_terms terms;
} slot;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static slot *blocks[MAX_SLOTS / BLOCK_SIZE]; /* never freed, so that a query needs no lock */
static _Atomic uint32_t slot_count;
static uint32_t first_free;

static slot *slot_at(uint32_t number)
{
    return &blocks[number / BLOCK_SIZE][number % BLOCK_SIZE];
}

static bool take_slot(uint32_t *number)
{
    if (first_free != 0) {
        *number = first_free - 1;
        first_free = slot_at(*number)->next_free;
        return true;
    }
    *number = slot_count;
    if (*number == MAX_SLOTS)
        return false;
    if (*number % BLOCK_SIZE == 0 && (blocks[*number / BLOCK_SIZE] = calloc(BLOCK_SIZE, sizeof(slot))) == NULL)
        return false;
    slot_count++;
    return true;
}

static void count(const slot *of, unsigned change)
{
    const ob_ticket_terms *terms = &of->terms;
    if (terms->is_pinned)
        of->session->pinned_downloads += change;
    if (terms->is_unheld)
        of->session->unheld_downloads += change;
    if (terms->pending != NULL)
        *terms->pending += change;
}

CUresult ob_ticket_issue(const ob_thread *thread, const ob_ticket_terms *terms, ob_ticket *ticket)
{
    uint32_t number;
    pthread_mutex_lock(&lock);
    bool taken = take_slot(&number);
    pthread_mutex_unlock(&lock);
    if (!taken)
        return number == MAX_SLOTS ? ob_past_limit(MAX_SLOTS, "events, downloads and host functions pending at once")
                                   : CUDA_ERROR_OUT_OF_MEMORY;
    slot_at(number)->session = thread->session;
    slot_at(number)->terms = *terms;
    atomic_store_explicit(&slot_at(number)->is_placed, false, memory_order_relaxed);
    if (terms->size >= OB_TRANSFER_MIN)
        ob_transfer_expect(OB_DOWN, terms->size);
    count(slot_at(number), 1);
    *ticket = ++slot_at(number)->turn << SLOT_BITS | number;
    return CUDA_SUCCESS;
}

/* Null unless the ticket is out. */
static slot *slot_of(ob_ticket ticket)
{
    uint32_t number = ticket % MAX_SLOTS;
    uint64_t turn = ticket >> SLOT_BITS;
    return turn % 2 == 1 && number < slot_count && slot_at(number)->turn == turn ? slot_at(number) : NULL;
}

bool ob_ticket_is_done(ob_ticket ticket)
{
    return slot_of(ticket) == NULL;
}

void ob_ticket_close(ob_ticket ticket)
{
    pthread_mutex_lock(&lock);
    slot *finished = slot_of(ticket);
    ob_session *session = finished != NULL ? finished->session : NULL;
    if (finished != NULL &&
        finished->terms.size >= OB_TRANSFER_MIN) /* first, or the program could end with the bar up */
        ob_transfer_advance(OB_DOWN, finished->terms.size);
    if (finished != NULL) {
        count(finished, -1U);
        finished->turn++;
        finished->next_free = first_free;
        first_free = ticket % MAX_SLOTS + 1;
    }
    pthread_mutex_unlock(&lock);
    if (session != NULL)
        ob_doorbell_ring(&session->ticket_done);
}

static bool is_done(void *ticket)
{
    return ob_ticket_is_done(*(const ob_ticket *)ticket);
}

CUresult ob_ticket_await(ob_thread *thread, ob_ticket ticket)
{
    return ob_session_await(thread, &thread->session->ticket_done, is_done, &ticket);
}

static bool is_zero(void *pending)
{
    return *(_Atomic unsigned *)pending == 0;
}

CUresult ob_ticket_await_all(ob_thread *thread, _Atomic unsigned *pending)
{
    ob_may_pause();
    return is_zero(pending) ? CUDA_SUCCESS : ob_session_await(thread, &thread->session->ticket_done, is_zero, pending);
}

uint64_t ob_tickets_abandon(const ob_session *session, ob_buffer *tickets)
{
    uint64_t size = 0;
    for (uint32_t number = 0; number < slot_count; number++) {
        const slot *each = slot_at(number);
        ob_ticket ticket = each->turn << SLOT_BITS | number;
        if (slot_of(ticket) == NULL || each->session != session || each->terms.asker == NULL ||
            each->terms.size < OB_TRANSFER_MIN)
            continue;
        uint8_t *at = ob_buffer_extend(tickets, sizeof ticket);
        if (at == NULL)
            break;
        memcpy(at, &ticket, sizeof ticket);
        ob_interrupt_tell(session, each->terms.asker);
        size += each->terms.size;
    }
    return size;
}

ob_link_place ob_ticket_place(void *session, uint64_t ticket, size_t message_size)
{
    slot *awaited = slot_of(ticket);
    if (awaited == NULL || awaited->session != session || !awaited->terms.may_land_early ||
        !ob_ticket_is_done(awaited->terms.lands_after) ||
        message_size - awaited->terms.size > OB_LINK_MAX_PLACE_OFFSET || atomic_exchange(&awaited->is_placed, true))
        return (ob_link_place){0};
    return (ob_link_place){awaited->terms.to, message_size - awaited->terms.size};
}

static ob_status deliver(ob_link *link, const ob_ticket_terms *terms)
{
    size_t row_size = terms->row_size != 0 ? terms->row_size : terms->size;
    ob_status status = OB_OK;
    for (size_t done = 0, row = 0; status == OB_OK && done < terms->size; done += row_size, row++)
        status = ob_link_read(link, ob_ticket_row(terms, row), ob_min(row_size, terms->size - done));
    return status;
}

ob_status ob_ticket_receive(ob_session *session, const ob_notice *notice, ob_context **context)
{
    ob_link *link = session->connection.link;
    const slot *reached = slot_of(notice->subject);
    bool succeeded = notice->code == CUDA_SUCCESS;
    bool is_packed = succeeded && notice->detail != 0;
    if (reached == NULL || reached->session != session ||
        (!is_packed && notice->size != (succeeded ? reached->terms.size : 0)))
        return OB_INVALID;
    if (reached->is_placed && (is_packed || ob_link_current_place(link).bytes != reached->terms.to))
        return OB_INVALID; /* the lanes are still writing there for another message */
    *context = reached->terms.context;
    if (is_packed)
        return ob_packed_download_receive(session, notice, &reached->terms);
    return succeeded ? deliver(link, &reached->terms) : OB_OK;
}
