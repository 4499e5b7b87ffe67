#include "client/profile/clock.h"

enum { TIME_PER_DRIFT = 10000 }; /* two quartz clocks differ by less than 100 parts in a million */

static int64_t clamp(int64_t value, int64_t least, int64_t most)
{
    return value < least ? least : value > most ? most : value;
}

static int64_t best_offset(const ob_worker_clock *clock)
{
    return clock->least + (clock->most - clock->least) / 2;
}

/* Each direction's quickest crossing gives one bound, so a queue on the way spoils nothing. */
void ob_worker_clock_sample(ob_worker_clock *clock, int64_t asked, int64_t there, int64_t answered)
{
    int64_t least = asked - there, most = answered - there, drift = (answered - clock->as_of) / TIME_PER_DRIFT;
    bool agrees = clock->is_known && clock->least - drift <= most && least <= clock->most + drift;
    clock->least = agrees ? clamp(clock->least - drift, least, most) : least;
    clock->most = agrees ? clamp(clock->most + drift, least, most) : most;
    clock->as_of = answered;
    clock->is_known = true;
    if (!agrees) /* a machine was suspended */
        clock->horizon = 0;
}

/* The offset follows the samples only while the GPU is idle. */
void ob_worker_clock_translate(ob_worker_clock *clock, int64_t *start, int64_t *end)
{
    int64_t idle = *start - clock->horizon;
    if (clock->horizon == 0)
        clock->offset = best_offset(clock);
    else if (idle > 0)
        clock->offset += clamp(best_offset(clock) - clock->offset, -idle / 2, idle / 2);
    if (*end > clock->horizon)
        clock->horizon = *end;
    *start += clock->offset;
    *end += clock->offset;
}
