/* Times the work of the commands that the client has numbered: with NVIDIA's CUPTI if the server has it, and otherwise
 * with events. Nothing here runs, and no driver function is wrapped, until a client asks. */
#pragma once

#include <stdint.h>

/* The client's number for the command that this thread is running; zero if its work is not to be timed. */
uint32_t ob_profile_correlation(void);

/* Call after queueing work that is being timed. */
void ob_profile_expect_records(void);
