/* Deprecated launches. */
#include "module.h"

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

#define ENTER_FUNCTION(function)                                                                                       \
    TD_ENTER_CONTEXT(context);                                                                                         \
    TD_TRY(td_function_resolve(function, context, &(function)))

CUresult cuFuncSetBlockShape(CUfunction function, int x, int y, int z)
{
    ENTER_FUNCTION(function);
    TD_VALID(x > 0 && y > 0 && z > 0);
    memcpy(function->old.block, (int[]){x, y, z}, sizeof function->old.block);
    return CUDA_SUCCESS;
}

CUresult cuFuncSetSharedSize(CUfunction function, unsigned bytes)
{
    ENTER_FUNCTION(function);
    function->old.shared_bytes = bytes;
    return CUDA_SUCCESS;
}

CUresult cuParamSetSize(CUfunction function, unsigned size)
{
    ENTER_FUNCTION(function);
    TD_VALID(size <= sizeof function->old.parameters);
    function->old.size = size;
    return CUDA_SUCCESS;
}

CUresult cuParamSetv(CUfunction function, int offset, void *bytes, unsigned size)
{
    ENTER_FUNCTION(function);
    TD_VALID(bytes != NULL && offset >= 0 && (size_t)offset + size <= sizeof function->old.parameters);
    memcpy(function->old.parameters + offset, bytes, size);
    return CUDA_SUCCESS;
}

CUresult cuParamSeti(CUfunction function, int offset, unsigned value)
{
    return cuParamSetv(function, offset, &value, sizeof value);
}

CUresult cuParamSetf(CUfunction function, int offset, float value)
{
    return cuParamSetv(function, offset, &value, sizeof value);
}

static CUresult resolve(CUfunction *function)
{
    ENTER_FUNCTION(*function);
    return CUDA_SUCCESS;
}

CUresult cuLaunchGridAsync(CUfunction function, int width, int height, CUstream stream)
{
    TD_TRY(resolve(&function));
    const unsigned *block = function->old.block;
    void *extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, function->old.parameters, CU_LAUNCH_PARAM_BUFFER_SIZE,
                     &function->old.size, CU_LAUNCH_PARAM_END};
    return cuLaunchKernel(function, (unsigned)width, (unsigned)height, 1, block[0], block[1], block[2],
                          function->old.shared_bytes, stream, NULL, extra);
}

CUresult cuLaunchGrid(CUfunction function, int width, int height)
{
    return cuLaunchGridAsync(function, width, height, NULL);
}

CUresult cuLaunch(CUfunction function)
{
    return cuLaunchGrid(function, 1, 1);
}

/* The devices do not wait for one another. */
CUresult cuLaunchCooperativeKernelMultiDevice(CUDA_LAUNCH_PARAMS *launches, unsigned count, unsigned flags)
{
    (void)flags;
    TD_VALID(launches != NULL && count > 0);
    for (const CUDA_LAUNCH_PARAMS *l = launches; l < launches + count; l++) {
        TD_VALID(l->hStream != NULL);
        TD_TRY(cuLaunchCooperativeKernel(l->function, l->gridDimX, l->gridDimY, l->gridDimZ, l->blockDimX, l->blockDimY,
                                         l->blockDimZ, l->sharedMemBytes, l->hStream, l->kernelParams));
    }
    return CUDA_SUCCESS;
}
