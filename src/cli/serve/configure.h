/* The options of `outboard serve` for sharing and running it. */
#pragma once

#include "job/key.h"
#include "supervisor/supervisor.h"

typedef struct ob_serve_operation {
    ob_serve_settings parsed;
    ob_address metrics_address;
    char key_list_path[PATH_MAX];
} ob_serve_operation;

/* The log has its format from here on. `grace` is that of --grace, or 0. */
ob_status ob_serve_operation_parse(ob_serve_operation *operation, int64_t grace, ob_error *error);

/* `operation` and `key` must outlast the supervisor. */
ob_status ob_serve_operation_apply(ob_serve_operation *operation, const ob_key *key, ob_supervisor *supervisor,
                                   ob_error *error);
