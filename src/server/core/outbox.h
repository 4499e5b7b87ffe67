/* Notices to the client. They leave in the order in which they were added, from any thread. Nothing here calls the
 * driver, so a host function may use it. */
#pragma once

#include "base/compiler.h"
#include "link/link.h"
#include "protocol/messages.h"
#include "server/core/staging.h"

void ob_outbox_start(ob_link *link);

/* Queues a notice with `notice.size` bytes of body, at most OB_MAX_MESSAGE_BODY. Small ones wait for a flush. */
void ob_outbox_add(ob_notice notice, const void *body);
void ob_outbox_flush(void);

static inline void ob_outbox_send(ob_notice notice, const void *body)
{
    ob_outbox_add(notice, body);
    ob_outbox_flush();
}

/* Queues a ticket's notice, whose body is the start of `lease`, and takes that over. The lanes read a large body where
 * it lies, so its lease ends only when one of the next two is called. */
void ob_outbox_add_download(ob_notice notice, const ob_lease *lease);
void ob_outbox_end_acknowledged_leases(void);
void ob_outbox_end_all_leases(void);
bool ob_outbox_has_loans(void);

/* Sends a notice whose large body the lanes read where it lies, until the second returns for the number that this
 * gives. */
uint64_t ob_outbox_lend(ob_notice notice, const void *body, uint64_t tag);
void ob_outbox_await_return(uint64_t message);

/* Waits until the downloads that are on their way will have crossed within a moment. One thread at a time calls this,
 * before it queues each. */
void ob_outbox_await_room(void);

/* Sends a small notice that depends on no earlier one, ahead of any download that is on its way. */
void ob_outbox_send_express(ob_notice notice, const void *body);

/* Logs the reason, tells the client, and ends the worker. */
_Noreturn void ob_outbox_give_up(const char *format, ...) OB_PRINTF(1, 2);

/* Sends what the driver prints for kernels (printf, assert) to the client's stdout and stderr. */
void ob_outbox_forward_stdio(void);
