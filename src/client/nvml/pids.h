/* The process ids in NVML's calls, which protocol/process_ids.h translates. The caller holds the session's lock, and
 * has selected `server`. `index` is the function's; one that has no pid is left alone. */
#pragma once

#include <nvml.h>

#include "protocol/nvml.h"

nvmlReturn_t ob_nvml_translate_asked_pid(size_t index, const ob_nvml_bytes *request, size_t server);
nvmlReturn_t ob_nvml_translate_listed_pids(size_t index, const ob_nvml_bytes *reply, size_t server);
