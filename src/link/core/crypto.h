/* OpenSSL, set up for life in someone else's process, and the secrets that a link rests on. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct ob_secret {
    uint8_t bytes[32];
} ob_secret;

/* Brackets work that takes OpenSSL's global locks, so that a `fork` never copies one while it is held. */
void ob_crypto_enter(void);
void ob_crypto_leave(void);

/* Comes before work outside those brackets, since a thread's first use of OpenSSL takes such a lock too. */
void ob_crypto_enroll_thread(void);

void ob_sha256(const void *bytes, size_t size, uint8_t digest[32]);

/* Encrypts or decrypts, in place or not. The counter starts at zero, so a key must never meet two different texts.
 * False when out of memory. */
bool ob_aes_256_ctr(const uint8_t key[32], const void *from, void *to, size_t size);

/* HMAC-SHA-256. */
bool ob_secret_derive(const ob_secret *key, const void *input, size_t size, ob_secret *derived);

/* In constant time. */
bool ob_secret_equal(const ob_secret *a, const ob_secret *b);
