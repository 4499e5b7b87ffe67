#include "client/profile/traced_call.h"

#include "client/profile/recording.h"
#include "job/environment.h"

_Atomic bool ob_calls_are_traced;
_Thread_local bool ob_is_in_traced_call;

static _Atomic(const ob_observer *) observer;
static bool may_be_in_traced_job;

__attribute__((constructor)) static void look_for_trace(void)
{
    ob_calls_are_traced = may_be_in_traced_job = ob_environment_get(OB_ENV_TRACE_SPOOL) != NULL;
}

void ob_observer_watch_calls(const ob_observer *given, bool watches)
{
    observer = given;
    ob_calls_are_traced = watches || may_be_in_traced_job;
}

const ob_observer *ob_observer_get(void)
{
    return observer;
}

void ob_traced_call_begin(ob_traced_call *call)
{
    static _Atomic uint32_t last_correlation;
    ob_is_in_traced_call = true;
    while (call->correlation == 0)
        call->correlation = ++last_correlation;
    const ob_observer *told = observer;
    if ((call->observer.is_told = told != NULL))
        told->begin_call(call);
    ob_recording_correlate(call->queues_work ? call->correlation : 0);
}

CUresult ob_traced_call_end(ob_traced_call *call, CUresult result)
{
    call->result = result;
    if (call->observer.is_told)
        observer->end_call(call);
    ob_is_in_traced_call = false;
    return result;
}
