/* The worker's side of a session that arrives from another server: docs/internals/move.md. Until the client commits,
 * any failure simply ends this worker. */
#pragma once

#include "link/link.h"
#include "protocol/cuda/move.h"

/* Keeps the session's addresses free. Call it before anything is put into the window. */
void ob_arrival_prepare(const ob_move_arrival *arrival);

/* Rebuilds the session on the receiving thread. Returns when its commands follow, or the link has ended. */
ob_status ob_arrival_run(ob_link *client);
