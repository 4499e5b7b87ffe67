#include "content/palette.h"

#include <stdlib.h>

#include "base/compiler.h"

/* So that each width gets loops of its own. */
#define FOR_ONE_WIDTH static inline __attribute__((always_inline))

enum {
    BYTE_VALUES = 256,
    LONG_SEGMENT = 8192, /* elements, among which a palette of BYTE_VALUES costs little */
    STEP_BIAS = 128,     /* leaves the high byte of a small step zero */
    LONGEST_DISTANCE = 3,
    NEXT_TO_NONE = 16, /* values in a run of a sample */
};

typedef struct segment_head {
    uint32_t length;
    uint16_t value_count;
    uint16_t distance; /* back to the element that steps are taken from; zero for plain ranks */
} segment_head;

static uint16_t highest_of(const uint16_t *ranks, size_t length)
{
    uint16_t highest = 0;
    for (size_t i = 0; i < length; i++)
        highest = ranks[i] > highest ? ranks[i] : highest;
    return highest;
}

/* ---- Finding the distinct values ---- */

static void forget_values(ob_palette *work)
{
    for (; work->count > 0; work->count--)
        work->slots[work->values[work->count - 1].slot] = 0;
}

FOR_ONE_WIDTH size_t gather_as(ob_palette *work, unsigned width, const uint8_t *elements, size_t length, size_t most)
{
    for (size_t i = 0; i < length; i++) {
        uint64_t bits = 0;
        memcpy(&bits, elements + i * width, width);
        size_t slot = (bits ^ bits >> 29) * UINT64_C(0x9e3779b97f4a7c15) >> (64 - OB_PALETTE_SLOT_BITS), place;
        while ((place = work->slots[slot]) != 0 && work->values[place - 1].bits != bits)
            slot = (slot + 1) % OB_COUNT(work->slots);
        if (ob_unlikely(place == 0)) {
            if (work->count == most)
                return i;
            work->values[work->count] = (struct ob_palette_value){bits, 0, (uint16_t)slot, (uint16_t)work->count};
            work->slots[slot] = (uint16_t)(place = ++work->count);
        }
        work->ranks[i] = (uint16_t)(place - 1);
    }
    return length;
}

/* Takes elements for as long as they have at most `most` values, and returns how many. Leaves each one's place among
 * the values in `ranks`. */
static size_t gather(ob_palette *work, unsigned width, const uint8_t *elements, size_t length, size_t most)
{
    forget_values(work);
    return width == 2   ? gather_as(work, 2, elements, length, most)
           : width == 4 ? gather_as(work, 4, elements, length, most)
                        : gather_as(work, 8, elements, length, most);
}

/* Summed over the runs; SIZE_MAX if they are not few. Ordinary 16-bit floats repeat themselves, but have too many to
 * gain. In a sparse array or in code, new values come as often in a run's second half as in its first. */
static size_t count_values(ob_palette *work, unsigned width, const uint8_t *runs, size_t run_size, size_t run_count)
{
    size_t length = run_size / width, all = 0, early = 0;
    size_t most = ob_min(width == 2 ? length * 3 / 8 : length - length / 16, OB_PALETTE_MAX_VALUES);
    for (size_t run = 0; run < run_count; run++) {
        if (gather(work, width, runs + run * run_size, length, most) < length)
            return SIZE_MAX;
        all += work->count;
        early += highest_of(work->ranks, length / 2) + 1U;
    }
    return all <= NEXT_TO_NONE * run_count || (all - early) * 6 <= early * 5 ? all : SIZE_MAX;
}

/* Too narrow a view has more values, since it sees the parts of each; too wide a view has too, since it sees pairs. */
unsigned ob_palette_guess_width(ob_palette *work, const uint8_t *runs, size_t run_size, size_t run_count)
{
    unsigned best = 0;
    size_t fewest = SIZE_MAX;
    for (unsigned width = 2; width <= 8; width *= 2) {
        size_t count = count_values(work, width, runs, run_size, run_count);
        if (count != SIZE_MAX && count <= ob_max(fewest, NEXT_TO_NONE * run_count)) {
            best = width;
            fewest = count;
        }
    }
    return best;
}

