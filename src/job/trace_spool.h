/* The nameless file to which a traced job's processes add their events, a JSON object a line. */
#pragma once

#include "base/error.h"

/* For `outboard run`: makes the file, and names it in the environment. */
ob_status ob_trace_spool_create(int *fd, ob_error *error);

/* A descriptor that appends to it, or -1 if the job is not traced, or no longer. */
int ob_trace_spool_join(void);
