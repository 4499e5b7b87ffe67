/* Green contexts, and events that stand for a whole context. A green context has streams of its own; all else that is
 * made in it is its primary context's, and outlives it. */
#include "client/model/device.h"
#include "client/model/event.h"
#include "client/session/records.h"
#include "generated/client_calls.h"

typedef struct green_record {
    ob_node node;
    ob_context *context;
} green_record;

static CUresult find(CUgreenCtx handle, ob_context **context)
{
    const green_record *green = ob_record_find(OB_HANDLE_CUgreenCtx, handle);
    if (green == NULL)
        return handle == NULL ? CUDA_ERROR_INVALID_VALUE : CUDA_ERROR_INVALID_CONTEXT;
    *context = green->context;
    return green->context->active ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

static CUresult create(ob_thread *thread, ob_context *primary, CUdevResourceDesc resources, unsigned flags,
                       CUgreenCtx *created)
{
    ob_handle handle = ob_session_pick_handle(thread->session);
    ob_context *context = ob_context_new(thread->session);
    green_record *green = ob_record_ensure(OB_HANDLE_CUgreenCtx, handle, sizeof *green, NULL, NULL);
    ob_context_facts facts = primary->facts;
    CUresult result = CUDA_ERROR_OUT_OF_MEMORY;
    if (context != NULL && green != NULL) {
        green->context = context;
        result = ob_call_obGreenCreate(thread, handle, context->node.id, primary->node.id, resources, facts.device,
                                       flags, &facts.id);
    }
    if (result != CUDA_SUCCESS) {
        ob_record_remove(OB_HANDLE_CUgreenCtx, ob_pointer_to(handle));
        return result;
    }
    facts.id = ob_id_from_wire(context->session, facts.id);
    context->parent = primary;
    *created = context->green = ob_pointer_to(handle);
    ob_context_activate(context, &facts);
    return CUDA_SUCCESS;
}

CUresult ob_cuGreenCtxCreate(ob_thread *thread, CUgreenCtx *phCtx, CUdevResourceDesc desc, CUdevice dev,
                             unsigned int flags)
{
    CUcontext retained;
    CUresult result = phCtx != NULL ? ob_cuDevicePrimaryCtxRetain(thread, &retained, dev) : CUDA_ERROR_INVALID_VALUE;
    if (result == CUDA_SUCCESS &&
        (result = create(thread, ob_devices[dev].primary, desc, flags, phCtx)) != CUDA_SUCCESS)
        ob_cuDevicePrimaryCtxRelease_v2(thread, dev);
    return result;
}

static ob_node *next_stream(ob_node *node)
{
    while (node != NULL && node->kind != OB_HANDLE_CUstream)
        node = node->next;
    return node;
}

CUresult ob_cuGreenCtxDestroy(ob_thread *thread, CUgreenCtx hCtx)
{
    ob_context *context;
    CUresult result = find(hCtx, &context);
    if (result != CUDA_SUCCESS && result != CUDA_ERROR_CONTEXT_IS_DESTROYED) /* a reset of the device ends it too */
        return result;
    ob_record_remove(OB_HANDLE_CUgreenCtx, hCtx);
    if (result == CUDA_SUCCESS) {
        ob_context_synchronize(thread, context);
        for (ob_node *stream; (stream = next_stream(context->node.first_owned)) != NULL;) {
            CUstream handle = ob_pointer_to(stream->id);
            if (ob_cuStreamDestroy_v2(thread, handle) != CUDA_SUCCESS)
                ob_record_remove(OB_HANDLE_CUstream, handle);
        }
        ob_context_retire(context);
        thread->target = context->parent;
        result = ob_call_obGreenDestroy(thread, ob_handle_of(hCtx));
    }
    ob_cuDevicePrimaryCtxRelease_v2(thread, context->facts.device);
    return result;
}

CUresult ob_cuCtxFromGreenCtx(ob_thread *thread, CUcontext *pContext, CUgreenCtx hCtx)
{
    (void)thread;
    ob_context *context;
    CUresult result = pContext != NULL ? find(hCtx, &context) : CUDA_ERROR_INVALID_VALUE;
    if (result == CUDA_SUCCESS)
        *pContext = ob_pointer_to(context->node.id);
    return result;
}

CUresult ob_cuGreenCtxStreamCreate(ob_thread *thread, CUstream *phStream, CUgreenCtx greenCtx, unsigned int flags,
                                   int priority)
{
    ob_context *context;
    CUresult result = flags == CU_STREAM_NON_BLOCKING ? find(greenCtx, &context) : CUDA_ERROR_INVALID_VALUE;
    if (result != CUDA_SUCCESS)
        return result;
    ob_context *current = thread->context;
    thread->context = context;
    result = ob_cuStreamCreateWithPriority(thread, phStream, flags, priority);
    thread->context = current;
    return result;
}

CUresult ob_cuStreamGetGreenCtx(ob_thread *thread, CUstream hStream, CUgreenCtx *phCtx)
{
    return phCtx != NULL ? ob_cuStreamGetCtx_v2(thread, hStream, NULL, phCtx) : CUDA_ERROR_INVALID_VALUE;
}

static CUresult note_record(CUevent handle, CUresult result)
{
    ob_event *event = ob_record_find(OB_HANDLE_CUevent, handle);
    if (result == CUDA_SUCCESS && event != NULL) {
        ob_event_note_foreign_record(handle, false);
        event->capture = 0;
    }
    return result;
}

CUresult ob_cuCtxRecordEvent(ob_thread *thread, CUcontext hCtx, CUevent hEvent)
{
    ob_event_expect_foreign_record(hEvent);
    return note_record(hEvent, ob_call_cuCtxRecordEvent(thread, hCtx, hEvent));
}

CUresult ob_cuGreenCtxRecordEvent(ob_thread *thread, CUgreenCtx hCtx, CUevent hEvent)
{
    ob_event_expect_foreign_record(hEvent);
    return note_record(hEvent, ob_call_cuGreenCtxRecordEvent(thread, hCtx, hEvent));
}

/* The wait counts as work in every stream, those still to be made included, so that none is taken to be idle. */
static void note_wait(const ob_context *waiting)
{
    for (ob_context *context = ob_context_newest(); context != NULL; context = context->older) {
        if (!context->active || (context != waiting && context->parent != waiting))
            continue;
        for (ob_node *node = next_stream(context->node.first_owned); node != NULL; node = next_stream(node->next))
            ob_stream_note_work((ob_stream *)node, 0, CUDA_SUCCESS);
        ob_stream_note_work(&context->legacy, 0, CUDA_SUCCESS);
        context->last_wait = context->last_work;
    }
}

CUresult ob_cuCtxWaitEvent(ob_thread *thread, CUcontext hCtx, CUevent hEvent)
{
    ob_context *context;
    CUresult result = ob_call_cuCtxWaitEvent(thread, hCtx, hEvent);
    if (result == CUDA_SUCCESS && ob_context_resolve(thread, hCtx, &context) == CUDA_SUCCESS)
        note_wait(context);
    return result;
}

CUresult ob_cuGreenCtxWaitEvent(ob_thread *thread, CUgreenCtx hCtx, CUevent hEvent)
{
    ob_context *context;
    CUresult result = ob_call_cuGreenCtxWaitEvent(thread, hCtx, hEvent);
    if (result == CUDA_SUCCESS && find(hCtx, &context) == CUDA_SUCCESS)
        note_wait(context);
    return result;
}
