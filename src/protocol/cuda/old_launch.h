/* The deprecated launch that spans devices. */
#pragma once

#include "protocol/cuda/launch.h"

typedef struct ob_device_launch {
    ob_handle function, stream;
    ob_launch_shape shape;
} ob_device_launch;

/* `parameters` holds a wire block for each launch. */
CUresult obLaunchOnDevices(const ob_device_launch *launches, unsigned count, const void *parameters, size_t size,
                           unsigned flags);
