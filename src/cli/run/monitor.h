/* A job's monitor, `outboard-watch`: a background process that tells the server when one of the job's processes dies,
 * and adds up their counters. It lives apart from the terminal and the process group, so it outlasts whatever kills the
 * job. */
#pragma once

#include "job/job_socket.h"

/* Names the job in the environment. The monitor stays until the calling process (or what it executes) and all that have
 * enrolled have gone. */
ob_status ob_monitor_start(ob_job_name *name, ob_error *error);

/* False if the monitor has been killed. */
bool ob_monitor_total(const ob_job_name *name, ob_job_counters *total);
