/* A job's counters, as `outboard run --report` and `--stats` give them. */
#pragma once

#include "job/job.h"

/* The part of the counters that says where the time went. */
typedef struct ob_job_times {
    uint64_t nanoseconds[OB_CAUSES], sessions, session_nanoseconds;
} ob_job_times;

void ob_report_add_times(ob_job_times *total, const ob_job_counters *part, int64_t now);

/* What those times are parts of: the command's own, or its processes' together if that is more. */
uint64_t ob_report_whole_time(const ob_job_times *times, uint64_t elapsed);

/* Functions are matched by name, since each library numbers its own. `part` is a total, or a process's counters, which
 * may still be counting; its session lasted until `now`. */
void ob_report_add(ob_job_counters *total, const ob_job_counters *part, int64_t now);

/* These take a `total` that `ob_report_add` made. */
ob_status ob_report_write(const ob_job_counters *total, const char *path, ob_error *error);
void ob_report_print_stats(const ob_job_counters *total, int64_t elapsed);
