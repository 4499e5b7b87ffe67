/* Timeouts, as the public calls give them. */
#pragma once

#include <pthread.h>

#include "base/clock.h"
#include "base/fd.h"

static inline int64_t ob_deadline_in(int timeout_ms)
{
    return timeout_ms < 0 ? OB_NO_DEADLINE : ob_now() + timeout_ms * OB_MILLISECOND;
}

/* False once the deadline has passed. */
static inline bool ob_cond_wait_until(pthread_cond_t *condition, pthread_mutex_t *lock, int64_t deadline)
{
    if (deadline == OB_NO_DEADLINE)
        return pthread_cond_wait(condition, lock) == 0;
    struct timespec until = {deadline / OB_SECOND, deadline % OB_SECOND};
    return pthread_cond_clockwait(condition, lock, CLOCK_MONOTONIC, &until) == 0;
}
