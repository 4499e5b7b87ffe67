/* The allow-list of nvidia-smi's arguments: those that only ask, and change nothing. Anything not listed is refused, so
 * a new option is safe by default. */
#pragma once

#include "server/core/worker_config.h"

/* Returns the first of the null-terminated `arguments` that is not allowed, or null if all are. */
const char *ob_smi_first_refused(char *const *arguments);

/* Makes a query that is not refused cover only `gpus`, unless there are none. `arguments` has room for two more. */
ob_status ob_smi_keep_to(const ob_gpu_list *gpus, char **arguments, ob_error *error);
