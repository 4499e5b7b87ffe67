/* Primary and created contexts, and each thread's stack of them. */
#include "stream.h"

enum { STACK_DEPTH = 256 };

static _Thread_local CUcontext stack[STACK_DEPTH];
static _Thread_local int depth;

static const td_kind context_kind = {free};

static CUcontext current(void)
{
    return depth > 0 ? stack[depth - 1] : NULL;
}

CUresult td_context_resolve(CUcontext *context)
{
    if (*context == NULL)
        *context = current();
    TD_REQUIRE(td_object_is(*context, &context_kind), CUDA_ERROR_INVALID_CONTEXT);
    if ((*context)->active && (*context)->parent != NULL)
        *context = (*context)->parent;
    return (*context)->active ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

CUcontext td_context_green(CUcontext context)
{
    context = context != NULL ? context : current();
    return td_object_is(context, &context_kind) && context->parent != NULL ? context : NULL;
}

CUcontext td_context_create(td_device *device)
{
    CUcontext context = td_object_create(&context_kind, sizeof *context, NULL);
    context->device = device;
    return context;
}

static void activate(CUcontext context, unsigned flags)
{
    static const size_t limits[CU_LIMIT_MAX] = {
        [CU_LIMIT_STACK_SIZE] = 1024,
        [CU_LIMIT_PRINTF_FIFO_SIZE] = 8650752,
        [CU_LIMIT_MALLOC_HEAP_SIZE] = 8388608,
        [CU_LIMIT_DEV_RUNTIME_PENDING_LAUNCH_COUNT] = 2048,
        [CU_LIMIT_MAX_L2_FETCH_GRANULARITY] = 64,
    };
    memcpy(context->limits, limits, sizeof limits);
    context->id = td_next_id();
    context->active = true;
    context->flags = flags;
    context->barrier = NULL;
    context->legacy_stream = td_stream_create(context, CU_STREAM_DEFAULT, 0);
}

static void deactivate(CUcontext context)
{
    if (context == NULL || !context->active)
        return;
    context->active = false;
    td_context_drain(context);
    td_object_destroy_children(context);
}

static CUresult push(CUcontext context)
{
    TD_REQUIRE(td_object_is(context, &context_kind), CUDA_ERROR_INVALID_CONTEXT);
    TD_REQUIRE(depth < STACK_DEPTH, CUDA_ERROR_OUT_OF_MEMORY);
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

static bool flags_valid(unsigned flags)
{
    return (flags & ~CU_CTX_FLAGS_MASK) == 0 && __builtin_popcount(flags & CU_CTX_SCHED_MASK) <= 1;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice ordinal)
{
    TD_ENTER_DEVICE(device, ordinal);
    TD_VALID(context != NULL);
    if (device->primary == NULL)
        device->primary = td_context_create(device);
    if (!device->primary->active)
        activate(device->primary, device->primary_flags);
    device->primary_references++;
    *context = device->primary;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice ordinal)
{
    TD_ENTER_DEVICE(device, ordinal);
    TD_REQUIRE(device->primary_references > 0, CUDA_ERROR_INVALID_CONTEXT);
    if (--device->primary_references == 0)
        deactivate(device->primary);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxReset_v2(CUdevice ordinal)
{
    TD_ENTER_DEVICE(device, ordinal);
    deactivate(device->primary);
    device->primary_flags = 0;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxSetFlags_v2(CUdevice ordinal, unsigned flags)
{
    TD_ENTER_DEVICE(device, ordinal);
    TD_VALID(flags_valid(flags));
    device->primary_flags = flags;
    if (device->primary != NULL)
        device->primary->flags = flags;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice ordinal, unsigned *flags, int *active)
{
    TD_ENTER_DEVICE(device, ordinal);
    TD_VALID(flags != NULL && active != NULL);
    *flags = device->primary_flags;
    *active = device->primary != NULL && device->primary->active;
    return CUDA_SUCCESS;
}

CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice ordinal)
{
    TD_ENTER_DEVICE(device, ordinal);
    TD_VALID(context != NULL && flags_valid(flags));
    *context = td_context_create(device);
    activate(*context, flags);
    return push(*context);
}

CUresult cuCtxCreate_v4(CUcontext *context, CUctxCreateParams *parameters, unsigned flags, CUdevice ordinal)
{
    bool plain = parameters == NULL || (parameters->numExecAffinityParams == 0 && parameters->cigParams == NULL);
    return plain ? cuCtxCreate_v2(context, flags, ordinal) : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuCtxDestroy_v2(CUcontext context)
{
    TD_ENTER();
    TD_VALID(context != NULL);
    TD_TRY(td_context_resolve(&context));
    TD_REQUIRE(context != context->device->primary, CUDA_ERROR_INVALID_CONTEXT);
    deactivate(context);
    if (current() == context)
        depth--;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context)
{
    TD_ENTER();
    TD_VALID(context != NULL);
    return push(context);
}

CUresult cuCtxPopCurrent_v2(CUcontext *context)
{
    TD_ENTER();
    TD_REQUIRE(depth > 0, CUDA_ERROR_INVALID_CONTEXT);
    if (context != NULL)
        *context = current();
    depth--;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context)
{
    TD_ENTER();
    TD_REQUIRE(context == NULL || td_object_is(context, &context_kind), CUDA_ERROR_INVALID_CONTEXT);
    if (depth > 0)
        depth--;
    return context != NULL ? push(context) : CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context)
{
    TD_ENTER();
    TD_VALID(context != NULL);
    *context = current();
    return CUDA_SUCCESS;
}

#define ENTER_QUERY(context, output)                                                                                   \
    TD_ENTER();                                                                                                        \
    TD_TRY(td_context_resolve(&(context)));                                                                            \
    TD_VALID((output) != NULL)

CUresult cuCtxGetDevice_v2(CUdevice *ordinal, CUcontext context)
{
    ENTER_QUERY(context, ordinal);
    *ordinal = context->device->ordinal;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *ordinal)
{
    return cuCtxGetDevice_v2(ordinal, NULL);
}

CUresult cuCtxGetId(CUcontext context, unsigned long long *id)
{
    ENTER_QUERY(context, id);
    *id = context->id;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetApiVersion(CUcontext context, unsigned *version)
{
    ENTER_QUERY(context, version);
    *version = 3020;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetFlags(unsigned *flags)
{
    CUcontext context = NULL;
    ENTER_QUERY(context, flags);
    *flags = context->flags;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetFlags(unsigned flags)
{
    TD_ENTER_CONTEXT(context);
    TD_VALID(flags_valid(flags));
    context->flags = flags;
    return CUDA_SUCCESS;
}

static CUresult check_limit(CUlimit limit)
{
    TD_VALID((unsigned)limit < CU_LIMIT_MAX);
    return limit == CU_LIMIT_DEV_RUNTIME_SYNC_DEPTH ? CUDA_ERROR_UNSUPPORTED_LIMIT : CUDA_SUCCESS;
}

CUresult cuCtxGetLimit(size_t *value, CUlimit limit)
{
    TD_ENTER_CONTEXT(context);
    TD_VALID(value != NULL);
    TD_TRY(check_limit(limit));
    *value = context->limits[limit];
    return CUDA_SUCCESS;
}

CUresult cuCtxSetLimit(CUlimit limit, size_t value)
{
    TD_ENTER_CONTEXT(context);
    TD_TRY(check_limit(limit));
    if (limit == CU_LIMIT_STACK_SIZE) {
        if (value > (size_t)512 << 10)
            td_log_error("the stack size is too large");
        TD_VALID(value <= (size_t)512 << 10);
        TD_TRY(td_context_drain(context));
        value = ob_align_up(value, 16);
    }
    context->limits[limit] = value;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCacheConfig(CUfunc_cache *config)
{
    TD_ENTER_CONTEXT(context);
    TD_VALID(config != NULL);
    *config = context->cache_config;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCacheConfig(CUfunc_cache config)
{
    TD_ENTER_CONTEXT(context);
    TD_VALID((unsigned)config <= CU_FUNC_CACHE_PREFER_EQUAL);
    context->cache_config = config;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest)
{
    TD_ENTER_CONTEXT(context);
    if (least != NULL)
        *least = 0;
    if (greatest != NULL)
        *greatest = TD_GREATEST_PRIORITY;
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize_v2(CUcontext context)
{
    TD_ENTER();
    TD_TRY(td_context_resolve(&context));
    TD_TRY(td_capture_refuse_context(context));
    return td_context_drain(context);
}

CUresult cuCtxSynchronize(void)
{
    return cuCtxSynchronize_v2(NULL);
}
