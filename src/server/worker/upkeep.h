/* The thread that looks after a session: it keeps the account up to date, parks the session and wakes it, and warns of
 * a drain. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "generated/calls.h"

/* Call once the driver is loaded, before any thread uses it. */
bool ob_upkeep_start(void);

/* The receiving thread brackets each message with these. The first returns once the session is awake. */
void ob_upkeep_begin_message(size_t size);
void ob_upkeep_end_message(void);

/* For an executor: parks the session, until its next message. NOT_READY if other work goes on, and NOT_SUPPORTED if it
 * cannot be parked, which is logged. */
CUresult ob_upkeep_park_now(void);
