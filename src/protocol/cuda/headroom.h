/* Headroom is memory that the worker holds on a device for allocations that the client has yet to post. Each waited
 * allocation may ask for more of it. */
#pragma once

#include "protocol/cuda/types.h"

/* Headroom is counted in these, and so is each allocation that draws on it. */
#define OB_GRANULE ((size_t)2 << 20)

typedef struct ob_headroom_grant {
    uint64_t granted;   /* more than there was */
    uint64_t allowance; /* the share of the device's free memory that a session may hold ahead; zero if not known */
} ob_headroom_grant;

CUresult obHeadroomReturn(CUdevice device, uint64_t size);
