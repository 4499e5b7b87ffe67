/* Giving a session another link, between two messages, while the threads that use it run on. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

#include "base/doorbell.h"
#include "client/session/thread.h"
#include "job/job.h"

/* Every message of a session that may move passes its gate. All zeroes is an open one. */
typedef struct ob_gate {
    _Atomic unsigned passing;
    _Atomic bool is_closed;
    ob_doorbell opened;
} ob_gate;

void ob_gate_enter(ob_gate *gate);
void ob_gate_leave(ob_gate *gate);

/* The rest are for a thread that holds the client's lock, so that no command is added. */

/* Whether all commands and parcels have left, and no thread waits for a reply. */
bool ob_relink_is_drained(ob_session *session);

/* Closes the gate, unless a message is passing. */
bool ob_relink_try_to_close(ob_session *session);
void ob_relink_open(ob_session *session);

/* With the gate closed and `inbox.reading` held: exchanges the session's link for that of `other`, whose worker has
 * seen no command yet. The session keeps its counters. Threads may touch the old one for a moment longer. */
void ob_relink_exchange(ob_session *session, ob_job_connection *other);
