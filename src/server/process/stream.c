/* Streams and events. */
#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/core/handles.h"
#include "server/progress/event_times.h"
#include "server/progress/fault.h"
#include "server/progress/progress.h"

CUresult ob_serve_obStreamCreate(ob_handle handle, unsigned flags, int priority)
{
    if (!ob_handles_is_free(handle))
        return CUDA_ERROR_INVALID_HANDLE;
    CUstream stream;
    CUresult result = ob_driver.cuStreamCreateWithPriority(&stream, flags, priority);
    return result == CUDA_SUCCESS ? ob_handles_adopt(OB_HANDLE_CUstream, handle, stream, ob_call_current()->context)
                                  : result;
}

CUresult ob_serve_obStreamMark(CUstream stream, ob_ticket ticket)
{
    return ob_progress_mark_bare(stream, ticket);
}

CUresult ob_serve_obStreamPublish(CUstream stream, ob_ticket ticket)
{
    return ob_progress_hold(stream, ticket);
}

CUresult ob_serve_obSettle(CUstream stream, ob_ticket ticket)
{
    return ob_progress_refuse(ob_driver.cuStreamSynchronize(stream), ticket);
}

CUresult ob_serve_obSettleRelaxed(CUstream stream, CUevent event, ob_ticket ticket)
{
    CUresult result = event != NULL    ? ob_driver.cuEventSynchronize(event)
                      : stream != NULL ? ob_driver.cuStreamSynchronize(stream)
                                       : ob_driver.cuCtxSynchronize();
    ob_handle context = ob_call_current()->context;
    if (result == CUDA_SUCCESS) {
        ob_event_times_send(context);
        ob_progress_collect(true);
    } else { /* first, so that whoever waits for the ticket finds the error, and the core dump */
        ob_fault_report(context, OB_OP_obSettleRelaxed, result);
    }
    ob_progress_refuse(result, ticket);
    return CUDA_SUCCESS;
}

CUresult ob_serve_obEventCreate(ob_handle handle, unsigned flags)
{
    if (!ob_handles_is_free(handle))
        return CUDA_ERROR_INVALID_HANDLE;
    CUevent event;
    CUresult result = ob_driver.cuEventCreate(&event, flags);
    return result == CUDA_SUCCESS ? ob_handles_adopt(OB_HANDLE_CUevent, handle, event, ob_call_current()->context)
                                  : result;
}

CUresult ob_serve_obEventRecord(CUevent event, CUstream stream, unsigned flags, ob_ticket ticket)
{
    CUresult result = ticket != 0 ? ob_progress_mark_bare(stream, ticket) : CUDA_SUCCESS;
    return result == CUDA_SUCCESS ? ob_driver.cuEventRecordWithFlags(event, stream, flags) : result;
}

CUresult ob_serve_obEventRecordTimed(CUevent event, CUstream stream, ob_ticket ticket, ob_handle name, uint64_t serial)
{
    ob_serve_obEventForgetTime(event);
    CUresult result = ob_serve_obEventRecord(event, stream, 0, ticket);
    if (result == CUDA_SUCCESS)
        ob_event_times_follow(event, name, serial);
    return result;
}

CUresult ob_serve_obEventElapsedTime(float *milliseconds, CUevent start, CUevent end, int reached)
{
    CUresult result = ob_driver.cuEventElapsedTime(milliseconds, start, end);
    if (result != CUDA_ERROR_NOT_READY || !reached)
        return result;
    ob_driver.cuEventSynchronize(start);
    ob_driver.cuEventSynchronize(end);
    return ob_driver.cuEventElapsedTime(milliseconds, start, end);
}
