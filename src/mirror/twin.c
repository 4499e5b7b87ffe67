#include "mirror/twin.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "base/compiler.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "bit N of a mask stands for byte N of a line");

/* The first and last line may reach past the range, though never past its page. Those bytes are loaded and ignored. */
#define READS_WHOLE_LINES __attribute__((no_sanitize("address", "thread")))

typedef uint64_t word_pair __attribute__((vector_size(16), aligned(8), may_alias));
typedef uint64_t pair_value __attribute__((vector_size(16))); /* GCC 14 for aarch64 fails on a word_pair parameter */

static uint64_t *live_line(const ob_twin *twin, size_t line)
{
    return (uint64_t *)ob_twin_line_address(twin, line);
}

/* One bit for each byte in which the two differ. */
static uint64_t mask_of_difference(pair_value a, pair_value b)
{
#ifdef __SSE2__
    return (uint16_t)~_mm_movemask_epi8(_mm_cmpeq_epi8((__m128i)a, (__m128i)b));
#else
    const uint64_t gather = UINT64_C(0x0002040810204081); /* moves each byte's high bit into the top byte */
    return (ob_nonzero_bytes(a[0] ^ b[0]) * gather) >> 56 | (ob_nonzero_bytes(a[1] ^ b[1]) * gather) >> 56 << 8;
#endif
}

/* 0xff in each byte whose bit is set. */
static uint64_t bytes_from_mask(uint8_t mask)
{
    uint64_t spread = (mask * UINT64_C(0x0101010101010101)) & UINT64_C(0x8040201008040201);
    return (ob_nonzero_bytes(spread) >> 7) * 0xff;
}

enum { HUGE_PAGE = 2 << 20 };

static size_t storage_size(const ob_twin *twin)
{
    size_t size = twin->lines * (sizeof(ob_line) + 2 * sizeof(uint64_t)) + twin->blocks;
    return size > HUGE_PAGE ? ob_align_up(size, HUGE_PAGE) : size; /* Linux then aligns it */
}

/* A large one is mapped, because it may be larger than the machine's memory. */
static bool is_mapped(const ob_twin *twin)
{
    return twin->blocks > 1;
}

bool ob_twin_init(ob_twin *twin, uintptr_t start, size_t size)
{
    *twin = (ob_twin){.start = start, .end = start + size};
    twin->lines = ob_align_up(twin->end - ob_twin_line_address(twin, 0), OB_LINE_BYTES) / OB_LINE_BYTES;
    twin->blocks = ob_align_up(twin->lines, OB_BLOCK_LINES) / OB_BLOCK_LINES;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    twin->copy = is_mapped(twin) ? mmap(NULL, storage_size(twin), PROT_READ | PROT_WRITE, flags, -1, 0)
                                 : calloc(1, storage_size(twin));
    if (twin->copy == NULL || twin->copy == MAP_FAILED)
        return false;
    twin->unsent = (uint64_t *)(twin->copy + twin->lines);
    twin->shielded = twin->unsent + twin->lines;
    twin->block_unsent = (uint8_t *)(twin->shielded + twin->lines);
    return true;
}

void ob_twin_destroy(ob_twin *twin)
{
    if (is_mapped(twin))
        munmap(twin->copy, storage_size(twin));
    else
        free(twin->copy);
}

void ob_twin_expect_gaps(const ob_twin *twin)
{
    if (is_mapped(twin))
        madvise(twin->copy, storage_size(twin), MADV_NOHUGEPAGE);
}

void ob_twin_expect_run(const ob_twin *twin, size_t first, size_t count)
{
    uintptr_t start = ob_align_up((uintptr_t)&twin->copy[first], HUGE_PAGE);
    uintptr_t end = (uintptr_t)&twin->copy[first + count] / HUGE_PAGE * HUGE_PAGE;
    if (start < end)
        madvise((void *)start, end - start, MADV_HUGEPAGE);
}

uint64_t ob_twin_line_bounds(const ob_twin *twin, size_t line)
{
    uint64_t bounds = UINT64_MAX;
    if (line == 0)
        bounds &= UINT64_MAX << (twin->start % OB_LINE_BYTES);
    if (line == twin->lines - 1)
        bounds &= UINT64_MAX >> (-twin->end % OB_LINE_BYTES);
    return bounds;
}

