/* Making a link out of a connected socket. */
#pragma once

#include "link/crypto.h"
#include "link/link.h"

typedef struct ob_link_options {
    bool is_client;
    int silence_seconds;   /* how long the peer's host may answer nothing; 0: twenty seconds */
    uint64_t key_lifetime; /* records sent under one key; 0: as many as is safe */
} ob_link_options;

/* Takes over `socket`, even on failure (null: out of memory or descriptors). A client's first TLS flight leaves at
 * once, and nothing is read until `ob_link_handshake`, so the caller may first read an answer of its own from the
 * socket. */
ob_link *ob_link_open(int socket, const ob_secret *secret, ob_link_options options);

/* Proves that both ends hold the secret. On failure the link can only be closed. */
ob_status ob_link_handshake(ob_link *link, int64_t deadline);
