#include "client/model/event_times.h"

#include <math.h>

#include "base/clock.h"
#include "generated/client_calls.h"

/* A float rounds a step by 6e-8 of its length. So such a detour costs a millionth of the result, and half of the 0.5 µs
 * that CUDA gives as the resolution. */
enum { MOST_DETOUR = 16 };
#define HARMLESS_TRAVEL (4 * OB_SECOND)

/* The thread that reads cannot take the client's lock, so times wait here for one that has it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ob_buffer arrived;
static atomic_bool any_arrived;
static uint64_t last_serial;

ob_status ob_event_times_receive(ob_session *session, const ob_notice *notice)
{
    if (notice->size % sizeof(ob_event_time) != 0)
        return OB_INVALID;
    ob_status status = OB_OK;
    for (size_t left = notice->size; left > 0 && status == OB_OK; left -= sizeof(ob_event_time)) {
        ob_event_time time;
        status = ob_link_read(session->connection.link, &time, sizeof time);
        pthread_mutex_lock(&lock);
        bool is_kept = status == OB_OK && arrived.size < OB_MAX_HANDLES * sizeof time;
        uint8_t *room = is_kept ? ob_buffer_extend(&arrived, sizeof time) : NULL;
        if (room != NULL)
            memcpy(room, &time, sizeof time);
        any_arrived = true;
        pthread_mutex_unlock(&lock);
    }
    return status;
}

static void take_in(void)
{
    if (ob_likely(!any_arrived))
        return;
    pthread_mutex_lock(&lock);
    const ob_event_time *times = (const ob_event_time *)arrived.bytes;
    for (size_t i = 0; i < arrived.size / sizeof *times; i++) {
        ob_event *event = ob_record_find(OB_HANDLE_CUevent, ob_pointer_to(times[i].event));
        if (event != NULL && event->timed_record == times[i].serial)
            event->time = times[i];
    }
    ob_buffer_reset(&arrived);
    any_arrived = false;
    pthread_mutex_unlock(&lock);
}

CUresult ob_event_times_record(ob_thread *thread, ob_event *event, const ob_stream *stream, ob_ticket ticket)
{
    CUevent handle = ob_pointer_to(event->node.id);
    bool is_plain = stream->context == event->context && event->node.owner == &event->context->node; /* not green */
    if ((event->flags & CU_EVENT_DISABLE_TIMING) || !is_plain) {
        ob_event_times_forget(thread, event);
        return ob_submit_obEventRecord(thread, OB_POST, handle, stream->handle, 0, ticket);
    }
    take_in();
    event->timed_record = ++last_serial;
    return ob_submit_obEventRecordTimed(thread, OB_POST, handle, stream->handle, ticket, event->node.id, last_serial);
}

void ob_event_times_forget(ob_thread *thread, ob_event *event)
{
    if (event == NULL || event->timed_record == 0 || event->context->session != thread->session)
        return;
    event->timed_record = 0;
    ob_submit_obEventForgetTime(thread, OB_POST, ob_pointer_to(event->node.id));
}

static bool has_time(const ob_event *event)
{
    return event->timed_record != 0 && event->time.serial == event->timed_record;
}

static double distance(int64_t from, int64_t to)
{
    return (double)(int64_t)((uint64_t)to - (uint64_t)from);
}

bool ob_event_times_between(const ob_event *start, const ob_event *end, float *milliseconds)
{
    take_in();
    if (start->context != end->context || !has_time(start) || !has_time(end))
        return false;
    double elapsed = distance(start->time.nanoseconds, end->time.nanoseconds);
    if (fabs(distance(start->time.travel, end->time.travel)) > fabs(elapsed) * MOST_DETOUR + HARMLESS_TRAVEL)
        return false;
    *milliseconds = (float)(elapsed / OB_MILLISECOND);
    return true;
}
