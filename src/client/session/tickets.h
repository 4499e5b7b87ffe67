/* A ticket names a point in a stream. The worker reports it when the stream gets there, with any bytes that the host
 * may see from then on, so that asking whether work has finished takes no round trip. */
#pragma once

#include "client/session/thread.h"
#include "link/engine.h"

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
} ob_ticket_terms;

static inline uint8_t *ob_ticket_row(const ob_ticket_terms *terms, size_t row)
{
    size_t rows = terms->rows != 0 ? terms->rows : SIZE_MAX;
    return terms->to + row / rows * terms->layer_pitch + row % rows * terms->pitch;
}

/* Tickets that are out, and are `is_pinned`, or `is_unheld`. */
extern _Atomic unsigned ob_pinned_downloads, ob_unheld_downloads;

/* Rung whenever a ticket is done. */
extern ob_doorbell ob_ticket_doorbell;

CUresult ob_ticket_issue(const ob_ticket_terms *terms, ob_ticket *ticket);

/* Makes a ticket done. For one whose command failed: the worker may have reported it already, but will not later. */
void ob_ticket_close(ob_ticket ticket);

/* True of ticket zero. */
bool ob_ticket_is_done(ob_ticket ticket);

/* Waits until `*pending` counts no ticket. */
CUresult ob_ticket_await_all(ob_thread *thread, _Atomic unsigned *pending);

/* The link's placer: has the lanes put a download straight where it belongs. */
ob_link_place ob_ticket_place(void *unused, uint64_t ticket, size_t message_size);

ob_status ob_ticket_receive(ob_link *link, const ob_notice *notice);
