#include "client/profile/recording.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "client/model/visit.h"
#include "client/session/entry.h"
#include "generated/client_calls.h"

enum { MOST_FIRST_SAMPLES = 16 };
#define TIME_FOR_FIRST_SAMPLES (10 * OB_MILLISECOND)
#define SAMPLE_INTERVAL (100 * OB_MILLISECOND)

/* Taken before the client's lock. */
static pthread_mutex_t switching = PTHREAD_MUTEX_INITIALIZER;
static _Atomic bool is_on, has_been_on;
static int64_t next_sample; /* under the client's lock */

static void after_fork_in_child(void)
{
    pthread_mutex_init(&switching, NULL);
}

__attribute__((constructor)) static void set_up(void)
{
    pthread_atfork(NULL, NULL, after_fork_in_child);
}

/* Runs `action` for each session, as a call of ours that the program's statistics do not count. */
static void tell_servers(ob_op op, void (*action)(ob_thread *, uint32_t), uint32_t argument)
{
    ob_thread *thread = ob_enter(op);
    if (thread == NULL)
        return;
    thread->uncounted_calls--;
    ob_lock();
    OB_EACH_SESSION (session) {
        ob_visit before = ob_visit_begin(thread, session);
        action(thread, argument);
        ob_visit_end(thread, before, CUDA_SUCCESS);
    }
    ob_unlock();
}

static void flush(ob_thread *thread, uint32_t is_forced)
{
    ob_call_obProfileFlush(thread, (int)is_forced);
}

static void start(ob_thread *thread, uint32_t unused)
{
    (void)unused;
    CUresult result = ob_call_obProfileStart(thread);
    if (result != CUDA_SUCCESS && !ob_session_has_ended(thread->session))
        ob_log("the server at %s cannot time kernels (CUDA error %d); see its log", thread->session->connection.server,
               result);
    int64_t deadline = ob_now() + TIME_FOR_FIRST_SAMPLES;
    for (int sample = 0; sample < MOST_FIRST_SAMPLES && (sample == 0 || ob_now() < deadline); sample++) {
        ob_submit_obProfileClock(thread, OB_POST, ob_now());
        flush(thread, false);
    }
}

static void stop(ob_thread *thread, uint32_t unused)
{
    (void)unused;
    ob_submit_obProfileStop(thread, OB_POST);
}

static void finish_trace(void)
{
    if (ob_entry_is_open) /* a process that is locked for a checkpoint would wait here */
        ob_recording_flush(true);
}

static bool is_wanted(void)
{
    return ob_entry_status == CUDA_SUCCESS && (ob_is_profiled || ob_timeline_is_on());
}

/* The caller holds `switching`. */
static void switch_as_wanted(void)
{
    bool wanted = is_wanted();
    if (wanted == is_on)
        return;
    if (wanted) {
        tell_servers(OB_OP_obProfileStart, start, 0);
        is_on = true;
        if (!atomic_exchange(&has_been_on, true) && ob_timeline_is_on())
            atexit(finish_trace);
    } else {
        is_on = false;
        tell_servers(OB_OP_obProfileStop, stop, 0);
    }
}

void ob_recording_want(bool wanted)
{
    pthread_mutex_lock(&switching);
    ob_is_profiled = wanted;
    switch_as_wanted();
    pthread_mutex_unlock(&switching);
}

static void correlate(ob_thread *thread, uint32_t correlation)
{
    if (!is_on) /* another thread has just told the worker to stop */
        return;
    ob_submit_obProfileCorrelate(thread, OB_POST, correlation);
    int64_t now = ob_now();
    if (now < next_sample)
        return;
    ob_submit_obProfileClock(thread, OB_POST, now);
    if (thread->session->number == ob_session_count - 1)
        next_sample = now + SAMPLE_INTERVAL;
}

void ob_recording_correlate(uint32_t correlation)
{
    static _Thread_local uint32_t told;
    if (is_on != is_wanted() && pthread_mutex_trylock(&switching) == 0) {
        switch_as_wanted();
        pthread_mutex_unlock(&switching);
    }
    if (is_on && correlation != told)
        tell_servers(OB_OP_obProfileCorrelate, correlate, told = correlation);
}

void ob_recording_flush(bool is_forced)
{
    if (has_been_on)
        tell_servers(OB_OP_obProfileFlush, flush, is_forced);
}
