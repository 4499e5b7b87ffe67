/* What can be asked about a stream. */
#include "client/kernel/launch.h"
#include "client/model/context.h"
#include "client/model/memo.h"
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

static uint64_t attribute_changes; /* of all streams */

CUresult ob_cuStreamGetAttribute(ob_thread *thread, CUstream hStream, CUstreamAttrID attr, CUstreamAttrValue *value)
{
    ob_stream *stream;
    CUstreamAttrValue answer;
    memset(&answer, 0, sizeof answer);
    CUresult result = find(thread, hStream, value, &stream);
    if (result == CUDA_SUCCESS)
        result = ob_recall_cuStreamGetAttribute(thread, attribute_changes, stream->handle, attr, &answer);
    if (result == CUDA_SUCCESS)
        memcpy(value, &answer, ob_launch_attribute_size(attr));
    return result;
}

/* Zero for a stream of another context than the current one. */
static uint64_t name_in(const ob_thread *thread, const ob_stream *stream)
{
    return stream->context == thread->context ? ob_memo_name(thread, thread->entry) : 0;
}

CUresult ob_cuStreamSetAttribute(ob_thread *thread, CUstream hStream, CUstreamAttrID attr,
                                 const CUstreamAttrValue *value)
{
    ob_stream *stream;
    CUresult result = find(thread, hStream, value, &stream);
    if (result != CUDA_SUCCESS)
        return result;
    uint64_t facts[] = {attr, stream->handle == CU_STREAM_LEGACY};
    uint64_t like =
        ob_memo_add(ob_memo_add(name_in(thread, stream), facts, sizeof facts), value, ob_launch_attribute_size(attr));
    result = ob_submit_cuStreamSetAttribute(thread, ob_memo_how(thread, like), stream->handle, attr, value);
    attribute_changes++;
    if (result == CUDA_SUCCESS && attr == CU_STREAM_ATTRIBUTE_PRIORITY)
        ob_stream_note_priority(stream, value->priority);
    return ob_memo_note(thread, like, result);
}

CUresult ob_cuStreamCopyAttributes(ob_thread *thread, CUstream dst, CUstream src)
{
    ob_stream *to, *from;
    bool are_known =
        ob_stream_find(thread, dst, &to) == CUDA_SUCCESS && ob_stream_find(thread, src, &from) == CUDA_SUCCESS;
    thread->target = NULL;
    uint64_t like = 0;
    if (are_known && to->context == from->context) {
        bool facts[] = {to->handle == CU_STREAM_LEGACY, from->handle == CU_STREAM_LEGACY, to == from};
        like = ob_memo_add(name_in(thread, to), facts, sizeof facts);
    }
    CUresult result = ob_submit_cuStreamCopyAttributes(thread, ob_memo_how(thread, like), dst, src);
    attribute_changes++;
    if (result == CUDA_SUCCESS && are_known)
        to->priority = from->priority;
    return ob_memo_note(thread, like, result);
}
