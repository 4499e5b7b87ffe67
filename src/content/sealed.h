/* Pieces in a disk cache under convergent encryption: a piece's digest is its key, and the disk has only a hash of
 * that. docs/internals/cache.md has the scheme. */
#pragma once

#include "content/disk_cache.h"

#define OB_SEALED_FORMAT "v2"

/* What the piece with this digest is filed under. */
ob_digest ob_sealed_name(const ob_digest *digest);

/* As ob_disk_cache_put. `digest` is one that the caller computed, and `scratch` has room for `size` bytes. */
bool ob_sealed_put(const ob_disk_cache *disk_cache, const ob_disk_cache_policy *policy, const ob_digest *digest,
                   const void *bytes, size_t size, void *scratch);

/* Gives only bytes that have this digest, and counts them as used at the time `used`. A damaged entry is removed. */
ob_disk_cache_result ob_sealed_get(const ob_disk_cache *disk_cache, const ob_digest *digest, void *to, size_t size,
                                   int64_t used);
