/* The two ends of a socket. Peers that see the same ends have no relay between them, so a close is the peer's own. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Crosses the wire. All zeroes for a Unix socket. */
typedef struct ob_socket_ends {
    uint16_t client_port, server_port;
    uint32_t client_host, server_host; /* digests */
} ob_socket_ends;

/* Whether the socket's other end is on this host. */
bool ob_socket_is_local(int fd);

ob_socket_ends ob_socket_describe(int fd, bool is_client);

/* A NAT may change one host. A relay changes both, and the client's port unless by chance. */
bool ob_socket_ends_agree(ob_socket_ends ours, ob_socket_ends theirs);
