/* Ctrl-C during a long transfer. The first says how long is left, and the second abandons it. The program's own handler
 * runs for each, as it would anyway; a program that has none is left to the signal's default. */
#pragma once

#include "client/session/session.h"

/* How many times transfers have been abandoned. It changes under the client's lock. */
extern uint64_t ob_abandonments;

/* As `ob_doorbell_sleep`, for a call that has paused. Looks out for Ctrl-C while a transfer is under way. */
bool ob_interrupt_sleep(ob_doorbell *doorbell, ob_condition ready, void *argument, int64_t timeout);

/* The caller of these holds the client's lock. */

/* At the end of a call in which the thread `watches_interrupts`. */
void ob_interrupt_stop_watching(ob_thread *thread);

/* For a copy during which `ob_abandonments` changed: what it returns, in place of the thread's next wait. */
CUresult ob_interrupt_fail(ob_thread *thread);

/* Has the thread's next wait report that a transfer was abandoned. Call before that can take effect. */
void ob_interrupt_tell(const ob_session *session, ob_thread *thread);
