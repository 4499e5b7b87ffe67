/* Spare blocks of device memory, which are allocated ahead of the program's calls. */
#include "base/compiler.h"
#include "server/core/driver.h"

/* Spares take at most this part of what is free, so that they leave nobody short. */
enum { SPARE_SHARE = 16 };

CUresult ob_serve_obAllocate(CUdeviceptr *address, size_t size, size_t held, unsigned wanted, unsigned *count,
                             CUdeviceptr *spares)
{
    if (count == NULL || spares == NULL || size == 0)
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result = ob_driver.cuMemAlloc_v2(address, size);
    size_t free, total;
    if (result != CUDA_SUCCESS || ob_driver.cuMemGetInfo_v2(&free, &total) != CUDA_SUCCESS)
        return result;
    size_t share = free / SPARE_SHARE;
    size_t allowed = ob_min(ob_min(wanted, OB_MAX_SPARES), (share - ob_min(held, share)) / size);
    CUstreamCaptureMode mode = ob_driver_relax_mode(); /* another thread may have begun a capture since */
    while (*count < allowed && ob_driver.cuMemAlloc_v2(&spares[*count], size) == CUDA_SUCCESS)
        ++*count;
    ob_driver_restore_mode(mode);
    return CUDA_SUCCESS;
}

/* The program never asked for this, so a failure is not its to hear of. */
CUresult ob_serve_obFreeSpares(const CUdeviceptr *spares, unsigned count)
{
    for (unsigned i = 0; spares != NULL && i < count; i++)
        ob_driver.cuMemFree_v2(spares[i]);
    return CUDA_SUCCESS;
}
