/* Making and destroying contexts. */
#include "client/memory/host_memory.h"
#include "client/memory/mirror.h"
#include "client/memory/shelf.h"
#include "client/model/device.h"
#include "client/model/posting.h"
#include "client/process/core_dump.h"
#include "client/session/entry.h"
#include "generated/client_calls.h"

/* Whether a wait in the driver has followed each stream's work, and so has brought what its kernels printed. */
static bool is_each_stream_synced(const ob_context *context)
{
    for (const ob_context *other = ob_context_newest(); other != NULL; other = other->older)
        if (other->parent == context)
            return false;
    for (const ob_node *node = context->node.first_owned; node != NULL; node = node->next)
        if (node->kind == OB_HANDLE_CUstream && !ob_stream_is_synced((const ob_stream *)node))
            return false;
    return context->legacy.last_work <= ob_max(context->legacy.synced, context->synced) &&
           context->last_unsynced_work <= context->synced;
}

/* Copies still in flight must land before the memory that they are bound for goes with the context. Returns how to
 * have the worker end it. */
static ob_how finish_and_deactivate(ob_thread *thread, ob_context *context)
{
    if (!context->active)
        return OB_WAIT;
    if (is_each_stream_synced(context) && ob_may_destroy_ahead(thread, context))
        context->synced = context->last_work;
    bool is_finished = ob_context_synchronize(thread, context) == CUDA_SUCCESS;
    ob_commands_flush(thread);
    ob_mirror_close_owned(thread, &context->node);
    ob_shelf_clear(thread, context);
    bool sure = is_finished && ob_may_destroy_ahead(thread, context) && !ob_model_of(thread)->shares_memory &&
                thread->failures[thread->session->number] == 0;
    ob_context_deactivate(context);
    return ob_post_if(sure);
}

/* `facts` are as the worker gave them. A context without affinities has the whole of its device. */
static void activate(ob_thread *thread, ob_context *context, ob_context_facts facts, CUdevice device, bool is_whole)
{
    if (context->active)
        return;
    facts.device = device;
    facts.id = ob_id_from_wire(context->session, facts.id);
    ob_context_activate(context, &facts);
    if (is_whole) {
        context->history = ob_hash(facts.flags, &ob_devices[device].on_wire, sizeof device);
        ob_device_note_free(device, facts.free_memory);
    }
    ob_host_memory_welcome(thread);
}

/* ---- Primary contexts ----
 * Each library retains one again, which the worker need not hear of: those are the device's `local_retains`. Its mutex
 * `counting` is held while the worker's count changes, so that no thread retains a context that another is halfway
 * through ending. It is recursive, because a library's destructor runs within a release. */

static ob_context *primary_of(CUdevice device)
{
    return ob_device_exists(device) ? ob_devices[device].primary : NULL;
}

static bool retain_locally(const ob_context *primary, CUdevice device)
{
    bool is_held = primary->active && primary->fault == CUDA_SUCCESS && ob_devices[device].retains > 0;
    ob_devices[device].local_retains += is_held;
    return is_held;
}

static CUresult retain_on_worker(ob_thread *thread, ob_context *primary, CUdevice device)
{
    ob_context_facts facts;
    CUresult result = ob_call_obPrimaryRetain(thread, device, primary->node.id, &facts);
    if (result != CUDA_SUCCESS)
        return result;
    ob_devices[device].starts_and_ends += !primary->active;
    ob_devices[device].retains++;
    activate(thread, primary, facts, device, true);
    return CUDA_SUCCESS;
}

CUresult ob_cuDevicePrimaryCtxRetain(ob_thread *thread, CUcontext *pctx, CUdevice dev)
{
    ob_context *primary = primary_of(dev);
    if (pctx == NULL || primary == NULL)
        return pctx == NULL ? CUDA_ERROR_INVALID_VALUE : CUDA_ERROR_INVALID_DEVICE;
    ob_lock_also(&ob_devices[dev].counting);
    CUresult result = retain_locally(primary, dev) ? CUDA_SUCCESS : retain_on_worker(thread, primary, dev);
    pthread_mutex_unlock(&ob_devices[dev].counting);
    if (result == CUDA_SUCCESS)
        *pctx = ob_pointer_to(primary->node.id);
    return result;
}

static CUresult release_on_worker(ob_thread *thread, ob_context *primary, CUdevice device, bool reset)
{
    bool ends = reset || ob_devices[device].retains == 1;
    if (!reset && ob_devices[device].retains > 0)
        ob_devices[device].retains--;
    ob_how how = ends ? finish_and_deactivate(thread, primary) : OB_WAIT;
    CUresult result = ob_submit_obPrimaryRelease(thread, how, device, primary->node.id, reset);
    ob_devices[device].starts_and_ends += ends;
    return result == CUDA_ERROR_CONTEXT_IS_DESTROYED ? CUDA_ERROR_INVALID_CONTEXT : result;
}

static CUresult let_go_of_primary(ob_thread *thread, CUdevice device, bool reset)
{
    ob_context *primary = primary_of(device);
    if (primary == NULL)
        return CUDA_ERROR_INVALID_DEVICE;
    CUresult result = CUDA_SUCCESS;
    ob_lock_also(&ob_devices[device].counting);
    if (!reset && ob_devices[device].local_retains > 0)
        ob_devices[device].local_retains--;
    else
        result = release_on_worker(thread, primary, device, reset);
    pthread_mutex_unlock(&ob_devices[device].counting);
    return result;
}

