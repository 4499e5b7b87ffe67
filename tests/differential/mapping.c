/* Buffers that are made and freed as NCCL's are. */
#include "run.h"

enum { GRANULE = 2 << 20 };

CUresult mapping_make(const buffer *wanted, uint8_t **address)
{
    size_t size = ob_align_up(wanted->size, GRANULE);
    CUmemAllocationProp properties = {CU_MEM_ALLOCATION_TYPE_PINNED, .location.type = CU_MEM_LOCATION_TYPE_DEVICE};
    CUmemGenericAllocationHandle handle;
    CUdeviceptr base = 0;
    CUresult result = cuCtxGetDevice(&properties.location.id);
    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    result = result ? result : cuMemCreate(&handle, size, &properties, 0);
    result = result ? result : cuMemAddressReserve(&base, size, 0, 0, 0);
    result = result ? result : cuMemMap(base, size, 0, handle, 0);
    result = result ? result : cuMemRelease(handle);
    *address = (uint8_t *)(uintptr_t)base;
    return result ? result : cuMemSetAccess(base, size, &access, 1);
}

CUresult mapping_free(uint8_t *address)
{
    CUmemGenericAllocationHandle handle;
    size_t size;
    CUresult result = cuMemRetainAllocationHandle(&handle, address);
    result = result ? result : cuMemGetAddressRange(NULL, &size, (uintptr_t)address);
    result = result ? result : cuMemUnmap((uintptr_t)address, size);
    result = result ? result : cuMemRelease(handle);
    return result ? result : cuMemAddressFree((uintptr_t)address, size);
}
