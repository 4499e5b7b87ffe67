/* Reading the worker's notices. A waiting thread reads for itself; a thread of ours reads the rest of the time. Nothing
 * that runs from here takes the lock. */
#pragma once

#include <pthread.h>

#include "client/session/thread.h"

typedef struct ob_inbox {
    pthread_mutex_t reading;
    _Atomic int reader_id;
    OB_CACHE_ALIGNED _Atomic int64_t last_poll; /* by a caller */
} ob_inbox;

bool ob_inbox_start(ob_session *session);

/* The kernel's id for that thread of ours. */
int ob_inbox_thread_id(ob_session *session);

/* Handles what has arrived, unless another thread is doing so. */
void ob_inbox_poll(ob_session *session);

/* After a failed send: handles what the worker said before it went, which may be the reason. */
void ob_inbox_read_last_words(ob_session *session);

/* For a link that is to replace the session's. */
struct ob_link;
void ob_inbox_prepare_link(ob_session *session, struct ob_link *link);
