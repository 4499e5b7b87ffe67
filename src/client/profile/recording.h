/* Has every server time the GPU's work while a profiler or the job's trace wants that. The callers do not hold the
 * client's lock. */
#pragma once

#include "client/profile/observer.h"
#include "client/session/session.h"

/* For the profiler. Before cuInit this only takes note. */
void ob_recording_want(bool is_wanted);

/* Gives the work of the calling thread's next call that number, or none. */
void ob_recording_correlate(uint32_t correlation);

/* Waits until the observer has been given all that has finished. See obProfileFlush. */
void ob_recording_flush(bool is_forced);
