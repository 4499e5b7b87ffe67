/* TCP sockets. Every one is non-blocking and close-on-exec. */
#pragma once

#include "link/address.h"

ob_status ob_tcp_connect(const ob_address *address, int64_t deadline, int *fd, ob_error *error);

/* Port 0 is replaced by the port that the system picked. */
ob_status ob_tcp_listen(ob_address *address, int *fd, ob_error *error);

/* Loopback has no bottleneck to measure, and where BBR is the default its pacing halves the rate there. */
void ob_tcp_stop_pacing_if_local(int fd);

/* Has the kernel probe an idle connection, and end it after about `seconds` without an answer. */
void ob_tcp_keep_alive(int fd, int seconds);

/* Whether the peer's host has left data or probes unanswered for `seconds`. A host whose process is merely slow to
 * read still answers probes; TCP_USER_TIMEOUT would end that connection too. */
bool ob_tcp_has_vanished(int fd, int seconds);
