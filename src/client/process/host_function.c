/* The calls that queue the program's host functions and stream callbacks. */
#include "client/model/host_function.h"

#include "client/graph/graph_nodes.h"
#include "client/model/capture.h"
#include "generated/client_calls.h"

static CUresult enqueue(ob_thread *thread, CUstream handle, ob_host_call call)
{
    ob_stream *stream;
    CUresult result = ob_stream_resolve_unheld(thread, handle, &stream);
    if (result != CUDA_SUCCESS || (call.function == NULL && call.callback == NULL))
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_INVALID_VALUE;
    if (ob_capture_includes(stream) && call.callback == NULL)
        return ob_graph_capture_host_function(thread, stream, call.function, call.data);
    return ob_host_function_queue(thread, stream, call);
}

CUresult ob_cuLaunchHostFunc(ob_thread *thread, CUstream hStream, CUhostFn fn, void *userData)
{
    return enqueue(thread, hStream, (ob_host_call){.function = fn, .data = userData});
}

CUresult ob_cuStreamAddCallback(ob_thread *thread, CUstream hStream, CUstreamCallback callback, void *userData,
                                unsigned int flags)
{
    if (flags != 0)
        return CUDA_ERROR_INVALID_VALUE;
    return enqueue(thread, hStream, (ob_host_call){.callback = callback, .data = userData, .stream = hStream});
}
