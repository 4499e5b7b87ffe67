#include "client/model/relaxed.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "client/model/backlog.h"
#include "client/model/capture.h"
#include "client/model/ranges.h"
#include "client/model/visit.h"
#include "client/session/entry.h"
#include "client/session/tickets.h"
#include "generated/client_calls.h"
#include "job/environment.h"

/* So many synchronizes may be outstanding. The number follows how many the GPU gets through in `LEAD`. */
enum { FIRST_ALLOWANCE = 32, LARGEST_ALLOWANCE = 4096, MOST_GROWTH = 4 };
#define LEAD (500 * OB_MILLISECOND)

bool ob_is_relaxed;

/* ---- What work does ---- */

typedef enum effect {
    MAY_USE_HOST, /* so that an operation which is not listed makes a synchronize wait */
    STAYS_IN_STREAM,
    JOINS_STREAMS,
} effect;

/* On the worker, host memory is a mirror. So its copies and memsets are like its kernels. */
static const uint8_t effects[OB_OP_COUNT] = {
    [OB_OP_obLaunch] = STAYS_IN_STREAM,           [OB_OP_obLaunchAndReturn] = STAYS_IN_STREAM,
    [OB_OP_obUpload] = STAYS_IN_STREAM, /* its bytes are in the command */
    [OB_OP_cuMemcpyAsync] = STAYS_IN_STREAM,      [OB_OP_cuMemcpyDtoDAsync_v2] = STAYS_IN_STREAM,
    [OB_OP_obBoxCopy] = STAYS_IN_STREAM,          [OB_OP_cuMemsetD8Async] = STAYS_IN_STREAM,
    [OB_OP_cuMemsetD16Async] = STAYS_IN_STREAM,   [OB_OP_cuMemsetD32Async] = STAYS_IN_STREAM,
    [OB_OP_cuMemsetD2D8Async] = STAYS_IN_STREAM,  [OB_OP_cuMemsetD2D16Async] = STAYS_IN_STREAM,
    [OB_OP_cuMemsetD2D32Async] = STAYS_IN_STREAM, [OB_OP_obStreamMark] = STAYS_IN_STREAM,
    [OB_OP_obEventRecord] = STAYS_IN_STREAM,      [OB_OP_obEventRecordTimed] = STAYS_IN_STREAM,
    [OB_OP_cuMemFreeAsync] = JOINS_STREAMS,       [OB_OP_cuMemcpyPeerAsync] = JOINS_STREAMS,
    [OB_OP_cuStreamWaitEvent] = JOINS_STREAMS,    [OB_OP_cuGraphLaunch] = JOINS_STREAMS,
};

void ob_relaxed_read_setting(void)
{
    static bool has_read;
    if (!has_read)
        ob_is_relaxed = ob_environment_is_on(OB_ENV_RELAXED);
    has_read = true;
}

void ob_relaxed_note_work(ob_stream *stream)
{
    const ob_thread *thread = ob_this_thread;
    effect kind = effects[thread->last_op];
    if (kind != STAYS_IN_STREAM)
        stream->last_join = stream->last_work;
    if (kind == MAY_USE_HOST) {
        stream->last_host_work = stream->last_work;
        ob_backlog_enlist(stream);
    }
    ob_model *model = stream->context->session->model;
    model->relaxed.has_many_users |= model->relaxed.user != NULL && model->relaxed.user != thread;
    model->relaxed.user = thread;
}

/* ---- Mapped words ---- */

static void forget_word(ob_model *model, unsigned index)
{
    model->relaxed.words[index] = model->relaxed.words[--model->relaxed.word_count];
}

void ob_relaxed_note_mapped(const ob_thread *thread, uint64_t base, size_t size)
{
    ob_model *model = ob_model_of(thread);
    if (size <= sizeof(uint64_t) && model->relaxed.word_count < OB_COUNT(model->relaxed.words))
        model->relaxed.words[model->relaxed.word_count++] = (ob_mapped_word){base, ob_memory_serial(base)};
}

/* A word starts its page, so all but the lowest byte of an address in it are known. */
void ob_relaxed_scan(const ob_thread *thread, const void *bytes, size_t size)
{
    ob_model *model = ob_model_of(thread);
    for (unsigned index = model->relaxed.word_count; index-- > 0 && size > 0;) {
        const uint8_t *address = (const uint8_t *)&model->relaxed.words[index].base;
        if (memmem(bytes, size, address + 1, sizeof(uint64_t) - 1) != NULL)
            forget_word(model, index);
    }
}

