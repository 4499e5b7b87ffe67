/* The worker of one CUDA session: a process of its own, freshly executed. */
#pragma once

#include "base/error.h"
#include "link/link.h"

/* Serves CUDA calls with the driver at `driver_path` until the link ends, then exits the process. */
_Noreturn void ob_worker_serve_cuda(ob_link *link, const char *driver_path);
