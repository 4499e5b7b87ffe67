/* Polls events, which the client answers from its own records. A host function would be quicker to hear, but it could
 * be stuck behind one of the program's, on the one thread that runs them all. */
#include "client/several/watch.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/queue.h>

#include "base/clock.h"
#include "base/doorbell.h"
#include "base/thread.h"
#include "client/process/event.h"
#include "client/session/entry.h"

enum { SHORTEST_PAUSE = 20000, LONGEST_PAUSE = 1000000, TIMER_SLACK = 5000 }; /* nanoseconds */

typedef struct watch {
    STAILQ_ENTRY(watch) next;
    CUevent event;
    ob_watch_handler *handler;
    void *data;
} watch;

typedef STAILQ_HEAD(watches, watch) watches;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* Destroying an event can block on a stream that waits for the watcher, so the next caller destroys the spent ones. */
static watches fresh = STAILQ_HEAD_INITIALIZER(fresh), spent = STAILQ_HEAD_INITIALIZER(spent);
static bool is_started;
static _Atomic bool has_fresh;
static ob_doorbell doorbell;

static void move_all(watches *to, watches *from)
{
    pthread_mutex_lock(&lock);
    STAILQ_CONCAT(to, from);
    pthread_mutex_unlock(&lock);
}

CUresult ob_watch_peek(CUevent event)
{
    ob_thread *thread = ob_enter(OB_OP_cuEventQuery);
    if (thread == NULL)
        return ob_entry_refusal();
    thread->uncounted_calls--;
    ob_session *session = ob_session_of(event);
    ob_visit before = ob_visit_begin(thread, session);
    ob_lock();
    CUresult result = ob_event_peek(thread, event);
    ob_unlock();
    return ob_visit_end(thread, before, ob_session_has_ended(session) ? session->ended : result);
}

static bool has_ended(const watch *watched)
{
    ob_session *session = ob_session_of(watched->event);
    CUresult outcome = ob_watch_peek(watched->event);
    if (outcome == CUDA_ERROR_NOT_READY)
        return false;
    if (outcome == CUDA_ERROR_INVALID_HANDLE) /* it went with its context, which finished its work first */
        outcome = CUDA_SUCCESS;
    watched->handler(watched->data, session, outcome);
    return true;
}

/* Returns whether any had ended. */
static bool look_at(watches *pending)
{
    watches rest = STAILQ_HEAD_INITIALIZER(rest), ended = STAILQ_HEAD_INITIALIZER(ended);
    for (watch *first; (first = STAILQ_FIRST(pending)) != NULL;) {
        STAILQ_REMOVE_HEAD(pending, next);
        watches *to = has_ended(first) ? &ended : &rest;
        STAILQ_INSERT_TAIL(to, first, next);
    }
    STAILQ_CONCAT(pending, &rest);
    bool any = !STAILQ_EMPTY(&ended);
    move_all(&spent, &ended);
    return any;
}

static bool is_woken(void *unused)
{
    (void)unused;
    return has_fresh;
}

/* The longer nothing has happened, the longer the pause; and looking takes at most a fifth of the time. */
static void *watch_all(void *unused)
{
    static watches pending = STAILQ_HEAD_INITIALIZER(pending);
    prctl(PR_SET_TIMERSLACK, TIMER_SLACK);
    for (int64_t last_news = 0;;) {
        if (STAILQ_EMPTY(&pending))
            ob_doorbell_sleep(&doorbell, is_woken, unused, -1);
        bool is_news = atomic_exchange(&has_fresh, false);
        move_all(&pending, &fresh);
        int64_t before = ob_now();
        is_news |= look_at(&pending);
        int64_t now = ob_now();
        last_news = is_news ? now : last_news;
        size_t pause = ob_max(SHORTEST_PAUSE + (size_t)(now - last_news) / 8, 4 * (size_t)(now - before));
        if (!STAILQ_EMPTY(&pending))
            nanosleep(&(struct timespec){.tv_nsec = (long)ob_min(pause, LONGEST_PAUSE)}, NULL);
    }
    return NULL;
}

static void destroy_spent(void)
{
    watches gone = STAILQ_HEAD_INITIALIZER(gone);
    move_all(&gone, &spent);
    for (watch *each = STAILQ_FIRST(&gone), *following; each != NULL; each = following) {
        following = STAILQ_NEXT(each, next);
        cuEventDestroy_v2(each->event);
        free(each);
    }
}

CUresult ob_watch(ob_queue queue, ob_watch_handler *handler, void *data)
{
    destroy_spent();
    pthread_mutex_lock(&lock);
    is_started = is_started || ob_thread_start("ob-crossings", watch_all, NULL);
    watch *made = is_started ? malloc(sizeof *made) : NULL;
    pthread_mutex_unlock(&lock);
    CUresult result = made != NULL ? ob_queue_mark(queue, &made->event) : CUDA_ERROR_OUT_OF_MEMORY;
    if (result != CUDA_SUCCESS) {
        free(made);
        handler(data, ob_session_of(queue.context), CUDA_SUCCESS); /* the caller reports it */
        return result;
    }
    made->handler = handler;
    made->data = data;
    pthread_mutex_lock(&lock);
    STAILQ_INSERT_TAIL(&fresh, made, next);
    pthread_mutex_unlock(&lock);
    has_fresh = true;
    ob_doorbell_ring(&doorbell);
    return CUDA_SUCCESS;
}
