#include "client/session/session.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "client/session/entry.h"
#include "client/session/interrupt.h"
#include "client/session/packed_download.h"
#include "client/session/parcel.h"

_Static_assert((int)OB_OP_COUNT <= (int)OB_JOB_MAX_FUNCTIONS, "every function needs a counter");

ob_session ob_sessions[OB_MAX_SERVERS];
_Atomic unsigned ob_session_count;
int ob_debug;

CUresult ob_session_open(ob_session *session, const ob_session_hooks *hooks)
{
    ob_error error;
    int64_t started = ob_now();
    session->hooks = hooks;
    if ((session->parcels = ob_parcels_create(session)) == NULL ||
        (session->downlink = ob_downlink_create(session)) == NULL)
        return ob_session_lack_memory(session);
    ob_servers_choose(session->number);
    if (ob_job_join(OB_SERVICE_CUDA, &session->connection, &error) != OB_OK)
        return ob_session_end(session, "%s", error.message);
    ob_timeline_start(session);
    ob_wait_note_connected(session, started);
    return ob_ring_start(session) && ob_inbox_start(session) ? CUDA_SUCCESS : ob_session_lack_thread(session);
}

void ob_session_abandon(ob_session *session)
{
    ob_job_abandon(&session->connection);
    *session = (ob_session){.ring.bytes = session->ring.bytes, .number = session->number};
}

/* The links stay open, because later destructors may still call us. */
__attribute__((destructor)) static void expect_exit(void)
{
    OB_EACH_SESSION (session) {
        if (session->connection.link == NULL)
            continue;
        ob_parcels_finish(session->parcels);
        ob_link_expect_exit(session->connection.link);
    }
}

ob_handle ob_session_pick_handle(ob_session *session)
{
    return session->window.start + (session->last_handle += OB_HANDLE_STEP) + OB_HANDLE_PICKED_BY_CLIENT;
}

CUresult ob_session_end(ob_session *session, const char *format, ...)
{
    /* The line must be out before any caller hears of the failure, because the program may then exit. */
    static pthread_mutex_t ending = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&ending);
    if (!ob_session_has_ended(session)) {
        char reason[1024];
        va_list values;
        va_start(values, format);
        vsnprintf(reason, sizeof reason, format, values);
        va_end(values);
        ob_log("%s", reason);
        if (session->connection.link != NULL) {
            ob_link_shutdown(session->connection.link);
            ob_link_reclaim(session->connection.link); /* a call that fails gives the program its memory back */
        }
        session->ended = CUDA_ERROR_DEVICE_UNAVAILABLE;
        if (ob_session_count <= 1 || ob_entry_status != CUDA_SUCCESS) /* else the other servers go on */
            ob_entry_shut(CUDA_ERROR_DEVICE_UNAVAILABLE);
    }
    pthread_mutex_unlock(&ending);
    ob_ring_wake_all(&session->ring);
    ob_thread_wake_all();
    ob_doorbell_ring(&session->ticket_done);
    return session->ended;
}

CUresult ob_session_lose_link(ob_session *session)
{
    return ob_session_end(session,
                          "lost the server at %s (%s), and with it all that was on the GPU; check that `outboard "
                          "serve` is running there, and run the program again",
                          session->connection.server, ob_link_failure(session->connection.link));
}

CUresult ob_session_refuse_reply(ob_session *session)
{
    return ob_session_end(session,
                          "the server at %s sent a malformed reply; install the same Outboard on both machines",
                          session->connection.server);
}

CUresult ob_session_lack_memory(ob_session *session)
{
    return ob_session_end(session, "this process is out of memory; raise its limit");
}

CUresult ob_session_lack_thread(ob_session *session)
{
    return ob_session_end(session, "cannot start a thread; raise the limits on processes and memory");
}

CUresult ob_session_send(ob_session *session, ob_message_type type, uint32_t subject, const void *body, size_t size)
{
    return ob_session_submit(session, (ob_message_head){type, subject}, body, size, (ob_link_terms){.express = true},
                             NULL);
}

CUresult ob_session_submit(ob_session *session, ob_message_head head, const void *body, size_t size,
                           ob_link_terms terms, uint64_t *number)
{
    terms.deadline = OB_NO_DEADLINE;
    int64_t started = ob_unlikely(ob_timeline_is_on()) ? ob_now() : 0;
    struct iovec parts[] = {{&head, sizeof head}, {(void *)body, size}};
    bool may_move = ob_unlikely(session->mover != NULL);
    if (may_move)
        ob_gate_enter(&session->gate);
    ob_status status = ob_link_submit(session->connection.link, parts, size > 0 ? 2 : 1, terms, number);
    if (may_move)
        ob_gate_leave(&session->gate);
    if (status != OB_OK) {
        ob_inbox_read_last_words(session);
        return ob_session_lose_link(session);
    }
    atomic_fetch_add_explicit(&session->connection.counters->bytes_sent, sizeof head + size, memory_order_relaxed);
    if (ob_unlikely(started != 0)) {
        bool is_batch =
            (head.type == OB_MESSAGE_COMMANDS || head.type == OB_MESSAGE_PACKED_COMMANDS) && size < OB_LONG_MESSAGE;
        ob_timeline_add_bytes(session, is_batch ? OB_TRACK_BATCHES : OB_TRACK_UPLOADS, started, ob_now(),
                              sizeof head + size);
    }
    return CUDA_SUCCESS;
}

typedef struct awaited {
    ob_session *session;
    ob_doorbell *doorbell;
    ob_condition ready;
    void *argument;
    ob_link *link; /* a move may give the session another during a wait for a ticket */
} awaited;

static bool is_over(void *argument)
{
    const awaited *what = argument;
    return what->ready(what->argument) || ob_session_has_ended(what->session);
}

static bool read_until_over(void *argument)
{
    if (is_over(argument))
        return true;
    ob_inbox_poll(((awaited *)argument)->session);
    return is_over(argument);
}

static bool sleep_until_over(void *argument, int64_t timeout)
{
    const awaited *what = argument;
    ob_link_spin(what->link, false);
    bool is_done = ob_interrupt_sleep(what->doorbell, is_over, argument, timeout);
    ob_link_spin(what->link, true);
    return is_done;
}

CUresult ob_session_await(ob_thread *thread, ob_doorbell *doorbell, ob_condition ready, void *argument)
{
    ob_session *session = thread->session;
    ob_wait wait = ob_wait_begin(session);
    ob_link *link = session->connection.link;
    awaited what = {session, doorbell, ready, argument, link};
    session->waiting_threads++;
    ob_pause();
    ob_ring_send_now(session);
    ob_link_spin(link, true);
    ob_await_patiently(read_until_over, sleep_until_over, &what);
    ob_link_spin(link, false);
    ob_ring_end_wait(&session->ring);
    ob_resume();
    session->waiting_threads--;
    ob_wait_end_round_trip(wait, thread);
    return ready(argument) ? CUDA_SUCCESS : session->ended;
}
