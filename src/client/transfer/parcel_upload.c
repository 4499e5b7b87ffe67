#include "client/transfer/parcel_upload.h"

#include "client/model/backlog.h"
#include "client/model/context.h"
#include "client/session/parcel.h"
#include "client/session/tickets.h"
#include "generated/client_calls.h"

static bool non_blocking_stream_is_in_use(const ob_model *model)
{
    const ob_stream *each;
    LIST_FOREACH (each, &model->backlog.busy, busy)
        if (each->flags & CU_STREAM_NON_BLOCKING)
            return true;
    return false;
}

/* Nearly all work waits for the legacy stream anyway. A pageable upload there is all but done when a local driver
 * returns, and programs come to count on that. */
bool ob_parcel_upload_suits_background(const ob_thread *thread, const ob_stream *stream, bool is_pinned)
{
    const ob_model *model = ob_model_of(thread);
    return ob_backlog_is_allowed(model) && ob_parcels_link_rate(thread->session->parcels) <= OB_SLOW_LINK &&
           (stream->handle != CU_STREAM_LEGACY || (is_pinned && non_blocking_stream_is_in_use(model)));
}

CUresult ob_parcel_upload_next(ob_thread *thread, const ob_parcel_upload *upload, size_t done, size_t *size,
                               bool *is_stalled)
{
    ob_parcels *parcels = thread->session->parcels;
    ob_stream *stream = upload->stream;
    ob_parcel_plan plan;
    *size = 0;
    *is_stalled = upload->is_pinned && !ob_parcels_are_moving(parcels, upload->is_background);
    if (*is_stalled || !ob_parcel_plan_upload(parcels, upload->bytes + done,
                                              ob_min(upload->size - done, OB_CONTENT_PIECE), upload->size, &plan))
        return CUDA_SUCCESS;
    plan.poster = thread;
    plan.stream = upload->is_background ? ob_handle_of(stream->handle) : 0;
    ob_ticket ticket = 0;
    CUresult result = CUDA_SUCCESS;
    if (upload->is_pinned && done + plan.size == upload->size)
        result = ob_ticket_issue(thread, &(ob_ticket_terms){.context = stream->context}, &ticket);
    if (result == CUDA_SUCCESS)
        result = ob_submit_obUploadParcel(thread, OB_POST, upload->to + done, plan.size, ob_handle_of(stream->handle),
                                          ticket, upload->is_background);
    if ((result = ob_stream_note_upload(stream, ticket, result)) != CUDA_SUCCESS)
        return result;
    *size = plan.size;
    return ob_parcel_send(parcels, &plan);
}
