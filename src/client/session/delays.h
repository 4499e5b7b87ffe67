/* Estimates how long the link holds up a program that waits outside any call: one that polls until work is done, and
 * one that sleeps until a host function wakes it. None of these functions needs the client's lock. */
#pragma once

#include "generated/calls.h"
#include "job/job.h"

struct ob_session;
struct ob_thread;

/* The running totals at the start of a stretch of time. */
typedef struct ob_delay_mark {
    int64_t time, waited, transferring;
    uint64_t stream_round_trips;
} ob_delay_mark;

typedef struct ob_polling {
    struct ob_session *session;
    ob_delay_mark start; /* from the second of the refusals */
    int64_t last_refusal;
    unsigned refusals, other_calls;
} ob_polling;

/* Call as a call returns, if it failed or the last answer was true: the thread may be polling. */
bool ob_polling_follow(struct ob_thread *thread, CUresult result);

typedef struct ob_host_delays ob_host_delays;

/* Null when out of memory. */
ob_host_delays *ob_host_delays_create(struct ob_session *session);

/* A host function is being queued while none is pending. */
void ob_host_delays_restart(ob_host_delays *delays);

/* These two are for the thread that runs host functions. */

/* One is about to run. `queued_at` is zero if that is not known. */
void ob_host_delays_note_arrival(ob_host_delays *delays, int64_t queued_at, uintptr_t function);

/* Counts the delay if the function has woken the program. Returns after how long to call again, or zero. */
int64_t ob_host_delays_settle(ob_host_delays *delays);
