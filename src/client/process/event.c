/* An event stands for a ticket, so asking about it takes no round trip. */
#include "client/process/event.h"

#include "client/kernel/delay_kernel.h"
#include "client/memory/order.h"
#include "client/model/backlog.h"
#include "client/model/capture.h"
#include "client/model/event.h"
#include "client/model/event_times.h"
#include "client/model/relaxed.h"
#include "generated/client_calls.h"

static ob_event *find(CUevent handle)
{
    return ob_record_find(OB_HANDLE_CUevent, handle);
}

CUresult ob_cuEventCreate(ob_thread *thread, CUevent *phEvent, unsigned int Flags)
{
    ob_context *context;
    CUresult result = ob_context_usable(thread, &context);
    if (result != CUDA_SUCCESS || phEvent == NULL)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_INVALID_VALUE;
    if ((result = ob_records_check_room()) != CUDA_SUCCESS)
        return result;
    ob_handle handle = ob_session_pick_handle(thread->session);
    bool plain = (Flags & ~(unsigned)(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING)) == 0;
    result = ob_submit_obEventCreate(thread, ob_post_if(plain), handle, Flags);
    if (result != CUDA_SUCCESS)
        return result;
    if (ob_event_new(context, handle, Flags) == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *phEvent = ob_pointer_to(handle);
    return CUDA_SUCCESS;
}

CUresult ob_cuEventDestroy_v2(ob_thread *thread, CUevent hEvent)
{
    ob_event *event = find(hEvent);
    if (event == NULL)
        return CUDA_ERROR_INVALID_HANDLE;
    thread->target = event->context;
    ob_event_times_forget(thread, event);
    CUresult result = ob_submit_cuEventDestroy_v2(thread, ob_post_if(event->context->fault == CUDA_SUCCESS), hEvent);
    if (result == CUDA_SUCCESS)
        ob_record_remove(OB_HANDLE_CUevent, hEvent);
    return result;
}

/* For a record that the driver must judge, or that another process must be able to see on return. */
static CUresult record_without_ticket(ob_thread *thread, ob_event *event, ob_stream *stream, unsigned flags, ob_how how)
{
    CUevent handle = ob_pointer_to(event->node.id);
    CUresult result =
        event->flags & CU_EVENT_INTERPROCESS ? ob_order_meet_other_processes(thread, stream) : CUDA_SUCCESS;
    ob_event_times_forget(thread, event);
    if (result == CUDA_SUCCESS)
        result = ob_submit_obEventRecord(thread, how, handle, stream->handle, flags, 0);
    if (result == CUDA_SUCCESS) {
        bool external = flags & CU_EVENT_RECORD_EXTERNAL;
        ob_event_note_foreign_record(handle, external);
        event->capture = ob_capture_includes(stream) && !external ? stream->capture : 0;
    }
    return ob_stream_note_work(stream, 0, result);
}

CUresult ob_cuEventRecordWithFlags(ob_thread *thread, CUevent hEvent, CUstream hStream, unsigned int flags)
{
    ob_stream *stream;
    ob_event *event = find(hEvent);
    CUresult result = event != NULL ? ob_stream_resolve(thread, hStream, &stream) : CUDA_ERROR_INVALID_HANDLE;
    if (result != CUDA_SUCCESS)
        return result;
    bool sure =
        flags == 0 && event->context == ob_context_root(stream->context) && !(event->flags & CU_EVENT_INTERPROCESS);
    ob_how how = ob_stream_how(stream, sure);
    if (how == OB_WAIT || event->recorded_elsewhere || ob_capture_includes(stream))
        return record_without_ticket(thread, event, stream, flags, how);

    ob_ticket ticket, fresh = 0;
    if (!ob_stream_has_current_mark(stream, &ticket)) {
        result = ob_ticket_issue(thread, &(ob_ticket_terms){.context = stream->context}, &fresh);
        ticket = fresh;
    }
    if (result == CUDA_SUCCESS)
        result = ob_event_times_record(thread, event, stream, fresh);
    if (result == CUDA_SUCCESS) {
        event->ticket = ticket;
        event->point = ob_trail_name_end(stream);
        event->unticketed = false;
        event->capture = 0;
    }
    if (fresh != 0)
        result = ob_stream_note_work(stream, fresh, result);
    event->stream = result == CUDA_SUCCESS && stream->handle != CU_STREAM_LEGACY ? stream->handle : NULL;
    event->work = stream->last_work;
    if (result == CUDA_SUCCESS && !(event->flags & CU_EVENT_DISABLE_TIMING))
        ob_delay_kernel_keep_order(thread, stream);
    return result;
}

static bool ticket_tells(const ob_event *event)
{
    return !event->unticketed && !event->recorded_elsewhere;
}

static bool is_known_done(const ob_event *event)
{
    return ticket_tells(event) && ob_ticket_is_done(event->ticket);
}

static inline CUresult query(ob_thread *thread, CUevent hEvent)
{
    ob_event *event = find(hEvent);
    if (event == NULL)
        return CUDA_ERROR_INVALID_HANDLE;
    thread->target = event->context;
    if (!ticket_tells(event))
        return ob_call_cuEventQuery(thread, hEvent);
    /* Before the fault, which is noted before its tickets close. */
    bool done = ob_unlikely(ob_is_relaxed) ? ob_relaxed_event_is_done(thread, event) : ob_ticket_is_done(event->ticket);
    CUresult fault = event->context->fault;
    return fault != CUDA_SUCCESS || done ? fault : CUDA_ERROR_NOT_READY;
}

CUresult ob_event_peek(ob_thread *thread, CUevent handle)
{
    return query(thread, handle);
}

CUresult ob_cuEventQuery(ob_thread *thread, CUevent hEvent)
{
    return ob_after_wait(thread, query(thread, hEvent));
}

CUresult ob_cuEventSynchronize(ob_thread *thread, CUevent hEvent)
{
    ob_event *event = find(hEvent);
    ob_model_of(thread)->synchronizations++;
    if (event == NULL)
        return CUDA_ERROR_INVALID_HANDLE;
    thread->target = event->context;
    CUresult result;
    if (ob_unlikely(ob_is_relaxed) && ticket_tells(event) && ob_relaxed_synchronize_event(thread, event, &result))
        return ob_after_wait(thread, result);
    if (is_known_done(event))
        return ob_after_wait(thread, ob_backlog_await_settled(thread, event->context));
    CUstream recorded_in = ticket_tells(event) ? event->stream : NULL;
    uint64_t work = event->work;
    ob_backlog_follow_others(thread, ob_record_find(OB_HANDLE_CUstream, recorded_in));
    result = ob_call_cuEventSynchronize(thread, hEvent);
    ob_stream *stream = result == CUDA_SUCCESS ? ob_record_find(OB_HANDLE_CUstream, recorded_in) : NULL;
    if (stream != NULL)
        ob_stream_note_synced(stream, work);
    return ob_after_wait(thread, result);
}

CUresult ob_cuEventElapsedTime_v2(ob_thread *thread, float *pMilliseconds, CUevent hStart, CUevent hEnd)
{
    const ob_event *start = find(hStart), *end = find(hEnd);
    if (start == NULL || end == NULL)
        return CUDA_ERROR_INVALID_HANDLE;
    thread->target = start->context;
    bool are_done = is_known_done(start) && is_known_done(end);
    if (are_done && pMilliseconds != NULL && start->context->fault == CUDA_SUCCESS && !ob_capture_is_any_active() &&
        ob_event_times_between(start, end, pMilliseconds))
        return CUDA_SUCCESS;
    return ob_call_obEventElapsedTime(thread, pMilliseconds, hStart, hEnd, are_done);
}

CUresult ob_cuStreamWaitEvent(ob_thread *thread, CUstream hStream, CUevent hEvent, unsigned int Flags)
{
    ob_stream *stream;
    const ob_event *event = find(hEvent);
    if (event == NULL)
        return CUDA_ERROR_INVALID_HANDLE;
    CUresult result = event->capture == 0 ? ob_stream_resolve_unheld(thread, hStream, &stream)
                                          : ob_stream_resolve(thread, hStream, &stream);
    if (result != CUDA_SUCCESS)
        return result;
    uint64_t capture = event->capture;
    bool sure = Flags == 0 && !(event->flags & CU_EVENT_INTERPROCESS) &&
                capture == (ob_capture_includes(stream) ? stream->capture : 0);
    ob_point_name point = ticket_tells(event) ? event->point : (ob_point_name){0};
    bool adds_nothing = is_known_done(event) && !ob_capture_includes(stream);
    result = ob_submit_cuStreamWaitEvent(thread, ob_stream_how(stream, sure), stream->handle, hEvent, Flags);
    if (result == CUDA_SUCCESS)
        ob_trail_note_wait(stream, point);
    if (result == CUDA_SUCCESS && capture != 0 && Flags == 0)
        stream->capture = capture;
    if (result == CUDA_SUCCESS && (event->flags & CU_EVENT_INTERPROCESS))
        result = ob_order_meet_other_processes(thread, stream);
    return adds_nothing ? result : ob_stream_note_work(stream, 0, result);
}
