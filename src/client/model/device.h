/* The devices, as described once at cuInit. */
#pragma once

#include "client/session/session.h"

static inline bool ob_device_exists(CUdevice device)
{
    return device >= 0 && device < ob_the_session.device_count;
}

static inline int ob_device_attribute(CUdevice device, CUdevice_attribute attribute)
{
    return ob_the_session.devices[device].attributes[attribute];
}
