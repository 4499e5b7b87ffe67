/* Allocation and multicast handles. They reach the client as the driver's own numbers, since retaining a mapping must
 * give back the number that made it even after that was released. The worker counts the references that it gave out. */
#pragma once

#include "generated/calls.h"

/* The decoders check each handle that comes from the client, and count a reference for each that goes there. */
CUresult ob_allocation_check(const CUmemGenericAllocationHandle *handle);
CUresult ob_allocation_hold(const CUmemGenericAllocationHandle *handle);

/* Whether cuMemSetAccess has let the CPU reach all of these addresses. */
bool ob_mapping_has_host_access(CUdeviceptr address, size_t size);
