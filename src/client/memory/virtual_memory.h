/* What cuMemMap has mapped. The caller holds the client's lock. */
#pragma once

#include "client/model/ranges.h"

bool ob_mappings_overlap(CUdeviceptr address, size_t size);
