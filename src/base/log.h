/* Messages for people. They go to stderr: stdout belongs to the program. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/compiler.h"

/* Writes "outboard: MESSAGE" as one line in one write. Control characters are escaped, so that text from a user or a
 * peer cannot forge a line. Keeps errno. */
void ob_log(const char *format, ...) OB_PRINTF(1, 2);

/* What a line is about, for programs that read the log. Fields that are zero are left out. */
typedef struct ob_log_fields {
    const char *event, *key, *client;
    uint64_t session;
} ob_log_fields;

/* As `ob_log`. The fields show only in JSON. */
void ob_log_with(ob_log_fields fields, const char *format, ...) OB_PRINTF(2, 3);

/* Makes each later line a JSON object. A line that names no key or session gets those of `usual`, whose strings must
 * last. Call it before there are other threads. */
void ob_log_as_json(ob_log_fields usual);

/* Sends later lines to `fd`, for a process whose stderr is put to another use. */
void ob_log_redirect(int fd);

/* For log_json.c, which is apart so that the shims do not link a JSON library. A writer makes a message into a line,
 * and gives that to `ob_log_write`. */
enum { OB_LOG_MAX_TEXT = 1024 };
typedef void ob_log_writer(ob_log_fields fields, const char *text);
void ob_log_set_writer(ob_log_writer *other);
void ob_log_write(const char *line, size_t size);
