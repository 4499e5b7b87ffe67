/* A client process's place in its job: how it finds the server, and what it tells `outboard run`. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#include "base/error.h"
#include "link/dial.h"
#include "link/link.h"

typedef enum ob_service {
    OB_SERVICE_CUDA = 1,
    OB_SERVICE_NVML = 2,
} ob_service;

enum { OB_JOB_MAX_FUNCTIONS = 1024, OB_JOB_MAX_NAME = 64, OB_JOB_MAX_PLACES = 2048 };

/* What a wait is put down to. The GPU stands for all that happens on the server. */
enum { OB_CAUSE_GPU, OB_CAUSE_NETWORK, OB_CAUSE_TRANSFERS, OB_CAUSES };

typedef struct ob_job_cost {
    uint64_t round_trips;
    uint64_t nanoseconds;      /* waited */
    uint64_t link_nanoseconds; /* those of them that went to the network and to transfers */
} ob_job_cost;

static inline void ob_job_cost_add(ob_job_cost *total, ob_job_cost part)
{
    total->round_trips += part.round_trips;
    total->nanoseconds += part.nanoseconds;
    total->link_nanoseconds += part.link_nanoseconds;
}

/* Elsewhere: the thread that waited ran no Python, and the frames are those of one that did. */
enum { OB_PLACE_NATIVE, OB_PLACE_PYTHON, OB_PLACE_PYTHON_ELSEWHERE };

#define OB_PLACE_OWN "own"

/* Where in the program a call was held up. `frames` has a line for each of a few, innermost first, with three fields
 * between tabs. For Python they are the file, the line and the function. For native code they are the file (empty for
 * that of the line before), the offset in it, and OB_PLACE_OWN if it is the executable. */
typedef struct ob_job_place {
    ob_job_cost cost;
    char call[OB_JOB_MAX_NAME];
    uint8_t kind;
    char frames[935];
} ob_job_place;

/* Shared with `outboard run`, which reads it for `--report` even after the process was killed. */
typedef struct ob_job_counters {
    _Atomic uint64_t calls;
    _Atomic uint64_t round_trips;
    _Atomic uint64_t bytes_sent;
    _Atomic uint64_t bytes_received;
    _Atomic uint64_t wait_nanoseconds;
    _Atomic uint64_t stream_round_trips;     /* in which a stream waited for the client */
    _Atomic uint64_t nanoseconds[OB_CAUSES]; /* in which any thread of the process was held up */
    _Atomic int64_t connected_at;            /* of a CUDA session, by ob_now */
    uint64_t sessions, session_nanoseconds;  /* only in a total: how many there were, and how long they lasted */
    struct {
        _Atomic uint64_t round_trips;
        _Atomic uint64_t nanoseconds; /* in those, and held up by bytes that had yet to leave */
        char name[OB_JOB_MAX_NAME];   /* written before the first round trip is counted */
    } functions[OB_JOB_MAX_FUNCTIONS];
    _Atomic uint64_t place_count; /* of those that are filled in; the rest take no memory */
    ob_job_place places[OB_JOB_MAX_PLACES];
} ob_job_counters;

typedef struct ob_job_connection {
    ob_link *link;             /* to a worker of its own */
    ob_job_counters *counters; /* never null: private memory outside `outboard run` */
    char server[300];          /* HOST:PORT, for messages */
    int watch_fd;              /* closing it tells `outboard run` that this process has gone; -1 outside it */
} ob_job_connection;

/* Opens a session with the chosen one of the process's servers. Gives up within 5 seconds. */
ob_status ob_job_join(ob_service service, ob_job_connection *connection, ob_error *error);

/* Its two later halves, for a link that the caller has dialed. The first takes that over. */
ob_status ob_job_adopt(ob_link *link, const ob_pass *pass, ob_job_connection *connection, ob_error *error);
void ob_job_report_cuts(const ob_job_connection *connection);

/* Ends the session. No other thread may be using the connection. */
void ob_job_leave(ob_job_connection *connection);

/* Call as the process exits, so that any closing line of its job comes first. */
void ob_job_announce_end(const ob_job_connection *connection);

/* For the child of a fork: lets go of the parent's session without disturbing it. Async-signal-safe. */
void ob_job_abandon(ob_job_connection *connection);
