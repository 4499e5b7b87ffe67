/* A job's watcher: a background process that tells the server when a member dies, and adds up their counters. It lives
 * apart from the terminal and the process group, so it outlasts whatever kills the job. */
#pragma once

#include "job/job_socket.h"

/* The watcher stays until the calling process (or what it executes) and every member have gone. */
ob_status ob_watcher_start(ob_job_name *name, ob_error *error);

/* False if the watcher has been killed. */
bool ob_watcher_total(const ob_job_name *name, ob_job_counters *total);
