/* A cache on disk: a folder with one file for each entry, named by a digest. When it passes its limit, the least
 * recently used entries go. Any number of threads and processes may use it at once. Nothing in it is trusted, so
 * whoever reads an entry checks it. docs/internals/cache.md has the format. */
#pragma once

#include <stdbool.h>

#include "base/buffer.h"
#include "content/digest.h"

enum { OB_DISK_CACHE_MAX_LABEL = 64 };

typedef struct ob_disk_cache {
    int folder; /* of this format's entries */
} ob_disk_cache;

typedef struct ob_disk_cache_summary {
    uint64_t entries, bytes; /* bytes: in whole blocks of 4 KiB, as the limit counts them */
    int64_t last_used;       /* seconds since 1970; zero if there is no entry */
} ob_disk_cache_summary;

/* The disk cache is the folder `format` inside `path`, which is relative to `at`. These set errno when they fail. */
bool ob_disk_cache_open(int at, const char *path, const char *format, bool create, ob_disk_cache *cache);
void ob_disk_cache_close(ob_disk_cache *cache);

/* The key's name, for people. What is read has only printable ASCII, and no quote or backslash. */
void ob_disk_cache_write_label(const ob_disk_cache *cache, const char *label);
void ob_disk_cache_read_label(const ob_disk_cache *cache, char label[OB_DISK_CACHE_MAX_LABEL + 1]);

typedef enum ob_disk_cache_result { OB_DISK_CACHE_HIT, OB_DISK_CACHE_MISS, OB_DISK_CACHE_DAMAGED } ob_disk_cache_result;

/* Reads an entry of a known size, and counts it as used at the time `used`. A shorter one is damaged. */
ob_disk_cache_result ob_disk_cache_get(const ob_disk_cache *cache, const ob_digest *name, void *to, size_t size,
                                       int64_t used);

/* True if the entry is gone. */
bool ob_disk_cache_discard(const ob_disk_cache *cache, const ob_digest *name);

/* Reads an entry of any size. False if it is over `most`. */
bool ob_disk_cache_read(const ob_disk_cache *cache, const ob_digest *name, size_t most, ob_buffer *to, int64_t used);

/* Times are in nanoseconds since 1970. */
typedef struct ob_disk_cache_policy {
    uint64_t limit;
    int64_t kept_since; /* entries used from then on are not evicted */
    int64_t used;       /* for the new entry */
} ob_disk_cache_policy;

/* Fails with EDQUOT if the policy leaves no room, and with ENOSPC if the disk does. */
bool ob_disk_cache_put(const ob_disk_cache *cache, const ob_disk_cache_policy *policy, const ob_digest *name,
                       const void *bytes, size_t size);

/* A promise says that this process is about to add an entry. It is named by its time on ob_now's clock, and lasts until
 * it is withdrawn or the process ends. Neither call waits. */
void ob_disk_cache_promise(const ob_disk_cache *cache, int64_t time);
void ob_disk_cache_withdraw(const ob_disk_cache *cache, int64_t time);

/* Waits for at most `patience` until others have withdrawn the promises that they made in the last such span. */
void ob_disk_cache_await_promises(const ob_disk_cache *cache, int64_t patience);

/* Evicts if the disk cache is over the limit, as when that was lowered. */
void ob_disk_cache_trim(const ob_disk_cache *cache, uint64_t limit);

/* Appends the ob_digest_key of up to `most` entries. */
bool ob_disk_cache_list(const ob_disk_cache *cache, size_t most, ob_buffer *keys);

bool ob_disk_cache_summarize(const ob_disk_cache *cache, ob_disk_cache_summary *summary);

/* Removes every entry. Sessions that use the disk cache go on. */
bool ob_disk_cache_clear(const ob_disk_cache *cache);

/* Frees about `bytes` for something that needs the disk more, and keeps the disk caches from growing for a minute.
 * Takes no lock. Returns how many it freed. */
uint64_t ob_disk_caches_give_way(const ob_disk_cache *caches, size_t count, uint64_t bytes);
