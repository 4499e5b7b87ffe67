#include "client/model/event.h"

#include "client/model/event_times.h"

ob_event *ob_event_new(ob_context *context, ob_handle handle, unsigned flags)
{
    ob_event *event = ob_record_ensure(OB_HANDLE_CUevent, handle, sizeof *event, &context->node, NULL);
    if (event != NULL) {
        event->context = ob_context_root(context);
        event->flags = flags;
        event->recorded_elsewhere = flags & CU_EVENT_INTERPROCESS;
        context->session->model->shares_memory |= event->recorded_elsewhere;
    }
    return event;
}

void ob_event_expect_foreign_record(CUevent handle)
{
    ob_event_times_forget(ob_this_thread, ob_record_find(OB_HANDLE_CUevent, handle));
}

void ob_event_note_foreign_record(CUevent handle, bool for_good)
{
    ob_event_expect_foreign_record(handle);
    ob_event *event = ob_record_find(OB_HANDLE_CUevent, handle);
    if (event != NULL) {
        event->unticketed = true;
        event->recorded_elsewhere |= for_good;
    }
}
