#include "server/placement/gap_sizes.h"

#include <stdbool.h>
#include <stdlib.h>

enum { MOST_GAPS = 64, MOST_TRIES = 1000 };

static int compare_turns(const void *a, const void *b)
{
    const ob_wanted_place *first = a, *second = b;
    if (first->turn != second->turn)
        return first->turn > second->turn ? 1 : -1;
    return (first->address > second->address) - (first->address < second->address);
}

/* Plays the load through. At the first variable for which a rival gap is no larger than its own, it enlarges the rival
 * just enough. False once there is no such variable, or no room. */
static bool settle_a_dispute(ob_gap *gaps, size_t gap_count, const ob_wanted_place *places, size_t count, uint64_t step)
{
    uint64_t used[MOST_GAPS] = {0};
    for (const ob_wanted_place *place = places; place < places + count; place++) {
        size_t own = 0;
        while (own < gap_count && place->address - gaps[own].start >= gaps[own].least)
            own++;
        if (own == gap_count)
            continue;
        uint64_t own_left = gaps[own].size - used[own];
        for (size_t rival = 0; rival < gap_count; rival++) {
            uint64_t left = gaps[rival].size - used[rival], enough = used[rival] + own_left + step;
            if (rival != own && left >= place->size && left <= own_left && enough <= gaps[rival].most) {
                gaps[rival].size = enough;
                return true;
            }
        }
        used[own] += place->size;
    }
    return false;
}

void ob_gaps_choose_sizes(ob_gap *gaps, size_t gap_count, ob_wanted_place *places, size_t count, uint64_t step)
{
    for (size_t i = 0; i < gap_count; i++)
        gaps[i].size = gaps[i].least;
    qsort(places, count, sizeof *places, compare_turns);
    for (int tries = 0; gap_count <= MOST_GAPS && tries < MOST_TRIES; tries++)
        if (!settle_a_dispute(gaps, gap_count, places, count, step))
            return;
}
