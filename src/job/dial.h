/* Reaching `outboard serve`, with the link's settings from the environment. */
#pragma once

#include "base/clock.h"
#include "job/key.h"
#include "link/dial.h"

/* Gets a worker for `request` from the chosen one of the environment's servers, and a link to it, within 5 seconds. */
ob_status ob_dial_from_environment(ob_request request, ob_link **link, ob_pass *pass, ob_error *error);

/* The same, from a standby. */
ob_status ob_dial_standby(ob_request request, const ob_address *server, const ob_key *key, ob_link **link,
                          ob_pass *pass, ob_error *error);

/* The same, for the tensor store of `server`. */
ob_status ob_dial_store(const ob_address *server, const ob_key *key, ob_link **link, bool *was_refused,
                        ob_error *error);

/* Whether the server answers, speaks this version, takes the key and has a GPU. */
ob_status ob_dial_check(const ob_address *server, const ob_key *key, ob_error *error);

/* Tells the server that the session's client has died. Returns whether the server answered. */
bool ob_dial_end(const ob_pass *pass, bool *nobody_listens);

/* For how long a server keeps a session that was cut off, unless it is told otherwise. */
#define OB_USUAL_GRACE (OB_SECOND * 24 * 3600)
