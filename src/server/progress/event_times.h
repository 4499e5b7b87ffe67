/* Reads the times of events once they have completed, and sends them with the next wait's reply, so that
 * cuEventElapsedTime need not ask. */
#pragma once

#include "generated/calls.h"

/* Call once `event` is recorded. Its time is sent under `name` and `serial`; with no memory for that, the client asks.
 */
void ob_event_times_follow(CUevent event, ob_handle name, uint64_t serial);

/* Call after a wait in `context`, which is current, and before its reply. */
void ob_event_times_send(ob_handle context);

/* Call before the context is destroyed. */
void ob_event_times_forget_context(ob_handle context);

/* For a session that has moved so many times. The client then subtracts no time of an earlier worker's from ours. */
void ob_event_times_begin_era(uint64_t moves);
