#include "client/model/stream.h"

#include <stdlib.h>

#include "client/model/activity.h"
#include "client/model/backlog.h"
#include "client/model/capture.h"
#include "client/model/host_function.h"
#include "client/model/relaxed.h"
#include "client/model/trail.h"
#include "client/model/visit.h"
#include "client/session/records.h"
#include "client/session/tickets.h"
#include "generated/client_calls.h"

static uint64_t latest_work;

static bool is_legacy(const ob_stream *stream)
{
    return stream->handle == CU_STREAM_LEGACY;
}

static void unlist_stream(ob_node *node)
{
    ob_backlog_forget((ob_stream *)node);
    ob_host_function_forget((ob_stream *)node);
    ob_trail_forget((ob_stream *)node);
}

static void release_stream(ob_node *node)
{
    unlist_stream(node); /* a paused call may have listed it again */
    ob_buffer_free(&((ob_stream *)node)->capture_info);
}

static const ob_record_hooks stream_hooks = {unlist_stream, release_stream};

void ob_stream_note_priority(ob_stream *stream, int priority)
{
    const ob_context_facts *facts = &stream->context->facts; /* a greater priority is a smaller number */
    stream->priority = priority < facts->greatest_priority ? facts->greatest_priority
                       : priority > facts->least_priority  ? facts->least_priority
                                                           : priority;
}

ob_stream *ob_stream_new(ob_context *context, ob_handle handle, unsigned flags, int priority)
{
    ob_stream *stream = ob_record_ensure(OB_HANDLE_CUstream, handle, sizeof *stream, &context->node, &stream_hooks);
    if (stream == NULL)
        return NULL;
    stream->context = context;
    stream->handle = ob_pointer_to(handle);
    stream->flags = flags;
    stream->last_other_work = stream->last_work = context->last_wait;
    ob_stream_note_priority(stream, priority);
    return stream;
}

