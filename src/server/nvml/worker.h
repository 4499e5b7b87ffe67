/* The worker of one NVML session: a process of its own, freshly executed. */
#pragma once

#include "link/link.h"

/* Serves NVML calls until the link ends. `driver_path` is the CUDA driver's: NVML is looked for beside it. */
_Noreturn void ob_worker_serve_nvml(ob_link *link, const char *driver_path);
