/* Turns the flags of `outboard serve` about keys, parking, the store, logs and metrics into the supervisor's
 * options. */
#pragma once

#include "cli/serve/succession.h"
#include "job/key.h"
#include "supervisor/supervisor.h"

typedef struct ob_serve_setup {
    ob_serve_options parsed;
    ob_address metrics_address;
    char key_list_path[PATH_MAX];
} ob_serve_setup;

/* The log has its format from here on. `grace` is that of --grace, or 0. */
ob_status ob_serve_setup_parse(ob_serve_setup *setup, const ob_succession *succession, int64_t grace, ob_error *error);

/* `setup` and `key` must outlast the supervisor. */
ob_status ob_serve_setup_apply(ob_serve_setup *setup, const ob_key *key, ob_supervisor *supervisor, ob_error *error);
