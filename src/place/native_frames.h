/* Places in compiled code, as offsets in files. `outboard run` finds their symbols later. */
#pragma once

#include "job/job.h"

void ob_native_frames_start(void);

/* The first few frames outside this library, and the first few in the executable. */
void ob_native_frames_find_here(ob_job_place *place);

void ob_native_frames_find_code(ob_job_place *place, const void *code);
