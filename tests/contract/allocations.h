/* What the contracts on pools, virtual memory and sharing have in common. */
#pragma once

#include "contract.h"

enum { GRANULE = 2 << 20, GRANULE_WORDS = GRANULE / 4 };

static inline CUmemLocation on_device(int device)
{
    return (CUmemLocation){CU_MEM_LOCATION_TYPE_DEVICE, device};
}

static inline CUmemLocation on_host(void)
{
    return (CUmemLocation){CU_MEM_LOCATION_TYPE_HOST_NUMA, 0};
}

/* Host memory, at a reservation of its own, for the host and device 0 to read and write. */
static inline uint32_t *map_on_host(CUmemGenericAllocationHandle handle)
{
    CUdeviceptr address;
    CUmemAccessDesc access[] = {{on_device(0), CU_MEM_ACCESS_FLAGS_PROT_READWRITE},
                                {on_host(), CU_MEM_ACCESS_FLAGS_PROT_READWRITE}};
    MUST(cuMemAddressReserve(&address, GRANULE, 0, 0, 0));
    MUST(cuMemMap(address, GRANULE, 0, handle, 0));
    for (size_t i = 0; i < OB_COUNT(access); i++)
        MUST(cuMemSetAccess(address, GRANULE, &access[i], 1));
    return (uint32_t *)address;
}

static inline CUmemGenericAllocationHandle new_physical_on_host(CUmemAllocationHandleType shared_as)
{
    CUmemGenericAllocationHandle handle;
    CUmemAllocationProp properties = {CU_MEM_ALLOCATION_TYPE_PINNED, shared_as, .location = on_host()};
    MUST(cuMemCreate(&handle, GRANULE, &properties, 0));
    return handle;
}

static inline CUmemoryPool new_pool(CUmemAllocationHandleType shared_as)
{
    CUmemoryPool pool;
    MUST(cuMemPoolCreate(&pool, &(CUmemPoolProps){CU_MEM_ALLOCATION_TYPE_PINNED, shared_as, .location = on_device(0)}));
    return pool;
}

static inline CUmemGenericAllocationHandle new_physical(size_t size, CUmemAllocationHandleType shared_as)
{
    CUmemGenericAllocationHandle handle;
    CUmemAllocationProp properties = {CU_MEM_ALLOCATION_TYPE_PINNED, shared_as, .location = on_device(0)};
    MUST(cuMemCreate(&handle, size, &properties, 0));
    return handle;
}

static inline CUresult set_access(CUdeviceptr address, size_t size, CUmemAccess_flags flags)
{
    return cuMemSetAccess(address, size, &(CUmemAccessDesc){on_device(0), flags}, 1);
}

/* At a reservation of its own, for device 0 to read and write. */
static inline CUdeviceptr map_physical(CUmemGenericAllocationHandle handle, size_t size)
{
    CUdeviceptr address;
    MUST(cuMemAddressReserve(&address, size, 0, 0, 0));
    MUST(cuMemMap(address, size, 0, handle, 0));
    MUST(set_access(address, size, CU_MEM_ACCESS_FLAGS_PROT_READWRITE));
    return address;
}

static inline void expect_filled(CUdeviceptr address, size_t count, uint32_t seed, uint32_t plus, CUstream stream)
{
    uint32_t *words = calloc(count, sizeof *words);
    OK(cuMemcpyDtoHAsync(words, address, count * sizeof *words, stream));
    OK(cuStreamSynchronize(stream));
    PATTERN(words, count, seed, plus);
    free(words);
}

/* Prints what the driver says of an address near `base`, in terms that are the same in every run. */
void describe_pointer(const char *what, CUdeviceptr address, CUdeviceptr base);

static inline uint32_t steps_to_take(void)
{
    return steps_or(10);
}
