/* The client's side of the greeting. */
#pragma once

#include "link/address.h"
#include "protocol/greeting.h"
#include "protocol/key.h"

/* All that is needed to speak of one session to its server later. */
typedef struct ob_ticket {
    ob_address server;
    ob_session_id id;
    ob_secret secret;
} ob_ticket;

/* Gets a worker for `request` from the server that the environment names, and a link to it, within 5 seconds. */
ob_status ob_dial_from_environment(ob_request request, ob_link **link, ob_ticket *ticket, ob_error *error);

/* Whether the server answers, speaks this version, takes the key and has a GPU. */
ob_status ob_dial_check(const ob_address *server, const ob_key *key, ob_error *error);

/* Tells the server that the session's client has died. */
ob_status ob_dial_end(const ob_ticket *ticket);
