/* The allocations that cuMemCreate has made. Imported ones and multicast objects have no record, and their calls wait.
 * The caller holds the client's lock. */
#pragma once

#include "client/model/context.h"

typedef struct ob_allocation {
    CUmemGenericAllocationHandle handle;
    size_t size;
    CUmemAllocationProp properties;
    bool is_ordinary; /* device memory in granules, whose properties are what was asked for */
    uint64_t references, mappings;
} ob_allocation;

/* Null for none. Good until the next pause. */
ob_allocation *ob_allocation_find(CUmemGenericAllocationHandle handle);

/* Whether one reference or mapping less may go unseen by the worker for a moment. */
bool ob_allocation_may_drop_late(const ob_allocation *allocation);

/* One of its mappings has gone. */
void ob_allocation_note_unmapped(CUmemGenericAllocationHandle handle);

/* As cuMemRetainAllocationHandle, at an address where `mapped` is mapped; that is zero if nothing is. */
CUresult ob_allocation_retain(ob_thread *thread, CUmemGenericAllocationHandle mapped, CUdeviceptr address);
