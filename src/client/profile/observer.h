/* How a profiler in this process hears of calls and of the GPU's work. There is at most one. */
#pragma once

#include "client/profile/traced_call.h"
#include "protocol/cuda/profile.h"

typedef struct ob_work {
    ob_work_record record; /* with this process's times and ordinals */
    const char *name;      /* a kernel's; it lasts as long as the process */
} ob_work;

typedef struct ob_observer {
    void (*begin_call)(ob_traced_call *);
    void (*end_call)(ob_traced_call *);
    /* On the thread that reads from a server, so they must not run the program's code. */
    void (*take_work)(const ob_work *);
    void (*note_lost)(size_t records);
} ob_observer;

/* From now on it hears of any work that is recorded, and of calls at least while it `watches`. */
void ob_observer_watch_calls(const ob_observer *observer, bool watches);

/* Null if there has been none. */
const ob_observer *ob_observer_get(void);
