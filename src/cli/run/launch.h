/* Running the user's command so that nobody can tell `outboard run` stands in front of it. */
#pragma once

#include "base/error.h"

/* Becomes the command. If that fails, exits as a shell would: 127 when there is no such command, else 126. */
_Noreturn void ob_launch_in_place(char **command);

/* For when something must happen afterwards: runs the command as a child, passing signals and stops through. Returns
 * with all signals blocked. */
ob_status ob_launch_and_wait(char **command, int *wait_status, ob_error *error);

/* Dies of the signal in `wait_status`, or returns its exit status. */
int ob_launch_end_alike(int wait_status);
