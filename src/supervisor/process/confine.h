/* A worker's sandbox: no new privileges, a seccomp filter, and Landlock's rules for files. Each step holds for the
 * calling thread and for the threads and processes that it then makes. */
#pragma once

#include "server/core/worker_config.h"

/* Takes every step that this kernel has. A step that it has and that fails is an error. */
ob_status ob_confine(const ob_worker_config *config, ob_error *error);

/* Logs what `ob_confine` will do on this kernel. */
void ob_confine_announce(void);

/* The kernel's version of Landlock; 0 if it has none. */
int ob_landlock_version(void);

/* Leaves open only the system's and the driver's files, less the configuration's `hidden`, and its `own`. The memory,
 * descriptors and environment of other processes are out of reach too. Sets errno on failure. */
bool ob_landlock_enter(const ob_worker_config *config);
