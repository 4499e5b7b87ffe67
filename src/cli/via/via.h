/* `--via` starts a server for one job, through ssh, Slurm or Kubernetes. docs/use/via.md describes it.
 *
 * A controller on this machine runs a remote shell, which runs a script that starts `outboard host` on the far machine.
 * That host runs `outboard serve`. The remote shell's stdin and stdout carry a tunnel between the controller and the
 * host. */
#pragma once

#include <stdbool.h>

#include "job/job_socket.h"

typedef struct ob_via {
    bool may_have_standby; /* the caller sets this */
    bool is_started, is_tunnelled;
    int controller; /* a socket to the process that holds the server */
} ob_via;

/* Does nothing unless `--via` is given and outranks `--server`. Otherwise it starts the server, puts its address and
 * key in the environment, and clears their flags. The server stops when this process ends. */
ob_status ob_via_start(ob_via *via, ob_error *error);

/* Keeps the server for as long as the job's monitor stays, too. */
void ob_via_follow(const ob_via *via, const ob_job_name *job);

/* Stops the server now, and waits for that. */
void ob_via_stop(const ob_via *via);
