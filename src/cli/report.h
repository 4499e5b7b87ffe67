/* `outboard run --report`. */
#pragma once

#include "protocol/job.h"

/* Functions are matched by name, since each library numbers its own. `part` may still be counting. */
void ob_report_add(ob_job_counters *total, const ob_job_counters *part);

/* Writes a `total` that `ob_report_add` made, as JSON. */
ob_status ob_report_write(const ob_job_counters *total, const char *path, ob_error *error);
