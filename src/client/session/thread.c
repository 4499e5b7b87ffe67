#include "client/session/thread.h"

#include <stdlib.h>

#include "client/session/entry.h"
#include "client/session/session.h"

_Thread_local ob_thread *ob_this_thread;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic(ob_thread *) threads[OB_MAX_THREADS];
static bool in_use[OB_MAX_THREADS];
static pthread_key_t exit_key;
static void (*_Atomic on_exit_hook)(ob_thread *);

void ob_thread_on_exit(void (*clean_up)(ob_thread *))
{
    on_exit_hook = clean_up;
}

void ob_thread_count_calls(ob_thread *thread)
{
    ob_job_counters *counters = thread->session->connection.counters;
    if (counters == NULL)
        return;
    atomic_fetch_add_explicit(&counters->calls, thread->uncounted_calls, memory_order_relaxed);
    thread->uncounted_calls = 0;
}

static void retire(void *argument)
{
    ob_thread *thread = argument;
    if (on_exit_hook != NULL)
        on_exit_hook(thread);
    ob_thread_count_calls(thread);
    ob_buffer *buffers[] = {&thread->below, &thread->own_streams, &thread->scratch, &thread->command};
    for (size_t i = 0; i < OB_COUNT(buffers); i++)
        ob_buffer_free(buffers[i]);
    thread->current = thread->context = thread->target = NULL;
    thread->capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
    ob_this_thread = NULL;
    pthread_mutex_lock(&lock);
    in_use[thread->id] = false;
    pthread_mutex_unlock(&lock);
}

__attribute__((constructor)) static void make_exit_key(void)
{
    pthread_key_create(&exit_key, retire);
}

__attribute__((destructor)) static void count_last_calls(void)
{
    if (ob_this_thread != NULL)
        ob_thread_count_calls(ob_this_thread);
}

ob_thread *ob_thread_adopt(void)
{
    pthread_mutex_lock(&lock);
    uint32_t id = 0;
    while (id < OB_MAX_THREADS && in_use[id])
        id++;
    if (id < OB_MAX_THREADS && threads[id] == NULL)
        threads[id] = calloc(1, sizeof(ob_thread));
    ob_thread *thread = ob_thread_with_id(id);
    if (thread != NULL) {
        thread->id = id;
        thread->session = ob_sessions;
        for (size_t i = 0; i < OB_COUNT(thread->failures); i++)
            thread->failures[i] = 0;
        in_use[id] = true;
        pthread_setspecific(exit_key, thread);
    }
    pthread_mutex_unlock(&lock);
    if (id == OB_MAX_THREADS)
        ob_past_limit(OB_MAX_THREADS, "threads that use CUDA at once");
    return ob_this_thread = thread;
}

ob_thread *ob_thread_with_id(uint64_t id)
{
    return id < OB_MAX_THREADS ? threads[id] : NULL;
}

void ob_thread_wake_all(void)
{
    for (uint32_t id = 0; ob_thread_with_id(id) != NULL; id++)
        ob_doorbell_ring(&ob_thread_with_id(id)->doorbell);
}

void ob_thread_after_fork(void)
{
    pthread_mutex_init(&lock, NULL);
    if (ob_this_thread != NULL)
        ob_this_thread->uncounted_calls = 0;
}
