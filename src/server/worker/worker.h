/* The services that a worker process gives to one session. Each runs in a process of its own, freshly executed. */
#pragma once

#include "base/error.h"
#include "link/link.h"

/* Serves CUDA calls with the driver at `driver_path` until the link ends, then exits the process. */
_Noreturn void ob_worker_serve_cuda(ob_link *link, const char *driver_path);

/* Serves NVML calls until the link ends. `driver_path` is the CUDA driver's: NVML is looked for beside it. */
_Noreturn void ob_worker_serve_nvml(ob_link *link, const char *driver_path);
