/* The server's side, once a greeting has been accepted: its socket becomes a new link, or joins one. */
#pragma once

#include "link/engine.h"

/* Each takes over `socket`, and neither blocks: the handshake runs on a thread of its own. `secret` is the
 * connection's. */

/* Null without memory, threads or descriptors. The link is lost if its client does not go on within ten seconds. */
ob_link *ob_link_accept(int socket, unsigned scheme, const ob_secret *secret, const ob_link_settings *settings);

/* The socket replaces the connection of lane `lane`, which is at most OB_MAX_BULK_LANES. */
void ob_link_adopt(ob_link *link, int socket, unsigned lane, const ob_secret *secret);

/* Keeps the link's memory past `ob_link_close`, for whoever may still bring it sockets. */
void ob_link_hold(ob_link *link);
void ob_link_release(ob_link *link);
