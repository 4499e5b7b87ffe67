/* Where the program's waits go, for --report, --stats and --trace. The caller holds the client's lock. */
#pragma once

#include <pthread.h>

#include "client/session/thread.h"

typedef struct ob_waits {
    _Atomic unsigned waiters;
    _Atomic int64_t counted_until, counted; /* `counted` adds up the time in which any thread has waited */
    _Atomic int64_t round_trip;             /* the link's own: the last one that shared the link with nothing long */
    _Atomic int64_t steady_round_trip;      /* the shorter of the last two, for what is judged long after them */
    uint64_t bytes_seen;                    /* when the last round trip ended, */
    uint64_t sent_seen;                     /* of which these were sent, */
    int64_t seen_at;                        /* and that time */

    pthread_t first_thread; /* the one that connected, which stands for the program */
    clockid_t first_thread_clock;

    /* The time that long messages have taken to arrive. */
    _Atomic int64_t downloading, last_download;
    _Atomic bool is_in_a_series;
    size_t untimed_size; /* of the first of that series, until the second shows its pace */
} ob_waits;

typedef struct ob_wait {
    ob_session *session;
    int64_t started, downloading_before;
    uint64_t stream_round_trips_before, bytes_sent_before;
} ob_wait;

ob_wait ob_wait_begin(ob_session *session);

/* The call in progress has had its answer. The server held the question for `thread->on_server`. */
void ob_wait_end_round_trip(ob_wait wait, ob_thread *thread);

/* The call in progress was held up by bytes that had yet to leave. */
void ob_wait_end_sending(ob_wait wait);

/* Call once connected: all the time since `started` went to that. */
void ob_wait_note_connected(ob_session *session, int64_t started);

/* For how long, up to `now`, any thread has waited. Needs no lock. */
int64_t ob_waits_total(const ob_waits *waits, int64_t now);

/* Counts a time in which the link held the program up outside any call, as waiting in `call`. Needs no lock. */
void ob_wait_count_outside(ob_session *session, ob_op call, int64_t network, int64_t transfers);

/* What --stats calls it. */
const char *ob_wait_call_name(ob_op call);

/* A long message has arrived. For the thread that reads; needs no lock. */
void ob_wait_note_download(ob_session *session, size_t size);

enum { OB_LONG_MESSAGE = 128 << 10 };
