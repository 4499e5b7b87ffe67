#include "client/model/backlog.h"

#include "client/model/capture.h"
#include "client/model/context.h"
#include "client/session/tickets.h"
#include "generated/client_calls.h"
#include "job/environment.h"

static ob_model *model_of(const ob_stream *stream)
{
    return stream->context->session->model;
}

void ob_backlog_enlist(ob_stream *stream)
{
    if (ob_unlikely(stream->busy.le_prev == NULL))
        LIST_INSERT_HEAD(&model_of(stream)->backlog.busy, stream, busy);
}

static void delist(ob_stream *stream)
{
    LIST_REMOVE(stream, busy);
    stream->busy.le_prev = NULL;
}

void ob_backlog_add(ob_stream *stream)
{
    model_of(stream)->backlog.last_visible_work = stream->last_visible_work = stream->last_work;
    ob_backlog_enlist(stream);
}

void ob_backlog_note_upload(ob_thread *thread, ob_stream *stream, bool is_unseen)
{
    thread->last_upload = stream->last_work;
    thread->upload_stream = is_unseen ? stream : NULL;
    if (is_unseen)
        ob_backlog_enlist(stream);
    else
        ob_backlog_add(stream);
}

static bool has_got_past(const ob_stream *stream, uint64_t work)
{
    const ob_context *context = stream->context;
    uint64_t covered = ob_max(stream->synced, context->synced);
    if (!(stream->flags & CU_STREAM_NON_BLOCKING))
        covered = ob_max(covered, context->legacy.synced);
    if (stream->marked > covered && ob_ticket_is_done(stream->mark))
        covered = stream->marked;
    return work <= covered && ob_ticket_is_done(stream->last_function);
}

static bool has_finished(const ob_stream *stream, uint64_t work)
{
    return has_got_past(stream, work) && stream->context->last_orphaned_work <= stream->context->synced;
}

bool ob_backlog_has_more_than_uploads(const ob_stream *stream)
{
    return !has_got_past(stream, stream->last_other_work) ||
           !has_got_past(&stream->context->legacy, ob_stream_implicit_work(stream));
}

/* Has the worker tell when the stream's work is done, where that adds no order between streams, and no wait. */
static bool follow(ob_thread *thread, ob_stream *stream, _Atomic unsigned *pending)
{
    if (ob_stream_implicit_work(stream) > stream->last_work || stream->context->fault != CUDA_SUCCESS ||
        ob_capture_is_any_active())
        return false;
    ob_ticket ticket = ob_stream_post_mark(thread, stream, pending, &stream->marked);
    if (ticket != 0)
        stream->mark = ticket;
    return ticket != 0;
}

void ob_backlog_note_destroying(ob_thread *thread, ob_stream *stream)
{
    if (stream->busy.le_prev != NULL && !has_finished(stream, stream->last_work) &&
        follow(thread, stream, &model_of(stream)->backlog.orphans))
        delist(stream);
}

/* The work of a destroyed stream goes on. Without a mark, only a wait for its context covers it. */
void ob_backlog_forget(ob_stream *stream)
{
    if (stream->busy.le_prev == NULL)
        return;
    delist(stream);
    if (has_finished(stream, stream->last_work))
        return;
    ob_context *context = stream->context;
    context->last_orphaned_work = ob_max(context->last_orphaned_work, stream->last_work);
    ob_backlog_enlist(&context->legacy);
}

bool ob_backlog_is_allowed(const ob_model *model)
{
    static int strict = -1;
    if (strict < 0)
        strict = ob_environment_is_on(OB_ENV_STRICT_SYNC);
    return !strict && !model->launches_block;
}

/* Libraries leave work in streams that nobody ever waits for, so those get a mark for the next time. */
static bool have_all_finished(ob_thread *thread, const ob_stream *except, bool uploads_too)
{
    ob_model *model = ob_model_of(thread);
    if (thread->session->waiting_threads > 0 || ob_capture_is_any_active()) /* such a call has yet to record its work */
        return false;
    bool have_all = model->backlog.orphans == 0;
    for (ob_stream *stream = LIST_FIRST(&model->backlog.busy), *next; stream != NULL; stream = next) {
        next = LIST_NEXT(stream, busy);
        uint64_t work = stream == except ? 0 : uploads_too ? stream->last_work : stream->last_visible_work;
        if (!stream->context->active || has_finished(stream, stream->last_work)) {
            delist(stream);
        } else if (!has_finished(stream, work)) {
            have_all = false;
            if (stream->marked < work)
                model->backlog.has_lacked_marks |= follow(thread, stream, NULL) && uploads_too;
        }
    }
    return have_all;
}

bool ob_backlog_is_clear(ob_thread *thread, const ob_stream *except)
{
    return have_all_finished(thread, except, true);
}

void ob_backlog_follow_others(ob_thread *thread, const ob_stream *awaited)
{
    ob_model *model = ob_model_of(thread);
    if (ob_likely(!model->backlog.has_lacked_marks))
        return;
    ob_stream *stream;
    LIST_FOREACH (stream, &model->backlog.busy, busy)
        if (stream != awaited && stream->context->active && stream->marked < stream->last_work &&
            !has_finished(stream, stream->last_work))
            follow(thread, stream, NULL);
}

static bool has_host_work(const ob_stream *stream)
{
    return stream->context->active && !has_got_past(stream, stream->last_host_work);
}

bool ob_backlog_has_host_work(ob_thread *thread, const ob_stream *only)
{
    if (only != NULL)
        return has_host_work(only);
    ob_model *model = ob_model_of(thread);
    bool has_any = model->backlog.orphans > 0;
    ob_stream *stream;
    LIST_FOREACH (stream, &model->backlog.busy, busy) {
        const ob_context *context = stream->context;
        has_any |= has_host_work(stream) || (context->active && context->last_orphaned_work > context->synced);
        if (has_host_work(stream) && stream->marked < stream->last_host_work)
            follow(thread, stream, NULL);
    }
    return has_any;
}

bool ob_backlog_may_settle(ob_thread *thread, const ob_stream *awaited)
{
    ob_model *model = ob_model_of(thread);
    bool follows_upload = thread->upload_stream == awaited && thread->last_upload > model->backlog.last_visible_work;
    thread->upload_stream = NULL;
    return follows_upload && ob_backlog_is_allowed(model) && !model->shares_memory &&
           awaited->context->fault == CUDA_SUCCESS && has_finished(awaited, awaited->last_visible_work) &&
           have_all_finished(thread, NULL, false);
}

CUresult ob_backlog_settle(ob_thread *thread, const ob_stream *stream)
{
    ob_model *model = ob_model_of(thread);
    CUresult result =
        ob_ticket_issue(thread, &(ob_ticket_terms){.context = stream->context}, &model->backlog.last_settle);
    if (result == CUDA_SUCCESS)
        result = ob_submit_obSettle(thread, OB_POST, stream->handle, model->backlog.last_settle);
    model->upload_synchronizations++;
    return result;
}

CUresult ob_backlog_await_settled(ob_thread *thread, const ob_context *context)
{
    ob_ticket last = ob_model_of(thread)->backlog.last_settle; /* the worker settles in order */
    ob_may_pause();
    CUresult result = ob_ticket_is_done(last) ? CUDA_SUCCESS : ob_ticket_await(thread, last);
    return result == CUDA_SUCCESS ? context->fault : result;
}
