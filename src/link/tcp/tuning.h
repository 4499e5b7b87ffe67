/* Fits a connection's congestion control and its queue to the path. docs/internals/link.md has the reasons. */
#pragma once

#include "link/core/transport.h"

typedef struct ob_tcp_tuning {
    bool is_watched, is_bulk, has_bbr;
    uint64_t sent, next_look; /* bytes */
    uint64_t span_start;      /* recoveries from loss are counted from there */
    uint32_t recoveries;
    uint32_t retransmitted; /* segments, until the last of them */
} ob_tcp_tuning;

/* Loopback has no bottleneck to measure, and where BBR is the default its pacing halves the rate there. */
bool ob_tcp_stop_pacing_if_local(int socket);

/* Sets what `connection` says of its path. */
ob_tcp_tuning ob_tcp_tune(int socket, bool is_bulk, ob_connection *connection);

/* For the sender, if `tuning->is_watched`. */
void ob_tcp_note_sent(ob_tcp_tuning *tuning, int socket, size_t size, ob_connection *connection);
