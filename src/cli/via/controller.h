/* The controller, `outboard-via`, is the near end of `--via`: a background process that starts the server, keeps a
 * tunnel to it, and stops it when the job has ended. It is outside the job's process group, so it outlasts whatever
 * kills the job. */
#pragma once

#include "cli/via/backend.h"
#include "cli/via/tunnel.h"

/* Its one message on the control socket. It is then sent an ob_job_name to follow, or an empty one to stop at once. */
typedef struct ob_controller_report {
    ob_error error;
    ob_address direct, tunnelled;
} ob_controller_report;

/* Returns the control socket, or -1 with errno set. */
int ob_controller_start(const ob_plan *plan, const ob_start_note *start);
