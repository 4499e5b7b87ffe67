#include "server/profile/profile.h"

#include <pthread.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/doorbell.h"
#include "base/thread.h"
#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/core/outbox.h"
#include "server/profile/cupti_timing.h"
#include "server/profile/event_timing.h"
#include "server/profile/records.h"
#include "server/profile/timed_calls.h"

enum { POLL_MICROSECONDS = 2000, POLLS_IN_A_REPORT = 10 };

static pthread_mutex_t switching = PTHREAD_MUTEX_INITIALIZER;
static _Atomic enum { NO_METHOD, BY_CUPTI, BY_EVENTS } method;
static _Atomic uint32_t correlations[OB_MAX_THREADS];
static _Atomic bool expects_records;
static ob_doorbell work_queued;

uint32_t ob_profile_correlation(void)
{
    const ob_call *call = ob_call_current();
    return call != NULL ? atomic_load_explicit(&correlations[call->thread], memory_order_relaxed) : 0;
}

bool ob_profile_leans_on_events(void)
{
    static _Atomic int has_cupti = -1;
    if (has_cupti < 0)
        has_cupti = ob_cupti_timing_seems_possible();
    return method == NO_METHOD ? !has_cupti : method == BY_EVENTS;
}

void ob_profile_expect_records(void)
{
    expects_records = true;
    ob_doorbell_ring(&work_queued);
}

static bool is_expecting(void *unused)
{
    (void)unused;
    return expects_records;
}

/* Events are read often, because each look also narrows down when they were reached. */
static void *collect(void *unused)
{
    ob_driver_relax_mode();
    for (;;) {
        ob_doorbell_sleep(&work_queued, is_expecting, unused, -1);
        expects_records = false;
        bool has_more = false;
        for (int poll = 0; poll < POLLS_IN_A_REPORT; poll++) {
            usleep(POLL_MICROSECONDS);
            if (method == BY_EVENTS)
                has_more = ob_event_timing_collect();
        }
        if (method == BY_CUPTI)
            has_more = ob_cupti_timing_collect(false);
        ob_work_records_send();
        if (has_more)
            expects_records = true;
    }
    return NULL;
}

static CUresult choose_method(void)
{
    if (ob_cupti_timing_attach()) {
        method = BY_CUPTI;
    } else if (ob_event_timing_start()) {
        ob_timed_calls_install();
        method = BY_EVENTS;
    }
    return method != NO_METHOD && ob_thread_start("ob-profile", collect, NULL) ? CUDA_SUCCESS
                                                                               : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult ob_serve_obProfileStart(void)
{
    CUstreamCaptureMode mode = ob_driver_relax_mode();
    pthread_mutex_lock(&switching);
    CUresult result = method == NO_METHOD ? choose_method() : CUDA_SUCCESS;
    if (method == BY_CUPTI && !ob_cupti_timing_switch(true))
        result = CUDA_ERROR_UNKNOWN;
    if (method == BY_EVENTS)
        ob_event_timing_get_ready();
    pthread_mutex_unlock(&switching);
    ob_driver_restore_mode(mode);
    return result;
}

CUresult ob_serve_obProfileStop(void)
{
    for (size_t thread = 0; thread < OB_MAX_THREADS; thread++)
        atomic_store_explicit(&correlations[thread], 0, memory_order_relaxed);
    pthread_mutex_lock(&switching);
    if (method == BY_CUPTI)
        ob_cupti_timing_switch(false);
    pthread_mutex_unlock(&switching);
    return CUDA_SUCCESS;
}

CUresult ob_serve_obProfileCorrelate(uint32_t correlation)
{
    atomic_store_explicit(&correlations[ob_call_current()->thread], correlation, memory_order_relaxed);
    return CUDA_SUCCESS;
}

CUresult ob_serve_obProfileStreamId(CUstream stream, uint32_t *id)
{
    if (method == BY_CUPTI && ob_cupti_timing_stream_id(stream, id))
        return CUDA_SUCCESS;
    unsigned long long drivers = 0;
    CUresult result = ob_driver.cuStreamGetId(stream, &drivers);
    *id = (uint32_t)drivers;
    return result;
}

CUresult ob_serve_obProfileClock(int64_t asked_at)
{
    ob_notice answer = {.type = OB_NOTICE_PROFILE, .code = OB_PROFILE_CLOCK, .subject = (uint64_t)asked_at};
    answer.detail = (uint64_t)ob_now();
    ob_outbox_send_express(answer, NULL);
    return CUDA_SUCCESS;
}

CUresult ob_serve_obProfileFlush(int is_forced)
{
    CUstreamCaptureMode mode = ob_driver_relax_mode();
    if (method == BY_CUPTI)
        ob_cupti_timing_collect(is_forced);
    else if (method == BY_EVENTS)
        ob_event_timing_collect();
    ob_driver_restore_mode(mode);
    ob_work_records_send();
    return CUDA_SUCCESS;
}
