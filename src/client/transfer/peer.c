/* Copies between contexts. */
#include "client/model/capture.h"
#include "client/transfer/copy.h"
#include "generated/client_calls.h"

typedef enum route { BY_DRIVER, SURE, BY_HOST } route;

/* Where host memory is involved the contexts mean nothing, and the worker may not have the bytes. */
static route route_of(const ob_thread *thread, CUdeviceptr address, CUcontext handle, size_t size)
{
    ob_place place;
    if (ob_place_find(thread, address, size, &place) != CUDA_SUCCESS)
        return BY_DRIVER;
    if (place.range != NULL ? ob_range_is_host(place.range) || place.range->kind == OB_RANGE_MANAGED
                            : place.kind == OB_PLACE_PAGEABLE)
        return BY_HOST;
    const ob_context *context = ob_context_with_handle(ob_handle_of(handle));
    bool usable = context != NULL && context->active && context->fault == CUDA_SUCCESS;
    return usable && place.sure && place.range->device == context->facts.device ? SURE : BY_DRIVER;
}

CUresult ob_cuMemcpyPeerAsync(ob_thread *thread, CUdeviceptr dstDevice, CUcontext dstContext, CUdeviceptr srcDevice,
                              CUcontext srcContext, size_t ByteCount, CUstream hStream)
{
    ob_stream *stream;
    CUresult result = ob_stream_resolve(thread, hStream, &stream);
    if (result != CUDA_SUCCESS)
        return result;
    route to = route_of(thread, dstDevice, dstContext, ByteCount),
          from = route_of(thread, srcDevice, srcContext, ByteCount);
    if (to == BY_HOST || from == BY_HOST)
        return ob_copy(thread, dstDevice, srcDevice, ByteCount, hStream, false, OB_ANY_ENDS);
    ob_how how = ob_stream_how(stream, to == SURE && from == SURE && !ob_capture_includes(stream));
    result = ob_submit_cuMemcpyPeerAsync(thread, how, dstDevice, dstContext, srcDevice, srcContext, ByteCount,
                                         stream->handle);
    return ob_stream_note_work(stream, 0, result);
}

static void note_legacy_work(ob_context *context)
{
    if (context != NULL && context->active)
        ob_stream_note_work(&context->legacy, 0, CUDA_SUCCESS);
}

/* The driver orders this copy in all three contexts. */
CUresult ob_cuMemcpyPeer(ob_thread *thread, CUdeviceptr dstDevice, CUcontext dstContext, CUdeviceptr srcDevice,
                         CUcontext srcContext, size_t ByteCount)
{
    if (route_of(thread, dstDevice, dstContext, ByteCount) == BY_HOST ||
        route_of(thread, srcDevice, srcContext, ByteCount) == BY_HOST)
        return ob_copy(thread, dstDevice, srcDevice, ByteCount, NULL, true, OB_ANY_ENDS);
    CUresult result = ob_call_cuMemcpyPeer(thread, dstDevice, dstContext, srcDevice, srcContext, ByteCount);
    if (result != CUDA_SUCCESS)
        return result;
    note_legacy_work(thread->context);
    note_legacy_work(ob_context_with_handle(ob_handle_of(dstContext)));
    note_legacy_work(ob_context_with_handle(ob_handle_of(srcContext)));
    /* It ran in the legacy stream, which a wait for the thread's own stream would not cover. */
    if (thread->per_thread_default && thread->context != NULL)
        return ob_stream_synchronize(thread, &thread->context->legacy);
    return CUDA_SUCCESS;
}
