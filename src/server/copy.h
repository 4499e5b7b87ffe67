/* What the worker's copies have in common. */
#pragma once

#include "generated/calls.h"

/* Whether the driver may be given this address where it accepts host and device memory alike. It would take anything
 * that it does not know for the worker's own memory, and copy from or over that. */
bool ob_copy_may_touch(CUdeviceptr address, size_t size);