/* ---- Splitting ---- */

static int lowest_first(const void *a, const void *b)
{
    uint64_t left = ((const struct ob_palette_value *)a)->order, right = ((const struct ob_palette_value *)b)->order;
    return (left > right) - (left < right);
}

/* In the order of floats, which for integers of one sign is theirs or its reverse. */
static void rank_values(ob_palette *work, unsigned width, size_t length)
{
    uint64_t sign = UINT64_C(1) << (8 * width - 1);
    for (struct ob_palette_value *each = work->values; each < work->values + work->count; each++)
        each->order = (each->bits & sign) != 0 ? ~each->bits & (sign - 1) : each->bits | sign;
    qsort(work->values, work->count, sizeof *work->values, lowest_first);
    uint16_t rank_of[OB_PALETTE_MAX_VALUES];
    for (size_t rank = 0; rank < work->count; rank++)
        rank_of[work->values[rank].place] = (uint16_t)rank;
    for (size_t i = 0; i < length; i++)
        work->ranks[i] = rank_of[work->ranks[i]];
}

static uint16_t code_of(const uint16_t *ranks, size_t i, size_t distance)
{
    return distance == 0 || i < distance ? ranks[i] : (uint16_t)(ranks[i] - ranks[i - distance] + STEP_BIAS);
}

/* How often two of a sample of the codes are equal: the more, the shorter the entropy coder makes them. */
static size_t count_coincidences(const uint16_t *ranks, size_t length, size_t distance)
{
    enum { SAMPLE = 512 };
    uint16_t seen[OB_PALETTE_MAX_VALUES] = {0};
    size_t pairs = 0;
    for (size_t i = 0, stride = length / SAMPLE | 1; i < length; i += stride)
        pairs += seen[code_of(ranks, i, distance) % OB_COUNT(seen)]++;
    return pairs;
}

/* An image's like neighbor is the last element, or the third last if its colors are interleaved. */
static uint16_t choose_distance(const uint16_t *ranks, size_t length)
{
    size_t plain = count_coincidences(ranks, length, 0), last = count_coincidences(ranks, length, 1),
           third = count_coincidences(ranks, length, LONGEST_DISTANCE);
    return ob_max(last, third) <= plain + plain / 8 ? 0 : last >= third ? 1 : LONGEST_DISTANCE;
}

static uint8_t *extend(ob_palette *work, ob_palette_stream stream, size_t size)
{
    work->sizes[stream] += size;
    return work->streams[stream] + work->sizes[stream] - size;
}

static void write_codes(const uint16_t *restrict ranks, size_t length, size_t distance, unsigned shift,
                        uint8_t *restrict to)
{
    size_t plain = distance == 0 ? length : ob_min(distance, length);
    for (size_t i = 0; i < plain; i++)
        to[i] = (uint8_t)(ranks[i] >> shift);
    for (size_t i = plain; i < length; i++)
        to[i] = (uint8_t)((uint16_t)(ranks[i] - ranks[i - distance] + STEP_BIAS) >> shift);
}

static void write_segment(ob_palette *work, unsigned width, size_t length)
{
    rank_values(work, width, length);
    segment_head head = {(uint32_t)length, (uint16_t)work->count, choose_distance(work->ranks, length)};
    memcpy(extend(work, OB_PALETTE_DIRECTORY, sizeof head), &head, sizeof head);
    for (size_t rank = 0; rank < work->count; rank++)
        memcpy(extend(work, OB_PALETTE_DIRECTORY, width), &work->values[rank].bits, width);
    write_codes(work->ranks, length, head.distance, 0, extend(work, OB_PALETTE_LOW, length));
    if (work->count > BYTE_VALUES)
        write_codes(work->ranks, length, head.distance, 8, extend(work, OB_PALETTE_HIGH, length));
}

/* A segment ends where a byte can no longer name its values, as at the end of an image's color plane. One short segment
 * may be the rest of such a plane; a second shows that the values are mixed, and takes two bytes for each. */
