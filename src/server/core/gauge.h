/* What only NVML can tell a process about a GPU. NVML may be missing. A GPU goes by its name in
 * CUDA_VISIBLE_DEVICES.
 *
 * A helper process asks, started by the first question: in a process that is checkpointed, NVML's calls block too. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define OB_ROLE_GAUGE "gauge"

/* For the helper: answers on its standard input until that ends. */
_Noreturn void ob_gauge_serve(const char *driver_path);

/* NVML is looked for beside the driver. */
void ob_gauge_locate(const char *driver_path);

/* Null, with `dlerror` set, if it does not load. */
void *ob_gauge_open_library(const char *driver_path);

/* The GPU's number in nvidia-smi. */
bool ob_gauge_number(const char *gpu, unsigned *number);

bool ob_gauge_free_memory(const char *gpu, uint64_t *bytes);

/* All that this process holds there. False in those containers where NVML knows it by another pid. */
bool ob_gauge_own_memory(const char *gpu, uint64_t *bytes);