static bool kernels_may_use_host(const ob_thread *thread)
{
    ob_model *model = ob_model_of(thread);
    for (unsigned index = model->relaxed.word_count; index-- > 0;) {
        const ob_mapped_word *word = &model->relaxed.words[index];
        const ob_range *range = ob_memory_with_serial(word->base, word->serial);
        if (range == NULL || !ob_range_has_mirror(thread, range) || ob_range_use_by(thread, range)->is_in_copies)
            forget_word(model, index);
    }
    return model->mirrors_opening > 0 || model->mirror_count > model->relaxed.word_count;
}

/* ---- Whether to wait ---- */

/* Whether its pending work is ordered after none of another stream's. */
static bool stands_alone(const ob_stream *stream)
{
    const ob_context *context = stream->context;
    return ob_max(stream->last_join, context->last_wait) <= ob_max(stream->synced, context->synced) &&
           ob_stream_implicit_work(stream) <= ob_max(context->legacy.synced, context->synced);
}

/* Kernels on two GPUs may wait for each other, and a settled synchronize holds up every thread's commands. Green
 * contexts are left out because their events are recorded as their parent's. */
static bool contexts_are_plain(const ob_session *session)
{
    unsigned count = 0;
    for (const ob_context *context = ob_context_newest(); context != NULL; context = context->older) {
        if (context->session == session && context->parent != NULL)
            return false;
        count += context->session == session && context->active;
    }
    return count == 1 || !session->model->relaxed.has_many_users;
}

/* `alone` is the one stream that it covers, or null if it may cover any. */
static const char *reason_to_wait(ob_thread *thread, const ob_stream *alone)
{
    const ob_model *model = ob_model_of(thread);
    if (!ob_backlog_is_allowed(model))
        return "synchronizes are strict";
    if (ob_is_profiled)
        return "a profiler would drop the kernels that end after it";
    if (thread->session->operations.differs[OB_OP_obSettleRelaxed])
        return "the server's release cannot relax it";
    if (ob_capture_is_any_active())
        return "a stream is being captured";
    if (model->shares_memory)
        return "another process shares GPU memory or events";
    if (model->host_functions_pending > 0 || model->graphs_wait_for_values)
        return "a host function, or a wait for a value, may be pending";
    if (kernels_may_use_host(thread))
        return "kernels can reach host memory";
    if (!contexts_are_plain(thread->session))
        return "there are green contexts, or several threads and contexts";
    return ob_backlog_has_host_work(thread, alone) ? "a copy to or from the host is pending" : NULL;
}

/* ---- Settling ---- */

static void catch_up(ob_thread *thread)
{
    ob_ticket_await_all(thread, &ob_model_of(thread)->relaxed.outstanding);
}

/* Else the program could end before its kernels have printed, or with no word of their fault. */
static void finish_at_exit(void)
{
    ob_thread *thread = ob_enter(OB_OP_cuCtxSynchronize);
    if (thread == NULL)
        return;
    ob_lock();
    OB_EACH_SESSION (session) {
        if (session->model == NULL)
            continue;
        ob_visit before = ob_visit_begin(thread, session);
        catch_up(thread);
        ob_visit_end(thread, before, CUDA_SUCCESS);
    }
    ob_unlock();
    const ob_context *context = ob_context_newest();
    while (context != NULL && context->fault == CUDA_SUCCESS)
        context = context->older;
    if (context != NULL)
        ob_log("the GPU failed with %s; with --relaxed a synchronize may have returned before that, so run without it "
               "to see where",
               ob_result_name(context->fault));
}

static void hold_back(ob_thread *thread)
{
    ob_model *model = ob_model_of(thread);
    unsigned allowance = model->relaxed.allowance != 0 ? model->relaxed.allowance : FIRST_ALLOWANCE;
    if (model->relaxed.outstanding <= allowance)
        return;
    int64_t started = ob_now() + thread->session->waits.round_trip;
    catch_up(thread);
    int64_t on_gpu = ob_max(ob_now(), started + LEAD / MOST_GROWTH) - started;
    model->relaxed.allowance = (unsigned)ob_min(ob_max(allowance * LEAD / on_gpu, 1), LARGEST_ALLOWANCE);
}

