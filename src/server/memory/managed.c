/* The driver's own managed memory. Its mirror is paged, so the worker touches only the pages that the client has. */
#include "mirror/pages.h"
#include "server/core/driver.h"
#include "server/progress/mirror.h"

CUresult ob_serve_obManagedAllocate(CUdeviceptr *address, size_t size, uint32_t id)
{
    if (size == 0 || size % OB_PAGE_BYTES != 0)
        return CUDA_ERROR_INVALID_VALUE;
    if (!ob_mirror_could_fit(size))
        return CUDA_ERROR_OUT_OF_MEMORY;
    CUstreamCaptureMode mode = ob_driver_relax_mode();
    CUresult result = ob_driver.cuMemAllocManaged(address, size, CU_MEM_ATTACH_GLOBAL);
    if (result == CUDA_SUCCESS) {
        ob_mirror_span span = {id, *address, size, true, OB_MIRROR_MANAGED | OB_MIRROR_PAGED};
        result = *address % OB_PAGE_BYTES == 0 ? ob_mirror_add(span) : CUDA_ERROR_NOT_SUPPORTED;
        if (result != CUDA_SUCCESS)
            ob_driver.cuMemFree_v2(*address);
    }
    ob_driver_restore_mode(mode);
    return result;
}

CUresult ob_serve_obManagedFree(CUdeviceptr address)
{
    if (ob_mirror_pages_overlap(address, 1))
        return CUDA_ERROR_INVALID_VALUE;
    CUstreamCaptureMode mode = ob_driver_relax_mode();
    CUresult result = ob_driver.cuMemFree_v2(address);
    ob_driver_restore_mode(mode);
    return result;
}

CUresult ob_serve_obManagedAdvise(CUdeviceptr address, size_t size, CUmem_advise advice, CUdevice device)
{
    if (ob_mirror_covers(address, size))
        ob_driver.cuMemAdvise(address, size, advice, device);
    return CUDA_SUCCESS;
}

CUresult ob_serve_obManagedPrefetch(CUdeviceptr address, size_t size, CUdevice device, CUstream stream)
{
    if (ob_mirror_covers(address, size))
        ob_driver.cuMemPrefetchAsync(address, size, device, stream);
    return CUDA_SUCCESS;
}
