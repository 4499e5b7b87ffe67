/* Places in Python, read through the C API of whichever CPython (3.9 or later) the process has loaded.
 *
 * Frames may be read only under the interpreter's lock, the GIL. A thread that has released it must not take it back
 * inside a CUDA call: it may hold a mutex of its library that the GIL's holder is waiting for. So a thread of ours
 * takes the GIL and reads them, and the caller gives up if that takes long. No Python code is run. */
#pragma once

#include <pthread.h>

#include "job/job.h"

void ob_python_frames_start(void);
void ob_python_frames_after_fork(void);

/* A thread that runs no Python, such as a library's worker, gets the place of the Python thread that waits most. */
bool ob_python_frames_find_here(ob_job_place *place);

bool ob_python_frames_find_of(ob_job_place *place, pthread_t thread);
