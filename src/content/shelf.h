/* A folder of entries that is held to a size. Any number of threads and processes may use it at once. Nothing in it is
 * trusted, so whoever reads an entry checks it. docs/internals/cache.md has the format. */
#pragma once

#include <stdbool.h>

#include "base/buffer.h"
#include "content/digest.h"

enum { OB_SHELF_MAX_LABEL = 64 };

typedef struct ob_shelf {
    int folder; /* of this format's entries */
} ob_shelf;

typedef struct ob_shelf_summary {
    uint64_t entries, bytes; /* bytes: in whole blocks of 4 KiB, as the limit counts them */
    int64_t last_used;       /* seconds since 1970; zero if there is no entry */
} ob_shelf_summary;

/* The shelf is the folder `format` inside `path`, which is relative to `at`. These set errno when they fail. */
bool ob_shelf_open(int at, const char *path, const char *format, bool create, ob_shelf *shelf);
void ob_shelf_close(ob_shelf *shelf);

/* The key's name, for people. What is read has only printable ASCII, and no quote or backslash. */
void ob_shelf_write_label(const ob_shelf *shelf, const char *label);
void ob_shelf_read_label(const ob_shelf *shelf, char label[OB_SHELF_MAX_LABEL + 1]);

typedef enum ob_shelf_finding { OB_SHELF_FOUND, OB_SHELF_ABSENT, OB_SHELF_DAMAGED } ob_shelf_finding;

/* Reads an entry of a known size, and counts it as used at the time `used`. A shorter one is damaged. */
ob_shelf_finding ob_shelf_get(const ob_shelf *shelf, const ob_digest *name, void *to, size_t size, int64_t used);

/* True if the entry is gone. */
bool ob_shelf_discard(const ob_shelf *shelf, const ob_digest *name);

/* Reads an entry of any size. False if it is over `most`. */
bool ob_shelf_read(const ob_shelf *shelf, const ob_digest *name, size_t most, ob_buffer *to, int64_t used);

/* Times are in nanoseconds since 1970. */
typedef struct ob_shelf_terms {
    uint64_t limit;
    int64_t spared_since; /* entries used from then on are not evicted */
    int64_t used;         /* for the new entry */
} ob_shelf_terms;

/* Fails with EDQUOT if the terms leave no room, and with ENOSPC if the disk does. */
bool ob_shelf_put(const ob_shelf *shelf, const ob_shelf_terms *terms, const ob_digest *name, const void *bytes,
                  size_t size);

/* Evicts if the shelf is over the limit, as when that was lowered. */
void ob_shelf_trim(const ob_shelf *shelf, uint64_t limit);

/* Appends the ob_digest_key of up to `most` entries. */
bool ob_shelf_list(const ob_shelf *shelf, size_t most, ob_buffer *keys);

bool ob_shelf_summarize(const ob_shelf *shelf, ob_shelf_summary *summary);

/* Removes every entry. Sessions that use the shelf go on. */
bool ob_shelf_clear(const ob_shelf *shelf);

/* Frees about `bytes` for something that needs the disk more, and keeps the shelves from growing for a minute. Takes no
 * lock. Returns how many it freed. */
uint64_t ob_shelves_give_way(const ob_shelf *shelves, size_t count, uint64_t bytes);
