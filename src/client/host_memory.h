/* Pinned and registered host memory. It is plain memory of the client's until its address escapes to the device. */
#pragma once

#include "client/ranges.h"

/* Shares each host range that an aligned word of these bytes points into: they are on their way to device code. */
CUresult ob_host_memory_scan(ob_thread *thread, const void *bytes, size_t size);
