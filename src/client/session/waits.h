/* Where the program's waits go, for --report, --stats and --trace. The caller holds the client's lock. */
#pragma once

#include "client/session/thread.h"

typedef struct ob_waits {
    _Atomic unsigned waiters;
    int64_t counted_until;
    int64_t round_trip;  /* the link's own: the last one that shared the link with nothing long */
    uint64_t bytes_seen; /* when the last round trip ended */

    /* The time that long messages have taken to arrive. */
    _Atomic int64_t downloading, last_download;
    _Atomic bool is_in_a_series;
} ob_waits;

typedef struct ob_wait {
    ob_session *session;
    int64_t started, downloading_before;
} ob_wait;

ob_wait ob_wait_begin(ob_session *session);

/* The call in progress has had its answer. The server held the question for `thread->on_server`. */
void ob_wait_end_round_trip(ob_wait wait, ob_thread *thread);

/* The call in progress was held up by bytes that had yet to leave. */
void ob_wait_end_sending(ob_wait wait);

/* Call once connected: all the time since `started` went to that. */
void ob_wait_note_connected(ob_session *session, int64_t started);

/* A long message has arrived. For the thread that reads; needs no lock. */
void ob_wait_note_download(ob_session *session, size_t size);

enum { OB_LONG_MESSAGE = 128 << 10 };
