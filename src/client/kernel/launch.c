/* A launch is posted when one like it has succeeded, or nothing can be wrong with it. Otherwise it waits, and so fails
 * just as it would natively. */
#include "client/kernel/launch.h"

#include "client/kernel/delay_kernel.h"
#include "client/memory/host_memory.h"
#include "client/model/capture.h"
#include "client/model/device.h"
#include "client/model/event.h"
#include "client/model/function.h"
#include "client/model/memo.h"
#include "client/model/remembered.h"
#include "generated/client_calls.h"

size_t ob_launch_attribute_size(CUlaunchAttributeID id)
{
    const CUlaunchAttributeValue value;
    switch (id) {
    case CU_LAUNCH_ATTRIBUTE_IGNORE:
        return 0;
    case CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW:
        return offsetof(CUaccessPolicyWindow, missProp) + sizeof value.accessPolicyWindow.missProp;
    case CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
    case CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION:
        return sizeof value.clusterDim;
    case CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT:
        return sizeof value.programmaticEvent;
    case CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT:
        return sizeof(CUevent) + sizeof value.launchCompletionEvent.flags;
    case CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP:
        return sizeof value.memSyncDomainMap;
    default:
        return (unsigned)id <= CU_LAUNCH_ATTRIBUTE_NVLINK_UTIL_CENTRIC_SCHEDULING ? sizeof(int) : sizeof value;
    }
}

CUresult ob_launch_read_config(const CUlaunchConfig *config, ob_launch_shape *shape,
                               CUlaunchAttribute attributes[OB_MAX_LAUNCH_ATTRIBUTES])
{
    if (config == NULL || config->numAttrs > OB_MAX_LAUNCH_ATTRIBUTES ||
        (config->numAttrs > 0 && config->attrs == NULL))
        return CUDA_ERROR_INVALID_VALUE;
    *shape = (ob_launch_shape){{config->gridDimX, config->gridDimY, config->gridDimZ},
                               {config->blockDimX, config->blockDimY, config->blockDimZ},
                               config->sharedMemBytes,
                               OB_LAUNCH_EXTENDED,
                               false};
    memset(attributes, 0, config->numAttrs * sizeof *attributes);
    for (unsigned i = 0; i < config->numAttrs; i++) {
        attributes[i].id = config->attrs[i].id;
        memcpy(&attributes[i].value, &config->attrs[i].value, ob_launch_attribute_size(attributes[i].id));
    }
    return CUDA_SUCCESS;
}

typedef struct launch {
    ob_launch_shape shape;
    CUlaunchAttribute *attributes;
    unsigned attribute_count;
    const void *parameters;
    size_t size;
} launch;

static bool is_within_limits(const ob_launch_shape *shape, const ob_function *function, CUdevice device)
{
#pragma GCC unroll 3
    for (int axis = 0; axis < 3; axis++) /* minus one, so that zero is out of range too */
        if (shape->grid[axis] - 1 >= (unsigned)ob_device_attribute(device, CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X + axis) ||
            shape->block[axis] - 1 >= (unsigned)ob_device_attribute(device, CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X + axis))
            return false;
    const int *limits = function->attributes.values;
    return shape->block[0] * shape->block[1] * shape->block[2] <=
               (unsigned)limits[CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK] &&
           shape->shared_bytes <= (unsigned)limits[CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES];
}

static uint64_t hash_leftover_blocks(uint64_t hash, const unsigned grid[3], const unsigned cluster[3])
{
    unsigned leftover[3];
    for (int axis = 0; axis < 3; axis++)
        leftover[axis] = cluster[axis] > 0 ? grid[axis] % cluster[axis] : 0;
    return ob_hash(hash, leftover, sizeof leftover);
}

static bool is_block_known(const ob_launch_shape *shape, const ob_function *function)
{
    return function->attributes.takes_any_block ||
           (shape->block[0] == function->attributes.block_width && shape->block[1] == 1 && shape->block[2] == 1);
}

static uint64_t hash_unusual_shape(const launch *l, const ob_function *function)
{
    const int *required = &function->attributes.values[CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH];
    bool cooperative = l->shape.form == OB_LAUNCH_COOPERATIVE;
    bool block_counts = !is_block_known(&l->shape, function);
    uint64_t subject = function->identity != 0 ? function->identity : function->node.id;
    uint64_t hash = hash_leftover_blocks(function->settings ^ subject, l->shape.grid, (const unsigned *)required);
    bool resources_count = cooperative || required[0] != 0;
    for (unsigned i = 0; i < l->attribute_count; i++) {
        CUlaunchAttribute *attribute = &l->attributes[i];
        hash = ob_hash(hash + attribute->id, &attribute->value, ob_launch_attribute_size(attribute->id));
        cooperative |= attribute->id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE && attribute->value.cooperative;
        if (attribute->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION ||
            attribute->id == CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION) {
            unsigned cluster[] = {attribute->value.clusterDim.x, attribute->value.clusterDim.y,
                                  attribute->value.clusterDim.z};
            hash = hash_leftover_blocks(hash, l->shape.grid, cluster);
            resources_count = true;
        }
    }
    if (cooperative || resources_count)
        hash = ob_hash(hash + l->shape.shared_bytes, l->shape.block, sizeof l->shape.block);
    else if (block_counts)
        hash = ob_hash(hash, l->shape.block, sizeof l->shape.block);
    return cooperative ? ob_hash(hash, l->shape.grid, sizeof l->shape.grid) : hash;
}

