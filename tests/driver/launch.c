/* Kernel launches, and what the driver refuses at once. */
#include <unistd.h>

#include "module.h"
#include "stream.h"

static CUresult run_kernel(const td_work *work, CUstream stream)
{
    (void)stream;
    return (CUresult)td_code_run(work->kernel.code, work->kernel.grid, work->kernel.block, work->payload);
}

/* The limits for y and z follow that for x. */
static bool fits(td_shape shape, const td_device *device, CUdevice_attribute x_limit)
{
    unsigned sizes[] = {shape.x, shape.y, shape.z};
    for (unsigned i = 0; i < 3; i++)
        if (sizes[i] == 0 || sizes[i] > (unsigned)td_device_attribute(device, x_limit + i))
            return false;
    return true;
}

static CUresult pack_parameters(const td_code *code, void **parameters, void **extra, unsigned char *packed)
{
    TD_VALID(parameters == NULL || extra == NULL || extra[0] == CU_LAUNCH_PARAM_END);
    if (code->parameter_count == 0)
        return CUDA_SUCCESS;
    if (parameters != NULL) {
        for (size_t i = 0; i < code->parameter_count; i++) {
            TD_VALID(parameters[i] != NULL);
            memcpy(packed + code->parameters[i].offset, parameters[i], code->parameters[i].size);
        }
        return CUDA_SUCCESS;
    }
    const void *buffer = NULL;
    const size_t *size = NULL;
    for (; extra != NULL && extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
        TD_VALID(extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER || extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE);
        if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER)
            buffer = extra[1];
        else
            size = extra[1];
    }
    TD_VALID(buffer != NULL && size != NULL);
    TD_REQUIRE(*size <= code->parameter_bytes, CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
    memcpy(packed, buffer, *size);
    return CUDA_SUCCESS;
}

static CUresult check_attributes(const CUlaunchConfig *config)
{
    TD_VALID(config->numAttrs == 0 || config->attrs != NULL);
    for (unsigned i = 0; i < config->numAttrs; i++) {
        const CUlaunchAttributeValue *value = &config->attrs[i].value;
        switch (config->attrs[i].id) {
        case CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
            TD_REQUIRE(config->gridDimX % ob_max(value->clusterDim.x, 1) == 0 &&
                           config->gridDimY % ob_max(value->clusterDim.y, 1) == 0 &&
                           config->gridDimZ % ob_max(value->clusterDim.z, 1) == 0,
                       CUDA_ERROR_INVALID_CLUSTER_SIZE);
            break;
        case CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT:
        case CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT:
        case CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE:
            return CUDA_ERROR_NOT_SUPPORTED;
        default: /* the rest only steer scheduling */
            break;
        }
    }
    return CUDA_SUCCESS;
}

static bool has_clusters(const CUlaunchConfig *config)
{
    for (unsigned i = 0; i < config->numAttrs; i++)
        if (config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
            return true;
    return false;
}

CUresult td_work_for_launch(CUcontext context, const CUlaunchConfig *config, CUfunction function, void **parameters,
                            void **extra, td_work **result)
{
    TD_TRY(td_function_resolve(function, context, &function));
    td_shape grid = {config->gridDimX, config->gridDimY, config->gridDimZ};
    td_shape block = {config->blockDimX, config->blockDimY, config->blockDimZ};
    TD_VALID(fits(grid, context->device, CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X));
    TD_VALID(fits(block, context->device, CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X));
    TD_VALID(block.x * block.y * block.z <= (unsigned)function->code->max_threads);
    unsigned required = function->module->entries.threads;
    TD_VALID(required == 0 || ((block.x == required || block.x == 1) && block.y * block.z == 1));
    TD_VALID(config->sharedMemBytes <=
             (unsigned)td_function_attribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES));
    TD_TRY(check_attributes(config));
    TD_REQUIRE(!function->module->entries.need_clusters || has_clusters(config), CUDA_ERROR_INVALID_CLUSTER_SIZE);
    td_work *work = td_work_create(CU_GRAPH_NODE_TYPE_KERNEL, run_kernel, function->code->parameter_bytes);
    work->kernel.function = function;
    work->kernel.code = function->code;
    work->kernel.grid = grid;
    work->kernel.block = block;
    work->kernel.shared_bytes = config->sharedMemBytes;
    CUresult packed = pack_parameters(function->code, parameters, extra, work->payload);
    if (packed == CUDA_SUCCESS)
        *result = work;
    else
        free(work);
    return packed;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra)
{
    TD_VALID(config != NULL);
    if (td_launch_microseconds > 0)
        usleep((useconds_t)td_launch_microseconds);
    TD_ENTER_STREAM(stream, config->hStream);
    td_work *work;
    TD_TRY(td_work_for_launch(stream->context, config, function, parameters, extra, &work));
    return td_stream_submit(stream, work);
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream handle, void **parameters,
                        void **extra)
{
    CUlaunchConfig config = {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, handle, NULL, 0};
    return cuLaunchKernelEx(&config, function, parameters, extra);
}

/* Blocks still run one after another, so a kernel that waits for its whole grid cannot be built in. */
CUresult cuLaunchCooperativeKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                                   CUstream handle, void **parameters)
{
    TD_ENTER_STREAM(stream, handle);
    CUlaunchConfig config = {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, handle, NULL, 0};
    td_work *work;
    TD_TRY(td_work_for_launch(stream->context, &config, function, parameters, NULL, &work));
    size_t resident = (size_t)td_resident_blocks(work->kernel.function, block_x * block_y * block_z, shared_bytes) *
                      td_device_attribute(stream->context->device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    if ((size_t)grid_x * grid_y * grid_z <= resident)
        return td_stream_submit(stream, work);
    free(work);
    return CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE;
}
