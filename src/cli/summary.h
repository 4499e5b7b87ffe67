/* What `outboard run` tells of a job once its command has ended: --report, --stats and --trace. */
#pragma once

#include "job/job_socket.h"
#include "job/key.h"

typedef struct ob_summary {
    const char *report, *stats, *trace;
    int spool;
    int64_t started;
} ob_summary;

/* Rows for a table of ob_option. */
// clang-format off
#define OB_SUMMARY_OPTIONS(summary)                                                                                    \
    {"--report", "FILE", "write the job's calls, round trips and bytes there, as JSON", &(summary).report},            \
    {"--stats", NULL, "end with where the time went, and which calls waited", &(summary).stats},                       \
    {"--trace", "FILE", "write a timeline there, for Perfetto", &(summary).trace}
// clang-format on

static inline bool ob_summary_is_wanted(const ob_summary *summary)
{
    return summary->report != NULL || summary->stats != NULL || summary->trace != NULL;
}

/* Refuses a file that could not be written, or that holds this key. */
ob_status ob_summary_check(const ob_summary *summary, const ob_key *key, ob_error *error);

/* Call just before the command starts. */
ob_status ob_summary_start(ob_summary *summary, ob_error *error);

/* Gives all that it can, whatever fails. */
ob_status ob_summary_give(const ob_summary *summary, const ob_job_name *job, ob_error *error);