/* A hash of all that the driver's verdict on a launch depends on, beyond the limits; zero if there is nothing. The size
 * of the grid counts only in a cooperative launch, so that a new sequence length or batch size costs no wait. */
static inline uint64_t hash_special_shape(const launch *l, const ob_function *function)
{
    const int *values = function->attributes.values, *required = &values[CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH];
    bool is_usual = l->attribute_count == 0 && l->shape.form != OB_LAUNCH_COOPERATIVE &&
                    is_block_known(&l->shape, function) &&
                    (required[0] | required[1] | required[2] | values[CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET]) == 0;
    return ob_likely(is_usual) ? 0 : hash_unusual_shape(l, function);
}

static bool returns_a_node(const launch *l)
{
    for (unsigned i = 0; i < l->attribute_count; i++)
        if (l->attributes[i].id == CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE)
            return true;
    return false;
}

static uint64_t hash_home(const ob_function *function, uint64_t life)
{
    return ob_hash(life, &function->node.id, sizeof function->node.id);
}

static bool has_launched_in(const ob_thread *thread, const ob_function *function, const ob_context *context)
{
    return function->launched_in != 0 &&
           (function->launched_in == context->life || ob_memo_is_proven(thread, hash_home(function, context->life)));
}

static void note_success(const ob_thread *thread, const launch *l, ob_function *function, ob_context *context,
                         uint64_t special)
{
    context->stack_changes +=
        function->launched_in == 0 && function->attributes.values[CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES] > 0;
    if (function->launched_in != 0 && function->launched_in != context->life) /* a proof outlives its function */
        ob_memo_prove(thread, hash_home(function, function->launched_in));
    function->launched_in = context->life;
    if (l->shape.packed)
        function->packed_size = l->size + 1;
    if (special != 0)
        ob_memo_prove(thread, special);
}

static bool needs_large_stack(const ob_function *function)
{
    enum { USUAL_STACK = 1024 };
    return function->attributes.values[CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES] > USUAL_STACK;
}

static bool is_ordinary(const launch *l, const ob_function *function, const ob_context *context)
{
    return function->life == context->life && !needs_large_stack(function) &&
           is_within_limits(&l->shape, function, context->facts.device);
}

/* For a launch that this session has not proved, the key that an earlier one would have remembered it by. There is none
 * if the verdict also hangs on a handle or an address, or on finding memory for a larger stack than the usual one. */
static uint64_t key_of_launch(const launch *l, const ob_function *function, const ob_context *context, uint64_t special)
{
    if (!is_ordinary(l, function, context) || context->session->model->launches_block)
        return 0;
    for (unsigned i = 0; i < l->attribute_count; i++)
        if (ob_launch_attribute_event(&l->attributes[i]) != NULL ||
            l->attributes[i].id == CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW)
            return 0;
    const unsigned *block = l->shape.block;
    uint64_t details[] = {context->history, function->settings, special,  l->size,
                          l->shape.packed,  block[0],           block[1], block[2]};
    return ob_remembered_key(OB_QUESTION_LAUNCH, function->identity, details, sizeof details);
}

/* Of a launch that has a key: whether the function's description leaves the driver nothing to object to. */
static bool is_plain(const launch *l, const ob_function *function, uint64_t special)
{
    return special == 0 && function->attributes.values[CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET] == 0 &&
           (!l->shape.packed || (l->size > 0 && l->size == function->parameters_size));
}

/* Whether a function within its limits has no say in the verdict on this attribute. */
static bool is_generic(const CUlaunchAttribute *attribute, const ob_function *function)
{
    const CUlaunchAttributeValue *value = &attribute->value;
    switch (attribute->id) {
    case CU_LAUNCH_ATTRIBUTE_COOPERATIVE:
        return value->cooperative == 0;
    case CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
        return (value->clusterDim.x | value->clusterDim.y | value->clusterDim.z) <= UINT8_MAX &&
               value->clusterDim.x * value->clusterDim.y * value->clusterDim.z <=
                   ob_max(function->attributes.cluster_size, 1);
    case CU_LAUNCH_ATTRIBUTE_IGNORE:
    case CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE:
    case CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION:
    case CU_LAUNCH_ATTRIBUTE_PRIORITY:
    case CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP:
    case CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN:
        return true;
    default:
        return false;
    }
}

