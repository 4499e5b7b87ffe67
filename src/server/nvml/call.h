/* One NVML call on the server: checks the request, rebuilds the arguments, and turns what NVML wrote into a reply. */
#pragma once

#include <nvml.h>

#include "protocol/nvml.h"

/* Runs `entry`, which is ob_nvml_functions[index]. The caller frees each of the reply's parts, whatever the result. */
nvmlReturn_t ob_nvml_run(size_t index, void *entry, const ob_nvml_bytes *request, ob_nvml_bytes *reply);
