/* A thread's stack of contexts, and what can be asked of or set in the current one. */
#include "client/model/context.h"
#include "client/model/memo.h"
#include "client/model/posting.h"
#include "client/process/core_dump.h"
#include "generated/client_calls.h"

static CUcontext handle_of(const ob_context *context)
{
    return context != NULL ? ob_pointer_to(context->node.id) : NULL;
}

/* A primary context may be made current before it is retained. */
static CUresult find_to_make_current(const ob_thread *thread, CUcontext handle, ob_context **context)
{
    CUresult result = ob_context_resolve(thread, handle, context);
    return *context != NULL && (*context)->is_primary ? CUDA_SUCCESS : result;
}

CUresult ob_cuCtxPushCurrent_v2(ob_thread *thread, CUcontext ctx)
{
    ob_context *context;
    CUresult result = ctx != NULL ? find_to_make_current(thread, ctx, &context) : CUDA_ERROR_INVALID_VALUE;
    if (result != CUDA_SUCCESS)
        return result;
    if (thread->current != NULL) {
        ob_context **top = (ob_context **)ob_buffer_extend(&thread->below, sizeof(void *));
        if (top == NULL)
            return CUDA_ERROR_OUT_OF_MEMORY;
        *top = thread->current;
    }
    thread->context = thread->current = context;
    return CUDA_SUCCESS;
}

CUresult ob_cuCtxPopCurrent_v2(ob_thread *thread, CUcontext *pctx)
{
    if (thread->current == NULL)
        return CUDA_ERROR_INVALID_CONTEXT;
    if (pctx != NULL)
        *pctx = handle_of(thread->current);
    thread->current = NULL;
    if (thread->below.size > 0) {
        thread->below.size -= sizeof(void *);
        thread->current = *(ob_context **)(thread->below.bytes + thread->below.size);
    }
    thread->context = thread->current;
    return CUDA_SUCCESS;
}

CUresult ob_cuCtxSetCurrent(ob_thread *thread, CUcontext ctx)
{
    if (ctx == NULL)
        return thread->current != NULL ? ob_cuCtxPopCurrent_v2(thread, NULL) : CUDA_SUCCESS;
    ob_context *context;
    CUresult result = find_to_make_current(thread, ctx, &context);
    if (result == CUDA_SUCCESS)
        thread->context = thread->current = context;
    return result;
}

