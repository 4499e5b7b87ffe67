/* Making and destroying contexts. */
#include "client/model/context.h"

#include <stdlib.h>

#include "client/kernel/host_function.h"
#include "client/memory/memory.h"
#include "client/memory/mirror.h"
#include "client/model/backlog.h"
#include "client/model/capture.h"
#include "client/model/context_storage.h"
#include "client/model/device.h"
#include "client/process/core_dump.h"
#include "client/session/entry.h"
#include "client/session/records.h"
#include "generated/client_calls.h"

static ob_context *primaries[OB_MAX_DEVICES];
static _Atomic(ob_context *) newest;
static uint64_t last_life;

/* Changes whenever the state of a primary context may have. */
static uint64_t primary_changes;

ob_context *ob_context_new(void)
{
    ob_context *context = calloc(1, sizeof *context);
    if (context == NULL)
        return NULL;
    context->node = (ob_node){.id = ob_session_pick_handle(), .kind = OB_HANDLE_CUcontext};
    context->legacy = (ob_stream){.context = context, .handle = CU_STREAM_LEGACY};
    context->older = newest;
    newest = context;
    return context;
}

CUresult ob_context_make_primaries(int device_count)
{
    for (CUdevice device = 0; device < device_count; device++) {
        if ((primaries[device] = ob_context_new()) == NULL)
            return CUDA_ERROR_OUT_OF_MEMORY;
        primaries[device]->is_primary = true;
        primaries[device]->facts.device = device;
    }
    return CUDA_SUCCESS;
}

ob_context *ob_context_primary(CUdevice device)
{
    return ob_device_exists(device) ? primaries[device] : NULL;
}

ob_context *ob_context_newest(void)
{
    return newest;
}

ob_context *ob_context_with_handle(ob_handle handle)
{
    ob_context *context = newest;
    while (context != NULL && context->node.id != handle)
        context = context->older;
    return context;
}

void ob_context_activate(ob_context *context, const ob_context_facts *facts)
{
    if (context->active)
        return;
    context->facts = *facts;
    context->life = ++last_life;
    context->history = 0;
    context->legacy.priority = 0;
    context->synced = context->last_work;
    context->fault = CUDA_SUCCESS;
    context->active = true;
}

void ob_context_retire(ob_context *context)
{
    ob_context_storage_destroy(context);
    context->active = false;
    context->life = 0;
}

void ob_context_deactivate(ob_context *context)
{
    for (ob_context *green = newest; green != NULL; green = green->older)
        if (green->parent == context)
            ob_context_deactivate(green);
    ob_context_storage_destroy(context);
    ob_registry_remove_owned(&ob_records, &context->node);
    context->active = false;
    context->life = 0;
}

void ob_context_note_fault(ob_context *context, CUresult fault)
{
    CUresult none = CUDA_SUCCESS;
    if (context != NULL && atomic_compare_exchange_strong(&context->fault, &none, fault))
        ob_mirror_explain_fault(fault);
    for (ob_context *other = newest; context != NULL && other != NULL; other = other->older)
        if (ob_context_root(other) == ob_context_root(context))
            atomic_compare_exchange_strong(&other->fault, &(CUresult){CUDA_SUCCESS}, fault);
}

/* Copies still in flight must land before the memory that they are bound for goes with the context. */
static void finish_and_deactivate(ob_thread *thread, ob_context *context)
{
    if (!context->active)
        return;
    ob_context_synchronize(thread, context);
    ob_commands_flush();
    ob_mirror_close_owned(thread, &context->node);
    ob_context_deactivate(context);
}

/* For a context that has the whole of its device. */
static void activate_whole(ob_context *context, const ob_context_facts *facts)
{
    if (context->active)
        return;
    ob_context_activate(context, facts);
    context->history = ob_hash(facts->flags, &facts->device, sizeof facts->device);
    ob_memory_note_free(facts->device, facts->free_memory);
}

/* Each library retains it again, which the worker need not hear of. */
static unsigned retains[OB_MAX_DEVICES], local_retains[OB_MAX_DEVICES];

/* Held while the worker's count changes, so that no thread retains a context that another is halfway through ending.
 * Recursive, because a library's destructor runs within a release. */
static pthread_mutex_t counting[OB_MAX_DEVICES] = {[0 ... OB_MAX_DEVICES - 1] = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP};

static bool retain_locally(const ob_context *primary, CUdevice device)
{
    bool is_held = primary->active && primary->fault == CUDA_SUCCESS && retains[device] > 0;
    local_retains[device] += is_held;
    return is_held;
}

static CUresult retain_on_worker(ob_thread *thread, ob_context *primary, CUdevice device)
{
    ob_context_facts facts;
    CUresult result = ob_call_obPrimaryRetain(thread, device, primary->node.id, &facts);
    if (result != CUDA_SUCCESS)
        return result;
    facts.device = device;
    primary_changes += !primary->active;
    activate_whole(primary, &facts);
    retains[device]++;
    return CUDA_SUCCESS;
}

