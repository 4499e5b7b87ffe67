#include "client/session/inbox.h"

#include <sched.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/thread.h"
#include "client/memory/mirror.h"
#include "client/model/capture.h"
#include "client/model/context.h"
#include "client/model/host_call.h"
#include "client/model/listener.h"
#include "client/process/core_dump.h"
#include "client/session/ring.h"
#include "client/session/session.h"
#include "client/session/tickets.h"
#include "client/session/transfer_progress.h"
#include "client/session/waits.h"
#include "client/transfer/parcel.h"

#define CALLERS_PAUSE (50 * OB_MICROSECOND)

static pthread_mutex_t reading = PTHREAD_MUTEX_INITIALIZER;
static OB_CACHE_ALIGNED _Atomic int64_t last_poll; /* by a caller */

/* Each handler reads its notice's whole body, or fails: with OB_INVALID, if the notice makes no sense. */

static ob_status take_reply(ob_link *link, const ob_notice *notice)
{
    ob_thread *thread = ob_thread_with_id(notice->subject);
    if (thread == NULL || !atomic_exchange(&thread->waiting, false))
        return OB_INVALID;
    ob_buffer_reset(&thread->reply);
    uint8_t *body = ob_buffer_extend(&thread->reply, notice->size);
    if (body == NULL)
        return OB_NO_MEMORY;
    ob_status status = notice->size > 0 ? ob_link_read(link, body, notice->size) : OB_OK;
    if (status == OB_OK) {
        thread->result = notice->code;
        thread->on_server = (int64_t)notice->detail;
        thread->answered = true;
        ob_doorbell_ring(&thread->doorbell);
    }
    return status;
}

static ob_status take_failure(const ob_notice *notice)
{
    CUresult result = notice->code;
    uint32_t op = (uint32_t)notice->detail;
    if (op >= OB_OP_COUNT || notice->size > 0)
        return OB_INVALID;
    ob_capture_note_failure();
    if (ob_result_is_sticky(result)) {
        ob_context_note_fault(ob_context_with_handle(notice->subject), result);
    } else if (result != CUDA_ERROR_STREAM_CAPTURE_INVALIDATED) { /* which the end of the capture reports */
        const char *name = ob_result_name(result);
        if (ob_failure_announce(ob_thread_with_id(notice->detail >> 32), result))
            ob_log("%s failed on the server with %s after it had returned here; the next wait reports that",
                   ob_ops[op].name, name != NULL ? name : "an unknown error");
    }
    return OB_OK;
}

static ob_status take_output(ob_link *link, const ob_notice *notice)
{
    char text[4096];
    for (size_t left = notice->size, size; left > 0; left -= size) {
        size = ob_min(left, sizeof text);
        ob_status status = ob_link_read(link, text, size);
        if (status != OB_OK)
            return status;
        fwrite(text, 1, size, notice->subject == 1 ? stdout : stderr);
    }
    return OB_OK;
}

static ob_status take_fatal(ob_link *link, const ob_notice *notice)
{
    char reason[512] = "";
    if (ob_link_read(link, reason, ob_min(notice->size, sizeof reason - 1)) == OB_OK)
        ob_session_end("the server at %s ended the session: %s", ob_the_session.member.server, reason);
    return OB_CLOSED;
}