/* Posts the synchronize of the event, or else of the stream, or else of the context. */
static bool post(ob_thread *thread, ob_context *context, const ob_stream *stream, CUevent event)
{
    ob_model *model = ob_model_of(thread);
    const ob_stream *alone = stream != NULL && stands_alone(stream) ? stream : NULL;
    const char *reason = context->fault == CUDA_SUCCESS ? reason_to_wait(thread, alone) : "the GPU has failed";
    if (reason != NULL && ob_debug > 0)
        ob_log("%s waits in spite of --relaxed, because %s", ob_ops[thread->entry].name, reason);
    ob_ticket_terms terms = {.context = context, .pending = &model->relaxed.outstanding};
    ob_ticket ticket;
    if (reason != NULL || ob_ticket_issue(thread, &terms, &ticket) != CUDA_SUCCESS)
        return false;
    thread->target = context;
    if (ob_submit_obSettleRelaxed(thread, OB_POST, stream != NULL ? stream->handle : NULL, event, ticket) !=
        CUDA_SUCCESS) {
        ob_ticket_close(ticket);
        return false;
    }
    static bool finishes_at_exit;
    finishes_at_exit = finishes_at_exit || atexit(finish_at_exit) == 0;
    model->backlog.last_settle = ticket;
    model->relaxed.latest_work = ob_stream_latest_work();
    if (alone == NULL)
        model->relaxed.doubtful_work = model->relaxed.latest_work;
    return true;
}

static bool conclude(ob_thread *thread, const ob_context *context, CUresult *result)
{
    hold_back(thread);
    *result = ob_session_has_ended(thread->session) ? thread->session->ended : context->fault;
    return true;
}

/* Work that a wait has covered has nothing left for the host, though the wait may have been a settled one. */
static bool may_skip(const ob_thread *thread)
{
    return ob_backlog_is_allowed(ob_model_of(thread)) && !ob_is_profiled && !ob_capture_is_any_active() &&
           !ob_model_of(thread)->shares_memory;
}

bool ob_relaxed_synchronize_stream(ob_thread *thread, ob_stream *stream, CUresult *result)
{
    if (!(ob_stream_is_synced(stream) ? may_skip(thread) : post(thread, stream->context, stream, NULL)))
        return false;
    if (!ob_stream_is_synced(stream))
        ob_stream_note_synced(stream, ob_stream_latest_work());
    return conclude(thread, stream->context, result);
}

bool ob_relaxed_synchronize_context(ob_thread *thread, ob_context *context, CUresult *result)
{
    if (!(context->last_work <= context->synced ? may_skip(thread) : post(thread, context, NULL, NULL)))
        return false;
    context->synced = ob_max(context->synced, context->last_work);
    return conclude(thread, context, result);
}

/* Null if it has been destroyed. With a green context, a record in the legacy stream may not be this one's. */
static ob_stream *stream_of(const ob_event *event)
{
    if (event->stream != NULL)
        return ob_record_find(OB_HANDLE_CUstream, event->stream);
    return contexts_are_plain(event->context->session) ? &event->context->legacy : NULL;
}

static bool is_covered(const ob_event *event, const ob_stream *stream)
{
    return stream != NULL && event->work <= ob_max(stream->synced, stream->context->synced);
}

bool ob_relaxed_synchronize_event(ob_thread *thread, const ob_event *event, CUresult *result)
{
    ob_stream *stream = stream_of(event);
    if (ob_ticket_is_done(event->ticket) || is_covered(event, stream))
        return may_skip(thread) && conclude(thread, event->context, result);
    if (stream == NULL || !post(thread, event->context, stream, ob_pointer_to(event->node.id)))
        return false;
    ob_stream_note_synced(stream, event->work);
    return conclude(thread, event->context, result);
}

/* ---- Queries ---- */

static bool is_done(ob_thread *thread, ob_ticket ticket, bool is_in_doubt)
{
    ob_ticket last = ob_model_of(thread)->backlog.last_settle;
    if (is_in_doubt && !ob_ticket_is_done(ticket) && !ob_ticket_is_done(last))
        ob_ticket_await(thread, last);
    return ob_ticket_is_done(ticket);
}

bool ob_relaxed_mark_is_done(ob_thread *thread, const ob_stream *stream)
{
    return is_done(thread, stream->mark, stream->marked <= ob_model_of(thread)->relaxed.doubtful_work);
}

bool ob_relaxed_event_is_done(ob_thread *thread, const ob_event *event)
{
    const ob_model *model = ob_model_of(thread);
    const ob_stream *stream = stream_of(event);
    uint64_t doubtful = stream != NULL ? model->relaxed.doubtful_work : model->relaxed.latest_work;
    return is_covered(event, stream) || is_done(thread, event->ticket, event->work <= doubtful);
}
