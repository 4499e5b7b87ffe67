/* Every range of addresses that the device can reach. */
#pragma once

#include "driver.h"

enum { TD_PAGE = 4096 };

typedef enum td_origin { TD_DEVICE, TD_PINNED, TD_REGISTERED, TD_MANAGED, TD_GLOBAL, TD_POOLED, TD_MAPPED } td_origin;

typedef struct td_allocation {
    td_object object;
    CUcontext context; /* null for pooled and mapped memory, which `source` gave */
    td_device *device;
    void *source;
    void (*let_go)(struct td_allocation *);
    bool denied; /* a mapping with no access yet */
    int file;    /* once exported; else zero */
    td_origin origin;
    CUdeviceptr start;
    size_t size;
    unsigned flags;
    bool sync_memops;
    bool managed_variable;
    bool of_graph;
    bool in_host_pool;
    bool is_freed; /* in a stream that has yet to get there */
    uint64_t id;
} td_allocation;

/* Records a range that overlaps no other. It goes with `context`, or through td_object_destroy. */
td_allocation *td_allocation_add(CUcontext context, td_origin origin, CUdeviceptr start, size_t size);
td_allocation *td_allocation_overlapping(CUdeviceptr start, size_t size);
void td_allocations_visit(void (*visit)(td_allocation *));
CUresult td_allocation_map(CUcontext context, td_origin origin, size_t size, td_allocation **allocation);

/* For work that runs, perhaps from a graph, after its memory may have been freed. Takes the lock. */
CUresult td_allocation_fault_if_gone(CUdeviceptr address);

/* virtual_memory.c: the reservation that holds a mapping, and how its memory may be shared. */
CUdeviceptr td_reservation_of(const td_allocation *mapping, size_t *size);
CUmemAllocationHandleType td_handle_types_of(const td_allocation *mapping);

/* ipc.c: what another process needs to map an allocation, in CU_IPC_HANDLE_SIZE bytes. */
CUresult td_allocation_export(td_allocation *allocation, void *handle);
CUresult td_allocation_import(CUcontext context, const void *handle, td_allocation **allocation);

static inline td_allocation *td_allocation_at(CUdeviceptr address)
{
    return td_allocation_overlapping(address, 1);
}

static inline bool td_allocation_on_host(const td_allocation *allocation)
{
    return allocation->origin == TD_PINNED || allocation->origin == TD_REGISTERED || allocation->in_host_pool;
}

static inline bool td_allocation_holds(const td_allocation *allocation, CUdeviceptr start, size_t size)
{
    while (allocation != NULL && allocation->origin == TD_MAPPED && !allocation->denied &&
           size > allocation->start + allocation->size - start) /* mappings join up */
        allocation = td_allocation_at(allocation->start + allocation->size);
    return allocation != NULL && !allocation->denied && size <= allocation->start + allocation->size - start;
}
