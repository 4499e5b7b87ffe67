#include "client/several/order.h"

#include "client/session/entry.h"
#include "client/several/flags.h"
#include "client/several/side_streams.h"
#include "client/several/watch.h"

CUresult ob_queue_of(CUstream stream, ob_queue *queue)
{
    CUstreamCaptureStatus status;
    *queue = (ob_queue){.stream = stream};
    CUresult result = cuStreamIsCapturing(stream, &status);
    if (result == CUDA_SUCCESS && status != CU_STREAM_CAPTURE_STATUS_NONE)
        return ob_unsupported_between_servers("capturing a copy, a wait or other work");
    return result == CUDA_SUCCESS ? cuStreamGetCtx(stream, &queue->context) : result;
}

static CUresult record_new(CUstream stream, CUevent *event)
{
    CUresult result = cuEventCreate(event, CU_EVENT_DISABLE_TIMING);
    if (result == CUDA_SUCCESS && (result = cuEventRecord(*event, stream)) != CUDA_SUCCESS)
        cuEventDestroy_v2(*event);
    return result;
}

CUresult ob_queue_mark(ob_queue queue, CUevent *event)
{
    return OB_IN_QUEUE(queue, record_new(queue.stream, event));
}

static CUresult order_on_one_server(ob_queue later, ob_queue earlier)
{
    CUevent event;
    if (later.context == earlier.context && later.stream == earlier.stream)
        return CUDA_SUCCESS;
    CUresult result = ob_queue_mark(earlier, &event);
    if (result != CUDA_SUCCESS)
        return result;
    result = OB_IN_QUEUE(later, cuStreamWaitEvent(later.stream, event, 0));
    cuEventDestroy_v2(event);
    return result;
}

CUresult ob_queue_order(ob_queue later, ob_queue earlier)
{
    if (ob_session_of(later.context) == ob_session_of(earlier.context))
        return order_on_one_server(later, earlier);
    ob_flag *flag;
    CUresult result = OB_IN_QUEUE(later, ob_flag_take(&flag));
    if (result != CUDA_SUCCESS)
        return result;
    ob_flag_terms terms = ob_flag_terms_of(flag); /* now, since it is free for others once it is raised */
    if ((result = ob_watch(earlier, ob_flag_raise, flag)) != CUDA_SUCCESS)
        return result;
    return OB_IN_QUEUE(later,
                       cuStreamWaitValue32_v2(later.stream, terms.address, terms.value, CU_STREAM_WAIT_VALUE_GEQ));
}

CUresult ob_detour_begin_on(ob_detour *detour, ob_queue main, ob_session *session, CUdeviceptr address)
{
    detour->main = main;
    CUresult result = ob_side_stream_take(main, session, address, &detour->side);
    if (result == CUDA_SUCCESS && (result = ob_queue_order(detour->side, main)) != CUDA_SUCCESS)
        ob_side_stream_return(detour->main, detour->side);
    return result;
}

CUresult ob_detour_begin(ob_detour *detour, CUstream stream, CUdeviceptr address)
{
    ob_queue main;
    *detour = (ob_detour){0};
    CUresult result = ob_queue_of(stream, &main);
    return result == CUDA_SUCCESS ? ob_detour_begin_on(detour, main, ob_window_holder(address), address) : result;
}

CUresult ob_detour_end(const ob_detour *detour, CUresult result)
{
    if (result == CUDA_SUCCESS)
        result = ob_queue_order(detour->main, detour->side);
    ob_side_stream_return(detour->main, detour->side);
    return result;
}

/* The program may record its event again or destroy it, so a stream of our own keeps the point that it stands for. */
CUresult ob_wait_across(CUstream stream, CUevent event, unsigned flags)
{
    if (flags != CU_EVENT_WAIT_DEFAULT)
        return ob_unsupported_between_servers("cuStreamWaitEvent with flags");
    ob_queue waiting, keeper;
    CUresult result = ob_queue_of(stream, &waiting);
    if (result != CUDA_SUCCESS || (result = ob_watch_peek(event)) != CUDA_ERROR_NOT_READY)
        return result == CUDA_ERROR_CAPTURED_EVENT ? ob_unsupported_between_servers("waiting for a captured event")
                                                   : result;
    if ((result = ob_side_stream_take(waiting, ob_session_of(event), 0, &keeper)) != CUDA_SUCCESS)
        return result;
    if ((result = cuStreamWaitEvent(keeper.stream, event, 0)) == CUDA_SUCCESS)
        result = ob_queue_order(waiting, keeper);
    ob_side_stream_return(waiting, keeper);
    return result;
}
