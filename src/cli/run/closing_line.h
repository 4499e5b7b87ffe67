/* The one line that a job may end with, unasked: it lost much of its time to the link, or could never have used the
 * GPU. The monitor writes it, because `outboard run` has usually become the command. */
#pragma once

#include "cli/run/report.h"

/* Keeps this process's stderr for the line. `owner` is the job's command. */
void ob_closing_line_start(pid_t owner);

/* Whether it still does. */
bool ob_closing_line_is_open(void);

/* Call about once a second. It lets go of a stderr that the command has closed, so that its reader sees the end. */
void ob_closing_line_follow_owner(void);

/* What to say if no process of the job reaches CUDA. */
void ob_closing_line_note_remark(const char *text);

/* Writes the line, if there is one, and lets go of stderr. */
void ob_closing_line_end(const ob_job_times *times);
