/* Moving this worker's GPU memory to host memory and back, with the driver's checkpoint calls. */
#pragma once

#include <stdbool.h>

/* Starts to watch for what must not be interrupted. Call before any thread uses the driver. */
void ob_park_prepare(void);

/* The session now has something that a checkpoint would break, and is never to be parked. `why` must last. */
void ob_park_forbid(const char *why);

/* No other thread may be using the driver. False if the session stays on the GPU, for now or for good. */
bool ob_park_try(void);

/* False while there is no room, which it asks for. Ends the session if the driver cannot bring it back. */
bool ob_park_wake(void);

/* Whether any stream is being captured. */
bool ob_park_is_capturing(void);
