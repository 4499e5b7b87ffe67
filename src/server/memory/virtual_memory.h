/* Allocation and multicast handles, under names. Retaining a mapping must give back the name that made it even after
 * that was released, so a name can come back to life. The worker counts the references that it gave out. */
#pragma once

#include "generated/calls.h"

/* For the decoders: each turns a name into the driver's handle, or the reverse, in place. */
CUresult ob_allocation_import(CUmemGenericAllocationHandle *handle);
CUresult ob_allocation_export(CUmemGenericAllocationHandle *handle);

/* Whether cuMemSetAccess has let the CPU reach all of these addresses. */
bool ob_mapping_has_host_access(CUdeviceptr address, size_t size);
