/* Counts the memory that the driver holds for this worker, and keeps its key to its limits. It works by replacing
 * functions in `ob_driver`, so nothing that goes through that table can pass it by. docs/server/sharing.md says what
 * counts for how much. */
#pragma once

#include "server/core/driver.h"

/* Call once the driver is loaded, before any thread uses it. */
void ob_quota_install(void);

/* Catches up with what the driver has taken or given back by itself. `closely` asks NVML even if there is no limit. */
void ob_quota_survey(bool closely);

typedef struct ob_device_holding {
    uint64_t asked;    /* by the program */
    uint64_t overhead; /* the driver's own */
} ob_device_holding;

ob_device_holding ob_quota_holding(CUdevice device);

/* All of the device's memory, whatever the limit. */
size_t ob_quota_capacity(CUdevice device);

/* Returns how many contexts there are, which may be more than `capacity`. */
size_t ob_quota_list_contexts(CUcontext *contexts, size_t capacity);