/* Of a launch that has a key: one for its *family*, the launches of any function that was compiled alike with the same
 * attributes. Zero if the verdict may hang on this function. */
static uint64_t key_of_family(const launch *l, const ob_function *function, const ob_context *context)
{
    const int *values = function->attributes.values, *required = &values[CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH];
    if (l->shape.form == OB_LAUNCH_COOPERATIVE || !is_block_known(&l->shape, function) || !is_plain(l, function, 0) ||
        (required[0] | required[1] | required[2]) != 0)
        return 0;
    uint64_t hash = 0;
    for (unsigned i = 0; i < l->attribute_count; i++) {
        const CUlaunchAttribute *attribute = &l->attributes[i];
        if (!is_generic(attribute, function))
            return 0;
        hash += attribute->id;
        const CUlaunchAttributeValue *value = &attribute->value;
        unsigned cluster[] = {value->clusterDim.x, value->clusterDim.y, value->clusterDim.z};
        /* A cluster that the function takes may have any shape that divides the grid. */
        if (attribute->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION && cluster[0] * cluster[1] * cluster[2] > 0)
            hash = hash_leftover_blocks(~hash, l->shape.grid, cluster);
        else
            hash = ob_hash(hash, value, ob_launch_attribute_size(attribute->id));
    }
    uint64_t details[] = {hash, (uint64_t)values[CU_FUNC_ATTRIBUTE_PTX_VERSION],
                          (uint64_t)values[CU_FUNC_ATTRIBUTE_BINARY_VERSION]};
    return ob_remembered_key(OB_QUESTION_LAUNCH_FAMILY, context->history, details, sizeof details);
}

bool ob_launch_is_plain(const ob_launch_shape *shape, size_t size, const ob_function *function,
                        const ob_context *context)
{
    launch l = {.shape = *shape, .size = size};
    return is_ordinary(&l, function, context) && is_plain(&l, function, hash_special_shape(&l, function));
}

/* Why a launch is sure to succeed, and so need not wait. */
typedef enum assurance {
    NO_ASSURANCE,
    SUCCEEDED_IN_THIS_SESSION, /* one like it: the function's record and memo.h tell */
    NOTHING_TO_OBJECT_TO,      /* by the function's description */
    REMEMBERED,                /* one like it, or of its family, has succeeded in any session */
} assurance;

/* `special` is the hash of its shape. If a success is worth remembering, sets `*key`. May pause. */
static inline assurance assure(ob_thread *thread, const launch *l, const ob_function *function, ob_context *context,
                               uint64_t special, uint64_t *key)
{
    if (ob_likely(has_launched_in(thread, function, context) &&
                  is_within_limits(&l->shape, function, context->facts.device) &&
                  (!l->shape.packed || function->packed_size == l->size + 1) &&
                  (special == 0 || ob_memo_is_proven(thread, special)) && !ob_model_of(thread)->launches_block))
        return SUCCEEDED_IN_THIS_SESSION;
    uint64_t found = key_of_launch(l, function, context, special);
    if (found == 0)
        return NO_ASSURANCE;
    uint64_t family = key_of_family(l, function, context);
    *key = is_plain(l, function, special) ? 0 : family != 0 ? family : found;
    assurance reason = *key == 0                             ? NOTHING_TO_OBJECT_TO
                       : ob_remembered_success(thread, *key) ? REMEMBERED
                                                             : NO_ASSURANCE;
    /* A first launch may load its code, which needs memory. */
    return reason != NO_ASSURANCE && ob_may_find_ahead(thread, context) ? reason : NO_ASSURANCE;
}

static void explain_to_capture(const launch *l, const ob_function *function, const ob_stream *stream, CUresult result)
{
    uint64_t hash = ob_hash(function->settings + l->size, &l->shape, sizeof l->shape);
    for (unsigned i = 0; i < l->attribute_count; i++) {
        if (ob_launch_attribute_event(&l->attributes[i]) != NULL || returns_a_node(l))
            return;
        hash = ob_hash(hash, &l->attributes[i], sizeof *l->attributes);
    }
    ob_capture_explain(stream, result, (uint64_t[]){function->node.id, hash}, 2);
    if (ob_capture_includes(stream))
        ob_capture_of(stream)->is_odd |= needs_large_stack(function);
}

