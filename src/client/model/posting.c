#include "client/model/posting.h"

#include "client/model/backlog.h"
#include "client/model/capture.h"
#include "client/session/records.h"
#include "generated/client_calls.h"

CUresult ob_name_next(ob_thread *thread, ob_handle *name)
{
    CUresult result = ob_records_check_room();
    *name = ob_session_pick_handle(thread->session);
    return result == CUDA_SUCCESS ? ob_submit_obNameNext(thread, OB_POST, *name) : result;
}

bool ob_may_destroy_ahead(ob_thread *thread, const ob_context *context)
{
    const ob_session *session = context->session;
    const ob_model *model = session->model;
    bool is_unseen = model->host_functions_pending == 0 && !model->graphs_wait_for_values &&
                     !ob_model_has_mirrors(model) && !model->shares_memory && session->pinned_downloads == 0;
    if (!context->active || context->fault != CUDA_SUCCESS || ob_capture_is_any_active())
        return false;
    /* A call that waits has not yet recorded its work. */
    return is_unseen || (session == thread->session && session->waiting_threads == 0 &&
                         (context->last_work <= context->synced || ob_backlog_is_clear(thread, NULL)));
}

ob_how ob_how_to_destroy(ob_thread *thread, int kind, const void *handle)
{
    const ob_node *record = ob_record_find(kind, handle);
    return ob_post_if(record != NULL && thread->context != NULL && record->owner == &thread->context->node &&
                      ob_may_destroy_ahead(thread, thread->context));
}