CUresult ob_cuStreamCreateWithPriority(ob_thread *thread, CUstream *phStream, unsigned int flags, int priority)
{
    ob_context *context;
    CUresult result = ob_context_usable(thread, &context);
    if (result != CUDA_SUCCESS || phStream == NULL)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_INVALID_VALUE;
    if ((result = ob_records_check_room()) != CUDA_SUCCESS)
        return result;
    ob_handle handle = ob_session_pick_handle(thread->session);
    result = ob_submit_obStreamCreate(thread, ob_post_if(flags <= CU_STREAM_NON_BLOCKING), handle, flags, priority);
    if (result != CUDA_SUCCESS)
        return result;
    if (ob_stream_new(context, handle, flags, priority) == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *phStream = ob_pointer_to(handle);
    return CUDA_SUCCESS;
}

/* A thread's own default stream behaves as an ordinary blocking stream, so on the server it is one. */
static __attribute__((noinline)) CUresult find_own(ob_thread *thread, const ob_context *context, ob_stream **stream)
{
    const CUstream *own = (const CUstream *)thread->own_streams.bytes;
    for (size_t i = thread->own_streams.size / sizeof(CUstream); i-- > 0;)
        if ((*stream = ob_record_find(OB_HANDLE_CUstream, own[i])) != NULL && (*stream)->context == context)
            return CUDA_SUCCESS;
    CUstream *added = (CUstream *)ob_buffer_extend(&thread->own_streams, sizeof(CUstream));
    if (added == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *added = NULL;
    thread->target = NULL;
    CUresult result = ob_cuStreamCreate(thread, added, CU_STREAM_DEFAULT);
    *stream = ob_record_find(OB_HANDLE_CUstream, *added);
    return result;
}

inline CUresult ob_stream_find(ob_thread *thread, CUstream handle, ob_stream **stream)
{
    if (ob_handle_of(handle) > ob_handle_of(CU_STREAM_PER_THREAD)) {
        if (ob_unlikely((*stream = ob_record_find(OB_HANDLE_CUstream, handle)) == NULL))
            return CUDA_ERROR_INVALID_HANDLE;
        thread->target = (*stream)->context;
        return CUDA_SUCCESS;
    }
    ob_context *context;
    CUresult result = ob_context_resolve(thread, NULL, &context);
    if (ob_unlikely(result != CUDA_SUCCESS))
        return result;
    thread->target = NULL;
    if (handle == CU_STREAM_PER_THREAD || (handle == NULL && thread->per_thread_default))
        return find_own(thread, context, stream);
    *stream = &context->legacy;
    return CUDA_SUCCESS;
}

CUresult ob_stream_resolve_unheld(ob_thread *thread, CUstream handle, ob_stream **stream)
{
    CUresult result = ob_stream_find(thread, handle, stream);
    return ob_likely(result == CUDA_SUCCESS) ? (*stream)->context->fault : result;
}

CUresult ob_stream_resolve(ob_thread *thread, CUstream handle, ob_stream **stream)
{
    CUresult result = ob_stream_resolve_unheld(thread, handle, stream);
    if (ob_unlikely(result != CUDA_SUCCESS))
        return result;
    if (ob_unlikely((*stream)->user != thread)) {
        (*stream)->has_many_users |= (*stream)->user != NULL;
        (*stream)->user = thread;
    }
    return ob_unlikely(ob_host_function_is_unheld(*stream)) ? ob_host_function_hold(thread, *stream) : CUDA_SUCCESS;
}

CUstream ob_stream_own_on_wire(ob_thread *thread)
{
    ob_stream *stream;
    return ob_stream_find(thread, CU_STREAM_PER_THREAD, &stream) == CUDA_SUCCESS ? stream->handle
                                                                                 : CU_STREAM_PER_THREAD;
}

CUresult ob_cuStreamDestroy_v2(ob_thread *thread, CUstream hStream)
{
    ob_stream *stream = ob_record_find(OB_HANDLE_CUstream, hStream);
    if (stream == NULL)
        return CUDA_ERROR_INVALID_HANDLE;
    if (ob_host_function_is_unheld(stream))
        ob_host_function_hold(thread, stream);
    if (ob_model_has_mirrors(ob_model_of(thread)))
        ob_activity_follow(thread, stream);
    ob_backlog_note_destroying(thread, stream);
    if (!ob_stream_is_synced(stream))
        stream->context->last_unsynced_work = ob_max(stream->context->last_unsynced_work, stream->last_work);
    ob_trail_note_destroying(thread, stream);
    thread->target = stream->context;
    ob_how how = ob_post_if(!ob_capture_includes(stream) && stream->context->fault == CUDA_SUCCESS);
    CUresult result = ob_submit_cuStreamDestroy_v2(thread, how, hStream);
    if (result == CUDA_SUCCESS) {
        ob_capture_forget_begun_in(hStream);
        ob_record_remove(OB_HANDLE_CUstream, hStream);
    }
    return result;
}

void ob_stream_destroy_own(ob_thread *thread)
{
    const CUstream *own = (const CUstream *)thread->own_streams.bytes;
    for (size_t i = 0; i < thread->own_streams.size / sizeof(CUstream); i++) {
        const ob_stream *stream = ob_record_find(OB_HANDLE_CUstream, own[i]);
        if (stream == NULL)
            continue;
        ob_visit before = ob_visit_begin(thread, stream->context->session);
        ob_visit_end(thread, before, ob_cuStreamDestroy_v2(thread, own[i]));
    }
}

ob_how ob_stream_how(const ob_stream *stream, bool sure)
{
    if (ob_likely(!ob_capture_is_any_active()))
        return ob_post_if(sure);
    return ob_post_if(sure && !is_legacy(stream) && !ob_capture_is_in_doubt(stream));
}

inline CUresult ob_stream_note_upload(ob_stream *stream, ob_ticket mark, CUresult result)
{
    if (ob_unlikely(result != CUDA_SUCCESS)) {
        ob_ticket_close(mark);
        return result;
    }
    if (ob_unlikely(ob_capture_includes(stream))) {
        ob_capture_of(stream)->unexplained++;
        return CUDA_SUCCESS;
    }
    stream->context->last_work = stream->last_work = ++latest_work;
    ob_context_root(stream->context)->last_work = latest_work;
    if (!is_legacy(stream) && !(stream->flags & CU_STREAM_NON_BLOCKING))
        stream->context->last_blocking_work = latest_work;
    if (mark != 0 && !ob_capture_is_any_active()) { /* else it may have been waited for, and overtaken meanwhile */
        stream->mark = mark;
        stream->marked = latest_work;
    }
    if (ob_unlikely(ob_is_relaxed))
        ob_relaxed_note_work(stream);
    return CUDA_SUCCESS;
}

CUresult ob_stream_note_work(ob_stream *stream, ob_ticket mark, CUresult result)
{
    result = ob_stream_note_upload(stream, mark, result);
    if (ob_likely(result == CUDA_SUCCESS)) {
        stream->last_other_work = stream->last_work;
        ob_backlog_add(stream);
    }
    return result;
}

void ob_stream_note_work_by_handle(ob_thread *thread, CUstream handle)
{
    ob_stream *stream;
    if (ob_stream_find(thread, handle, &stream) == CUDA_SUCCESS)
        ob_stream_note_work(stream, 0, CUDA_SUCCESS);
}

uint64_t ob_stream_latest_work(void)
{
    return latest_work;
}

void ob_stream_note_synced(ob_stream *stream, uint64_t until)
{
    stream->synced = ob_max(stream->synced, until);
}

uint64_t ob_stream_implicit_work(const ob_stream *stream)
{
    if (is_legacy(stream))
        return stream->context->last_blocking_work;
    return stream->flags & CU_STREAM_NON_BLOCKING ? 0 : stream->context->legacy.last_work;
}

bool ob_stream_is_synced(const ob_stream *stream)
{
    uint64_t awaited = ob_max(stream->last_work, is_legacy(stream) ? ob_stream_implicit_work(stream) : 0);
    return awaited <= ob_max(stream->synced, stream->context->synced);
}

static bool ends_in_its_mark(const ob_stream *stream)
{
    return stream->marked == stream->last_work;
}

bool ob_stream_has_current_mark(const ob_stream *stream, ob_ticket *ticket)
{
    if (ob_stream_implicit_work(stream) > ob_max(stream->last_work, stream->context->synced))
        return false;
    *ticket = ob_stream_is_synced(stream) ? 0 : stream->mark;
    return ob_stream_is_synced(stream) || ends_in_its_mark(stream);
}

bool ob_stream_may_meet_capture(const ob_stream *stream)
{
    return ob_capture_is_any_active() && (is_legacy(stream) || ob_capture_includes(stream));
}

CUresult ob_stream_synchronize(ob_thread *thread, ob_stream *stream)
{
    if (ob_stream_is_synced(stream) && !ob_stream_may_meet_capture(stream))
        return ob_backlog_await_settled(thread, stream->context);
    CUresult result = ob_host_function_hold_all(thread);
    ob_backlog_follow_others(thread, stream);
    uint64_t until = latest_work;
    if (result == CUDA_SUCCESS)
        result = ob_call_cuStreamSynchronize(thread, stream->handle);
    if (result == CUDA_SUCCESS)
        ob_stream_note_synced(stream, until);
    return result;
}

CUresult ob_stream_finish_upload(ob_thread *thread, ob_stream *stream)
{
    CUresult result;
    if (!ob_backlog_may_settle(thread, stream)) {
        bool is_relaxed = ob_unlikely(ob_is_relaxed) && ob_relaxed_synchronize_stream(thread, stream, &result);
        return is_relaxed ? result : ob_stream_synchronize(thread, stream);
    }
    result = ob_backlog_settle(thread, stream);
    if (result == CUDA_SUCCESS)
        ob_stream_note_synced(stream, latest_work);
    return result;
}

CUresult ob_cuStreamSynchronize(ob_thread *thread, CUstream hStream)
{
    ob_stream *stream;
    ob_model_of(thread)->synchronizations++;
    CUresult result = ob_stream_resolve_unheld(thread, hStream, &stream); /* a waited call holds every stream */
    return result == CUDA_SUCCESS ? ob_after_wait(thread, ob_stream_finish_upload(thread, stream)) : result;
}

ob_ticket ob_stream_post_mark(ob_thread *thread, const ob_stream *stream, _Atomic unsigned *pending, uint64_t *covered)
{
    ob_ticket ticket;
    if (ob_ticket_issue(thread, &(ob_ticket_terms){.context = stream->context, .pending = pending}, &ticket) !=
        CUDA_SUCCESS)
        return 0;
    *covered = stream->last_work;
    ob_context *target = thread->target;
    thread->target = stream->context;
    if (ob_submit_obStreamMark(thread, OB_POST, stream->handle, ticket) != CUDA_SUCCESS)
        ob_ticket_close(ticket);
    thread->target = target;
    return ticket;
}

static void ask_for_mark(ob_thread *thread, ob_stream *stream)
{
    ob_ticket ticket;
    if (!ob_capture_is_any_active() && !ob_stream_has_current_mark(stream, &ticket) &&
        ob_ticket_issue(thread, &(ob_ticket_terms){.context = stream->context}, &ticket) == CUDA_SUCCESS)
        ob_stream_note_work(stream, ticket, ob_submit_obStreamMark(thread, OB_POST, stream->handle, ticket));
}

/* The first query of unmarked work asks the driver, since the program may know by other means that it has finished.
 * If it has not, a mark answers the queries that follow. */
CUresult ob_cuStreamQuery(ob_thread *thread, CUstream hStream)
{
    ob_stream *stream;
    CUresult result = ob_stream_resolve_unheld(thread, hStream, &stream);
    if (result != CUDA_SUCCESS)
        return result;
    if (!ob_stream_may_meet_capture(stream)) {
        if (!ob_ticket_is_done(stream->last_function)) {
            ask_for_mark(thread, stream); /* so that the worker looks out for a fault */
            return CUDA_ERROR_NOT_READY;
        }
        if (ob_stream_is_synced(stream))
            return ob_after_wait(thread, CUDA_SUCCESS);
        if (ends_in_its_mark(stream) && (!is_legacy(stream) || ob_stream_implicit_work(stream) < stream->marked)) {
            bool is_done =
                ob_unlikely(ob_is_relaxed) ? ob_relaxed_mark_is_done(thread, stream) : ob_ticket_is_done(stream->mark);
            return is_done ? ob_after_wait(thread, stream->context->fault) : CUDA_ERROR_NOT_READY;
        }
    }
    uint64_t until = latest_work;
    result = ob_call_cuStreamQuery(thread, stream->handle);
    if (result == CUDA_SUCCESS)
        ob_stream_note_synced(stream, until);
    if (result == CUDA_ERROR_NOT_READY && (is_legacy(stream) || !ob_record_is_removed(&stream->node)))
        ask_for_mark(thread, stream);
    return ob_after_wait(thread, result);
}
