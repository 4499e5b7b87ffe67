#include "client/session/inbox.h"

#include <sched.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/thread.h"
#include "client/session/parcel.h"
#include "client/session/session.h"
#include "client/session/tickets.h"
#include "client/session/transfer_progress.h"
#include "protocol/cuda/move.h"

#define CALLERS_PAUSE (50 * OB_MICROSECOND)

static ob_status take_reply(ob_session *session, const ob_notice *notice)
{
    ob_thread *thread = ob_thread_with_id(notice->subject);
    if (thread == NULL || !atomic_compare_exchange_strong(&thread->waiting, &(ob_session *){session}, NULL))
        return OB_INVALID;
    ob_buffer_reset(&thread->reply);
    uint8_t *body = ob_buffer_extend(&thread->reply, notice->size);
    if (body == NULL)
        return OB_NO_MEMORY;
    ob_status status = notice->size > 0 ? ob_link_read(session->connection.link, body, notice->size) : OB_OK;
    if (status == OB_OK) {
        thread->result = notice->code;
        thread->on_server = (int64_t)notice->detail;
        thread->answered = true;
        ob_doorbell_ring(&thread->doorbell);
    }
    return status;
}

/* A thread that has the stream may be waiting for a page that only this one can deliver. */
static void print(FILE *stream, const char *text, size_t size)
{
    enum { TRIES = 100 };
    for (int tries = 0; ftrylockfile(stream) != 0; usleep(1000)) {
        if (++tries == TRIES) {
            ob_fd_write(fileno(stream), text, size);
            return;
        }
    }
    fwrite(text, 1, size, stream);
    funlockfile(stream);
}

static ob_status take_output(ob_session *session, const ob_notice *notice)
{
    char text[4096];
    for (size_t left = notice->size, size; left > 0; left -= size) {
        size = ob_min(left, sizeof text);
        ob_status status = ob_link_read(session->connection.link, text, size);
        if (status != OB_OK)
            return status;
        print(notice->subject == 1 ? stdout : stderr, text, size);
    }
    return OB_OK;
}

static ob_status take_fatal(ob_session *session, const ob_notice *notice)
{
    char reason[512] = "";
    if (ob_link_read(session->connection.link, reason, ob_min(notice->size, sizeof reason - 1)) == OB_OK)
        ob_session_end(session, "the server at %s ended the session: %s", session->connection.server, reason);
    return OB_CLOSED;
}

static ob_status take_notice(ob_session *session, const ob_notice *notice)
{
    ob_notice_handler *const *handlers = session->hooks->notices;
    switch (notice->type) {
    case OB_NOTICE_REPLY:
        return take_reply(session, notice);
    case OB_NOTICE_CREDIT:
        ob_ring_take_credit(&session->ring, notice->detail);
        return notice->size == 0 ? OB_OK : OB_INVALID;
    case OB_NOTICE_OUTPUT:
        return take_output(session, notice);
    case OB_NOTICE_PARCEL:
        return ob_parcel_receive(session, notice);
    case OB_NOTICE_ECHO:
        ob_transfer_advance(OB_UP, notice->detail);
        return notice->size == 0 ? OB_OK : OB_INVALID;
    case OB_NOTICE_MOVE:
        return session->hooks->move(session, notice);
    case OB_NOTICE_FATAL:
        return take_fatal(session, notice);
    default:
        return notice->type < OB_COUNT(session->hooks->notices) && handlers[notice->type] != NULL
                   ? handlers[notice->type](session, notice)
                   : OB_INVALID;
    }
}

static ob_status take_message(ob_session *session, size_t size)
{
    atomic_fetch_add_explicit(&session->connection.counters->bytes_received, size, memory_order_relaxed);
    if (size >= OB_LONG_MESSAGE)
        ob_wait_note_download(session, size);
    while (size > 0) {
        ob_notice notice;
        ob_status status =
            size >= sizeof notice ? ob_link_read(session->connection.link, &notice, sizeof notice) : OB_INVALID;
        if (status == OB_OK)
            status = notice.size <= size - sizeof notice ? take_notice(session, &notice) : OB_INVALID;
        if (status != OB_OK)
            return status;
        size -= sizeof notice + notice.size;
    }
    return OB_OK;
}

/* The caller holds `reading`. One that `is_hurried` leaves to others what the link has not yet taken in. */
static void take_messages(ob_session *session, bool is_hurried)
{
    while (!ob_session_has_ended(session)) {
        size_t size;
        ob_status status = ob_link_poll(session->connection.link, &size);
        if (status == OB_AGAIN)
            return;
        if (status == OB_OK)
            status = take_message(session, size);
        if (status == OB_NO_MEMORY)
            ob_session_end(session, "out of memory for a reply from the server");
        else if (status == OB_INVALID)
            ob_session_refuse_reply(session);
        else if (status != OB_OK)
            ob_session_lose_link(session);
        else if (is_hurried && ob_link_may_leave(session->connection.link))
            return;
    }
}

void ob_inbox_poll(ob_session *session)
{
    atomic_store_explicit(&session->inbox.last_poll, ob_now(), memory_order_relaxed);
    if (pthread_mutex_trylock(&session->inbox.reading) == 0) {
        take_messages(session, true);
        pthread_mutex_unlock(&session->inbox.reading);
    }
}

void ob_inbox_read_last_words(ob_session *session)
{
    pthread_mutex_lock(&session->inbox.reading);
    take_messages(session, false);
    pthread_mutex_unlock(&session->inbox.reading);
}

static bool begin_reading(void *argument)
{
    ob_session *session = argument;
    return pthread_mutex_trylock(&session->inbox.reading) == 0;
}

/* Callers read for themselves, so this only keeps out of their way: asleep on the link, it would be woken by each
 * reply, and the kernel would do that before it let the caller read. */
static bool has_callers_gone(void *argument)
{
    ob_session *session = argument;
    return ob_now() - atomic_load_explicit(&session->inbox.last_poll, memory_order_relaxed) > CALLERS_PAUSE;
}

int ob_inbox_thread_id(ob_session *session)
{
    while (session->inbox.reader_id == 0) /* it has only just been started */
        sched_yield();
    return session->inbox.reader_id;
}

static void *keep_reading(void *argument)
{
    ob_session *session = argument;
    session->inbox.reader_id = (int)syscall(SYS_gettid);
    while (!ob_session_has_ended(session)) {
        ob_spin_until(has_callers_gone, session);
        ob_link_wait(session->connection.link, -1);
        if (!ob_spin_until(begin_reading, session)) /* sleeping on it would cost the waiting thread a system call */
            pthread_mutex_lock(&session->inbox.reading);
        take_messages(session, false);
        pthread_mutex_unlock(&session->inbox.reading);
    }
    return NULL;
}

static ob_link_place place(void *argument, uint64_t tag, size_t size)
{
    ob_session *session = argument;
    size_t head = sizeof(ob_notice);
    if (tag != OB_TAG_OF_PAGES)
        return ob_ticket_place(session, tag, size);
    return (ob_link_place){size > head ? session->hooks->place_pages(session, size - head) : NULL, head};
}

void ob_inbox_prepare_link(ob_session *session, struct ob_link *link)
{
    ob_link_set_placer(link, place, session);
}

bool ob_inbox_start(ob_session *session)
{
    ob_inbox_prepare_link(session, session->connection.link);
    return ob_thread_start("ob-receive", keep_reading, session);
}
