#include "client/model/trail.h"

#include <stdlib.h>

#include "client/model/capture.h"
#include "client/model/context.h"
#include "client/session/tickets.h"
#include "generated/client_calls.h"

enum { REMEMBERED_WAITS = 8 };

struct ob_trail {
    uint64_t name;
    unsigned holds;
    ob_stream *stream; /* null once it is destroyed */
    ob_context *context;
    uint64_t life; /* of the context's root */
    bool is_legacy, is_blocking;
    uint64_t end, passed; /* numbers of work */
    ob_ticket ticket;
    uint64_t ticket_covers;
    ob_point_name waits[REMEMBERED_WAITS]; /* the latest for each of some other trails */
};

ob_trail *ob_trail_of(ob_stream *stream)
{
    static uint64_t last_name;
    if (stream->trail != NULL || (stream->trail = malloc(sizeof *stream->trail)) == NULL)
        return stream->trail;
    *stream->trail = (ob_trail){
        .name = ++last_name,
        .holds = 1,
        .stream = stream,
        .context = stream->context,
        .life = ob_context_root(stream->context)->life,
        .is_legacy = stream == &stream->context->legacy,
        .is_blocking = !(stream->flags & CU_STREAM_NON_BLOCKING),
    };
    return stream->trail;
}

ob_trail *ob_trail_hold(ob_trail *trail)
{
    if (trail != NULL)
        trail->holds++;
    return trail;
}

void ob_trail_drop(ob_trail *trail)
{
    if (trail != NULL && --trail->holds == 0)
        free(trail);
}

static void catch_up(ob_trail *trail)
{
    ob_context *context = trail->context;
    const ob_stream *stream = trail->stream;
    uint64_t passed = ob_max(trail->passed, context->synced);
    if (trail->is_blocking)
        passed = ob_max(passed, context->legacy.synced);
    if (stream != NULL)
        passed = ob_max(passed, stream->synced);
    if (stream != NULL && stream->marked > passed && ob_ticket_is_done(stream->mark))
        passed = stream->marked;
    if (trail->ticket_covers > passed && ob_ticket_is_done(trail->ticket))
        passed = trail->ticket_covers;
    /* A context's record ends before the call that destroys it has returned. */
    if (ob_context_root(context)->life != trail->life && context->session->waiting_threads == 0)
        passed = ob_max(passed, trail->end);
    trail->passed = passed;
}

bool ob_point_is_passed(ob_point point)
{
    if (point.trail != NULL && point.work > point.trail->passed)
        catch_up(point.trail);
    return point.trail == NULL || point.work <= point.trail->passed;
}

ob_point ob_trail_end(ob_trail *trail)
{
    if (trail->stream != NULL)
        trail->end = trail->stream->last_work;
    if (trail->is_legacy && trail->context->active) /* it outlasts a reset */
        trail->life = ob_context_root(trail->context)->life;
    ob_point end = {trail, trail->end};
    return ob_point_is_passed(end) ? (ob_point){0} : end;
}

static bool would_add_order(const ob_stream *stream)
{
    const ob_context *context = stream->context;
    return ob_stream_implicit_work(stream) > ob_max(stream->last_work, ob_max(context->synced, context->legacy.synced));
}

CUresult ob_trail_join_implicit_work(ob_thread *thread, ob_stream *stream)
{
    if (!would_add_order(stream))
        return CUDA_SUCCESS;
    ob_ticket ticket;
    CUresult result = ob_ticket_issue(thread, &(ob_ticket_terms){.context = stream->context}, &ticket);
    return result == CUDA_SUCCESS
               ? ob_stream_note_work(stream, ticket, ob_submit_obStreamMark(thread, OB_POST, stream->handle, ticket))
               : result;
}

void ob_trail_watch_end(ob_thread *thread, ob_stream *stream)
{
    ob_ticket ticket;
    if (!ob_capture_is_any_active() && !ob_stream_has_current_mark(stream, &ticket) &&
        (ticket = ob_stream_post_mark(thread, stream, NULL, &stream->marked)) != 0)
        stream->mark = ticket;
}

bool ob_point_precedes(ob_point point, const ob_stream *stream)
{
    const ob_trail *trail = point.trail;
    if (trail->context == stream->context && trail->is_blocking && !(stream->flags & CU_STREAM_NON_BLOCKING) &&
        (trail->is_legacy || stream == &stream->context->legacy))
        return true;
    for (size_t i = 0; stream->trail != NULL && i < REMEMBERED_WAITS; i++)
        if (stream->trail->waits[i].trail == trail->name)
            return stream->trail->waits[i].work >= point.work;
    return false;
}

