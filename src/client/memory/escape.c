#include "client/memory/escape.h"

#include <stdlib.h>

#include "base/sorted.h"
#include "content/thread_pool.h"

enum { SHORT = 64 << 10, PARAMETERS = 4 << 10, SLICE = 32 << 10, PART = 2 << 20, LOWEST_ADDRESS = 1 << 16 };

static pthread_mutex_t frozen = PTHREAD_MUTEX_INITIALIZER; /* taken before `lock` */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ob_sorted by_end;

/* The upper halves of all the addresses that were ever allocated, or registered. Most bytes need no more than these. */
static _Atomic uint64_t allocated, registered; /* how many there are << 32 | the least */

static void widen(_Atomic uint64_t *all, const ob_range *range)
{
    size_t least = range->base >> 32, end = ((range->base + range->size) >> 32) + 1;
    if (*all != 0) {
        end = ob_max(end, (uint32_t)*all + (*all >> 32));
        least = ob_min(least, (uint32_t)*all);
    }
    *all = (end - least) << 32 | least;
}

bool ob_escape_watch(ob_range *range)
{
    pthread_mutex_lock(&lock);
    widen(range->kind == OB_RANGE_REGISTERED ? &registered : &allocated, range);
    range->is_watched = ob_sorted_add(&by_end, range->base + range->size, range);
    pthread_mutex_unlock(&lock);
    return range->is_watched;
}

void ob_escape_forget(ob_range *range)
{
    if (!range->is_watched)
        return;
    ob_escape_freeze();
    pthread_mutex_lock(&lock);
    ob_sorted_remove(&by_end, range->base + range->size);
    range->is_watched = false;
    pthread_mutex_unlock(&lock);
    ob_escape_thaw();
}

void ob_escape_freeze(void)
{
    pthread_mutex_lock(&frozen);
}

void ob_escape_thaw(void)
{
    pthread_mutex_unlock(&frozen);
}

ob_range *ob_escape_range_from(uint64_t address)
{
    pthread_mutex_lock(&lock);
    ob_range *range = ob_sorted_above(&by_end, address);
    pthread_mutex_unlock(&lock);
    return range;
}

/* An address just past the end counts too. */
static const ob_range *range_for(uint64_t word)
{
    const ob_range *range = ob_sorted_above(&by_end, word);
    if (range == NULL || range->base > word)
        range = ob_sorted_above(&by_end, word - 1);
    return range != NULL && range->base <= word ? range : NULL;
}

static void add_once(ob_escape_search *s, uint64_t base)
{
    for (size_t at = 0; at < s->bases->size; at += sizeof base)
        if (memcmp(s->bases->bytes + at, &base, sizeof base) == 0)
            return;
    uint8_t *room = ob_buffer_extend(s->bases, sizeof base);
    if (room != NULL)
        memcpy(room, &base, sizeof base);
    s->has_failed |= room == NULL;
}

/* Long data holds most patterns somewhere, so there a word that is not aligned must be a range's very start. */
static void judge(ob_escape_search *s, size_t at, uint64_t word)
{
    pthread_mutex_lock(&lock);
    const ob_range *range = range_for(word);
    const ob_range_use *use = range != NULL ? &range->uses[s->session->number] : NULL;
    if (use != NULL && use->mirror == 0 && !use->is_out_of_reach && !(s->skips_opening && use->is_opening) &&
        (at % sizeof word == 0 || s->size <= SHORT || word == range->base))
        add_once(s, range->base);
    pthread_mutex_unlock(&lock);
}

typedef uint32_t four_halves __attribute__((vector_size(16)));
typedef uint8_t sixteen_bytes __attribute__((vector_size(16), aligned(1), may_alias));

enum { BLOCK = 128, LINE = 64, PREFETCH_AHEAD = 2048 };

/* An address ends in two zero bytes, and one of 1 TiB or more has no third. Few blocks of dense data have that. */
__attribute__((no_sanitize("thread"))) static bool may_hold_high_address(const uint8_t *block)
{
    __builtin_prefetch(block + PREFETCH_AHEAD); /* the processor's own guess leaves it a quarter slower than memory */
    __builtin_prefetch(block + PREFETCH_AHEAD + LINE);
    sixteen_bytes hits = {0};
#pragma GCC unroll 8
    for (const uint8_t *at = block; at < block + BLOCK; at += sizeof hits) {
        const sixteen_bytes *fifth = (const void *)(at + 5), *sixth = (const void *)(at + 6),
                            *last = (const void *)(at + 7);
        hits |= *fifth & (sixteen_bytes)((*sixth | *last) == 0);
    }
    uint64_t any[2];
    memcpy(any, &hits, sizeof any);
    return (any[0] | any[1]) != 0;
}

