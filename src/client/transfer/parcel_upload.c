#include "client/transfer/parcel_upload.h"

#include "client/session/parcel.h"
#include "client/session/tickets.h"
#include "client/session/transfer_progress.h"
#include "generated/client_calls.h"

CUresult ob_parcel_upload(ob_thread *thread, ob_stream *stream, uint64_t to, const uint8_t *bytes, size_t size,
                          bool is_pinned, size_t *done)
{
    CUresult result = CUDA_SUCCESS;
    ob_parcel_plan plan;
    for (*done = 0; result == CUDA_SUCCESS && *done < size; *done += plan.size) {
        if ((is_pinned && !ob_parcels_are_moving(thread->session->parcels)) ||
            !ob_parcel_plan_upload(thread->session->parcels, bytes + *done, ob_min(size - *done, OB_CONTENT_PIECE),
                                   size, &plan))
            break;
        ob_ticket ticket = 0;
        if (is_pinned && *done + plan.size == size)
            result = ob_ticket_issue(thread, &(ob_ticket_terms){.context = stream->context}, &ticket);
        if (result == CUDA_SUCCESS)
            result =
                ob_submit_obUploadParcel(thread, OB_POST, to + *done, plan.size, ob_handle_of(stream->handle), ticket);
        if ((result = ob_stream_note_upload(stream, ticket, result)) == CUDA_SUCCESS)
            result = ob_parcel_send(thread->session->parcels, &plan);
        ob_commands_mark_progress(thread, plan.size);
    }
    return result;
}
