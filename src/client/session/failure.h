/* A posted call that fails has already returned success, so a later wait or query reports its error. The thread that
 * made the call hears of it once. Until it has, so does each other thread, which may be about to read the results. None
 * of this needs the lock. */
#pragma once

#include "client/session/session.h"

/* `poster` is null for work that is no thread's. True if it has no earlier failure to hear. */
bool ob_failure_announce(const ob_session *session, ob_thread *poster, CUresult result);

/* What `thread` has yet to hear from the session of its call, or success. */
CUresult ob_failure_hear(ob_thread *thread);
