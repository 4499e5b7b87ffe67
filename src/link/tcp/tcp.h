/* TCP sockets. Every one is non-blocking and close-on-exec. */
#pragma once

#include "link/core/address.h"
#include "link/core/settings.h"

/* As a transport's `dial` and `listen`. A listener's host may be an interface's name. */
ob_status ob_tcp_dial(const ob_address *address, const char *from, const ob_link_settings *settings, int64_t deadline,
                      int *fd, ob_error *error);
ob_status ob_tcp_listen(ob_address *address, const ob_link_settings *settings, int *fd, ob_error *error);

/* Loopback has no bottleneck to measure, and where BBR is the default its pacing halves the rate there. */
void ob_tcp_stop_pacing_if_local(int fd);
