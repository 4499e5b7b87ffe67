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

bool ob_sealed_put(const ob_disk_cache *disk_cache, const ob_disk_cache_policy *policy, const ob_digest *digest,
                   const void *bytes, size_t size, void *scratch)
{
    ob_digest name = ob_sealed_name(digest);
    if (ob_aes_256_ctr(digest->bytes, bytes, scratch, size))
        return ob_disk_cache_put(disk_cache, policy, &name, scratch, size);
    errno = ENOMEM;
    return false;
}

/* The hash, unlike a cipher's tag, cannot be forged by one who knows the piece and so its key. */
ob_disk_cache_result ob_sealed_get(const ob_disk_cache *disk_cache, const ob_digest *digest, void *to, size_t size,
                                   int64_t used)
{
    ob_digest name = ob_sealed_name(digest), found;
    ob_disk_cache_result finding = ob_disk_cache_get(disk_cache, &name, to, size, used);
    if (finding == OB_DISK_CACHE_HIT) {
        if (!ob_aes_256_ctr(digest->bytes, to, to, size))
            return OB_DISK_CACHE_MISS;
        ob_digest_piece(to, size, &found);
        finding = ob_digest_equal(&found, digest) ? OB_DISK_CACHE_HIT : OB_DISK_CACHE_DAMAGED;
    }
    if (finding == OB_DISK_CACHE_DAMAGED)
        ob_disk_cache_discard(disk_cache, &name);
    return finding;
}
