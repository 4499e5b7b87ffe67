/* Messages for people. They go to stderr: stdout belongs to the program. */
#pragma once

#include "base/compiler.h"

/* Writes "outboard: MESSAGE" as one line in one write. Control characters are escaped, so that text from a user or a
 * peer cannot forge a line. Keeps errno. */
void ob_log(const char *format, ...) OB_PRINTF(1, 2);

/* Sends later lines to `fd`, for a process whose stderr is put to another use. */
void ob_log_redirect(int fd);
