/* Whether the GPUs of a session may still be running anything, found without any help from the program. The caller
 * holds the session's lock. */
#pragma once

#include "client/model/stream.h"

/* False until all work so far is known to have finished. Asks the worker to say when, and never waits for that. */
bool ob_activity_has_ceased(ob_thread *thread);

/* Call before destroying a stream, whose work goes on without it. */
void ob_activity_follow(ob_thread *thread, ob_stream *stream);

/* The same, if that is known already. It asks the worker nothing. */
bool ob_activity_is_over(const ob_session *session);
