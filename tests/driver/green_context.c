/* Green contexts, and events that stand for a whole context. A green context is a view of the primary one that tags its
 * streams: it shares the legacy stream, and a wait for it or by it covers them both. */
#include "stream.h"

enum { GROUP = 8 }; /* multiprocessors come in multiples of this, as on an H100 */

struct CUdevResourceDesc_st {
    td_object object;
    unsigned multiprocessors;
};

static const td_kind description_kind = {free};

static CUresult describe(unsigned multiprocessors, CUdevResource *resource, CUdevResourceType type)
{
    TD_VALID(resource != NULL);
    TD_REQUIRE(type == CU_DEV_RESOURCE_TYPE_SM, CUDA_ERROR_INVALID_RESOURCE_TYPE);
    memset(resource, 0, sizeof *resource);
    resource->type = type;
    resource->sm = (CUdevSmResource){multiprocessors, GROUP, GROUP};
    return CUDA_SUCCESS;
}

static unsigned all_of(const td_device *device)
{
    return (unsigned)td_device_attribute(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
}

CUresult cuDeviceGetDevResource(CUdevice ordinal, CUdevResource *resource, CUdevResourceType type)
{
    TD_ENTER_DEVICE(device, ordinal);
    return describe(all_of(device), resource, type);
}

CUresult cuCtxGetDevResource(CUcontext context, CUdevResource *resource, CUdevResourceType type)
{
    TD_ENTER();
    CUcontext green = td_context_green(context);
    TD_TRY(td_context_resolve(&context));
    return describe(green != NULL ? green->multiprocessors : all_of(context->device), resource, type);
}

CUresult cuGreenCtxGetDevResource(CUgreenCtx green, CUdevResource *resource, CUdevResourceType type)
{
    return cuCtxGetDevResource((CUcontext)green, resource, type);
}

CUresult cuDevSmResourceSplitByCount(CUdevResource *groups, unsigned *count, const CUdevResource *input,
                                     CUdevResource *remaining, unsigned flags, unsigned least)
{
    TD_VALID(count != NULL && input != NULL && flags == 0 && least <= input->sm.smCount);
    unsigned each = (unsigned)ob_align_up(ob_max(least, 1), GROUP), most = input->sm.smCount / each;
    *count = groups != NULL && *count < most ? *count : most;
    for (unsigned i = 0; groups != NULL && i < *count; i++)
        TD_TRY(describe(each, &groups[i], input->type));
    return remaining != NULL ? describe(input->sm.smCount - *count * each, remaining, input->type) : CUDA_SUCCESS;
}

CUresult cuDevResourceGenerateDesc(CUdevResourceDesc *description, CUdevResource *resources, unsigned count)
{
    TD_ENTER();
    TD_VALID(description != NULL && resources != NULL && count > 0);
    *description = td_object_create(&description_kind, sizeof **description, NULL);
    for (unsigned i = 0; i < count; i++)
        (*description)->multiprocessors += resources[i].sm.smCount;
    return CUDA_SUCCESS;
}

CUresult cuGreenCtxCreate(CUgreenCtx *created, CUdevResourceDesc description, CUdevice ordinal, unsigned flags)
{
    TD_VALID(created != NULL && description != NULL && flags == CU_GREEN_CTX_DEFAULT_STREAM);
    CUcontext primary;
    TD_TRY(cuDevicePrimaryCtxRetain(&primary, ordinal));
    TD_LOCKED();
    CUcontext green = td_context_create(primary->device);
    green->parent = primary;
    green->id = td_next_id();
    green->multiprocessors = description->multiprocessors;
    green->active = true;
    *created = (CUgreenCtx)green;
    return CUDA_SUCCESS;
}

CUresult cuCtxFromGreenCtx(CUcontext *context, CUgreenCtx green)
{
    TD_ENTER();
    TD_VALID(context != NULL);
    *context = td_context_green((CUcontext)green);
    TD_REQUIRE(*context != NULL, CUDA_ERROR_INVALID_CONTEXT);
    return (*context)->active ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

CUresult cuGreenCtxDestroy(CUgreenCtx green)
{
    CUcontext context;
    TD_TRY(cuCtxFromGreenCtx(&context, green));
    td_lock();
    context->active = false;
    td_unlock();
    return cuDevicePrimaryCtxRelease_v2(context->device->ordinal);
}

CUresult cuGreenCtxGetId(CUgreenCtx green, unsigned long long *id)
{
    CUcontext context;
    TD_VALID(id != NULL);
    TD_TRY(cuCtxFromGreenCtx(&context, green));
    *id = context->id;
    return CUDA_SUCCESS;
}

CUresult cuGreenCtxStreamCreate(CUstream *stream, CUgreenCtx green, unsigned flags, int priority)
{
    TD_VALID(flags == CU_STREAM_NON_BLOCKING);
    TD_TRY(cuCtxPushCurrent_v2((CUcontext)green));
    CUresult result = cuStreamCreateWithPriority(stream, flags, priority);
    cuCtxPopCurrent_v2(NULL);
    return result;
}

CUresult cuStreamGetGreenCtx(CUstream stream, CUgreenCtx *green)
{
    return cuStreamGetCtx_v2(stream, NULL, green);
}

/* A hidden stream, behind all the context's work if `follows`. */
static CUresult open_stream(CUcontext context, bool follows, CUstream *stream)
{
    TD_ENTER();
    TD_TRY(td_context_resolve(&context));
    TD_TRY(td_capture_refuse_context(context));
    *stream = td_stream_create(context, CU_STREAM_NON_BLOCKING, 0);
    for (CUstream other = *stream; follows && (other = LIST_NEXT(other, in_context)) != NULL;)
        TD_TRY(
            td_stream_submit_after(*stream, td_work_create(CU_GRAPH_NODE_TYPE_EMPTY, NULL, 0), td_stream_end(other)));
    return CUDA_SUCCESS;
}

CUresult cuCtxRecordEvent(CUcontext context, CUevent event)
{
    CUstream stream;
    TD_TRY(open_stream(context, true, &stream));
    CUresult result = cuEventRecord(event, stream);
    cuStreamDestroy_v2(stream);
    return result;
}

CUresult cuCtxWaitEvent(CUcontext context, CUevent event)
{
    CUstream stream;
    TD_TRY(open_stream(context, false, &stream));
    CUresult result = cuStreamWaitEvent(stream, event, 0);
    TD_LOCKED();
    if (stream->submitted > 0)
        stream->context->barrier = stream;
    td_object_destroy(stream);
    return result;
}

CUresult cuGreenCtxRecordEvent(CUgreenCtx green, CUevent event)
{
    return cuCtxRecordEvent((CUcontext)green, event);
}

CUresult cuGreenCtxWaitEvent(CUgreenCtx green, CUevent event)
{
    return cuCtxWaitEvent((CUcontext)green, event);
}
