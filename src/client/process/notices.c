#include "client/process/notices.h"

#include "base/log.h"
#include "client/memory/escape.h"
#include "client/memory/exchange.h"
#include "client/model/capture.h"
#include "client/model/event_times.h"
#include "client/model/headroom.h"
#include "client/model/host_call.h"
#include "client/move/move.h"
#include "client/process/core_dump.h"
#include "client/process/listener.h"
#include "client/profile/work.h"
#include "client/session/tickets.h"

static ob_status take_done(ob_session *session, const ob_notice *notice)
{
    ob_context *context = NULL;
    ob_status status = ob_ticket_receive(session, notice, &context);
    if (ob_result_is_sticky(notice->code)) /* first, so that a query never finds the ticket done and no fault */
        ob_context_note_fault(context, notice->code);
    if (status == OB_OK)
        ob_ticket_close(notice->subject);
    return status;
}

static ob_status take_failure(ob_session *session, const ob_notice *notice)
{
    CUresult result = notice->code;
    uint32_t op = (uint32_t)notice->detail;
    ob_context *context = ob_context_with_handle(notice->subject);
    if (op >= OB_OP_COUNT || notice->size > 0 || (context != NULL && context->session != session))
        return OB_INVALID;
    ob_capture_note_failure();
    if (ob_result_is_sticky(result)) {
        ob_context_note_fault(context, result);
    } else if (result != CUDA_ERROR_STREAM_CAPTURE_INVALIDATED) { /* which the end of the capture reports */
        const char *name = ob_result_name(result);
        if (ob_failure_announce(session, ob_thread_with_id(notice->detail >> 32), result))
            ob_log("%s failed on the server with %s after it had returned here; the next wait reports that",
                   ob_ops[op].name, name != NULL ? name : "an unknown error");
    }
    return OB_OK;
}

/* These would take what is missing for whole, since no call of theirs could fail. */
static const char *needs_transfers(const ob_session *session)
{
    const ob_model *model = session->model;
    if (model != NULL && model->host_functions_pending > 0)
        return "a host function or another server may be waiting for it";
    return model != NULL && model->shares_memory ? "another process shares this one's GPU memory" : NULL;
}

const ob_session_hooks ob_client_hooks = {
    .notices =
        {
            [OB_NOTICE_DONE] = take_done,
            [OB_NOTICE_FAILURE] = take_failure,
            [OB_NOTICE_HOST_CALL] = ob_host_call_receive,
            [OB_NOTICE_MIRROR] = ob_exchange_receive,
            [OB_NOTICE_CALLBACK] = ob_listener_receive,
            [OB_NOTICE_CORE_DUMP] = ob_core_dump_receive,
            [OB_NOTICE_RECALL] = ob_headroom_receive_recall,
            [OB_NOTICE_EVENT_TIMES] = ob_event_times_receive,
            [OB_NOTICE_PROFILE] = ob_work_receive,
        },
    .move = ob_move_receive,
    .publish = ob_exchange_publish,
    .scan_upload = ob_exchange_scan_upload,
    .preview_upload = ob_escape_preview,
    .place_pages = ob_exchange_place_pages,
    .needs_transfers = needs_transfers,
};
