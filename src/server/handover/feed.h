/* The link on which another server's worker sends the session that arrives here. */
#pragma once

#include "link/core/crypto.h"
#include "link/core/settings.h"
#include "link/link.h"

/* Takes over `socket`, which the supervisor has admitted. Only the first counts. */
void ob_feed_accept(int socket, unsigned scheme, const ob_secret *secret, const ob_link_settings *settings);

/* Null if there is none. */
ob_link *ob_feed_await(void);

/* Does not wait. */
void ob_feed_close(void);
