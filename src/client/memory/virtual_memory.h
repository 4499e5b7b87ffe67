/* What cuMemMap has mapped. The caller holds the client's lock. */
#pragma once

#include "client/model/ranges.h"

bool ob_mappings_overlap(CUdeviceptr address, size_t size);

/* How the allocation that is mapped at `address` may be shared. False if only the driver knows. */
bool ob_mapping_handle_types(CUdeviceptr address, uint64_t *types);
