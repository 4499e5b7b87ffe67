/* The client's one lock. It guards the records and the writing end of each command ring; the threads that send and
 * receive never take it.
 *
 * A call holds it from start to end, except while it *pauses*: to wait for the server, to run the program's own code,
 * or to do something slow. Two rules make that safe:
 *
 * 1. Posting a command never pauses, so a call's commands and what it records about them are one step.
 * 2. A record that is removed during a pause stays in memory until the paused call has ended. */
#pragma once

#include <pthread.h>

#include "base/quick_lock.h"

typedef struct ob_client_lock {
    ob_quick_lock lock;
    unsigned unfinished_calls; /* that have more to do at their end than to unlock */
} ob_client_lock;

extern ob_client_lock ob_the_lock;

OB_INLINE void ob_lock(void)
{
    ob_quick_lock_take(&ob_the_lock.lock);
}

void ob_lock_finish_call(void);

/* Ends the call. It waits here if its commands did not fit in the ring. */
OB_INLINE void ob_unlock(void)
{
    if (ob_unlikely(ob_the_lock.unfinished_calls > 0))
        ob_lock_finish_call();
    ob_quick_lock_release(&ob_the_lock.lock);
}

/* Has the calling thread's `ob_unlock` wait for room in the ring of the session with this number. */
void ob_lock_note_overflow(unsigned number);

/* Other calls run between these two. The call's commands are all in the ring by then. */
void ob_pause(void);
void ob_resume(void);

/* `ob_pause` for the ring itself, while it makes room for those commands. */
void ob_pause_at_once(void);

/* Takes a mutex whose holder may pause. */
void ob_lock_also(pthread_mutex_t *mutex);

void ob_lock_after_fork(void);

/* With OUTBOARD_TEST_PAUSES=1, a build that has OB_TEST_PAUSES pauses at random wherever it may. */
#ifdef OB_TEST_PAUSES
bool ob_pause_is_forced(void);
#else
#define ob_pause_is_forced() false
#endif

/* For a function that pauses only sometimes, on the path where it does not. */
static inline void ob_may_pause(void)
{
    if (ob_pause_is_forced()) {
        ob_pause();
        ob_resume();
    }
}