bool ob_palette_split(ob_palette *work, unsigned width, const uint8_t *bytes, size_t size, size_t most)
{
    memset(work->sizes, 0, sizeof work->sizes);
    bool follows_short = false;
    for (size_t left = size / width, length; left > 0; left -= length, bytes += length * width) {
        length = gather(work, width, bytes, left, BYTE_VALUES);
        bool is_short = length < ob_min(left, LONG_SEGMENT);
        if (is_short && follows_short)
            length = gather(work, width, bytes, left, OB_PALETTE_MAX_VALUES);
        follows_short = is_short;
        size_t needed = work->sizes[OB_PALETTE_DIRECTORY] + sizeof(segment_head) + work->count * width + size % width;
        if (needed > ob_min(most, OB_PALETTE_STREAM_ROOM))
            return false;
        write_segment(work, width, length);
    }
    memcpy(extend(work, OB_PALETTE_DIRECTORY, size % width), bytes, size % width);
    return true;
}

/* ---- Joining ---- */

typedef struct reader {
    const ob_palette *work;
    size_t used[OB_PALETTE_STREAMS];
} reader;

static const uint8_t *take(reader *from, ob_palette_stream stream, size_t size)
{
    if (size > from->work->sizes[stream] - from->used[stream])
        return NULL;
    from->used[stream] += size;
    return from->work->streams[stream] + from->used[stream] - size;
}

/* False if a rank lies outside the palette. `high` may be null. */
static bool read_ranks(const segment_head *head, const uint8_t *restrict low, const uint8_t *restrict high,
                       uint16_t *restrict ranks)
{
    size_t length = head->length, distance = head->distance;
    uint16_t mask = high != NULL ? UINT16_MAX : UINT8_MAX;
    for (size_t i = 0; i < length; i++)
        ranks[i] = (uint16_t)(high != NULL ? low[i] | high[i] << 8 : low[i]);
    for (size_t first = 0; first < ob_min(distance, length); first++) {
        uint16_t rank = ranks[first];
        for (size_t i = first + distance; i < length; i += distance)
            ranks[i] = (rank += (uint16_t)(ranks[i] - STEP_BIAS)) & mask;
    }
    return highest_of(ranks, length) < head->value_count;
}

FOR_ONE_WIDTH void look_up(unsigned width, const uint8_t *restrict values, const uint16_t *restrict ranks,
                           size_t length, uint8_t *restrict to)
{
    for (size_t i = 0; i < length; i++)
        memcpy(to + i * width, values + (size_t)ranks[i] * width, width);
}

/* Returns how many elements it wrote: at most `room`, and zero if the streams are bad. */
static size_t read_segment(reader *from, uint16_t *ranks, unsigned width, uint8_t *to, size_t room)
{
    segment_head head;
    const uint8_t *at = take(from, OB_PALETTE_DIRECTORY, sizeof head);
    if (at == NULL)
        return 0;
    memcpy(&head, at, sizeof head);
    bool has_high = head.value_count > BYTE_VALUES;
    const uint8_t *values = take(from, OB_PALETTE_DIRECTORY, (size_t)head.value_count * width),
                  *low = take(from, OB_PALETTE_LOW, head.length),
                  *high = has_high ? take(from, OB_PALETTE_HIGH, head.length) : NULL;
    if (values == NULL || low == NULL || (has_high && high == NULL) || head.length > room ||
        !read_ranks(&head, low, high, ranks))
        return 0;
    if (width == 2)
        look_up(2, values, ranks, head.length, to);
    else if (width == 4)
        look_up(4, values, ranks, head.length, to);
    else
        look_up(8, values, ranks, head.length, to);
    return head.length;
}

bool ob_palette_join(ob_palette *work, unsigned width, uint8_t *to, size_t size)
{
    if (width != 2 && width != 4 && width != 8)
        return false;
    reader from = {.work = work};
    for (size_t left = size / width, length; left > 0; left -= length, to += length * width)
        if ((length = read_segment(&from, work->ranks, width, to, left)) == 0)
            return false;
    const uint8_t *rest = take(&from, OB_PALETTE_DIRECTORY, size % width);
    if (rest != NULL)
        memcpy(to, rest, size % width);
    return rest != NULL && memcmp(from.used, work->sizes, sizeof from.used) == 0;
}
