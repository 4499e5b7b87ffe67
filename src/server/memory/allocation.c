/* Blocks of device memory, and what is held ahead for the next ones: spares, or headroom and a runway. */
#include "server/core/accounting.h"
#include "server/core/driver.h"
#include "server/memory/steering.h"
#include "server/quota/headroom.h"

CUresult ob_serve_obAllocate(CUdeviceptr *address, size_t size, size_t held, const size_t *sizes, unsigned count,
                             CUdeviceptr *spares, uint64_t wanted, ob_block_grant *grant)
{
    CUdevice device;
    CUresult result = count > OB_MAX_SPARES           ? CUDA_ERROR_INVALID_VALUE
                      : wanted > 0 && address != NULL ? ob_steering_try(address, size, &grant->runway)
                                                      : ob_driver.cuMemAlloc_v2(address, size);
    if (result != CUDA_SUCCESS || ob_driver.cuCtxGetDevice(&device) != CUDA_SUCCESS)
        return result;
    bool is_steered = grant->runway.end != 0;
    grant->headroom =
        is_steered ? ob_headroom_add(device, wanted) : (ob_headroom_grant){0, ob_headroom_allowance(device)};
    uint64_t allowance = grant->headroom.allowance;
    uint64_t room = ob_headroom_is_welcome() ? allowance - ob_min(held, allowance) : 0;
    CUstreamCaptureMode mode = ob_driver_relax_mode(); /* another thread may have begun a capture since */
    for (unsigned i = 0; i < count; i++) {
        if (sizes[i] > room || (is_steered && sizes[i] > OB_RUNWAY_SMALLEST))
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

CUresult ob_serve_obAllocateAt(CUdeviceptr address, size_t size)
{
    CUstreamCaptureMode mode = ob_driver_relax_mode();
    CUresult result = ob_steering_draw(address, size);
    ob_driver_restore_mode(mode);
    return result;
}

/* The program never asked for this, so a failure is not its to hear of. */
CUresult ob_serve_obFreeSpares(const CUdeviceptr *spares, unsigned count, size_t held)
{
    for (unsigned i = 0; spares != NULL && i < count; i++)
        ob_driver.cuMemFree_v2(spares[i]);
    ob_own_account->spares = held;
    return CUDA_SUCCESS;
}