/* The source of an upload may still be being written, by the work that its stream waits for. */
__attribute__((no_sanitize("thread"))) static void search_between(ob_escape_search *s, size_t start, size_t end)
{
    uint64_t both[] = {allocated, registered};
    uint32_t least[] = {(uint32_t)both[0], (uint32_t)both[1]}, count[] = {both[0] >> 32, both[1] >> 32};
    bool are_high = (count[0] == 0 || least[0] > UINT8_MAX) && (count[1] == 0 || least[1] > UINT8_MAX);
    end = ob_min(end, s->size - 7);
    for (size_t at = start; at < end;) {
        if (at % BLOCK == 0 && are_high && end - at >= BLOCK && ob_likely(!may_hold_high_address(s->bytes + at))) {
            at += BLOCK;
            continue;
        }
        size_t group_end = ob_min(at + sizeof(four_halves), end);
        if (group_end - at == sizeof(four_halves)) {
            four_halves hits = {0};
#pragma GCC unroll 4
            for (size_t shift = 4; shift < 8; shift++) {
                four_halves upper;
                memcpy(&upper, s->bytes + at + shift, sizeof upper);
                hits |= (four_halves)((upper - least[0] < count[0]) | (upper - least[1] < count[1]));
            }
            uint64_t any[2];
            memcpy(any, &hits, sizeof any);
            at = ob_likely((any[0] | any[1]) == 0) ? group_end : at;
        }
        for (uint64_t word; at < group_end; at++) {
            memcpy(&word, s->bytes + at, sizeof word);
            uint32_t upper = (uint32_t)(word >> 32);
            if (word >= LOWEST_ADDRESS && (upper - least[0] < count[0] || upper - least[1] < count[1]))
                judge(s, at, word);
        }
    }
}

typedef uint16_t eight_quarters __attribute__((vector_size(16), aligned(1), may_alias));

/* A launch's parameters are full of zeroes and of the device's addresses, which `may_hold_high_address` lets through.
 * The fifth and sixth bytes of a word tell those from any of `halves`. `size` is at least a word's. */
__attribute__((no_sanitize("thread"))) static inline bool may_hold(uint64_t halves, const uint8_t *bytes, size_t size)
{
    if (halves == 0)
        return false;
    uint16_t least = (uint16_t)halves, span = (uint16_t)ob_min((halves >> 32) - 1, UINT16_MAX);
    const uint8_t *at = bytes + 4, *end = bytes + size - 3;
    if (end - at < (ptrdiff_t)sizeof(eight_quarters)) {
        uint16_t quarter;
        do
            memcpy(&quarter, at, sizeof quarter);
        while ((uint16_t)(quarter - least) > span && ++at < end);
        return at < end;
    }
    const uint8_t *last = end - sizeof(eight_quarters); /* overlaps the one before */
    eight_quarters hits = {0};
    for (;; at = at + sizeof hits < last ? at + sizeof hits : last) {
        const eight_quarters *even = (const void *)at, *odd = (const void *)(at + 1);
        hits |= (eight_quarters)((*even - least <= span) | (*odd - least <= span));
        if (at == last)
            break;
    }
    uint64_t any[2];
    memcpy(any, &hits, sizeof any);
    return (any[0] | any[1]) != 0;
}

bool ob_escape_is_possible(const void *bytes, size_t size)
{
    return size > PARAMETERS ||
           (size >= sizeof(uint64_t) && (may_hold(allocated, bytes, size) || may_hold(registered, bytes, size)));
}

/* ---- Long data. Fetching it from memory costs more than searching it, so the lanes search what they send. ---- */

static pthread_rwlock_t offer_lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
static ob_escape_search *_Atomic offered;

/* Searches the slices that begin in that stretch, but for those that another thread has taken. */
static void search_slices(ob_escape_search *s, size_t start, size_t end)
{
    for (size_t at = ob_align_up(start, SLICE); at < ob_min(end, s->size); at += SLICE)
        if (s->is_taken == NULL || !atomic_exchange_explicit(&s->is_taken[at / SLICE], true, memory_order_relaxed))
            search_between(s, at, at + SLICE);
}

static void search_part(void *search, size_t part)
{
    search_slices(search, part * PART, (part + 1) * PART);
}

void ob_escape_offer(ob_escape_search *s)
{
    s->is_taken = calloc(s->size / SLICE + 1, sizeof *s->is_taken);
    if (s->is_taken != NULL)
        atomic_compare_exchange_strong(&offered, &(ob_escape_search *){NULL}, s);
}

void ob_escape_preview(const void *bytes, size_t size)
{
    if (offered == NULL || pthread_rwlock_tryrdlock(&offer_lock) != 0)
        return;
    ob_escape_search *s = offered;
    size_t start = s != NULL ? (uintptr_t)bytes - (uintptr_t)s->bytes : 0;
    if (s != NULL && start < s->size) {
        s->previewed += size;
        search_slices(s, start, start + size);
    }
    pthread_rwlock_unlock(&offer_lock);
}

void ob_escape_withdraw(ob_escape_search *s)
{
    if (atomic_compare_exchange_strong(&offered, &(ob_escape_search *){s}, NULL)) {
        pthread_rwlock_wrlock(&offer_lock); /* so that the lanes have finished their slices */
        pthread_rwlock_unlock(&offer_lock);
    }
    free((void *)s->is_taken);
    s->is_taken = NULL;
}

/* It works from the end, to meet the lanes. While those keep up, helpers would only take their cores. */
bool ob_escape_finish(ob_escape_search *s)
{
    enum { HEAD_START = 32 << 20 }; /* about as long as sleeping lanes take to get up to speed */
    size_t parts = (s->size + PART - 1) / PART;
    for (size_t own = 0; offered == s && parts > 0 && own < HEAD_START + 2 * s->previewed; own += PART)
        search_part(s, --parts);
    ob_thread_pool_for_each(parts, search_part, s);
    ob_escape_withdraw(s);
    return !s->has_failed;
}

bool ob_escape_find(const ob_session *session, const void *bytes, size_t size, bool skips_opening, ob_buffer *bases)
{
    ob_escape_search s = {session, bytes, size, skips_opening, .bases = bases};
    if (size > PART)
        return ob_escape_finish(&s);
    if (size >= sizeof(uint64_t))
        search_between(&s, 0, size);
    return !s.has_failed;
}
