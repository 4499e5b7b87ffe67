/* What can be asked about a stream. */
#include "client/model/context.h"
#include "generated/client_calls.h"

static CUresult find(ob_thread *thread, CUstream handle, const void *out, ob_stream **stream)
{
    CUresult result = ob_stream_find(thread, handle, stream);
    return result == CUDA_SUCCESS && out == NULL ? CUDA_ERROR_INVALID_VALUE : result;
}

CUresult ob_cuStreamGetPriority(ob_thread *thread, CUstream hStream, int *priority)
{
    ob_stream *stream;
    CUresult result = find(thread, hStream, priority, &stream);
    if (result == CUDA_SUCCESS)
        *priority = stream->priority;
    return result;
}

CUresult ob_cuStreamGetFlags(ob_thread *thread, CUstream hStream, unsigned int *flags)
{
    ob_stream *stream;
    CUresult result = find(thread, hStream, flags, &stream);
    if (result == CUDA_SUCCESS)
        *flags = stream->flags;
    return result;
}

CUresult ob_cuStreamGetDevice(ob_thread *thread, CUstream hStream, CUdevice *device)
{
    ob_stream *stream;
    CUresult result = find(thread, hStream, device, &stream);
    if (result == CUDA_SUCCESS)
        *device = stream->context->facts.device;
    return result;
}

CUresult ob_cuStreamGetCtx(ob_thread *thread, CUstream hStream, CUcontext *pctx)
{
    ob_stream *stream;
    CUresult result = find(thread, hStream, pctx, &stream);
    if (result == CUDA_SUCCESS)
        *pctx = ob_pointer_to(stream->context->node.id);
    return result;
}

CUresult ob_cuStreamGetCtx_v2(ob_thread *thread, CUstream hStream, CUcontext *pCtx, CUgreenCtx *pGreenCtx)
{
    ob_stream *stream;
    CUresult result = ob_stream_find(thread, hStream, &stream);
    if (result == CUDA_SUCCESS && pCtx != NULL)
        *pCtx = ob_pointer_to(ob_context_root(stream->context)->node.id);
    if (result == CUDA_SUCCESS && pGreenCtx != NULL)
        *pGreenCtx = stream->context->green;
    return result;
}

CUresult ob_cuStreamGetId(ob_thread *thread, CUstream hStream, unsigned long long *streamId)
{
    ob_stream *stream;
    CUresult result = find(thread, hStream, streamId, &stream);
    return result == CUDA_SUCCESS ? ob_recall_cuStreamGetId(thread, 0, stream->handle, streamId) : result;
}

CUresult ob_cuStreamSetAttribute(ob_thread *thread, CUstream hStream, CUstreamAttrID attr,
                                 const CUstreamAttrValue *value)
{
    ob_stream *stream;
    CUresult result = find(thread, hStream, value, &stream);
    if (result == CUDA_SUCCESS)
        result = ob_call_cuStreamSetAttribute(thread, stream->handle, attr, value);
    if (result == CUDA_SUCCESS && attr == CU_STREAM_ATTRIBUTE_PRIORITY)
        ob_stream_note_priority(stream, value->priority);
    return result;
}

CUresult ob_cuStreamCopyAttributes(ob_thread *thread, CUstream dst, CUstream src)
{
    ob_stream *to, *from;
    CUresult result = ob_call_cuStreamCopyAttributes(thread, dst, src);
    if (result == CUDA_SUCCESS && ob_stream_find(thread, dst, &to) == CUDA_SUCCESS &&
        ob_stream_find(thread, src, &from) == CUDA_SUCCESS)
        to->priority = from->priority;
    return result;
}
