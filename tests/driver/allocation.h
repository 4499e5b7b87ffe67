/* Every range of addresses that the device can reach. */
#pragma once

#include "driver.h"

enum { TD_PAGE = 4096 };

typedef enum td_origin { TD_DEVICE, TD_PINNED, TD_REGISTERED, TD_MANAGED, TD_GLOBAL } td_origin;

typedef struct td_allocation {
    td_object object;
    CUcontext context;
    td_origin origin;
    CUdeviceptr start;
    size_t size;
    unsigned flags;
    bool sync_memops;
    uint64_t id;
} td_allocation;

/* Records a range that overlaps no other. It goes with `context`, or through td_object_destroy. */
td_allocation *td_allocation_add(CUcontext context, td_origin origin, CUdeviceptr start, size_t size);
td_allocation *td_allocation_overlapping(CUdeviceptr start, size_t size);
CUresult td_allocation_map(CUcontext context, td_origin origin, size_t size, td_allocation **allocation);

static inline td_allocation *td_allocation_at(CUdeviceptr address)
{
    return td_allocation_overlapping(address, 1);
}

static inline bool td_allocation_on_host(const td_allocation *allocation)
{
    return allocation->origin == TD_PINNED || allocation->origin == TD_REGISTERED;
}

static inline bool td_allocation_holds(const td_allocation *allocation, CUdeviceptr start, size_t size)
{
    return allocation != NULL && size <= allocation->start + allocation->size - start;
}
