/* A ticket names a point in a stream. The worker reports it when the stream gets there, with any bytes that the host
 * may see from then on, so that asking whether work has finished takes no round trip. */
#pragma once

#include "client/session/session.h"

typedef struct ob_ticket_terms {
    ob_context *context;
    _Atomic unsigned *pending; /* if not null, counts this ticket until it is done */
    uint8_t *to;               /* where its `size` bytes go, if it has any */
    size_t size;
    size_t row_size, pitch;   /* if not zero, they go in rows of `row_size`, `pitch` apart */
    size_t rows, layer_pitch; /* if not zero, in layers of that many rows */
    bool is_pinned;           /* the program may be watching them arrive */
    bool is_unheld;           /* and their stream does not wait until they have left the worker */
    bool may_land_early;      /* they may be written before those of earlier tickets, */
    ob_ticket lands_after;    /* once this one is done */
    ob_thread *asker;         /* if not null, Ctrl-C may abandon them: this thread hears of that, and they never come */
} ob_ticket_terms;

static inline uint8_t *ob_ticket_row(const ob_ticket_terms *terms, size_t row)
{
    size_t rows = terms->rows != 0 ? terms->rows : SIZE_MAX;
    return terms->to + row / rows * terms->layer_pitch + row % rows * terms->pitch;
}

/* For the session of the thread's call. */
CUresult ob_ticket_issue(const ob_thread *thread, const ob_ticket_terms *terms, ob_ticket *ticket);

/* Makes a ticket done. For one whose command failed: the worker may have reported it already, but will not later. */
void ob_ticket_close(ob_ticket ticket);

/* True of ticket zero. */
bool ob_ticket_is_done(ob_ticket ticket);

/* Waits until a ticket of the session of this call is done. */
CUresult ob_ticket_await(ob_thread *thread, ob_ticket ticket);

/* Waits until `*pending` counts no ticket. It must count only those of the session of this call. */
CUresult ob_ticket_await_all(ob_thread *thread, _Atomic unsigned *pending);

/* Lists in `tickets` the session's long downloads that may be abandoned, and tells their askers. Returns their size.
 * The caller holds the client's lock. */
uint64_t ob_tickets_abandon(const ob_session *session, ob_buffer *tickets);

/* The link's placer: has the lanes put a download straight where it belongs. */
ob_link_place ob_ticket_place(void *session, uint64_t ticket, size_t message_size);

/* Reads the body of an OB_NOTICE_DONE into its place, and finds the ticket's context. The caller closes the ticket. */
ob_status ob_ticket_receive(ob_session *session, const ob_notice *notice, ob_context **context);
