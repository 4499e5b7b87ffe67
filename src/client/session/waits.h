/* Where the program's waits go, for --report, --stats and --trace. The caller holds the session's lock. */
#pragma once

#include "client/session/thread.h"

typedef struct ob_wait {
    int64_t started, downloading_before;
} ob_wait;

ob_wait ob_wait_begin(void);

/* The call in progress has had its answer. The server held the question for `thread->on_server`. */
void ob_wait_end_round_trip(ob_wait wait, ob_thread *thread);

/* The call in progress was held up by bytes that had yet to leave. */
void ob_wait_end_sending(ob_wait wait);

/* Call once connected: all the time since `started` went to that. */
void ob_wait_note_connected(int64_t started);

/* A long message has arrived. For the thread that reads; needs no lock. */
void ob_wait_note_download(size_t size);

enum { OB_LONG_MESSAGE = 128 << 10 };
