/* Launches, and the occupancy queries that take a launch's configuration. */
#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/kernel/function.h"

static CUresult configure(const ob_launch_shape *shape, const CUlaunchAttribute *attributes, unsigned count,
                          CUstream stream, CUlaunchConfig *config)
{
    if (shape == NULL || (attributes == NULL && count > 0))
        return CUDA_ERROR_INVALID_VALUE;
    *config = (CUlaunchConfig){shape->grid[0],
                               shape->grid[1],
                               shape->grid[2],
                               shape->block[0],
                               shape->block[1],
                               shape->block[2],
                               shape->shared_bytes,
                               stream,
                               (CUlaunchAttribute *)attributes,
                               count};
    return CUDA_SUCCESS;
}

CUresult ob_serve_obLaunch(ob_handle function, CUstream stream, const ob_launch_shape *shape,
                           const CUlaunchAttribute *attributes, unsigned count, const void *parameters, size_t size)
{
    CUlaunchConfig c;
    CUresult result = configure(shape, attributes, count, stream, &c);
    if (result != CUDA_SUCCESS)
        return result;

    CUfunction real;
    void **pointers = NULL;
    void *packed[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, (void *)parameters, CU_LAUNCH_PARAM_BUFFER_SIZE, &size,
                      CU_LAUNCH_PARAM_END};
    void **extra = shape->packed ? packed : NULL;
    if (shape->packed) {
        real = ob_call_import(ob_call_current(), OB_HANDLE_CUfunction, function);
        result = ob_call_current()->refusal;
    } else {
        result = ob_function_unpack(function, parameters, size, &real, &pointers);
    }
    if (result != CUDA_SUCCESS)
        return result;

    switch (shape->form) {
    case OB_LAUNCH_PLAIN:
        return ob_driver.cuLaunchKernel(real, c.gridDimX, c.gridDimY, c.gridDimZ, c.blockDimX, c.blockDimY, c.blockDimZ,
                                        c.sharedMemBytes, stream, pointers, extra);
    case OB_LAUNCH_EXTENDED:
        return ob_driver.cuLaunchKernelEx(&c, real, pointers, extra);
    case OB_LAUNCH_COOPERATIVE:
        return ob_driver.cuLaunchCooperativeKernel(real, c.gridDimX, c.gridDimY, c.gridDimZ, c.blockDimX, c.blockDimY,
                                                   c.blockDimZ, c.sharedMemBytes, stream, pointers);
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult ob_serve_obLaunchAndReturn(ob_handle function, CUstream stream, const ob_launch_shape *shape,
                                    CUlaunchAttribute *attributes, unsigned count, const void *parameters, size_t size)
{
    return ob_serve_obLaunch(function, stream, shape, attributes, count, parameters, size);
}

CUresult ob_serve_obClusterOccupancy(int *answer, int of_size, CUfunction function, const ob_launch_shape *shape,
                                     const CUlaunchAttribute *attributes, unsigned count)
{
    CUlaunchConfig config;
    CUresult result = configure(shape, attributes, count, NULL, &config);
    if (result != CUDA_SUCCESS)
        return result;
    return of_size ? ob_driver.cuOccupancyMaxPotentialClusterSize(answer, function, &config)
                   : ob_driver.cuOccupancyMaxActiveClusters(answer, function, &config);
}
