/* Finds the place in the program that the link has held up, and adds it to the job's counters, for --stats and
 * --report. job.h has the form of a place. */
#pragma once

#include <pthread.h>

#include "job/job.h"

/* Call when the library is loaded, since it takes the dynamic loader's lock. Call again on connecting, for a process
 * that has only then learned its settings. */
void ob_places_start(void);

/* The functions below are only for when this is true. */
extern _Atomic bool ob_places_are_wanted;

/* These two may wait a little for Python's lock, so the caller should hold none that other calls need. */

/* Where the calling thread is. */
void ob_place_find_here(ob_job_place *place);

/* Where `thread` is, if it runs Python; otherwise the place of `code`. */
void ob_place_find_of(ob_job_place *place, pthread_t thread, const void *code);

/* `call` is what was held up there. */
void ob_place_add(ob_job_counters *counters, const ob_job_place *place, const char *call, ob_job_cost cost);
