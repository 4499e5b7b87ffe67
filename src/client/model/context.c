#include "client/model/context.h"

#include <stdlib.h>

#include "base/log.h"
#include "client/model/backlog.h"
#include "client/model/capture.h"
#include "client/model/context_storage.h"
#include "client/model/host_function.h"
#include "client/model/ranges.h"
#include "client/model/relaxed.h"
#include "generated/client_calls.h"

static _Atomic(ob_context *) newest;
static uint64_t last_life;

ob_context *ob_context_new(ob_session *session)
{
    ob_context *context = calloc(1, sizeof *context);
    if (context == NULL)
        return NULL;
    context->node = (ob_node){.id = ob_session_pick_handle(session), .kind = OB_HANDLE_CUcontext};
    context->session = session;
    ob_relaxed_read_setting();
    context->legacy = (ob_stream){.context = context, .handle = CU_STREAM_LEGACY};
    context->older = newest;
    newest = context;
    return context;
}

ob_context *ob_context_on(const ob_session *session)
{
    ob_context *oldest = NULL;
    for (ob_context *context = newest; context != NULL; context = context->older)
        if (context->session == session && context->active && context->parent == NULL)
            oldest = context;
    return oldest;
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
    if (context != NULL && atomic_compare_exchange_strong(&context->fault, &none, fault) &&
        fault == CUDA_ERROR_ILLEGAL_ADDRESS && ob_ranges_lack_mirrors(context->session))
        ob_log("a kernel touched an illegal address; if the program works on a local GPU, that may be pinned memory "
               "whose address it had to compute: pin that with the Mapped flag, or use `outboard run "
               "--track-all-host-memory`");
    for (ob_context *other = newest; context != NULL && other != NULL; other = other->older)
        if (ob_context_root(other) == ob_context_root(context))
            atomic_compare_exchange_strong(&other->fault, &(CUresult){CUDA_SUCCESS}, fault);
}

void ob_context_note_setting(ob_context *context, ob_op op, uint64_t which, uint64_t value)
{
    uint64_t setting[] = {op, which, value};
    context->settings++;
    if (context->history != 0)
        context->history = ob_hash(context->history, setting, sizeof setting);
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
    ob_model_of(thread)->synchronizations++;
    CUresult result = ob_context_resolve(thread, ctx, &context);
    if (result != CUDA_SUCCESS)
        return result;
    bool is_relaxed = ob_unlikely(ob_is_relaxed) && ob_relaxed_synchronize_context(thread, context, &result);
    return ob_after_wait(thread, is_relaxed ? result : ob_context_synchronize(thread, context));
}
