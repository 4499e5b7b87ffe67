/* Whether this host has moved to another address. A socket is never told: it keeps its old one, and goes silent. */
#pragma once

#include <netinet/in.h>

#include "link/core/transport.h"

/* All zeroes for none. The port is always 0. */
typedef union ob_tcp_source {
    struct sockaddr any;
    struct sockaddr_in ipv4;
    struct sockaddr_in6 ipv6;
} ob_tcp_source;

/* The address that a new connection to this one's peer would come from. Nothing is sent. */
ob_tcp_source ob_tcp_preferred_source(int socket);

/* As a transport's `check_route`. `preferred` is from when the connection was made. */
ob_route ob_tcp_check_route(int socket, const ob_tcp_source *preferred);
