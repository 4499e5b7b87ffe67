/* Deprecated launches. The shape and parameters that are set piece by piece stay here, and leave as a plain launch. */
#include <stdlib.h>

#include "client/memory/host_memory.h"
#include "client/model/function.h"
#include "generated/client_calls.h"

typedef struct ob_old_launch {
    unsigned block[3], shared_bytes;
    uint8_t parameters[OB_MAX_PARAMETER_BYTES];
} ob_old_launch;

static CUresult find(ob_thread *thread, CUfunction handle, ob_function **function)
{
    CUresult result = ob_function_resolve(thread, handle, function);
    if (result != CUDA_SUCCESS || (*function)->old_launch != NULL)
        return result;
    (*function)->old_launch = calloc(1, sizeof(ob_old_launch));
    return (*function)->old_launch != NULL ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult ob_cuFuncSetBlockShape(ob_thread *thread, CUfunction hfunc, int x, int y, int z)
{
    ob_function *function;
    CUresult result = x > 0 && y > 0 && z > 0 ? find(thread, hfunc, &function) : CUDA_ERROR_INVALID_VALUE;
    if (result == CUDA_SUCCESS)
        memcpy(function->old_launch->block, (int[]){x, y, z}, sizeof function->old_launch->block);
    return result;
}

CUresult ob_cuFuncSetSharedSize(ob_thread *thread, CUfunction hfunc, unsigned int bytes)
{
    ob_function *function;
    CUresult result = find(thread, hfunc, &function);
    if (result == CUDA_SUCCESS)
        function->old_launch->shared_bytes = bytes;
    return result;
}

/* The kernel's own size is what a launch sends. */
CUresult ob_cuParamSetSize(ob_thread *thread, CUfunction hfunc, unsigned int numbytes)
{
    ob_function *function;
    return numbytes <= OB_MAX_PARAMETER_BYTES ? find(thread, hfunc, &function) : CUDA_ERROR_INVALID_VALUE;
}

CUresult ob_cuParamSetv(ob_thread *thread, CUfunction hfunc, int offset, void *ptr, unsigned int numbytes)
{
    if (offset < 0 || (size_t)offset + numbytes > OB_MAX_PARAMETER_BYTES || (ptr == NULL && numbytes > 0))
        return CUDA_ERROR_INVALID_VALUE;
    ob_function *function;
    CUresult result = find(thread, hfunc, &function);
    if (result == CUDA_SUCCESS && numbytes > 0)
        memcpy(function->old_launch->parameters + offset, ptr, numbytes);
    return result;
}

CUresult ob_cuLaunchGridAsync(ob_thread *thread, CUfunction f, int grid_width, int grid_height, CUstream hStream)
{
    ob_function *function;
    CUresult result = find(thread, f, &function);
    if (result != CUDA_SUCCESS)
        return result;
    ob_old_launch *set = function->old_launch;
    size_t size = function->parameters_size;
    void *extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, set->parameters, CU_LAUNCH_PARAM_BUFFER_SIZE, &size,
                     CU_LAUNCH_PARAM_END};
    return ob_cuLaunchKernel(thread, f, (unsigned)grid_width, (unsigned)grid_height, 1, set->block[0], set->block[1],
                             set->block[2], set->shared_bytes, hStream, NULL, size > 0 ? extra : NULL);
}

static CUresult add_launch(ob_thread *thread, const CUDA_LAUNCH_PARAMS *given, ob_device_launch *launch,
                           ob_buffer *parameters)
{
    ob_stream *stream;
    ob_function *function;
    const void *bytes;
    size_t size;
    bool packed;
    CUresult result = ob_stream_resolve(thread, given->hStream, &stream);
    if (result == CUDA_SUCCESS)
        result = ob_function_resolve(thread, given->function, &function);
    if (result == CUDA_SUCCESS)
        result = ob_function_pack(thread, function, given->kernelParams, NULL, &bytes, &size, &packed);
    if (result != CUDA_SUCCESS)
        return result;
    uint8_t *at = ob_buffer_extend(parameters, ob_block_wire_size(bytes, size));
    if (at == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    ob_put_block(&at, bytes, size);
    *launch = (ob_device_launch){.function = function->node.id,
                                 .stream = ob_handle_of(given->hStream),
                                 .shape = {.grid = {given->gridDimX, given->gridDimY, given->gridDimZ},
                                           .block = {given->blockDimX, given->blockDimY, given->blockDimZ},
                                           .shared_bytes = given->sharedMemBytes}};
    return ob_host_memory_scan(thread, bytes, size);
}

CUresult ob_cuLaunchCooperativeKernelMultiDevice(ob_thread *thread, CUDA_LAUNCH_PARAMS *launchParamsList,
                                                 unsigned int numDevices, unsigned int flags)
{
    if (launchParamsList == NULL || numDevices > OB_MAX_DEVICES)
        return CUDA_ERROR_INVALID_VALUE;
    ob_device_launch launches[OB_MAX_DEVICES] = {0};
    ob_buffer parameters = {0};
    CUresult result = CUDA_SUCCESS;
    for (unsigned i = 0; i < numDevices && result == CUDA_SUCCESS; i++)
        result = add_launch(thread, &launchParamsList[i], &launches[i], &parameters);
    if (result == CUDA_SUCCESS)
        result = ob_call_obLaunchOnDevices(thread, launches, numDevices, parameters.bytes, parameters.size, flags);
    for (unsigned i = 0; i < numDevices && result == CUDA_SUCCESS; i++)
        ob_stream_note_work_by_handle(thread, launchParamsList[i].hStream);
    ob_buffer_free(&parameters);
    return result;
}
