#include "client/model/activity.h"

#include "client/model/capture.h"
#include "client/model/context.h"

/* A mark behind later work of a stream that this one is ordered with would add an order that the program never asked
 * for. That later work has waited for this stream's, so its mark stands for both. */
static bool needs_mark(const ob_stream *stream)
{
    return stream->followed < stream->last_work && !ob_stream_is_synced(stream) &&
           ob_stream_implicit_work(stream) <= stream->last_work && stream->context->fault == CUDA_SUCCESS;
}

void ob_activity_follow(ob_thread *thread, ob_stream *stream)
{
    if (needs_mark(stream) && !ob_capture_includes(stream))
        ob_stream_post_mark(thread, stream, &ob_model_of(thread)->unreached_marks, &stream->followed);
}

static bool is_synced(const ob_session *session, const ob_context *context)
{
    return context->session != session || !context->active || context->synced >= context->last_work;
}

static ob_stream *stream_that_needs_mark(const ob_session *session)
{
    for (ob_context *context = ob_context_newest(); context != NULL; context = context->older) {
        if (is_synced(session, context))
            continue;
        if (needs_mark(&context->legacy))
            return &context->legacy;
        for (ob_node *node = context->node.first_owned; node != NULL; node = node->next)
            if (node->kind == OB_HANDLE_CUstream && needs_mark((ob_stream *)node))
                return (ob_stream *)node;
    }
    return NULL;
}

/* A call that waits has not yet recorded its work, and a mark could be captured. */
static bool may_tell(const ob_session *session)
{
    return session->waiting_threads == 0 && !ob_capture_is_any_active() && session->model->unreached_marks == 0;
}

bool ob_activity_is_over(const ob_session *session)
{
    return may_tell(session) && stream_that_needs_mark(session) == NULL;
}

bool ob_activity_has_ceased(ob_thread *thread)
{
    if (!may_tell(thread->session))
        return false;
    ob_stream *stream = stream_that_needs_mark(thread->session);
    if (stream != NULL)
        ob_activity_follow(thread, stream);
    return stream == NULL;
}
