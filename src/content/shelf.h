/* One key's part of the content cache, on disk. Any number of threads and processes may use it at once. Nothing in it
 * is trusted: docs/cache.md has the format. */
#pragma once

#include <stdbool.h>

#include "base/buffer.h"
#include "content/digest.h"

enum { OB_SHELF_FORMAT = 1, OB_SHELF_MAX_LABEL = 64 };

typedef struct ob_shelf {
    int folder; /* of this format's entries */
} ob_shelf;

typedef struct ob_shelf_summary {
    uint64_t entries, bytes; /* bytes: in whole blocks of 4 KiB, as the limit counts them */
    int64_t last_used;       /* seconds since 1970; zero if there is no entry */
} ob_shelf_summary;

/* `path` is the key's folder, relative to the folder `at`. These set errno when they fail. */
bool ob_shelf_open(int at, const char *path, bool create, ob_shelf *shelf);
void ob_shelf_close(ob_shelf *shelf);

/* The key's name, for people. What is read has only printable ASCII, and no quote or backslash. */
void ob_shelf_write_label(const ob_shelf *shelf, const char *label);
void ob_shelf_read_label(const ob_shelf *shelf, char label[OB_SHELF_MAX_LABEL + 1]);

typedef enum ob_shelf_finding { OB_SHELF_FOUND, OB_SHELF_ABSENT, OB_SHELF_DAMAGED } ob_shelf_finding;

/* Reads an entry, checks it against its name, and counts it as used at the time `used`. A damaged one is removed. */
ob_shelf_finding ob_shelf_get(const ob_shelf *shelf, const ob_digest *digest, void *to, size_t size, int64_t used);

/* Reads an entry that is not named after its own bytes, so the caller must check it. False if it is over `most`. */
bool ob_shelf_read(const ob_shelf *shelf, const ob_digest *name, size_t most, ob_buffer *to, int64_t used);

/* Times are in nanoseconds since 1970. */
typedef struct ob_shelf_terms {
    uint64_t limit;
    int64_t spared_since; /* entries used from then on are not evicted */
    int64_t used;         /* for the new entry */
} ob_shelf_terms;

/* `digest` is one that the caller computed. Fails with EDQUOT if the terms leave no room. */
bool ob_shelf_put(const ob_shelf *shelf, const ob_shelf_terms *terms, const ob_digest *digest, const void *bytes,
                  size_t size);

/* Evicts if the shelf is over the limit, as when that was lowered. */
void ob_shelf_trim(const ob_shelf *shelf, uint64_t limit);

/* Appends the ob_digest_key of up to `most` entries. */
bool ob_shelf_list(const ob_shelf *shelf, size_t most, ob_buffer *keys);

bool ob_shelf_summarize(const ob_shelf *shelf, ob_shelf_summary *summary);

/* Removes every entry. Sessions that use the shelf go on. */
bool ob_shelf_clear(const ob_shelf *shelf);

/* Clears and removes the key's folder, unless it holds files that are not ours. */
void ob_shelf_remove(int at, const char *path);
