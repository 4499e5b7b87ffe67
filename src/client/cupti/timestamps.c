#include "client/cupti/timestamps.h"

#include "base/clock.h"
#include "client/cupti/cupti.h"

enum { TRIES = 3 };

/* PyTorch's counts the processor's cycles, so its rate is measured from when it was given. */
static _Atomic(CUpti_TimestampCallbackFunc) given;
static _Atomic int64_t first_own;
static _Atomic uint64_t first_theirs;

uint64_t ob_cupti_now(void)
{
    CUpti_TimestampCallbackFunc read = given;
    return read != NULL ? read() : (uint64_t)ob_read_clock(CLOCK_REALTIME);
}

/* The thread may be interrupted between two readings, so the quickest try counts. */
static ob_cupti_clock read_both(void)
{
    ob_cupti_clock best = {0};
    int64_t quickest = INT64_MAX;
    for (int try = 0; try < TRIES; try++) {
        int64_t before = ob_now();
        uint64_t theirs = ob_cupti_now();
        int64_t taken = ob_now() - before;
        if (taken < quickest)
            best = (ob_cupti_clock){before + taken / 2, theirs, 1};
        quickest = taken < quickest ? taken : quickest;
    }
    return best;
}

ob_cupti_clock ob_cupti_clock_read(void)
{
    ob_cupti_clock clock = read_both();
    if (given != NULL && clock.own > first_own)
        clock.rate = (double)(clock.theirs - first_theirs) / (double)(clock.own - first_own);
    return clock;
}

CUptiResult ob_cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc read)
{
    if (read == NULL)
        return CUPTI_ERROR_INVALID_PARAMETER;
    if (atomic_exchange(&given, read) != read) {
        ob_cupti_clock first = read_both();
        first_own = first.own;
        first_theirs = first.theirs;
    }
    return CUPTI_SUCCESS;
}

CUptiResult ob_cuptiGetTimestamp(uint64_t *timestamp)
{
    if (timestamp == NULL)
        return CUPTI_ERROR_INVALID_PARAMETER;
    *timestamp = ob_cupti_now();
    return CUPTI_SUCCESS;
}
