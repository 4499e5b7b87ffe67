/* Reads the times of events once they have completed, and sends them with the next wait's reply, so that
 * cuEventElapsedTime need not ask. */
#pragma once

#include "generated/calls.h"

/* Call after a wait in `context`, which is current, and before its reply. */
void ob_event_times_send(ob_handle context);

/* Call before the context is destroyed. */
void ob_event_times_forget_context(ob_handle context);
