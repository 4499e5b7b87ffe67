/* A remote shell is one run of ssh, srun or kubectl. This follows it from its start until the host has answered, and
 * then hands over its pipes, which carry the tunnel. */
#pragma once

#include <event2/event.h>

#include "cli/via/backend.h"
#include "cli/via/script.h"

typedef struct ob_remote_shell ob_remote_shell;

typedef struct ob_remote_shell_options {
    struct event_base *loop;
    const ob_plan *plan;
    const ob_program *program;
    const char *host_name; /* of the host to return to, quietly; null for a new one */
    pid_t terminal_group;  /* the process group that may use the terminal */

    /* One of these is called, once. `ready` takes over the pipes. OB_CLOSED: that host has gone. OB_DENIED: the login
     * was refused. */
    void (*ready)(int in, int out);
    void (*fail)(const ob_error *error);
} ob_remote_shell_options;

/* Null if no process can be started. */
ob_remote_shell *ob_remote_shell_start(const ob_remote_shell_options *how);

/* Gives the process `patience` to leave by itself, and then ends it. Takes null. */
void ob_remote_shell_free(ob_remote_shell *shell, int64_t patience);
