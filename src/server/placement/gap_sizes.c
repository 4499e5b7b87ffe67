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

static int compare_first_uses(const void *a, const void *b)
{
    const ob_gap *first = a, *second = b;
    return (first->first_use > second->first_use) - (first->first_use < second->first_use);
}

/* `gap_count` if there is none. */
static size_t gap_of(const ob_wanted_place *place, const ob_gap *gaps, size_t gap_count)
{
    size_t own = 0;
    while (own < gap_count && place->address - gaps[own].start >= gaps[own].least)
        own++;
    return own;
}

/* Plays the load through. At the first variable that a rival gap would get, it enlarges the rival just enough. False
 * once there is no such variable, or no room. */
static bool settle_a_dispute(ob_gap *gaps, size_t gap_count, const ob_wanted_place *places, size_t count, uint64_t step)
{
    uint64_t used[MOST_GAPS] = {0};
    size_t since[MOST_GAPS];
    for (size_t i = 0; i < gap_count; i++)
        since[i] = i;
    for (size_t turn = 0; turn < count; turn++) {
        size_t own = gap_of(&places[turn], gaps, gap_count);
        if (own == gap_count)
            continue;
        uint64_t own_left = gaps[own].size - used[own];
        for (size_t rival = 0; rival < gap_count; rival++) {
            uint64_t left = gaps[rival].size - used[rival], to_lose = own_left + (since[rival] < since[own] ? step : 0);
            if (left >= places[turn].size && left < to_lose && used[rival] + to_lose <= gaps[rival].most) {
                gaps[rival].size = used[rival] + to_lose;
                return true;
            }
        }
        used[own] += places[turn].size;
        since[own] = gap_count + turn;
    }
    return false;
}

void ob_gaps_choose_sizes(ob_gap *gaps, size_t gap_count, ob_wanted_place *places, size_t count, uint64_t step)
{
    qsort(places, count, sizeof *places, compare_turns);
    for (size_t i = 0; i < gap_count; i++) {
        gaps[i].size = gaps[i].least;
        for (gaps[i].first_use = 0; gap_of(&places[gaps[i].first_use], &gaps[i], 1) != 0;)
            gaps[i].first_use++;
    }
    qsort(gaps, gap_count, sizeof *gaps, compare_first_uses);
    for (int tries = 0; gap_count <= MOST_GAPS && tries < MOST_TRIES; tries++)
        if (!settle_a_dispute(gaps, gap_count, places, count, step))
            return;
}
