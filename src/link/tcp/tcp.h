/* TCP sockets. Every one is non-blocking and close-on-exec. */
#pragma once

#include "link/core/address.h"
#include "link/core/settings.h"

/* As a transport's `dial` and `listen`. A listener's host may be an interface's name. */
ob_status ob_tcp_dial(const ob_address *address, const char *from, const ob_link_settings *settings, int64_t deadline,
                      int *fd, ob_error *error);
ob_status ob_tcp_listen(ob_address *address, const ob_link_settings *settings, int *fd, ob_error *error);
