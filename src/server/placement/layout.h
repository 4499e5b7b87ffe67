/* Which device memory the session has, and where: blocks from cuMemAlloc and cuMemAllocManaged, and the reservations,
 * allocations and mappings of the virtual memory calls, of which pools are made too. Wrappers in `ob_driver` keep the
 * list. */
#pragma once

#include "server/handover/record.h"

/* In the order in which they must be made. */
typedef enum ob_region_kind {
    OB_REGION_GRAPH_RANGE,       /* the addresses of all graph memory. graph_allocations.c adds it to the list */
    OB_REGION_MANAGED_VARIABLES, /* slots that hold __managed__ variables. variables.c adds them */
    OB_REGION_RESERVATION,
    OB_REGION_BLOCK,
    OB_REGION_ALLOCATION,
    OB_REGION_MAPPING,
    OB_REGION_KINDS
} ob_region_kind;

/* It crosses as it is. Nothing in it changes, but for `syncs_memops`. */
typedef struct ob_region {
    uint64_t serial;
    uint32_t kind;
    uint16_t syncs_memops, is_managed; /* of a block */
    uint64_t address, size;            /* an allocation's address is the driver's handle */
    ob_handle context;                 /* of a block */
    uint64_t allocation;               /* of a mapping: its serial */
    uint8_t access[OB_MAX_DEVICES];    /* of a mapping */
    CUmemAllocationProp properties;    /* of an allocation, or that of a mapping; the place of graph memory */
} ob_region;

/* The serial of a region that is not listed here. */
static inline uint64_t ob_region_serial_at(uint64_t address)
{
    return address | UINT64_C(1) << 63;
}

void ob_layout_start(void);
void ob_layout_forget_context(ob_handle context);

/* All the regions, by kind and then address. The caller frees them. */
ob_status ob_layout_list(ob_buffer *regions, ob_error *error);

/* Whether a block or mapping is still there. It stays until the caller's `ob_contexts_hold` ends. */
bool ob_layout_has(const ob_region *region);

/* Whether exactly that is a block of managed memory. */
bool ob_layout_has_managed(uint64_t address, size_t size);

static inline bool ob_region_is_writable(const ob_region *region)
{
    return region->kind == OB_REGION_BLOCK ||
           (region->kind == OB_REGION_MAPPING &&
            region->access[region->properties.location.id] == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
}

/* OB_AGAIN if an allocation may hold data, and no mapping could restore that. */
ob_status ob_layout_check(ob_error *error);

/* The serial of the allocation with this handle, or zero. */
uint64_t ob_layout_allocation_serial(CUmemGenericAllocationHandle real);
