/* Time, in nanoseconds. */
#pragma once

#include <stdint.h>
#include <time.h>

#define OB_MICROSECOND INT64_C(1000)
#define OB_MILLISECOND INT64_C(1000000)
#define OB_SECOND INT64_C(1000000000)

static inline int64_t ob_read_clock(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * OB_SECOND + now.tv_nsec;
}

static inline int64_t ob_now(void)
{
    return ob_read_clock(CLOCK_MONOTONIC);
}
