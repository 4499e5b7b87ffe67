/* The worker's side of a session that leaves for its standby: docs/internals/move.md. */
#pragma once

#include "link/link.h"
#include "protocol/window.h"

typedef struct ob_departure_terms {
    ob_link *client;
    ob_window window;
    bool (*is_idle)(void); /* whether no command is queued or running */
} ob_departure_terms;

/* Costs nothing unless the client goes on to send obMoveOffer. */
void ob_departure_prepare(ob_departure_terms terms);

/* Reads the body of a MOVE message, on the receiving thread. */
ob_status ob_departure_receive(ob_link *link, uint32_t subject, size_t size);