CUresult ob_cuDevicePrimaryCtxRelease_v2(ob_thread *thread, CUdevice dev)
{
    return let_go_of_primary(thread, dev, false);
}

CUresult ob_cuDevicePrimaryCtxReset_v2(ob_thread *thread, CUdevice dev)
{
    return let_go_of_primary(thread, dev, true);
}

static CUresult note_primary_flags(CUdevice device, unsigned flags, CUresult result)
{
    if (result == CUDA_SUCCESS)
        ob_context_note_setting(primary_of(device), OB_OP_cuCtxSetFlags, 0, flags);
    return result;
}

CUresult ob_cuDevicePrimaryCtxSetFlags(ob_thread *thread, CUdevice dev, unsigned int flags)
{
    if (!ob_core_dump_admits(flags))
        return CUDA_ERROR_NOT_SUPPORTED;
    return note_primary_flags(dev, flags, ob_call_cuDevicePrimaryCtxSetFlags(thread, dev, flags));
}

CUresult ob_cuDevicePrimaryCtxSetFlags_v2(ob_thread *thread, CUdevice dev, unsigned int flags)
{
    if (!ob_core_dump_admits(flags))
        return CUDA_ERROR_NOT_SUPPORTED;
    return note_primary_flags(dev, flags, ob_call_cuDevicePrimaryCtxSetFlags_v2(thread, dev, flags));
}

CUresult ob_cuDevicePrimaryCtxGetState(ob_thread *thread, CUdevice dev, unsigned int *flags, int *active)
{
    const ob_context *primary = primary_of(dev);
    if (flags == NULL || active == NULL || primary == NULL)
        return ob_call_cuDevicePrimaryCtxGetState(thread, dev, flags, active);
    ob_device *device = &ob_devices[dev];
    uint64_t now = 1 + device->starts_and_ends + primary->settings;
    if (device->state_as_of != now) {
        CUresult result =
            ob_call_cuDevicePrimaryCtxGetState(thread, dev, &device->state_flags, &device->state_is_active);
        if (result != CUDA_SUCCESS)
            return result;
        device->state_as_of = now;
    }
    *flags = device->state_flags;
    *active = device->state_is_active;
    return CUDA_SUCCESS;
}

CUresult ob_cuCtxCreate_v3(ob_thread *thread, CUcontext *pctx, CUexecAffinityParam *paramsArray, int numParams,
                           unsigned int flags, CUdevice dev)
{
    if (pctx == NULL || !ob_device_exists(dev))
        return pctx == NULL ? CUDA_ERROR_INVALID_VALUE : CUDA_ERROR_INVALID_DEVICE;
    if (!ob_core_dump_admits(flags))
        return CUDA_ERROR_NOT_SUPPORTED;
    ob_context *context = ob_context_new(thread->session);
    if (context == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    ob_context_facts facts;
    CUresult result = ob_call_obContextCreate(thread, context->node.id, paramsArray, numParams, flags, dev, &facts);
    if (result != CUDA_SUCCESS)
        return result;
    context->users = 1;
    activate(thread, context, facts, dev, paramsArray == NULL);
    *pctx = ob_pointer_to(context->node.id);
    return ob_cuCtxPushCurrent_v2(thread, *pctx);
}

CUresult ob_cuCtxCreate_v4(ob_thread *thread, CUcontext *pctx, CUctxCreateParams *ctxCreateParams, unsigned int flags,
                           CUdevice dev)
{
    CUctxCreateParams given = ctxCreateParams != NULL ? *ctxCreateParams : (CUctxCreateParams){0};
    if (given.cigParams != NULL)
        return ob_unsupported("cuCtxCreate with a graphics context");
    return ob_cuCtxCreate_v3(thread, pctx, given.execAffinityParams, given.numExecAffinityParams, flags, dev);
}

CUresult ob_cuCtxDestroy_v2(ob_thread *thread, CUcontext ctx)
{
    ob_context *context;
    CUresult result = ctx != NULL ? ob_context_resolve(thread, ctx, &context) : CUDA_ERROR_INVALID_VALUE;
    if (result != CUDA_SUCCESS)
        return result;
    if (ob_context_root(context)->is_primary)
        return CUDA_ERROR_INVALID_CONTEXT;
    ob_how how = finish_and_deactivate(thread, context);
    if (thread->current == context)
        ob_cuCtxPopCurrent_v2(thread, NULL);
    return ob_submit_obContextDestroy(thread, how, context->node.id);
}

CUresult ob_cuCtxAttach(ob_thread *thread, CUcontext *pctx, unsigned int flags)
{
    ob_context *context;
    CUresult result =
        pctx != NULL && flags == 0 ? ob_context_resolve(thread, NULL, &context) : CUDA_ERROR_INVALID_VALUE;
    if (result != CUDA_SUCCESS)
        return result;
    context->users++;
    *pctx = ob_pointer_to(context->node.id);
    return CUDA_SUCCESS;
}

CUresult ob_cuCtxDetach(ob_thread *thread, CUcontext ctx)
{
    ob_context *context;
    CUresult result = ob_context_resolve(thread, ctx, &context);
    if (result != CUDA_SUCCESS || ctx == NULL || context != thread->current)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_INVALID_CONTEXT;
    return ob_context_root(context)->is_primary || --context->users > 0 ? CUDA_SUCCESS
                                                                        : ob_cuCtxDestroy_v2(thread, ctx);
}