/* Only a filter: the values that are kept are loaded again, a word at a time. */
READS_WHOLE_LINES static bool line_differs(const uint64_t *live, const ob_line *copy)
{
    const word_pair *a = (const word_pair *)live, *b = (const word_pair *)copy->words;
    word_pair difference = (a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[3] ^ b[3]);
    return (difference[0] | difference[1]) != 0;
}

/* Loads the line into `seen`, with zeros outside the range, and returns the mask of what differs from the copy. */
READS_WHOLE_LINES static uint64_t load_line(const ob_twin *twin, size_t line, const uint64_t *live, ob_line *seen)
{
    uint64_t bounds = ob_twin_line_bounds(twin, line), mask = 0;
    const word_pair *copy = (const word_pair *)twin->copy[line].words;
#pragma GCC unroll 4
    for (size_t i = 0; i < OB_LINE_WORDS; i += 2) {
        word_pair pair = {__atomic_load_n(&live[i], __ATOMIC_RELAXED), __atomic_load_n(&live[i + 1], __ATOMIC_RELAXED)};
        if (ob_unlikely(bounds != UINT64_MAX))
            pair &= (word_pair){bytes_from_mask(ob_mask_of_word(bounds, i)),
                                bytes_from_mask(ob_mask_of_word(bounds, i + 1))};
        *(word_pair *)&seen->words[i] = pair;
        mask |= mask_of_difference(pair, copy[i / 2]) << (8 * i);
    }
    return mask;
}

static void note_unsent(ob_twin *twin, size_t line, uint64_t mask)
{
    size_t block = line / OB_BLOCK_LINES;
    twin->unsent[line] |= mask;
    if (twin->block_unsent[block])
        return;
    twin->block_unsent[block] = 1;
    twin->first_unsent_block = twin->end_unsent_block != 0 ? ob_min(twin->first_unsent_block, block) : block;
    twin->end_unsent_block = ob_max(twin->end_unsent_block, block + 1);
}

READS_WHOLE_LINES static void compare(ob_twin *twin, size_t first, size_t count, const uint64_t *live,
                                      bool leave_lone_words, ob_twin_changes *changes)
{
    /* Whoever saw a flag in an earlier call sees, in this one, what was written before the flag. */
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    const ob_line *copy = twin->copy + first;
    for (size_t line = first, end = first + count; line < end; line++, live += OB_LINE_WORDS, copy++) {
        if (ob_likely(!line_differs(live, copy)))
            continue;
        ob_line seen;
        uint64_t mask = load_line(twin, line, live, &seen);
        if (mask == 0 || (leave_lone_words && ob_mask_words(mask) == 1))
            continue;
        changes->lines++;
        changes->fresh_lines += twin->unsent[line] == 0;
        twin->copy[line] = seen;
        note_unsent(twin, line, mask);
    }
}

void ob_twin_compare(ob_twin *twin, size_t first, size_t count, bool leave_lone_words, ob_twin_changes *changes)
{
    compare(twin, first, count, live_line(twin, first), leave_lone_words, changes);
}

void ob_twin_compare_moved(ob_twin *twin, size_t first, size_t count, const void *moved, ob_twin_changes *changes)
{
    compare(twin, first, count, moved, false, changes);
}

READS_WHOLE_LINES bool ob_twin_refresh(ob_twin *twin, size_t first, size_t count, const void *source)
{
    bool is_news = false;
    const uint64_t *live = source;
    for (size_t line = first; line < first + count; line++, live += OB_LINE_WORDS) {
        if (line_differs(live, &twin->copy[line])) {
            is_news = true;
#pragma GCC unroll 8
            for (size_t i = 0; i < OB_LINE_WORDS; i++)
                twin->copy[line].words[i] = __atomic_load_n(&live[i], __ATOMIC_RELAXED);
        }
        if (twin->block_unsent[line / OB_BLOCK_LINES] && twin->unsent[line] != 0) {
            is_news = true;
            twin->unsent[line] = 0;
        }
    }
    return is_news;
}

