#include "content/sealed.h"

#include <errno.h>

#include "link/core/crypto.h"

#define NAME_PREFIX "outboard cache name"

ob_digest ob_sealed_name(const ob_digest *digest)
{
    uint8_t input[sizeof NAME_PREFIX - 1 + sizeof *digest];
    ob_digest name;
    memcpy(mempcpy(input, NAME_PREFIX, sizeof NAME_PREFIX - 1), digest, sizeof *digest);
    ob_digest_piece(input, sizeof input, &name);
    return name;
}

bool ob_sealed_put(const ob_shelf *shelf, const ob_shelf_terms *terms, const ob_digest *digest, const void *bytes,
                   size_t size, void *scratch)
{
    ob_digest name = ob_sealed_name(digest);
    if (ob_aes_256_ctr(digest->bytes, bytes, scratch, size))
        return ob_shelf_put(shelf, terms, &name, scratch, size);
    errno = ENOMEM;
    return false;
}

/* The hash, unlike a cipher's tag, cannot be forged by one who knows the piece and so its key. */
ob_shelf_finding ob_sealed_get(const ob_shelf *shelf, const ob_digest *digest, void *to, size_t size, int64_t used)
{
    ob_digest name = ob_sealed_name(digest), found;
    ob_shelf_finding finding = ob_shelf_get(shelf, &name, to, size, used);
    if (finding == OB_SHELF_FOUND) {
        if (!ob_aes_256_ctr(digest->bytes, to, to, size))
            return OB_SHELF_ABSENT;
        ob_digest_piece(to, size, &found);
        finding = ob_digest_equal(&found, digest) ? OB_SHELF_FOUND : OB_SHELF_DAMAGED;
    }
    if (finding == OB_SHELF_DAMAGED)
        ob_shelf_discard(shelf, &name);
    return finding;
}
