/* `outboard serve`: one event loop that admits clients and gives each a worker process. It never loads the driver. */
#pragma once

#include "base/error.h"
#include "link/crypto.h"

typedef struct ob_supervisor ob_supervisor;

/* Takes over `listener`. From here on SIGTERM and SIGINT are held for `ob_supervisor_run`. Null without memory. */
ob_supervisor *ob_supervisor_new(int listener, const ob_secret *key, const char *driver_path);

/* Serves until SIGTERM or SIGINT. */
void ob_supervisor_run(ob_supervisor *supervisor);

/* Ends every session and waits for its worker. */
void ob_supervisor_free(ob_supervisor *supervisor);