static ob_status take_notice(ob_link *link, const ob_notice *notice)
{
    switch (notice->type) {
    case OB_NOTICE_REPLY:
        return take_reply(link, notice);
    case OB_NOTICE_DONE:
        return ob_ticket_receive(link, notice);
    case OB_NOTICE_FAILURE:
        return take_failure(notice);
    case OB_NOTICE_CREDIT:
        ob_ring_take_credit(notice->detail);
        return notice->size == 0 ? OB_OK : OB_INVALID;
    case OB_NOTICE_HOST_CALL:
        return ob_host_call_receive(notice);
    case OB_NOTICE_OUTPUT:
        return take_output(link, notice);
    case OB_NOTICE_MIRROR:
        return ob_mirror_receive(link, notice);
    case OB_NOTICE_CALLBACK:
        return ob_listener_receive(link, notice);
    case OB_NOTICE_PARCEL:
        return ob_parcel_receive(link, notice);
    case OB_NOTICE_ECHO:
        ob_transfer_advance(OB_UP, notice->detail);
        return notice->size == 0 ? OB_OK : OB_INVALID;
    case OB_NOTICE_CORE_DUMP:
        return ob_core_dump_receive(link, notice);
    case OB_NOTICE_FATAL:
        return take_fatal(link, notice);
    default:
        return OB_INVALID;
    }
}

static ob_status take_message(ob_link *link, size_t size)
{
    atomic_fetch_add_explicit(&ob_the_session.member.counters->bytes_received, size, memory_order_relaxed);
    if (size >= OB_LONG_MESSAGE)
        ob_wait_note_download(size);
    while (size > 0) {
        ob_notice notice;
        ob_status status = size >= sizeof notice ? ob_link_read(link, &notice, sizeof notice) : OB_INVALID;
        if (status == OB_OK)
            status = notice.size <= size - sizeof notice ? take_notice(link, &notice) : OB_INVALID;
        if (status != OB_OK)
            return status;
        size -= sizeof notice + notice.size;
    }
    return OB_OK;
}

/* The caller holds `reading`. */
static void take_all_messages(void)
{
    ob_link *link = ob_the_session.member.link;
    while (ob_the_session.ended == CUDA_SUCCESS) {
        size_t size;
        ob_status status = ob_link_poll(link, &size);
        if (status == OB_AGAIN)
            return;
        if (status == OB_OK)
            status = take_message(link, size);
        if (status == OB_NO_MEMORY)
            ob_session_end("out of memory for a reply from the server");
        else if (status == OB_INVALID)
            ob_session_refuse_reply();
        else if (status != OB_OK)
            ob_session_lose_link();
    }
}

void ob_inbox_poll(void)
{
    atomic_store_explicit(&last_poll, ob_now(), memory_order_relaxed);
    if (pthread_mutex_trylock(&reading) == 0) {
        take_all_messages();
        pthread_mutex_unlock(&reading);
    }
}

void ob_inbox_read_last_words(void)
{
    pthread_mutex_lock(&reading);
    take_all_messages();
    pthread_mutex_unlock(&reading);
}

static bool begin_reading(void *unused)
{
    (void)unused;
    return pthread_mutex_trylock(&reading) == 0;
}

/* Callers read for themselves, so this only keeps out of their way: asleep on the link, it would be woken by each
 * reply, and the kernel would do that before it let the caller read. */
static bool has_callers_gone(void *unused)
{
    (void)unused;
    return ob_now() - atomic_load_explicit(&last_poll, memory_order_relaxed) > CALLERS_PAUSE;
}

static _Atomic int reader_id;

int ob_inbox_thread_id(void)
{
    while (reader_id == 0) /* it has only just been started */
        sched_yield();
    return reader_id;
}

static void *keep_reading(void *unused)
{
    reader_id = (int)syscall(SYS_gettid);
    while (ob_the_session.ended == CUDA_SUCCESS) {
        ob_spin_until(has_callers_gone, unused);
        ob_link_wait(ob_the_session.member.link, -1);
        if (!ob_spin_until(begin_reading, unused)) /* sleeping on it would cost the waiting thread a system call */
            pthread_mutex_lock(&reading);
        take_all_messages();
        pthread_mutex_unlock(&reading);
    }
    return NULL;
}

bool ob_inbox_start(void)
{
    ob_link_set_placer(ob_the_session.member.link, ob_ticket_place, NULL);
    return ob_thread_start("ob-receive", keep_reading, NULL);
}

void ob_inbox_after_fork(void)
{
    reader_id = 0;
    pthread_mutex_init(&reading, NULL);
}
