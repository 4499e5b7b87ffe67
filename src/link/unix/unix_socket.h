/* Sockets that are named by a path. Every one is non-blocking and close-on-exec. */
#pragma once

#include "link/core/address.h"
#include "link/core/settings.h"

/* As a transport's `dial` and `listen`. A listener replaces a socket file on which nobody listens, and nothing else. */
ob_status ob_unix_dial(const ob_address *address, const char *from, const ob_link_settings *settings, int64_t deadline,
                       int *fd, ob_error *error);
ob_status ob_unix_listen(ob_address *address, const ob_link_settings *settings, int *fd, ob_error *error);

/* Removes the socket file, unless somebody listens on it. */
void ob_unix_clean_up(const ob_address *address);
