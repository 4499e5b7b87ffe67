/* A job's counters, as `outboard run --report` and `--stats` give them. */
#pragma once

#include "job/job.h"

/* Functions are matched by name, since each library numbers its own. `part` is a total, or a process's counters, which
 * may still be counting; its session lasted until `now`. */
void ob_report_add(ob_job_counters *total, const ob_job_counters *part, int64_t now);

/* These take a `total` that `ob_report_add` made. */
ob_status ob_report_write(const ob_job_counters *total, const char *path, ob_error *error);
void ob_report_print_stats(const ob_job_counters *total, int64_t elapsed);
