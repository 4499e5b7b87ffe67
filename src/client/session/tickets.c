#include "client/session/tickets.h"

#include <stdlib.h>

#include "client/model/context.h"
#include "client/session/commands.h"
#include "client/session/entry.h"
#include "client/session/session.h"
#include "client/session/transfer_progress.h"
#include "client/transfer/packed_download.h"

/* A ticket is a slot's number and, above it, the slot's turn: odd while it is out, so a finished one never matches. */
enum { SLOT_BITS = 22, BLOCK_SIZE = 1024, MAX_SLOTS = 1 << SLOT_BITS };

typedef struct slot {
    _Atomic uint64_t turn;
    uint32_t next_free; /* a slot's number plus one */
    atomic_bool is_placed;
    ob_ticket_terms terms;
} slot;

ob_doorbell ob_ticket_doorbell;
_Atomic unsigned ob_pinned_downloads, ob_unheld_downloads;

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

static void count(const ob_ticket_terms *terms, unsigned change)
{
    if (terms->is_pinned)
        ob_pinned_downloads += change;
    if (terms->is_unheld)
        ob_unheld_downloads += change;
    if (terms->pending != NULL)
        *terms->pending += change;
}

CUresult ob_ticket_issue(const ob_ticket_terms *terms, ob_ticket *ticket)
{
    uint32_t number;
    pthread_mutex_lock(&lock);
    bool taken = take_slot(&number);
    pthread_mutex_unlock(&lock);
    if (!taken)
        return number == MAX_SLOTS ? ob_past_limit(MAX_SLOTS, "events, downloads and host functions pending at once")
                                   : CUDA_ERROR_OUT_OF_MEMORY;
    slot_at(number)->terms = *terms;
    atomic_store_explicit(&slot_at(number)->is_placed, false, memory_order_relaxed);
    if (terms->size >= OB_TRANSFER_MIN)
        ob_transfer_expect(OB_DOWN, terms->size);
    count(terms, 1);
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
    if (finished != NULL &&
        finished->terms.size >= OB_TRANSFER_MIN) /* first, or the program could end with the bar up */
        ob_transfer_advance(OB_DOWN, finished->terms.size);
    if (finished != NULL) {
        count(&finished->terms, -1U);
        finished->turn++;
        finished->next_free = first_free;
        first_free = ticket % MAX_SLOTS + 1;
    }
    pthread_mutex_unlock(&lock);
    ob_doorbell_ring(&ob_ticket_doorbell);
}

static bool is_zero(void *pending)
{
    return *(_Atomic unsigned *)pending == 0;
}

CUresult ob_ticket_await_all(ob_thread *thread, _Atomic unsigned *pending)
{
    ob_may_pause();
    return is_zero(pending) ? CUDA_SUCCESS : ob_commands_await(thread, &ob_ticket_doorbell, is_zero, pending);
}

ob_link_place ob_ticket_place(void *unused, uint64_t ticket, size_t message_size)
{
    (void)unused;
    slot *awaited = slot_of(ticket);
    if (awaited == NULL || !awaited->terms.may_land_early || !ob_ticket_is_done(awaited->terms.lands_after) ||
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

ob_status ob_ticket_receive(ob_link *link, const ob_notice *notice)
{
    const slot *reached = slot_of(notice->subject);
    bool succeeded = notice->code == CUDA_SUCCESS;
    bool is_packed = succeeded && notice->detail != 0;
    if (reached == NULL || (!is_packed && notice->size != (succeeded ? reached->terms.size : 0)))
        return OB_INVALID;
    if (reached->is_placed && (is_packed || ob_link_current_place(link).bytes != reached->terms.to))
        return OB_INVALID; /* the lanes are still writing there for another message */
    ob_status status = is_packed   ? ob_packed_download_receive(link, notice, &reached->terms)
                       : succeeded ? deliver(link, &reached->terms)
                                   : OB_OK;
    if (ob_result_is_sticky(notice->code))
        ob_context_note_fault(reached->terms.context, notice->code);
    if (status == OB_OK)
        ob_ticket_close(notice->subject);
    return status;
}