CUresult ob_cuDevicePrimaryCtxRetain(ob_thread *thread, CUcontext *pctx, CUdevice dev)
{
    ob_context *primary = ob_context_primary(dev);
    if (pctx == NULL || primary == NULL)
        return pctx == NULL ? CUDA_ERROR_INVALID_VALUE : CUDA_ERROR_INVALID_DEVICE;
    ob_lock_also(&counting[dev]);
    CUresult result = retain_locally(primary, dev) ? CUDA_SUCCESS : retain_on_worker(thread, primary, dev);
    pthread_mutex_unlock(&counting[dev]);
    if (result == CUDA_SUCCESS)
        *pctx = ob_pointer_to(primary->node.id);
    return result;
}

static CUresult release_on_worker(ob_thread *thread, ob_context *primary, CUdevice device, bool reset)
{
    bool ends = reset || retains[device] == 1;
    if (!reset && retains[device] > 0)
        retains[device]--;
    if (ends)
        finish_and_deactivate(thread, primary);
    CUresult result = ob_call_obPrimaryRelease(thread, device, primary->node.id, reset);
    primary_changes += ends;
    return result == CUDA_ERROR_CONTEXT_IS_DESTROYED ? CUDA_ERROR_INVALID_CONTEXT : result;
}

static CUresult let_go_of_primary(ob_thread *thread, CUdevice device, bool reset)
{
    ob_context *primary = ob_context_primary(device);
    if (primary == NULL)
        return CUDA_ERROR_INVALID_DEVICE;
    CUresult result = CUDA_SUCCESS;
    ob_lock_also(&counting[device]);
    if (!reset && local_retains[device] > 0)
        local_retains[device]--;
    else
        result = release_on_worker(thread, primary, device, reset);
    pthread_mutex_unlock(&counting[device]);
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
        ob_context_note_setting(primaries[device], OB_OP_cuCtxSetFlags, 0, flags);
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
    static struct {
        uint64_t as_of;
        unsigned flags;
        int active;
    } states[OB_MAX_DEVICES];
    const ob_context *primary = ob_context_primary(dev);
    if (flags == NULL || active == NULL || primary == NULL)
        return ob_call_cuDevicePrimaryCtxGetState(thread, dev, flags, active);
    uint64_t now = 1 + primary_changes + primary->settings;
    if (states[dev].as_of != now) {
        CUresult result = ob_call_cuDevicePrimaryCtxGetState(thread, dev, &states[dev].flags, &states[dev].active);
        if (result != CUDA_SUCCESS)
            return result;
        states[dev].as_of = now;
    }
    *flags = states[dev].flags;
    *active = states[dev].active;
    return CUDA_SUCCESS;
}

CUresult ob_cuCtxCreate_v3(ob_thread *thread, CUcontext *pctx, CUexecAffinityParam *paramsArray, int numParams,
                           unsigned int flags, CUdevice dev)
{
    if (pctx == NULL || !ob_device_exists(dev))
        return pctx == NULL ? CUDA_ERROR_INVALID_VALUE : CUDA_ERROR_INVALID_DEVICE;
    if (!ob_core_dump_admits(flags))
        return CUDA_ERROR_NOT_SUPPORTED;
    ob_context *context = ob_context_new();
    if (context == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    ob_context_facts facts;
    CUresult result = ob_call_obContextCreate(thread, context->node.id, paramsArray, numParams, flags, dev, &facts);
    if (result != CUDA_SUCCESS)
        return result;
    facts.device = dev;
    (paramsArray == NULL ? activate_whole : ob_context_activate)(context, &facts);
    context->users = 1;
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
    finish_and_deactivate(thread, context);
    if (thread->context == context)
        ob_cuCtxPopCurrent_v2(thread, NULL);
    return ob_call_obContextDestroy(thread, context->node.id);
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
    if (result != CUDA_SUCCESS || ctx == NULL || context != thread->context)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_INVALID_CONTEXT;
    return ob_context_root(context)->is_primary || --context->users > 0 ? CUDA_SUCCESS
                                                                        : ob_cuCtxDestroy_v2(thread, ctx);
}

CUresult ob_context_synchronize(ob_thread *thread, ob_context *context)
{
    /* During a capture the driver must see it, to refuse it. */
    if (context->last_work <= context->synced && !ob_capture_is_any_active())
        return ob_backlog_await_settled(thread, context);
    thread->target = context;
    CUresult result = ob_host_function_hold_all(thread);
    uint64_t until = context->last_work;
    if (result == CUDA_SUCCESS)
        result = ob_call_cuCtxSynchronize(thread);
    if (result == CUDA_SUCCESS)
        context->synced = ob_max(context->synced, until);
    return result;
}

CUresult ob_cuCtxSynchronize_v2(ob_thread *thread, CUcontext ctx)
{
    ob_context *context;
    ob_the_session.synchronizations++;
    CUresult result = ob_context_resolve(thread, ctx, &context);
    return result == CUDA_SUCCESS ? ob_session_after_wait(ob_context_synchronize(thread, context)) : result;
}
