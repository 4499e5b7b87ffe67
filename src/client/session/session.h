/* This process's session with its server. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "client/session/failure.h"
#include "client/session/lock.h"
#include "client/session/thread.h"
#include "generated/calls.h"
#include "job/job.h"
#include "link/engine.h"
#include "protocol/window.h"

typedef struct ob_session {
    _Atomic bool ready;     /* cuInit succeeded, and the session has not ended since */
    _Atomic CUresult ended; /* what every call returns once it has */
    int debug;              /* OUTBOARD_DEBUG */

    /* Fixed once connected. */
    bool connected;
    ob_job_member member;
    ob_window window;
    uint64_t worker_address_end; /* of its address space */
    int driver_version;
    char *error_texts; /* as obHello gives them, with NULs for the newlines and one more at the end */

    /* Fixed once ready. */
    bool launches_block;
    int loading_mode; /* zero if unknown */
    int device_count;
    ob_device_facts *devices;

    /* Under the lock. */
    uint64_t last_handle;
    bool shares_memory; /* or events, with a process that may count on a call without Async being in the driver */
    unsigned waiting_threads;
    _Atomic uint64_t synchronizations;        /* the program's own, whether or not they had to wait */
    _Atomic uint64_t upload_synchronizations; /* those of them that followed nothing but uploads */
    void (*after_wait)(ob_thread *);          /* if not null, work that is put off until the device is idle */
} ob_session;

extern ob_session ob_the_session;

/* Connects if that is still to do. The caller does not hold the lock. */
CUresult ob_session_connect(ob_thread *thread);

/* A name for something that the client creates. */
ob_handle ob_session_pick_handle(void);

/* Ends the session, says why on stderr the first time, and wakes every waiter. Returns the error for calls to give. */
CUresult ob_session_end(const char *format, ...) OB_PRINTF(1, 2);
CUresult ob_session_lose_link(void);
CUresult ob_session_refuse_reply(void);

/* `result`, or in place of success the failure of an earlier posted command. For calls that wait for work. */
static inline CUresult ob_session_after_wait(CUresult result)
{
    ob_thread *thread = ob_this_thread;
    if (ob_unlikely(ob_the_session.after_wait != NULL))
        ob_the_session.after_wait(thread);
    return ob_likely(result != CUDA_SUCCESS || thread->failure == 0) ? result : ob_failure_hear(thread);
}

/* Sends one message, whatever the deadline in `terms`. */
CUresult ob_session_submit(ob_message_head head, const void *body, size_t size, ob_link_terms terms);

/* Sends one message at once, outside the order of commands, whose bulk bytes it does not wait for. */
CUresult ob_session_send(ob_message_type type, uint32_t subject, const void *body, size_t size);
