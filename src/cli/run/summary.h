/* What `outboard run` tells of a job once its command has ended: --report, --stats and --trace. */
#pragma once

#include "cli/options/flags.h"
#include "job/job_socket.h"
#include "job/key.h"

typedef struct ob_summary {
    int spool;
    int64_t started;
} ob_summary;

static inline bool ob_summary_is_wanted(void)
{
    return ob_flags.report != NULL || ob_flags.stats != NULL || ob_flags.trace != NULL;
}

/* Refuses a file that could not be written, or that holds this key. */
ob_status ob_summary_check(const ob_key *key, ob_error *error);

/* Call just before the command starts. */
ob_status ob_summary_start(ob_summary *summary, ob_error *error);

/* Gives all that it can, whatever fails. */
ob_status ob_summary_give(const ob_summary *summary, const ob_job_name *job, ob_error *error);
