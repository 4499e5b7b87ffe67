/* TLS 1.3 with a pre-shared key, between two buffers. It never touches a socket, so its lock is only ever held for the
 * time of one record, and one thread may seal while another unseals. */
#pragma once

#include "base/error.h"
#include "link/core/crypto.h"

enum {
    OB_TLS_RECORD = 16384,                      /* the most plain text in one record */
    OB_TLS_SEALED_RECORD = OB_TLS_RECORD + 128, /* room for that when sealed, and for a key update before it */
};

/* Bytes `start` to `end` are waiting to be taken. */
typedef struct ob_tls_buffer {
    uint8_t *bytes;
    size_t capacity, start, end;
} ob_tls_buffer;

typedef struct ob_tls ob_tls;

/* Takes what the peer sent from `incoming`, and appends what it must be sent to `outgoing`. Null without memory. */
ob_tls *ob_tls_new(bool is_client, const ob_secret *secret, ob_tls_buffer *incoming, ob_tls_buffer *outgoing);
void ob_tls_free(ob_tls *tls);

/* OB_OK when done, OB_AGAIN when `incoming` ran dry, OB_DENIED when the peer does not hold the secret, or
 * OB_NO_MEMORY. */
ob_status ob_tls_handshake(ob_tls *tls);

/* Appends one record. `outgoing` must have OB_TLS_SEALED_RECORD bytes free. */
bool ob_tls_seal(ob_tls *tls, const void *plain, size_t size);

/* Takes one record; `plain` has room for OB_TLS_RECORD bytes. OB_AGAIN when `incoming` ran dry. After OB_INVALID
 * or OB_NO_MEMORY no more can be taken. */
ob_status ob_tls_unseal(ob_tls *tls, void *plain, size_t *size);

/* Shakes hands with itself, so that OpenSSL builds now the tables that it would build for the first peer. Whoever
 * serves many peers starts with this: later, another thread could use up the memory that `ob_crypto_prepare` has just
 * found, and every peer after that would be turned away. False without memory. */
bool ob_tls_rehearse(void);

/* Replaces the sending key after every `records` records. */
void ob_tls_set_key_lifetime(ob_tls *tls, uint64_t records);
