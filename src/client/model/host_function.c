#include "client/model/host_function.h"

#include "client/model/capture.h"
#include "client/model/context.h"
#include "client/session/tickets.h"
#include "generated/client_calls.h"

static CUresult submit(ob_thread *thread, ob_stream *stream, ob_how how, const ob_host_call *call, int form)
{
    uint64_t id;
    CUresult result = ob_host_call_add(thread, call, &id);
    if (result == CUDA_SUCCESS &&
        (result = ob_submit_obHostCall(thread, how, stream->handle, id, form)) != CUDA_SUCCESS)
        ob_host_call_remove(id);
    return ob_stream_note_work(stream, 0, result);
}

void ob_host_function_forget(ob_stream *stream)
{
    if (!ob_host_function_is_unheld(stream))
        return;
    LIST_REMOVE(stream, unheld);
    stream->unheld.le_prev = NULL;
}

CUresult ob_host_function_visit(ob_thread *thread, ob_stream *stream)
{
    return submit(thread, stream, OB_POST, &(ob_host_call){0}, OB_HOST_FUNCTION);
}

/* Host calls run in the order in which the worker asks, so an empty one returns only after the functions before it. */
CUresult ob_host_function_hold(ob_thread *thread, ob_stream *stream)
{
    CUresult result = CUDA_SUCCESS;
    if (!ob_ticket_is_done(stream->last_function) && stream->context->fault == CUDA_SUCCESS) {
        ob_context *target = thread->target;
        thread->target = stream->context;
        result = ob_host_function_visit(thread, stream);
        thread->target = target;
    }
    if (result == CUDA_SUCCESS)
        ob_host_function_forget(stream);
    return result;
}

CUresult ob_host_function_hold_all(ob_thread *thread)
{
    CUresult result = CUDA_SUCCESS;
    while (result == CUDA_SUCCESS && !LIST_EMPTY(&ob_model_of(thread)->unheld_streams))
        result = ob_host_function_hold(thread, LIST_FIRST(&ob_model_of(thread)->unheld_streams));
    return result;
}

/* Another thread that uses the stream may be in the middle of a call, and past the point where it would hold it. */
static bool may_leave_unheld(const ob_thread *thread, const ob_stream *stream)
{
    return (stream->flags & CU_STREAM_NON_BLOCKING) && !stream->has_many_users &&
           (stream->user == NULL || stream->user == thread) && !ob_capture_includes(stream);
}

static CUresult submit_unheld(ob_thread *thread, ob_stream *stream, ob_host_call call)
{
    CUresult result = ob_ticket_issue(thread, &(ob_ticket_terms){.context = stream->context}, &call.returned);
    if (result == CUDA_SUCCESS)
        result = submit(thread, stream, OB_POST, &call, OB_HOST_NOTICE);
    if (result != CUDA_SUCCESS) {
        ob_ticket_close(call.returned);
        return result;
    }
    stream->last_function = call.returned;
    if (!ob_host_function_is_unheld(stream))
        LIST_INSERT_HEAD(&ob_model_of(thread)->unheld_streams, stream, unheld);
    return CUDA_SUCCESS;
}

CUresult ob_host_function_queue(ob_thread *thread, ob_stream *stream, ob_host_call call)
{
    bool is_callback = call.callback != NULL;
    if (!is_callback && may_leave_unheld(thread, stream))
        return submit_unheld(thread, stream, call);
    return submit(thread, stream, ob_stream_how(stream, !ob_capture_includes(stream)), &call,
                  is_callback ? OB_HOST_CALLBACK : OB_HOST_FUNCTION);
}
