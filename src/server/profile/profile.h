/* Times the work of the commands that the client has numbered: with NVIDIA's CUPTI if the server has it, and otherwise
 * with events. Until a client asks, nothing in this folder runs but `ob_instrumented_graph_prepare`. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* The client's number for the command that this thread is running; zero if its work is not to be timed. */
uint32_t ob_profile_correlation(void);

/* Whether events do the timing, or would if it began now. */
bool ob_profile_leans_on_events(void);

/* Call after queueing work that is being timed. */
void ob_profile_expect_records(void);
