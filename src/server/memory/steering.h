/* Has the driver put large blocks on the runway (protocol/cuda/runway.h), in the current context. */
#pragma once

#include "protocol/cuda/runway.h"
#include "protocol/window.h"

void ob_steering_start(ob_window window);

/* As cuMemAlloc. If the block could be steered, `*rest` is the runway for those that follow, and otherwise zeroes. */
CUresult ob_steering_try(CUdeviceptr *address, size_t size, ob_runway *rest);

/* Allocates the runway's next block, out of the device's headroom. */
CUresult ob_steering_draw(CUdeviceptr address, size_t size);
