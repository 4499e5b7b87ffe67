/* The clock of activity records: the profiler's own if it has given one, and else the time of day. */
#pragma once

#include <stdint.h>

uint64_t ob_cupti_now(void);

/* How that clock stands to `ob_now`, at about this moment. */
typedef struct ob_cupti_clock {
    int64_t own;
    uint64_t theirs;
    double rate;
} ob_cupti_clock;

ob_cupti_clock ob_cupti_clock_read(void);

static inline uint64_t ob_cupti_clock_translate(const ob_cupti_clock *clock, int64_t time)
{
    return clock->theirs + (uint64_t)(int64_t)((double)(time - clock->own) * clock->rate);
}
