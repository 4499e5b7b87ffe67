/* Spare blocks of device memory, which are allocated ahead of the program's calls. */
#include "server/core/accounting.h"
#include "server/core/driver.h"
#include "server/quota/headroom.h"

CUresult ob_serve_obAllocate(CUdeviceptr *address, size_t size, size_t held, const size_t *sizes, unsigned count,
                             CUdeviceptr *spares, uint64_t *allowance)
{
    CUdevice device;
    CUresult result = count <= OB_MAX_SPARES ? ob_driver.cuMemAlloc_v2(address, size) : CUDA_ERROR_INVALID_VALUE;
    if (result != CUDA_SUCCESS || ob_driver.cuCtxGetDevice(&device) != CUDA_SUCCESS)
        return result;
    *allowance = ob_headroom_allowance(device);
    uint64_t room = ob_headroom_is_welcome() ? *allowance - ob_min(held, *allowance) : 0;
    CUstreamCaptureMode mode = ob_driver_relax_mode(); /* another thread may have begun a capture since */
    for (unsigned i = 0; i < count; i++) {
        if (sizes[i] > room)
            continue;
        if (ob_driver.cuMemAlloc_v2(&spares[i], sizes[i]) != CUDA_SUCCESS) {
            spares[i] = 0;
            break;
        }
        room -= sizes[i];
        ob_own_account->spares += sizes[i];
    }
    ob_driver_restore_mode(mode);
    return CUDA_SUCCESS;
}

/* The program never asked for this, so a failure is not its to hear of. */
CUresult ob_serve_obFreeSpares(const CUdeviceptr *spares, unsigned count, size_t held)
{
    for (unsigned i = 0; spares != NULL && i < count; i++)
        ob_driver.cuMemFree_v2(spares[i]);
    ob_own_account->spares = held;
    return CUDA_SUCCESS;
}
