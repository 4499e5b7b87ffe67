/* Background processes that outlast the command that `outboard run` becomes. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* Forks twice, so that the command does not find a child that it never started. The new process has left our process
 * group, and if asked our session too. Returns 0 there and 1 here, or -1 with errno set. */
int ob_fork_orphan(bool leaves_session);

/* A descriptor that becomes readable when the process ends; -1 before Linux 5.3. */
int ob_process_open(pid_t pid);
