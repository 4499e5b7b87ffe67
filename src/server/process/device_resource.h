/* Device resources. Most of a CUdevResource is the driver's private bytes, which it trusts, so only those that it gave
 * out may come back. */
#pragma once

#include "protocol/cuda/types.h"

CUresult ob_device_resource_remember(const CUdevResource *resource);
CUresult ob_device_resource_check(const CUdevResource *resource);
