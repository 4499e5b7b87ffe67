/* Commands about pools, and memory and events that processes share. */
#pragma once

#include "protocol/cuda/types.h"

/* What the driver says of memory that it has just handed out. */
typedef struct ob_memory_facts {
    CUdeviceptr address;
    size_t size; /* zero if not known */
    ob_handle context;
    CUdevice device;
    CUmemorytype type; /* CU_MEMORYTYPE_UNIFIED for managed memory; zero if the driver does not say */
} ob_memory_facts;

/* Stands for a handle or descriptor that stays in the worker that exported it. Any worker on that machine can redeem it
 * there. It fits wherever the driver's own handles do. */
typedef struct ob_token {
    uint64_t worker[2];
    uint64_t offer;
    uint8_t secret[32];
} ob_token;

typedef union ob_shareable {
    ob_token token; /* for CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR */
    CUmemFabricHandle fabric;
} ob_shareable;

static inline bool ob_location_is_host(CUmemLocation location)
{
    return location.type >= CU_MEM_LOCATION_TYPE_HOST && location.type <= CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT;
}

/* The last of these that is about the host, or null. */
static inline const CUmemAccessDesc *ob_host_access_among(const CUmemAccessDesc *access, size_t count)
{
    while (access != NULL && count-- > 0)
        if (ob_location_is_host(access[count].location))
            return &access[count];
    return NULL;
}

/* Zero for an attribute that we do not know. */
static inline size_t ob_pool_attribute_size(CUmemPool_attribute attribute)
{
    if (attribute < CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES || attribute > CU_MEMPOOL_ATTR_USED_MEM_HIGH)
        return 0;
    return attribute < CU_MEMPOOL_ATTR_RELEASE_THRESHOLD ? sizeof(int) : sizeof(cuuint64_t);
}

/* From the current pool of the stream's device if `pool` is null. */
CUresult obPoolAllocate(ob_memory_facts *facts, size_t size, CUmemoryPool pool, CUstream stream);
/* Allocates and frees in a stream that is not being captured, to learn whether the driver allows that now. */
CUresult obPoolTry(CUstream stream);
CUresult obPoolExport(ob_shareable *shareable, CUmemoryPool pool, CUmemAllocationHandleType type,
                      unsigned long long flags);
CUresult obPoolImport(CUmemoryPool *pool, ob_shareable shareable, CUmemAllocationHandleType type,
                      unsigned long long flags);
CUresult obPoolExportPointer(CUmemPoolPtrExportData *data, CUdeviceptr address);
CUresult obPoolImportPointer(ob_memory_facts *facts, CUmemoryPool pool, CUmemPoolPtrExportData data);

CUresult obIpcOpenMemory(ob_memory_facts *facts, CUipcMemHandle handle, unsigned flags);

/* No process holds the descriptor that stood for this offer any longer. */
CUresult obOfferWithdraw(uint64_t offer);
