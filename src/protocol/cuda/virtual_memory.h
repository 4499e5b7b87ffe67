/* Commands about virtual memory. An allocation goes by a name, which stands for the driver's handle. */
#pragma once

#include "protocol/cuda/headroom.h"
#include "protocol/cuda/sharing.h"

/* The client's names are odd, and the worker's even. */
enum { OB_ALLOCATION_NAME_STEP = 2 };

typedef struct ob_allocation_facts {
    size_t granularity; /* zero if the driver does not say */
    uint64_t has_same_properties;
    ob_headroom_grant grant;
} ob_allocation_facts;

/* `wanted` is the headroom to add on the allocation's device. */
CUresult obAllocationCreate(uint64_t name, size_t size, const CUmemAllocationProp *properties, unsigned long long flags,
                            uint64_t wanted, ob_allocation_facts *facts);

/* The same, out of headroom. */
CUresult obAllocationDraw(uint64_t name, size_t size, const CUmemAllocationProp *properties);

/* With a name of zero, it only finds the driver's reason to refuse. */
CUresult obAllocationRetain(uint64_t name, CUdeviceptr address);
CUresult obAllocationRelease(uint64_t name);

/* `location` is where the memory is; its type is invalid if the driver does not say. */
CUresult obAllocationMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                         unsigned long long flags, CUmemLocation *location);
CUresult obAllocationMapWhole(CUdeviceptr address, size_t size, CUmemGenericAllocationHandle handle);

CUresult obAllocationExport(ob_shareable *shareable, CUmemGenericAllocationHandle handle,
                            CUmemAllocationHandleType type, unsigned long long flags);
CUresult obAllocationImport(CUmemGenericAllocationHandle *handle, ob_shareable shareable,
                            CUmemAllocationHandleType type);
