/* NVML's answers that api/nvml/ marks `unchanging`, kept for each server from nvmlInit to the last nvmlShutdown. All
 * of this needs the session's lock, and `server` must be the selected one. */
#pragma once

#include <nvml.h>

#include "protocol/nvml.h"

/* As `ob_nvml_exchange`. What has to be asked takes along the questions that usually follow it. */
nvmlReturn_t ob_nvml_cache_exchange(size_t server, size_t index, ob_nvml_message *request, ob_nvml_message *reply);

/* The same for a form of nvmlInit. */
nvmlReturn_t ob_nvml_cache_initialize(size_t server, size_t index, ob_nvml_message *request, ob_nvml_message *reply);

void ob_nvml_cache_clear(size_t server);
