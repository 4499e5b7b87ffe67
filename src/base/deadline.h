/* Converts between timeouts, which the public calls take in milliseconds, and deadlines on `ob_now`'s clock. */
#pragma once

#include <limits.h>
#include <pthread.h>

#include "base/clock.h"
#include "base/compiler.h"
#include "base/fd.h"

/* A negative timeout has no deadline. One of 0 gives the deadline 0, which to the link means "do not block". */
static inline int64_t ob_deadline_after(int timeout_ms)
{
    if (timeout_ms == 0)
        return 0;
    return timeout_ms < 0 ? OB_NO_DEADLINE : ob_now() + timeout_ms * OB_MILLISECOND;
}

/* Rounds up. */
static inline int ob_timeout_until(int64_t deadline)
{
    if (deadline == OB_NO_DEADLINE)
        return -1;
    int64_t left = deadline - ob_now();
    return left <= 0 ? 0 : (int)ob_min((size_t)(left / OB_MILLISECOND) + 1, INT_MAX);
}

/* For `ob_cond_wait_until`, whose deadlines must not move when the time of day is set. */
static inline void ob_cond_init(pthread_cond_t *condition)
{
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
}

/* False once the deadline has passed. */
static inline bool ob_cond_wait_until(pthread_cond_t *condition, pthread_mutex_t *lock, int64_t deadline)
{
    if (deadline == OB_NO_DEADLINE)
        return pthread_cond_wait(condition, lock) == 0;
    struct timespec until = {deadline / OB_SECOND, deadline % OB_SECOND};
    return pthread_cond_timedwait(condition, lock, &until) == 0;
}
