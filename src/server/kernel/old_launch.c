/* The deprecated launch that spans devices. */
#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/kernel/function.h"

static CUresult unpack(const ob_device_launch *launch, ob_reader *parameters, CUDA_LAUNCH_PARAMS *unpacked)
{
    ob_call *call = ob_call_current();
    const unsigned *grid = launch->shape.grid, *block = launch->shape.block;
    *unpacked = (CUDA_LAUNCH_PARAMS){
        NULL, grid[0], grid[1], grid[2], block[0], block[1], block[2], launch->shape.shared_bytes, NULL, NULL};
    size_t size, count = 0, offset, length;
    const void *bytes = ob_get_block(parameters, &size);
    void **pointers;
    CUresult result = ob_function_unpack(launch->function, bytes, size, &unpacked->function, &pointers);
    if (result != CUDA_SUCCESS)
        return result;
    /* The pointers last only until the next function is unpacked. */
    while ((result = ob_driver.cuFuncGetParamInfo(unpacked->function, count, &offset, &length)) == CUDA_SUCCESS)
        count++;
    if (result != CUDA_ERROR_INVALID_VALUE || (count == 0 && size > 0))
        return result;
    unpacked->kernelParams = ob_call_scratch(call, pointers, count * sizeof *pointers);
    unpacked->hStream = ob_call_import(call, OB_HANDLE_CUstream, launch->stream);
    return call->refusal;
}

CUresult ob_serve_obLaunchOnDevices(const ob_device_launch *launches, unsigned count, const void *parameters,
                                    size_t size, unsigned flags)
{
    if (launches == NULL || count > OB_MAX_DEVICES)
        return CUDA_ERROR_INVALID_VALUE;
    CUDA_LAUNCH_PARAMS unpacked[OB_MAX_DEVICES];
    ob_reader reader = ob_reader_over((void *)parameters, parameters != NULL ? size : 0);
    CUresult result = CUDA_SUCCESS;
    for (unsigned i = 0; i < count && result == CUDA_SUCCESS; i++)
        result = unpack(&launches[i], &reader, &unpacked[i]);
    return result == CUDA_SUCCESS ? ob_driver.cuLaunchCooperativeKernelMultiDevice(unpacked, count, flags) : result;
}
