#include "content/cost_model.h"

#include <stdatomic.h>

#include "base/clock.h"
#include "base/compiler.h"

#define ASSUMED_LINK 125e6 /* 1 Gbit/s: a wrong guess costs a fast link less than it would a slow one */
#define UNPACK_SPEEDUP 1.5
#define LET_DOWN 1.15
#define SHELF_LIFE (5 * OB_SECOND)

static double link_rate(const ob_transfer_facts *facts)
{
    return facts->link_rate > 0 ? facts->link_rate : ASSUMED_LINK;
}

static double greater(double a, double b)
{
    return a > b ? a : b;
}

/* On a slow link it always does, so that what is cached never depends on a timing. On a faster one, since nothing tells
 * whether the bytes will come again, hashing must be nearly free: both ends keep up with the link, and the wait for
 * the first piece is small beside the copy. */
bool ob_cost_hashing_wins(const ob_transfer_facts *facts, double hash_rate)
{
    double link = link_rate(facts), threads = (double)ob_min(facts->senders, facts->receivers);
    return link <= OB_SLOW_LINK || (link < OB_FAST_LINK && link < threads * hash_rate / 2 &&
                                    (double)facts->size / hash_rate < (double)facts->total / link / 4);
}

/* A pipeline takes as long as its slowest stage, plus one piece's time in each of the others. */
bool ob_cost_packing_wins(const ob_transfer_facts *facts, double pack_rate, double ratio)
{
    double link = link_rate(facts), unpack_rate = pack_rate * UNPACK_SPEEDUP;
    double total = (double)facts->total, size = (double)facts->size;
    double slowest =
        greater(ratio / link, greater(1 / (pack_rate * facts->senders), 1 / (unpack_rate * facts->receivers)));
    double packed = (total - size) * slowest + size * (1 / pack_rate + ratio / link + 1 / unpack_rate);
    return link < OB_FAST_LINK && packed < 0.95 * total / link;
}

/* The best of the latest timings, since a thread that was put aside says nothing of the next piece. A rate that
 * stopped all work is not measured again, so it lapses to the guess. */
typedef struct speed {
    double guess;
    _Atomic double rate;
    _Atomic int64_t until;
} speed;

static speed hashing = {.guess = 1e9};
static speed packing[OB_PACKING_COUNT] = {
    [OB_PACKING_WHOLE] = {.guess = 4e8}, [OB_PACKING_PLANES] = {.guess = 8e8}, [OB_PACKING_PALETTE] = {.guess = 5e8}};

static double rate_of(const speed *work)
{
    return ob_now() < work->until ? work->rate : work->guess;
}

static void note(speed *work, size_t size, int64_t nanoseconds)
{
    if (size < OB_MIN_TIMED)
        return;
    work->rate = greater((double)size * OB_SECOND / (double)(nanoseconds + 1), rate_of(work) * 0.95);
    work->until = ob_now() + SHELF_LIFE;
}

bool ob_cost_should_hash(const ob_transfer_facts *facts)
{
    return ob_cost_hashing_wins(facts, rate_of(&hashing));
}

void ob_cost_note_hashed(size_t size, int64_t nanoseconds)
{
    note(&hashing, size, nanoseconds);
}

bool ob_cost_may_pack(const ob_transfer_facts *facts)
{
    double best = greater(rate_of(&packing[OB_PACKING_WHOLE]), rate_of(&packing[OB_PACKING_PLANES]));
    return ob_cost_packing_wins(facts, best, 0);
}

/* The one that leaves least, of those that win. */
static ob_packing best_of(const ob_transfer_facts *facts, const double ratios[OB_PACKING_COUNT])
{
    ob_packing best = OB_PACKING_NONE;
    for (ob_packing each = OB_PACKING_WHOLE; each < OB_PACKING_COUNT; each++)
        if (ratios[each] < ratios[best] && ob_cost_packing_wins(facts, rate_of(&packing[each]), ratios[each]))
            best = each;
    return best;
}

static ob_packing choose(ob_codec *codec, const ob_transfer_facts *facts, const uint8_t *bytes,
                         double ratios[OB_PACKING_COUNT])
{
    if (codec == NULL || !ob_cost_may_pack(facts))
        return OB_PACKING_NONE;
    ob_codec_estimate(codec, bytes, facts->size, ratios);
    return best_of(facts, ratios);
}

ob_packing ob_cost_choose_packing(ob_codec *codec, const ob_transfer_facts *facts, const uint8_t *bytes)
{
    return choose(codec, facts, bytes, (double[OB_PACKING_COUNT]){0});
}

/* A sample cannot show how many values the rest holds. Where they were many more, the runner-up gets a try. */
static ob_packing reconsider_palettes(ob_codec *codec, const ob_transfer_facts *facts, const uint8_t *bytes,
                                      double ratios[OB_PACKING_COUNT], uint8_t *to, size_t *size)
{
    if (*size != 0 && (double)*size < LET_DOWN * ratios[OB_PACKING_PALETTE] * (double)facts->size)
        return OB_PACKING_PALETTE;
    ratios[OB_PACKING_PALETTE] = 1;
    ob_packing other = best_of(facts, ratios);
    size_t smaller = other != OB_PACKING_NONE
                         ? ob_codec_pack_smaller(codec, other, bytes, facts->size, to, *size != 0 ? *size : SIZE_MAX)
                         : 0;
    if (smaller == 0)
        return OB_PACKING_PALETTE;
    *size = smaller;
    return other;
}

ob_packing ob_cost_pack(ob_codec *codec, const ob_transfer_facts *facts, const uint8_t *bytes, uint8_t *to,
                        size_t *packed_size)
{
    double ratios[OB_PACKING_COUNT];
    ob_packing chosen = choose(codec, facts, bytes, ratios);
    if (chosen == OB_PACKING_NONE)
        return chosen;
    int64_t started = ob_now();
    size_t size = ob_codec_pack(codec, chosen, bytes, facts->size, to);
    note(&packing[chosen], facts->size, ob_now() - started);
    if (chosen == OB_PACKING_PALETTE)
        chosen = reconsider_palettes(codec, facts, bytes, ratios, to, &size);
    if (size == 0)
        return OB_PACKING_NONE;
    *packed_size = size;
    return chosen;
}
