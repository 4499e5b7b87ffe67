#include "content/thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "base/compiler.h"
#include "base/thread.h"

/* Even on one core, so that a task which waits for the link or the disk does not stop the next. */
enum { MIN_THREADS = 2 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t task_given = PTHREAD_COND_INITIALIZER, share_done = PTHREAD_COND_INITIALIZER;
static ob_task *first, **last = &first;
static unsigned threads, idle, queued;

unsigned ob_thread_pool_size(void)
{
    static _Atomic unsigned size;
    if (size == 0) {
        cpu_set_t cpus;
        size_t cores = sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? (size_t)CPU_COUNT(&cpus) : CPU_SETSIZE;
        size = (unsigned)ob_min(ob_max(cores / 2, 1),
                                OB_THREAD_POOL_MAX_SIZE); /* the rest are the program's and the link's */
    }
    return size;
}

static ob_task *take(ob_task **at)
{
    ob_task *task = *at;
    if ((*at = task->next) == NULL)
        last = at;
    queued--;
    return task;
}

static void *work(void *unused)
{
    (void)unused;
    for (;;) {
        pthread_mutex_lock(&lock);
        for (idle++; first == NULL;)
            pthread_cond_wait(&task_given, &lock);
        idle--;
        ob_task *task = take(&first);
        pthread_mutex_unlock(&lock);
        task->run(task);
    }
    return NULL;
}

bool ob_thread_pool_submit(ob_task *task)
{
    pthread_mutex_lock(&lock);
    if (queued >= idle && threads < ob_max(ob_thread_pool_size(), MIN_THREADS) &&
        ob_thread_start("ob-content", work, NULL))
        threads++;
    bool given = threads > 0;
    if (given) {
        task->next = NULL;
        *last = task;
        last = &task->next;
        queued++;
    }
    pthread_mutex_unlock(&lock);
    pthread_cond_signal(&task_given);
    return given;
}

typedef struct shared_work {
    void (*run)(void *argument, size_t index);
    void *argument;
    size_t count;
    _Atomic size_t next;
    size_t helpers; /* under the lock: those that may still touch this */
} shared_work;

typedef struct share {
    ob_task task;
    shared_work *whole;
} share;

static void do_what_is_left(shared_work *whole)
{
    for (size_t index; (index = whole->next++) < whole->count;)
        whole->run(whole->argument, index);
}

static void help(ob_task *task)
{
    shared_work *whole = ((share *)task)->whole;
    do_what_is_left(whole);
    pthread_mutex_lock(&lock);
    whole->helpers--;
    pthread_cond_broadcast(&share_done);
    pthread_mutex_unlock(&lock);
}

void ob_thread_pool_for_each(size_t count, void (*run)(void *argument, size_t index), void *argument)
{
    size_t wanted = count > 0 ? ob_min(count - 1, ob_thread_pool_size()) : 0, refused = 0;
    shared_work whole = {run, argument, count, 0, wanted};
    share shares[OB_THREAD_POOL_MAX_SIZE];
    for (size_t i = 0; i < wanted; i++) {
        shares[i] = (share){{.run = help}, &whole};
        refused += !ob_thread_pool_submit(&shares[i].task);
    }
    do_what_is_left(&whole);

    pthread_mutex_lock(&lock);
    whole.helpers -= refused;
    for (ob_task **at = &first; *at != NULL;) {
        if ((*at)->run == help && ((share *)*at)->whole == &whole) {
            take(at);
            whole.helpers--;
        } else {
            at = &(*at)->next;
        }
    }
    while (whole.helpers > 0)
        pthread_cond_wait(&share_done, &lock);
    pthread_mutex_unlock(&lock);
}
