/* What the client keeps for each of the program's threads. */
#pragma once

#include <stdatomic.h>

#include "base/buffer.h"
#include "base/doorbell.h"
#include "client/session/delays.h"
#include "client/session/records.h"
#include "generated/calls.h"
#include "job/servers.h"

typedef struct ob_context ob_context;
typedef struct ob_session ob_session;

typedef struct ob_thread {
    uint32_t id;
    ob_context *current; /* the top of its stack of contexts */
    ob_buffer below;     /* the rest of it, bottom first */
    CUstreamCaptureMode capture_mode;
    ob_buffer own_streams; /* handles of its default streams, one for each context */
    uint64_t uncounted_calls;
    const struct ob_stream *upload_stream; /* only compared: see backlog.h */
    uint64_t last_upload;

    /* Of the call in progress. */
    ob_op entry;
    ob_op last_op; /* of its latest command */
    ob_session *session;
    ob_context *context;     /* the current one, unless that belongs to another session: see model/visit.h */
    bool per_thread_default; /* stream 0 is the thread's own */
    ob_context *target;      /* if not null, its commands go to this context and not the current one */
    ob_buffer scratch;       /* for any one function that calls no other user of it */
    ob_buffer command;       /* a waited command, head first */
    ob_record_pin pin;       /* these four are lock.c's */
    unsigned pauses;
    bool is_unfinished;
    unsigned overflowed;     /* a bit for each session */
    bool watches_interrupts; /* these three are interrupt.c's */
    const ob_session *watched_session;
    int64_t next_look;

    bool has_more_to_count; /* as its call returns: one of these two */
    ob_job_cost unplaced;   /* see waits.c */
    ob_polling polling;

    _Atomic uint64_t failures[OB_MAX_SERVERS]; /* see failure.h */

    /* Written by whichever thread reads the reply, between `waiting` and `answered`. */
    _Atomic(ob_session *) waiting; /* for a reply from this one */
    _Atomic bool answered;
    CUresult result;
    int64_t on_server; /* nanoseconds */
    ob_buffer reply;
    ob_doorbell doorbell;
} ob_thread;

extern _Thread_local ob_thread *ob_this_thread;

/* Where the commands of the call in progress go; may be null. */
static inline ob_context *ob_thread_call_context(const ob_thread *thread)
{
    return thread->target != NULL ? thread->target : thread->context;
}

/* Makes the calling thread's record; null when there is no room. */
ob_thread *ob_thread_adopt(void);

/* Null for an id that was never given out. Records are used again but never freed, so this needs no lock. */
ob_thread *ob_thread_with_id(uint64_t id);

/* `clean_up` is called, without the lock, in each thread that exits from now on. */
void ob_thread_on_exit(void (*clean_up)(ob_thread *));

void ob_thread_wake_all(void);

/* Adds the thread's calls to the job's count. */
void ob_thread_count_calls(ob_thread *thread);

void ob_thread_after_fork(void);
