/* How the store gets its endpoints. It shares a port and keys with `outboard serve`, so it uses that server's handshake
 * in place of a hub's. All else that it does with a link goes through include/outboard/link.h. */
#pragma once

#include <outboard/link.h>

#include "job/environment.h"
#include "job/key.h"
#include "store/tensor.h"

/* Makes one attempt, and more until the deadline while the server cannot be reached. Null on failure. */
ob_endpoint *ob_handshake_dial(const ob_address *server, const ob_key *key, int64_t deadline, ob_failure *failure);

/* Sets the failure that a client reports for such an error. Returns false. */
bool ob_handshake_fail(const ob_error *error, bool was_refused, ob_failure *failure);

/* A port that answers the handshake, for a service inside another program. */
typedef struct ob_store_listener ob_store_listener;

/* Is given each new endpoint, to keep and close, on the listener's thread. It must not block. */
typedef void ob_store_on_accept(void *context, ob_endpoint *endpoint);

/* Replaces port 0. Null on failure. */
ob_store_listener *ob_handshake_listen(ob_address *address, const ob_key *key, ob_store_on_accept *on_accept,
                                       void *context, ob_error *error);

/* No welcome runs after this. Takes null too. */
void ob_handshake_stop(ob_store_listener *listener);
