/* A session is this process's connection to one server, and to the worker that the server runs for it. A process has
 * one for each of its servers. This folder orders, sends and waits for bytes; it does not know what they mean. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "client/session/inbox.h"
#include "client/session/operations.h"
#include "client/session/relink.h"
#include "client/session/ring.h"
#include "client/session/thread.h"
#include "client/session/timeline.h"
#include "client/session/waits.h"
#include "job/job.h"
#include "link/engine.h"
#include "protocol/window.h"

/* Reads the whole body of a notice, or fails: with OB_INVALID if the notice makes no sense. Runs without the lock. */
typedef ob_status ob_notice_handler(ob_session *session, const ob_notice *notice);

/* How a session reaches the layers above it. None is on the path of a posted call. */
typedef struct ob_session_hooks {
    ob_notice_handler *notices[OB_NOTICE_PROFILE + 1];      /* by type, for those that inbox.c does not handle itself */
    void (*publish)(ob_session *, bool is_before_commands); /* sends what the program has changed in shared memory */
    void (*scan_upload)(ob_session *, const void *, size_t); /* for bytes that leave late; `publish` follows */
    ob_link_preview *preview_upload;
    void *(*place_pages)(ob_session *, size_t size);    /* where such a body should land, or null. It must not block */
    const char *(*needs_transfers)(const ob_session *); /* why none may be abandoned now, or null */
    ob_notice_handler *move;
} ob_session_hooks;

struct ob_session {
    ob_ring ring;
    ob_inbox inbox;
    _Atomic CUresult ended; /* what every call returns once it has */

    /* Fixed once open, but for a move. */
    unsigned number; /* its place in `ob_sessions` */
    const ob_session_hooks *hooks;
    ob_job_connection connection;
    ob_window window;
    struct ob_parcels *parcels;   /* parcel.h */
    struct ob_downlink *downlink; /* packed_download.h */
    struct ob_mover *mover;       /* null without a standby: move/move.c */
    ob_gate gate;                 /* relink.h */
    struct ob_model *model;       /* what the layers above know of this server: model/model.h */

    /* Under the lock. */
    uint64_t last_handle;
    unsigned waiting_threads;
    ob_waits waits;

    ob_doorbell ticket_done;
    _Atomic unsigned pinned_downloads, unheld_downloads; /* tickets that are out, and `is_pinned` or `is_unheld` */
    ob_slice slices[OB_TRACKS];
    ob_operations operations; /* under the lock */
};

/* In the order of `--server a,b`. The count is zero until the first is opened. */
extern ob_session ob_sessions[OB_MAX_SERVERS];
extern _Atomic unsigned ob_session_count;

// NOLINTNEXTLINE(bugprone-macro-parentheses): `each` is a name to declare
#define OB_EACH_SESSION(each) for (ob_session *each = ob_sessions; each < ob_sessions + ob_session_count; each++)

extern int ob_debug; /* OUTBOARD_DEBUG */

/* Dials the server, and starts the threads that send and receive. A failure ends the session. */
CUresult ob_session_open(ob_session *session, const ob_session_hooks *hooks);

/* In the child of a fork: lets go of the parent's connection, so that the session can be opened afresh. */
void ob_session_abandon(ob_session *session);

static inline bool ob_session_has_ended(const ob_session *session)
{
    return session->ended != CUDA_SUCCESS;
}

/* A name for something that the client creates. It lies in the session's window, and so tells its session. */
ob_handle ob_session_pick_handle(ob_session *session);

/* Ends the session, says why on stderr the first time, and wakes every waiter. Returns the error for calls to give. */
CUresult ob_session_end(ob_session *session, const char *format, ...) OB_PRINTF(2, 3);
CUresult ob_session_lose_link(ob_session *session);
CUresult ob_session_refuse_reply(ob_session *session);
CUresult ob_session_lack_memory(ob_session *session);
CUresult ob_session_lack_thread(ob_session *session);

/* Sends one message, whatever the deadline in `terms`. `number` is as for `ob_link_submit`. */
CUresult ob_session_submit(ob_session *session, ob_message_head head, const void *body, size_t size,
                           ob_link_terms terms, uint64_t *number);

/* Sends one message at once, outside the order of commands, whose bulk bytes it does not wait for. */
CUresult ob_session_send(ob_session *session, ob_message_type type, uint32_t subject, const void *body, size_t size);

/* Pauses, as one round trip of the thread's call, until `ready` or the end of its session. Whoever makes it true rings
 * `doorbell`: the thread's own, or `ticket_done`. */
CUresult ob_session_await(ob_thread *thread, ob_doorbell *doorbell, ob_condition ready, void *argument);
