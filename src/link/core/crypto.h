/* OpenSSL, set up for life in someone else's process, and the secrets that a link rests on. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct ob_secret {
    uint8_t bytes[32];
} ob_secret;

/* Comes before work in which OpenSSL may set something up. False when out of memory. */
bool ob_crypto_prepare(void);

/* The same for work on a TLS record, before which only a new thread needs anything. */
bool ob_crypto_prepare_thread(void);

/* Brackets work that takes OpenSSL's global locks, so that a `fork` never copies one while it is held. */
void ob_crypto_enter(void);
void ob_crypto_leave(void);

void ob_sha256(const void *bytes, size_t size, uint8_t digest[32]);

/* Encrypts or decrypts, in place or not. The counter starts at zero, so a key must never meet two different texts.
 * False when out of memory. */
bool ob_aes_256_ctr(const uint8_t key[32], const void *from, void *to, size_t size);

typedef struct ob_gcm_tag {
    uint8_t bytes[16];
} ob_gcm_tag;

/* AES-256-GCM, in place or not. A key must never meet the same `number` with two different texts. False when out of
 * memory, and from the second also when the text, the tag or the number is not what was encrypted. */
bool ob_gcm_encrypt(const ob_secret *key, uint64_t number, const void *from, void *to, size_t size, ob_gcm_tag *tag);
bool ob_gcm_decrypt(const ob_secret *key, uint64_t number, const void *from, void *to, size_t size, ob_gcm_tag tag);

typedef ob_gcm_tag ob_fingerprint;

/* GMAC, for telling whether bytes have changed, several times as fast as SHA-256. Its nonce is fixed, so neither the
 * key nor any fingerprint may leave the process. False when out of memory. */
bool ob_fingerprint_make(const ob_secret *key, const void *bytes, size_t size, ob_fingerprint *made);

/* HMAC-SHA-256. False when out of memory. */
bool ob_secret_derive(const ob_secret *key, const void *input, size_t size, ob_secret *derived);

/* In constant time. */
bool ob_secret_equal(const ob_secret *a, const ob_secret *b);