READS_WHOLE_LINES bool ob_twin_has_own_change(const ob_twin *twin, size_t line, uint64_t mask, uintptr_t live)
{
    ob_line seen;
    if (twin->block_unsent[line / OB_BLOCK_LINES] && (twin->unsent[line] & mask) != 0)
        return true;
    return live != 0 && line_differs((const uint64_t *)live, &twin->copy[line]) &&
           (load_line(twin, line, (const uint64_t *)live, &seen) & mask) != 0;
}

static size_t next_unsent_block(const ob_twin *twin, size_t block)
{
    block = ob_max(block, twin->first_unsent_block);
    const uint8_t *found =
        block < twin->end_unsent_block ? memchr(twin->block_unsent + block, 1, twin->end_unsent_block - block) : NULL;
    return found != NULL ? (size_t)(found - twin->block_unsent) : twin->blocks;
}

size_t ob_twin_next_unsent(const ob_twin *twin, size_t line)
{
    while (line < twin->lines) {
        if (!twin->block_unsent[line / OB_BLOCK_LINES])
            line = next_unsent_block(twin, line / OB_BLOCK_LINES) * OB_BLOCK_LINES;
        else if (twin->unsent[line] != 0)
            return line;
        else
            line++;
    }
    return twin->lines;
}

void ob_twin_mark_sent(ob_twin *twin)
{
    for (size_t block = 0; (block = next_unsent_block(twin, block)) < twin->blocks; block++) {
        size_t line = block * OB_BLOCK_LINES;
        memset(twin->unsent + line, 0, ob_min(OB_BLOCK_LINES, twin->lines - line) * sizeof *twin->unsent);
        twin->block_unsent[block] = 0;
    }
    twin->end_unsent_block = 0;
}

static uint64_t blend(uint64_t old, uint64_t new, uint8_t mask)
{
    return old ^ ((old ^ new) & bytes_from_mask(mask));
}

void ob_twin_adopt(ob_twin *twin, size_t line, uint64_t mask, const ob_line *value)
{
    uint64_t *copy = twin->copy[line].words;
    if (mask == UINT64_MAX)
        twin->copy[line] = *value;
    else
        for (size_t i = 0; i < OB_LINE_WORDS; i++)
            copy[i] = blend(copy[i], value->words[i], ob_mask_of_word(mask, i));
    if (twin->block_unsent[line / OB_BLOCK_LINES])
        twin->unsent[line] &= ~mask;
}

/* One indivisible store that leaves the other bytes to whoever is writing them. */
READS_WHOLE_LINES static inline void store_word(uint64_t *live, uint64_t value, uint8_t mask)
{
    if (mask == 0xff) {
        __atomic_store_n(live, value, __ATOMIC_RELEASE);
    } else if (mask == 0x0f || mask == 0xf0) {
        size_t half = mask == 0xf0;
        __atomic_store_n((uint32_t *)live + half, (uint32_t)(value >> (32 * half)), __ATOMIC_RELEASE);
    } else if (mask != 0) {
        uint64_t old = __atomic_load_n(live, __ATOMIC_RELAXED);
        while (
            !__atomic_compare_exchange_n(live, &old, blend(old, value, mask), true, __ATOMIC_RELEASE, __ATOMIC_RELAXED))
            continue;
    }
}

READS_WHOLE_LINES void ob_line_store(uintptr_t address, uint64_t mask, const ob_line *value)
{
    uint64_t *live = (uint64_t *)address;
#pragma GCC unroll 8
    for (size_t i = 0; i < OB_LINE_WORDS; i++)
        store_word(&live[i], value->words[i], ob_mask_of_word(mask, i));
}

READS_WHOLE_LINES void ob_line_warm(uintptr_t address, uint64_t mask)
{
    if (mask == 0)
        return;
    /* Not an atomic OR with zero, which a compiler may turn into a load. */
    uint8_t *byte = (uint8_t *)address + __builtin_ctzll(mask);
    uint8_t old = __atomic_load_n(byte, __ATOMIC_RELAXED);
    __atomic_compare_exchange_n(byte, &old, old, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}
