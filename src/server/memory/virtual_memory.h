/* Allocation and multicast handles, under names. Retaining a mapping must give back the name that made it even after
 * that was released, so a name can come back to life. The worker counts the references that it gave out. */
#pragma once

#include "generated/calls.h"

/* For the decoders: each turns a name into the driver's handle, or the reverse, in place. */
CUresult ob_allocation_import(CUmemGenericAllocationHandle *handle);
CUresult ob_allocation_export(CUmemGenericAllocationHandle *handle);

/* Whether cuMemSetAccess has let the CPU reach all of these addresses. */
bool ob_mapping_has_host_access(CUdeviceptr address, size_t size);

/* For a session that moves, while no command runs. `visit` is given each of the driver's references that a name holds.
 * The other worker adopts one for each, and goes on from the last name. */
uint64_t ob_allocations_visit(void (*visit)(void *argument, uint64_t name, CUmemGenericAllocationHandle real),
                              void *argument);
CUresult ob_allocation_adopt(uint64_t name, CUmemGenericAllocationHandle real);
void ob_allocations_go_on_from(uint64_t last);
