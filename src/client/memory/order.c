#include "client/memory/order.h"

#include "client/memory/host_memory.h"
#include "client/model/backlog.h"
#include "client/model/host_call.h"
#include "client/model/host_function.h"
#include "generated/client_calls.h"

/* A longer write is data. Each flag costs the worker one more look at all mirrored memory. */
enum { LARGEST_FLAG = 256 };

/* All that can keep a stream waiting for the program: its host functions and waits for values, in streams and graphs;
 * a kernel that polls mirrored memory; and another process, through an event or memory that they share. */
static bool can_hold_without_mirrors(const ob_model *model)
{
    return ob_host_calls_may_hold(model) || model->graphs_wait_for_values || model->shares_memory;
}

static bool program_can_hold_streams(const ob_thread *thread)
{
    return can_hold_without_mirrors(ob_model_of(thread)) || ob_model_has_mirrors(ob_model_of(thread));
}

/* Two shared mappings may be of the same pages. */
static bool is_being_filled(const ob_thread *thread, const ob_range *source)
{
    return (source->is_shared_mapping ? thread->session->pinned_downloads
                                      : ob_range_use_by(thread, source)->pending_downloads) > 0;
}

bool ob_order_may_be_held(const ob_thread *thread, const ob_stream *stream)
{
    return program_can_hold_streams(thread) && ob_backlog_has_more_than_uploads(stream);
}

bool ob_order_needs_late_upload(const ob_thread *thread, const ob_stream *stream, const ob_range *source)
{
    return (is_being_filled(thread, source) || program_can_hold_streams(thread)) &&
           ob_backlog_has_more_than_uploads(stream);
}

bool ob_order_only_mirrors_make_late(const ob_thread *thread, const ob_range *source)
{
    return source != NULL && !is_being_filled(thread, source) && !can_hold_without_mirrors(ob_model_of(thread));
}

ob_ticket_terms ob_order_download_terms(const ob_thread *thread, const ob_stream *stream, const ob_range *target,
                                        _Atomic unsigned *pending)
{
    /* Without a mirror nothing can overtake it, so its stream goes on at once. The first mirror then waits for it. */
    bool holds = target != NULL && program_can_hold_streams(thread);
    return (ob_ticket_terms){.context = stream->context,
                             .pending = pending,
                             .asker = ob_this_thread,
                             .is_pinned = target != NULL,
                             .is_unheld = target != NULL && !holds,
                             .may_land_early = target == NULL || (!holds && thread->session->pinned_downloads == 0)};
}

CUresult ob_order_after_download(ob_thread *thread, ob_stream *stream, const ob_range *target,
                                 const ob_ticket_terms *terms)
{
    if (ob_likely(!terms->is_pinned || terms->is_unheld))
        return CUDA_SUCCESS;
    CUresult result = ob_submit_obStreamPublish(thread, OB_POST, stream->handle, 0);
    return result == CUDA_SUCCESS && target->is_shared_mapping ? ob_order_meet_other_processes(thread, stream) : result;
}

CUresult ob_order_before_write(ob_thread *thread, ob_stream *stream, const ob_range *target, size_t size)
{
    if (ob_likely(target == NULL || !ob_range_has_mirror(thread, target)) || size > LARGEST_FLAG ||
        ob_stream_may_meet_capture(stream) ||
        (ob_stream_is_synced(stream) && ob_stream_implicit_work(stream) <= stream->context->synced))
        return CUDA_SUCCESS;
    return ob_submit_obStreamPublish(thread, OB_POST, stream->handle, 0);
}

/* Until the ticket is done the wait counts as a host function. The value may have come amid other changes to mirrored
 * memory, so the stream goes on only once they are all stored. */
CUresult ob_order_after_wait(ob_thread *thread, ob_stream *stream)
{
    if (ob_stream_may_meet_capture(stream)) {
        ob_model_of(thread)->graphs_wait_for_values = true;
        return ob_stream_note_work(stream, 0, CUDA_SUCCESS);
    }
    ob_ticket ticket = 0;
    CUresult result = ob_ticket_issue(
        thread, &(ob_ticket_terms){.context = stream->context, .pending = &ob_model_of(thread)->host_functions_pending},
        &ticket);
    if (result == CUDA_SUCCESS)
        result = (ob_model_has_mirrors(ob_model_of(thread)) ? ob_submit_obStreamPublish : ob_submit_obStreamMark)(
            thread, OB_POST, stream->handle, ticket);
    result = ob_stream_note_work(stream, ticket, result);
    return result == CUDA_SUCCESS ? ob_order_meet_other_processes(thread, stream) : result;
}

/* Memory that both have mapped lies on this machine, so what the stream wrote must arrive here before the other process
 * is told, and what that one wrote must leave here before the stream goes on. A host call does both. */
CUresult ob_order_meet_other_processes(ob_thread *thread, ob_stream *stream)
{
    bool is_needed = ob_model_of(thread)->shares_memory && ob_shared_mapping_ranges > 0;
    return is_needed && !ob_stream_may_meet_capture(stream) ? ob_host_function_visit(thread, stream) : CUDA_SUCCESS;
}
