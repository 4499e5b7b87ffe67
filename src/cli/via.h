/* `--via`: a server that is started for one job, through ssh, Slurm or Kubernetes. See docs/use/via.md. */
#pragma once

#include <stdbool.h>

#include "job/job_socket.h"

typedef struct ob_via {
    const char *target, *options, *serve, *tunnel, *port, *grace, *gpus, *image, *pod;
    bool is_started, is_tunnelled;
    int holder; /* a socket to the process that holds the server */
} ob_via;

/* Rows for a command's table of options. */
// clang-format off
#define OB_VIA_OPTIONS(via) \
    {"--via", "WAY", "start a server for this command: ssh://[USER@]HOST[:PORT], slurm or kubernetes", &(via).target}, \
    {"--via-options", "OPTIONS", "for ssh, srun or kubectl", &(via).options}, \
    {"--via-serve", "OPTIONS", "for that server, as for `outboard serve`", &(via).serve}, \
    {"--via-grace", "TIME", "how long it waits for a client that was cut off; default: 24h", &(via).grace}, \
    {"--via-port", "PORT", "where it listens; default: any free port", &(via).port}, \
    {"--via-tunnel", NULL, "open no port to the network, and go through ssh or srun", &(via).tunnel}, \
    {"--via-gpus", "COUNT", "GPUs to ask Slurm or Kubernetes for; default: 1", &(via).gpus}, \
    {"--via-image", "IMAGE", "the pod's image; default: ubuntu:24.04", &(via).image}, \
    {"--via-pod", "FILE", "a patch for the pod, as for `kubectl patch`", &(via).pod}
// clang-format on

/* Does nothing unless `--via` is given and outranks `--server`. Otherwise it starts the server, puts its address and
 * key in the environment, and clears the two flags. The server stops when this process ends. */
ob_status ob_via_start(ob_via *via, const char **server_flag, const char **key_file_flag, ob_error *error);

/* Keeps the server for as long as the job's watcher stays, too. */
void ob_via_follow(const ob_via *via, const ob_job_name *job);

/* Stops the server now, and waits for that. */
void ob_via_stop(const ob_via *via);
