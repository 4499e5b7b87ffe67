/* A range of memory that another party may be writing, and a copy of it (the twin) as it was last seen.
 *
 * Changes are kept by the line: 64 aligned bytes, with a mask that has one bit for each byte. Live memory is only ever
 * loaded and stored in whole aligned words, so a 4- or 8-byte value is never torn. Nothing here locks. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { OB_LINE_BYTES = 64, OB_LINE_WORDS = 8, OB_BLOCK_LINES = 64 };

typedef struct ob_line {
    uint64_t words[OB_LINE_WORDS];
} ob_line;

typedef struct ob_twin {
    uintptr_t start, end; /* the live bytes; line 0 is the one that holds `start` */
    size_t lines, blocks;
    ob_line *copy;
    uint64_t *unsent;                            /* a mask a line: bytes that were taken into `copy` and not yet sent */
    uint64_t *shielded;                          /* a mask a line: bytes that a store must leave alone */
    uint8_t *block_unsent;                       /* a flag a block: may have unsent bytes */
    size_t first_unsent_block, end_unsent_block; /* no flag outside these is set */
} ob_twin;

typedef struct ob_twin_changes {
    size_t lines;       /* that differed */
    size_t fresh_lines; /* of those, the ones that had no unsent bytes before */
} ob_twin_changes;

/* The copy starts as zeros, and takes memory only where it is written. */
bool ob_twin_init(ob_twin *twin, uintptr_t start, size_t size);
void ob_twin_destroy(ob_twin *twin);

/* Only scattered parts of it will be written from now on, except for the lines that the second is told of. */
void ob_twin_expect_gaps(const ob_twin *twin);
void ob_twin_expect_run(const ob_twin *twin, size_t first, size_t count);

/* Takes what differs in `count` lines into the copy, marks it unsent and adds to `changes`. With `leave_lone_words` a
 * line in which only one word differs waits for a later call. */
void ob_twin_compare(ob_twin *twin, size_t first, size_t count, bool leave_lone_words, ob_twin_changes *changes);

/* The same for lines that are now at `moved`. */
void ob_twin_compare_moved(ob_twin *twin, size_t first, size_t count, const void *moved, ob_twin_changes *changes);

/* Takes whole lines from `source` into the copy, for the caller to send. False if the other party has them already.
 * Calls for different lines may run at once. */
bool ob_twin_refresh(ob_twin *twin, size_t first, size_t count, const void *source);

/* Whether this party has changed any byte under `mask` without the other knowing. The line is now at `live`, if that is
 * not zero. */
bool ob_twin_has_own_change(const ob_twin *twin, size_t line, uint64_t mask, uintptr_t live);

/* The first line at or after `line` that has unsent bytes, or `twin->lines`. */
size_t ob_twin_next_unsent(const ob_twin *twin, size_t line);
void ob_twin_mark_sent(ob_twin *twin);

/* The bytes of a line that lie inside the range. */
uint64_t ob_twin_line_bounds(const ob_twin *twin, size_t line);

/* A change from the other party is adopted, so that it is not sent back, and stored. `mask` is within bounds. */
void ob_twin_adopt(ob_twin *twin, size_t line, uint64_t mask, const ob_line *value);
void ob_line_store(uintptr_t address, uint64_t mask, const ob_line *value);

static inline uintptr_t ob_twin_line_address(const ob_twin *twin, size_t line)
{
    return (twin->start & ~(uintptr_t)(OB_LINE_BYTES - 1)) + line * OB_LINE_BYTES;
}

/* Takes any page fault and cache miss that a store to these bytes would take, and changes nothing. */
void ob_line_warm(uintptr_t address, uint64_t mask);

static inline uint8_t ob_mask_of_word(uint64_t mask, size_t word)
{
    return (uint8_t)(mask >> (8 * word));
}

/* The high bit of each byte that is not zero. */
static inline uint64_t ob_nonzero_bytes(uint64_t word)
{
    const uint64_t low_bits = UINT64_C(0x7f7f7f7f7f7f7f7f);
    return (((word & low_bits) + low_bits) | word) & ~low_bits;
}

/* How many words of a line a mask touches. */
static inline size_t ob_mask_words(uint64_t mask)
{
    return (size_t)(((ob_nonzero_bytes(mask) >> 7) * UINT64_C(0x0101010101010101)) >> 56);
}
