/* Helps the controller to run in the background: leaving the job's descriptors, and noticing when the job ends. */
#pragma once

#include <sys/types.h>

#include "job/job_socket.h"

enum { OB_CONTROL_FD = 3 };

/* Lets go of every descriptor but stderr, and `control`, which becomes OB_CONTROL_FD. */
void ob_background_enter(int control);

typedef struct ob_followed {
    pid_t owner;  /* `outboard run`, or the command that it became; 0 once that has ended */
    int owner_fd; /* from ob_process_open */
    ob_job_name job;
} ob_followed;

/* Whether the owner or the job's monitor is still there. Lets go of stderr when the owner has ended. */
bool ob_followed_lives(ob_followed *followed);

/* Answers in the place of a server that has gone, so that a process does not wait out its grace. Closes the socket. */
void ob_turn_away(int socket);
