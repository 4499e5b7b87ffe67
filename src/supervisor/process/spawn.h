/* Starting the supervisor's children. Each is `outboard worker ROLE DRIVER`, freshly executed. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "link/core/crypto.h"
#include "link/core/settings.h"
#include "server/core/worker_config.h"

#define OB_ROLE_CUDA "cuda"
#define OB_ROLE_NVML "nvml"
#define OB_ROLE_SMI "smi"
#define OB_ROLE_STORE "store"
#define OB_ROLE_STATUS "status"
#define OB_ROLE_SPARE "standby" /* loads the driver, and then is a CUDA worker */
#define OB_ROLE_PROBE "probe"

enum {
    OB_CHILD_CHANNEL_FD = 3,  /* to the supervisor: a worker is handed sockets there, a probe writes its answer */
    OB_WORKER_GRACE_MS = 150, /* how long a worker whose client has gone may take to leave by itself */
};

/* Comes with each of a worker's sockets. */
typedef struct ob_handover {
    ob_secret secret; /* of that connection */
    uint8_t lane, scheme;
    ob_link_settings settings;
} ob_handover;

/* In the place of a lane: the socket starts a second link, on which a session arrives from another server. */
enum { OB_LANE_OF_FEED = UINT8_MAX };

typedef struct ob_probe_answer {
    ob_error result;
    ob_gpu_list gpus;
} ob_probe_answer;

/* Returns the child, and the supervisor's end of the channel; or -1 with errno set. */
pid_t ob_spawn(const char *role, const char *driver_path, int *channel);

/* As `fork`. The child dies with this process, and has every signal blocked. */
pid_t ob_fork(void);

/* Has the kernel, when it runs out of memory, kill a later worker before a store that holds this share of it all. */
void ob_spawn_rank_above(double store_share);

/* For a new child: has it killed when `parent` dies. False if that has already happened. */
bool ob_die_with_parent(pid_t parent);
