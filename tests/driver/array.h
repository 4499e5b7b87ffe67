/* Arrays: packed rows of device memory. */
#pragma once

#include "driver.h"

/* Rewrites each end that is an array as device memory. Takes the lock itself. */
CUresult td_arrays_resolve(CUDA_MEMCPY3D *copy);
