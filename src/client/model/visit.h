/* With several servers, a call may have work to do on another one than that of the current context. It then *visits*
 * that server's session. Neither function needs the lock. */
#pragma once

#include "client/model/context.h"

/* What the call was doing before. */
typedef struct ob_visit {
    ob_session *session;
    ob_context *context, *target;
} ob_visit;

/* Sends the thread's commands to `session`. Where the driver wants some context to be current, it gets one of its own.
 */
static inline ob_visit ob_visit_begin(ob_thread *thread, ob_session *session)
{
    ob_visit before = {thread->session, thread->context, thread->target};
    ob_context *current = thread->current;
    thread->session = session;
    thread->context = current == NULL || current->session == session ? current : ob_context_on(session);
    thread->target = NULL;
    return before;
}

static inline CUresult ob_visit_end(ob_thread *thread, ob_visit before, CUresult result)
{
    thread->session = before.session;
    thread->context = before.context;
    thread->target = before.target;
    return result;
}