CUresult ob_cuCtxGetCurrent(ob_thread *thread, CUcontext *pctx)
{
    if (pctx == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    *pctx = handle_of(thread->current);
    return CUDA_SUCCESS;
}

CUresult ob_cuCtxGetDevice_v2(ob_thread *thread, CUdevice *device, CUcontext ctx)
{
    ob_context *context;
    CUresult result = device != NULL ? find_to_make_current(thread, ctx, &context) : CUDA_ERROR_INVALID_VALUE;
    if (result == CUDA_SUCCESS)
        *device = context->facts.device;
    return result;
}

CUresult ob_cuCtxGetId(ob_thread *thread, CUcontext ctx, unsigned long long *ctxId)
{
    ob_context *context;
    CUresult result = ctxId != NULL ? ob_context_resolve(thread, ctx, &context) : CUDA_ERROR_INVALID_VALUE;
    if (result == CUDA_SUCCESS)
        *ctxId = context->facts.id;
    return result;
}

CUresult ob_cuCtxGetApiVersion(ob_thread *thread, CUcontext ctx, unsigned int *version)
{
    ob_context *context;
    CUresult result = version != NULL ? ob_context_resolve(thread, ctx, &context) : CUDA_ERROR_INVALID_VALUE;
    if (result == CUDA_SUCCESS)
        *version = context->facts.api_version;
    /* The runtime learns from this code that a primary context is still to be retained. */
    return result == CUDA_ERROR_CONTEXT_IS_DESTROYED && context->is_primary ? CUDA_ERROR_INVALID_CONTEXT : result;
}

CUresult ob_cuCtxGetStreamPriorityRange(ob_thread *thread, int *leastPriority, int *greatestPriority)
{
    ob_context *context;
    CUresult result = ob_context_resolve(thread, NULL, &context);
    if (result == CUDA_SUCCESS && leastPriority != NULL)
        *leastPriority = context->facts.least_priority;
    if (result == CUDA_SUCCESS && greatestPriority != NULL)
        *greatestPriority = context->facts.greatest_priority;
    return result;
}

static uint64_t settings(const ob_thread *thread)
{
    return thread->context != NULL ? ob_context_root(thread->context)->settings : 0;
}

/* A refusal is part of the history too, since it may have come from a shortage. */
static CUresult note_change(ob_thread *thread, uint32_t which, uint64_t value, CUresult result)
{
    if (thread->context != NULL)
        ob_context_note_setting(ob_context_root(thread->context), thread->entry, (uint64_t)result << 32 | which, value);
    return result;
}

/* Names a setting whose verdict depends on nothing but its arguments. The driver may wait for the device first. */
static uint64_t name_setting(ob_thread *thread, uint32_t which, uint64_t value)
{
    uint64_t setting[] = {which, value}, like = ob_memo_name(thread, thread->entry);
    return like != 0 && ob_may_destroy_ahead(thread, thread->context) ? ob_memo_add(like, setting, sizeof setting) : 0;
}

CUresult ob_cuCtxGetFlags(ob_thread *thread, unsigned int *flags)
{
    return ob_recall_cuCtxGetFlags(thread, settings(thread), flags);
}

CUresult ob_cuCtxSetFlags(ob_thread *thread, unsigned int flags)
{
    if (!ob_core_dump_admits(flags))
        return CUDA_ERROR_NOT_SUPPORTED;
    return note_change(thread, 0, flags, ob_call_cuCtxSetFlags(thread, flags));
}

CUresult ob_cuCtxGetLimit(ob_thread *thread, size_t *pvalue, CUlimit limit)
{
    ob_context *context = thread->context;
    if (limit != CU_LIMIT_STACK_SIZE || context == NULL || !context->active || pvalue == NULL)
        return ob_recall_cuCtxGetLimit(thread, settings(thread), pvalue, limit);
    /* Libraries ask for this one around their launches. */
    uint64_t as_of = settings(thread) + context->stack_changes, life = context->life;
    if (ob_unlikely(context->stack_limit.as_of != as_of || context->stack_limit.life != life)) {
        size_t value;
        CUresult result = ob_recall_cuCtxGetLimit(thread, as_of, &value, limit);
        if (result != CUDA_SUCCESS)
            return result;
        context->stack_limit = (ob_known_limit){value, as_of, life};
    }
    *pvalue = context->stack_limit.value;
    return CUDA_SUCCESS;
}

CUresult ob_cuCtxSetLimit(ob_thread *thread, CUlimit limit, size_t value)
{
    bool takes_no_memory = limit == CU_LIMIT_MAX_L2_FETCH_GRANULARITY || limit == CU_LIMIT_PERSISTING_L2_CACHE_SIZE;
    uint64_t like = takes_no_memory ? name_setting(thread, limit, value) : 0;
    CUresult result = ob_submit_cuCtxSetLimit(thread, ob_memo_how(thread, like), limit, value);
    return note_change(thread, limit, value, ob_memo_note(thread, like, result));
}

CUresult ob_cuCtxGetCacheConfig(ob_thread *thread, CUfunc_cache *pconfig)
{
    return ob_recall_cuCtxGetCacheConfig(thread, settings(thread), pconfig);
}

CUresult ob_cuCtxSetCacheConfig(ob_thread *thread, CUfunc_cache config)
{
    uint64_t like = name_setting(thread, 0, config);
    CUresult result = ob_submit_cuCtxSetCacheConfig(thread, ob_memo_how(thread, like), config);
    return note_change(thread, 0, config, ob_memo_note(thread, like, result));
}

CUresult ob_cuCtxGetSharedMemConfig(ob_thread *thread, CUsharedconfig *pConfig)
{
    return ob_recall_cuCtxGetSharedMemConfig(thread, settings(thread), pConfig);
}

CUresult ob_cuCtxSetSharedMemConfig(ob_thread *thread, CUsharedconfig config)
{
    uint64_t like = name_setting(thread, 0, config);
    CUresult result = ob_submit_cuCtxSetSharedMemConfig(thread, ob_memo_how(thread, like), config);
    return note_change(thread, 0, config, ob_memo_note(thread, like, result));
}