/* One in which new work comes after all of the trail, and would not disturb a capture; or null. */
static ob_stream *stream_behind(const ob_trail *trail)
{
    ob_stream *stream = trail->stream == NULL && trail->is_blocking ? &trail->context->legacy : trail->stream;
    bool is_usable = trail->context->active && trail->context->fault == CUDA_SUCCESS;
    return stream != NULL && is_usable && !ob_stream_may_meet_capture(stream) ? stream : NULL;
}

static void ask(ob_thread *thread, ob_trail *trail, const ob_stream *stream)
{
    uint64_t covered;
    ob_ticket ticket = ob_stream_post_mark(thread, stream, NULL, &covered);
    if (ticket != 0) {
        trail->ticket = ticket;
        trail->ticket_covers = trail->end;
    }
}

void ob_point_watch(ob_thread *thread, ob_point point)
{
    if (ob_point_is_passed(point) || point.trail->ticket_covers > point.trail->passed)
        return;
    const ob_stream *stream = stream_behind(point.trail);
    if (stream != NULL && !would_add_order(stream))
        ask(thread, point.trail, stream);
}

bool ob_point_can_be_joined(ob_point point)
{
    return stream_behind(point.trail) != NULL;
}

CUresult ob_point_join(ob_thread *thread, ob_point point, ob_stream *stream)
{
    const ob_stream *other = stream_behind(point.trail);
    ob_handle handle = ob_session_pick_handle(thread->session);
    CUevent event = ob_pointer_to(handle);
    ob_context *target = thread->target;
    thread->target = other->context;
    ob_submit_obEventCreate(thread, OB_POST, handle, CU_EVENT_DISABLE_TIMING);
    ob_submit_obEventRecord(thread, OB_POST, event, other->handle, 0, 0);
    thread->target = stream->context;
    CUresult result = ob_submit_cuStreamWaitEvent(thread, OB_POST, stream->handle, event, 0);
    thread->target = other->context;
    ob_submit_cuEventDestroy_v2(thread, OB_POST, event);
    thread->target = target;
    if (result == CUDA_SUCCESS)
        ob_trail_note_wait(stream, (ob_point_name){point.trail->name, point.trail->end});
    return ob_stream_note_work(stream, 0, result);
}

bool ob_point_await(ob_thread *thread, ob_point point)
{
    if (ob_point_is_passed(point))
        return true;
    ob_trail *trail = point.trail;
    if (trail->ticket_covers < point.work && stream_behind(trail) != NULL)
        ask(thread, trail, stream_behind(trail));
    ob_ticket ticket = trail->ticket;
    uint64_t covered = trail->ticket_covers;
    if (covered < point.work)
        return false;
    ob_trail_hold(trail);
    bool is_passed = ob_ticket_await(thread, ticket) == CUDA_SUCCESS;
    if (is_passed)
        trail->passed = ob_max(trail->passed, covered);
    ob_trail_drop(trail);
    return is_passed;
}

ob_point_name ob_trail_name_end(const ob_stream *stream)
{
    return stream->trail != NULL ? (ob_point_name){stream->trail->name, stream->last_work} : (ob_point_name){0};
}

void ob_trail_note_wait(ob_stream *stream, ob_point_name awaited)
{
    ob_trail *trail = awaited.trail != 0 && !ob_capture_includes(stream) ? ob_trail_of(stream) : NULL;
    if (trail == NULL)
        return;
    ob_point_name *replaced = trail->waits;
    for (ob_point_name *each = trail->waits; each < trail->waits + REMEMBERED_WAITS; each++) {
        if (each->trail == awaited.trail) {
            each->work = ob_max(each->work, awaited.work);
            return;
        }
        if (each->work < replaced->work)
            replaced = each;
    }
    *replaced = awaited;
}

void ob_trail_note_destroying(ob_thread *thread, const ob_stream *stream)
{
    ob_trail *trail = stream->trail;
    if (trail != NULL && trail->holds > 1 && !ob_point_is_passed(ob_trail_end(trail)) && stream_behind(trail) != NULL &&
        !would_add_order(stream))
        ask(thread, trail, stream);
}

void ob_trail_forget(ob_stream *stream)
{
    ob_trail *trail = stream->trail;
    if (trail == NULL)
        return;
    trail->end = stream->last_work;
    catch_up(trail);
    trail->stream = NULL;
    stream->trail = NULL;
    ob_trail_drop(trail);
}
