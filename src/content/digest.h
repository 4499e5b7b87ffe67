/* Collision-resistant names for runs of bytes. They are stored on disk, so what they are computed from never changes.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define OB_CONTENT_PIECE ((size_t)1 << 20)

typedef struct ob_digest {
    uint8_t bytes[32];
} ob_digest;

enum { OB_DIGEST_TEXT = 2 * sizeof(ob_digest) + 1 };

/* SHA-256, on the calling thread. */
void ob_digest_piece(const void *bytes, size_t size, ob_digest *digest);

/* Folds `size` bytes into `*digest`, which starts as all zeroes: call it once for each image of a module. The pieces
 * are hashed in parallel, at 1 to 2 GB/s a core. False only when out of memory. */
bool ob_digest_add(ob_digest *digest, const void *bytes, size_t size);

static inline bool ob_digest_equal(const ob_digest *a, const ob_digest *b)
{
    return memcmp(a, b, sizeof *a) == 0;
}

/* The first 64 bits, never zero: a key for an ob_table. */
static inline uint64_t ob_digest_key(const ob_digest *digest)
{
    uint64_t key;
    memcpy(&key, digest->bytes, sizeof key);
    return key != 0 ? key : 1;
}

/* In lower-case hexadecimal. */
void ob_digest_format(const ob_digest *digest, char text[OB_DIGEST_TEXT]);
bool ob_digest_parse(const char *text, ob_digest *digest);
