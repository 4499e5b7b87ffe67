#include "server/progress/fault.h"

#include <pthread.h>
#include <unistd.h>

#include "base/thread.h"
#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/core/handles.h"
#include "server/core/outbox.h"
#include "server/progress/core_dump.h"
#include "server/progress/progress.h"

enum { POLL_MICROSECONDS = 50000 };

static pthread_rwlock_t contexts_changing = PTHREAD_RWLOCK_INITIALIZER; /* "read" by any number of destroyers */

void ob_fault_report(ob_handle context, unsigned op, CUresult result)
{
    if (ob_result_is_sticky(result))
        ob_core_dump_send(context);
    uint64_t detail = (ob_call_current() != NULL ? (uint64_t)ob_call_current()->thread << 32 : 0) | op;
    ob_outbox_send((ob_notice){.type = OB_NOTICE_FAILURE, .code = result, .subject = context, .detail = detail}, NULL);
    if (ob_result_is_sticky(result) && context != 0)
        ob_progress_abandon(context, result);
}

static void look_for_fault(ob_handle context)
{
    if (pthread_rwlock_trywrlock(&contexts_changing) != 0)
        return;
    void *real;
    if (ob_handles_import(OB_HANDLE_CUcontext, context, &real) && ob_driver.cuCtxSetCurrent(real) == CUDA_SUCCESS) {
        /* This thread's own stream is never captured or destroyed under it, and a fault shows on every stream. */
        CUresult result = ob_driver.cuStreamQuery(CU_STREAM_PER_THREAD);
        if (ob_result_is_sticky(result))
            ob_fault_report(context, OB_OP_cuStreamQuery, result);
        ob_driver.cuCtxSetCurrent(NULL);
    }
    pthread_rwlock_unlock(&contexts_changing);
}

static void *poll_for_faults(void *unused)
{
    (void)unused;
    for (;;) {
        ob_handle contexts[OB_MAX_DEVICES];
        size_t count = ob_progress_wait_for_marks(contexts, OB_COUNT(contexts));
        usleep(POLL_MICROSECONDS);
        ob_driver_relax_mode();
        for (size_t i = 0; i < count; i++)
            look_for_fault(contexts[i]);
    }
    return NULL;
}

bool ob_fault_start(void)
{
    return ob_thread_start("ob-faults", poll_for_faults, NULL);
}

void ob_fault_pause(void)
{
    pthread_rwlock_rdlock(&contexts_changing);
}

void ob_fault_resume(void)
{
    pthread_rwlock_unlock(&contexts_changing);
}