static CUresult run(ob_thread *thread, CUfunction handle, CUstream stream_handle, launch *l, void **parameters,
                    void **extra)
{
    ob_stream *stream;
    ob_function *function;
    bool packed;
    CUresult result = ob_stream_resolve(thread, stream_handle, &stream);
    if (ob_likely(result == CUDA_SUCCESS))
        result = ob_function_resolve(thread, handle, &function);
    if (ob_likely(result == CUDA_SUCCESS))
        result = ob_function_pack(thread, function, parameters, extra, &l->parameters, &l->size, &packed);
    if (ob_likely(result == CUDA_SUCCESS))
        result = ob_host_memory_scan_launch(thread, l->parameters, l->size);
    if (ob_unlikely(result != CUDA_SUCCESS))
        return result;
    l->shape.packed = packed;

    CUevent recorded[OB_MAX_LAUNCH_ATTRIBUTES];
    for (unsigned i = 0; i < l->attribute_count; i++) {
        const CUevent *event = ob_launch_attribute_event(&l->attributes[i]);
        recorded[i] = event != NULL ? *event : NULL;
        ob_event_expect_foreign_record(recorded[i]);
    }
    uint64_t special = hash_special_shape(l, function);
    if (ob_unlikely(special != 0 && stream->context->green != NULL)) /* it has fewer multiprocessors */
        special = ob_hash(special, &stream->context->life, sizeof stream->context->life);
    uint64_t key = 0;
    assurance reason = assure(thread, l, function, stream->context, special, &key);
    if (ob_unlikely(returns_a_node(l)))
        result = ob_call_obLaunchAndReturn(thread, ob_handle_of(handle), stream->handle, &l->shape, l->attributes,
                                           l->attribute_count, l->parameters, l->size);
    else
        result =
            ob_submit_obLaunch(thread, ob_stream_how(stream, reason != NO_ASSURANCE), ob_handle_of(handle),
                               stream->handle, &l->shape, l->attributes, l->attribute_count, l->parameters, l->size);
    if (ob_unlikely(reason != SUCCEEDED_IN_THIS_SESSION) && result == CUDA_SUCCESS)
        note_success(thread, l, function, stream->context, special);
    for (unsigned i = 0; i < l->attribute_count && result == CUDA_SUCCESS; i++)
        if (recorded[i] != NULL)
            ob_event_note_foreign_record(recorded[i], false);
    if (ob_unlikely(ob_capture_is_any_active()))
        explain_to_capture(l, function, stream, result);
    result = ob_stream_note_work(stream, 0, result);
    if (ob_model_of(thread)->mirror_count > 0 && result == CUDA_SUCCESS)
        ob_delay_kernel_notice(thread, stream, &l->shape, l->parameters, l->size);
    if (ob_unlikely(key != 0) && result == CUDA_SUCCESS)
        ob_remember_success(thread, key);
    return result;
}

CUresult ob_cuLaunchKernel(ob_thread *thread, CUfunction f, unsigned int gridDimX, unsigned int gridDimY,
                           unsigned int gridDimZ, unsigned int blockDimX, unsigned int blockDimY,
                           unsigned int blockDimZ, unsigned int sharedMemBytes, CUstream hStream, void **kernelParams,
                           void **extra)
{
    launch l = {
        .shape = {
            {gridDimX, gridDimY, gridDimZ}, {blockDimX, blockDimY, blockDimZ}, sharedMemBytes, OB_LAUNCH_PLAIN, false}};
    return run(thread, f, hStream, &l, kernelParams, extra);
}

CUresult ob_cuLaunchCooperativeKernel(ob_thread *thread, CUfunction f, unsigned int gridDimX, unsigned int gridDimY,
                                      unsigned int gridDimZ, unsigned int blockDimX, unsigned int blockDimY,
                                      unsigned int blockDimZ, unsigned int sharedMemBytes, CUstream hStream,
                                      void **kernelParams)
{
    launch l = {.shape = {{gridDimX, gridDimY, gridDimZ},
                          {blockDimX, blockDimY, blockDimZ},
                          sharedMemBytes,
                          OB_LAUNCH_COOPERATIVE,
                          false}};
    return run(thread, f, hStream, &l, kernelParams, NULL);
}

CUresult ob_cuLaunchKernelEx(ob_thread *thread, const CUlaunchConfig *config, CUfunction f, void **kernelParams,
                             void **extra)
{
    CUlaunchAttribute attributes[OB_MAX_LAUNCH_ATTRIBUTES];
    launch l = {.attributes = attributes};
    CUresult result = ob_launch_read_config(config, &l.shape, attributes);
    if (result != CUDA_SUCCESS)
        return result;
    l.attribute_count = config->numAttrs;
    result = run(thread, f, config->hStream, &l, kernelParams, extra);
    for (unsigned i = 0; i < config->numAttrs && result == CUDA_SUCCESS; i++)
        if (config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE)
            config->attrs[i].value.deviceUpdatableKernelNode.devNode =
                attributes[i].value.deviceUpdatableKernelNode.devNode;
    return result;
}
