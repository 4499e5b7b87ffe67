#include "content/digest.h"

#include <stdlib.h>

#include "base/compiler.h"
#include "content/thread_pool.h"
#include "link/core/crypto.h"

static const char hex_digits[] = "0123456789abcdef";

void ob_digest_piece(const void *bytes, size_t size, ob_digest *digest)
{
    ob_sha256(bytes, size, digest->bytes);
}

typedef struct pieces {
    const uint8_t *bytes;
    size_t size;
    ob_digest *digests;
} pieces;

static void digest_one(void *argument, size_t index)
{
    pieces *all = argument;
    size_t offset = index * OB_CONTENT_PIECE;
    ob_digest_piece(all->bytes + offset, ob_min(all->size - offset, OB_CONTENT_PIECE), &all->digests[index]);
}

/* The hash of the digest so far, followed by those of the pieces. */
bool ob_digest_add(ob_digest *digest, const void *bytes, size_t size)
{
    size_t count = ob_align_up(size, OB_CONTENT_PIECE) / OB_CONTENT_PIECE;
    ob_digest *list = malloc((count + 1) * sizeof *list);
    if (list == NULL)
        return false;
    list[0] = *digest;
    pieces all = {bytes, size, list + 1};
    ob_thread_pool_for_each(count, digest_one, &all);
    ob_digest_piece(list, (count + 1) * sizeof *list, digest);
    free(list);
    return true;
}

void ob_digest_format(const ob_digest *digest, char text[OB_DIGEST_TEXT])
{
    for (size_t i = 0; i < sizeof digest->bytes; i++) {
        *text++ = hex_digits[digest->bytes[i] >> 4];
        *text++ = hex_digits[digest->bytes[i] & 15];
    }
    *text = '\0';
}

bool ob_digest_parse(const char *text, ob_digest *digest)
{
    if (strspn(text, hex_digits) != OB_DIGEST_TEXT - 1 || text[OB_DIGEST_TEXT - 1] != '\0')
        return false;
    for (size_t i = 0; i < sizeof digest->bytes; i++)
        digest->bytes[i] = (uint8_t)((strchr(hex_digits, text[2 * i]) - hex_digits) << 4 |
                                     (strchr(hex_digits, text[2 * i + 1]) - hex_digits));
    return true;
}
