/* Events, and streams that wait for them. */
#include "base/clock.h"
#include "ipc.h"

struct CUevent_st {
    td_object object;
    CUcontext context;
    unsigned flags;
    uint64_t record_id;
    td_point point;
    int64_t time;
    uint64_t capture_id; /* set if its latest record was captured */
    td_nodes captured_nodes;
    td_shared_event *shared; /* of an interprocess event */
};

static void release(void *object)
{
    td_nodes_clear(&((CUevent)object)->captured_nodes);
    td_shared_event_release(((CUevent)object)->shared);
    free(object);
}

static const td_kind event_kind = {release};

static CUresult check(CUevent event)
{
    TD_REQUIRE(td_object_is(event, &event_kind), CUDA_ERROR_INVALID_HANDLE);
    return event->context->device->fault;
}

static CUresult check_readable(CUevent event)
{
    TD_TRY(check(event));
    return event->capture_id != 0 ? td_capture_refuse_event(event->capture_id) : CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags)
{
    TD_ENTER_CONTEXT(context);
    TD_VALID(event != NULL && flags < 2 * CU_EVENT_INTERPROCESS);
    TD_VALID((flags & CU_EVENT_INTERPROCESS) == 0 || (flags & CU_EVENT_DISABLE_TIMING) != 0);
    *event = td_object_create(&event_kind, sizeof **event, context);
    (*event)->context = context;
    (*event)->flags = flags;
    (*event)->shared = flags & CU_EVENT_INTERPROCESS ? td_shared_event_create() : NULL;
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy_v2(CUevent event)
{
    TD_ENTER();
    TD_TRY(check(event));
    td_object_destroy(event);
    return CUDA_SUCCESS;
}

static CUresult run_record(const td_work *work, CUstream stream)
{
    (void)stream;
    TD_LOCKED();
    CUevent event = work->record.event;
    if (td_object_is(event, &event_kind) && event->record_id == work->record.id)
        event->time = ob_now();
    return CUDA_SUCCESS;
}

CUresult cuEventRecordWithFlags(CUevent event, CUstream handle, unsigned flags)
{
    TD_ENTER_STREAM(stream, handle);
    TD_TRY(check(event));
    TD_VALID(flags <= CU_EVENT_RECORD_EXTERNAL);
    TD_REQUIRE(event->context == stream->context, CUDA_ERROR_INVALID_HANDLE);
    if (flags == CU_EVENT_RECORD_EXTERNAL)
        return stream->capture != NULL ? CUDA_ERROR_NOT_SUPPORTED : CUDA_ERROR_ILLEGAL_STATE;
    if (stream->capture != NULL)
        return td_capture_mark(stream, &event->capture_id, &event->captured_nodes);
    if (event->shared != NULL)
        return td_shared_event_record(event->shared, stream);
    td_work *work = td_work_create(CU_GRAPH_NODE_TYPE_EVENT_RECORD, run_record, 0);
    uint64_t id = td_next_id();
    work->record.event = event;
    work->record.id = id;
    TD_TRY(td_stream_submit(stream, work));
    TD_TRY(check(event)); /* a full queue gives up the lock */
    event->record_id = id;
    event->point = td_stream_end(stream);
    event->capture_id = 0;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream handle)
{
    return cuEventRecordWithFlags(event, handle, CU_EVENT_RECORD_DEFAULT);
}

CUresult cuEventQuery(CUevent event)
{
    TD_ENTER();
    TD_TRY(check_readable(event));
    TD_TRY(td_capture_refuse_unsafe());
    bool done = event->shared != NULL ? td_shared_event_is_done(event->shared) : td_point_reached(event->point);
    return done ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event)
{
    TD_ENTER();
    TD_TRY(check_readable(event));
    TD_TRY(td_capture_refuse_unsafe());
    const td_device *device = event->context->device;
    if (event->shared != NULL)
        td_shared_event_wait(event->shared, NULL);
    else
        td_point_wait(event->point);
    return device->fault;
}

CUresult cuEventElapsedTime_v2(float *milliseconds, CUevent start, CUevent end)
{
    TD_ENTER();
    TD_VALID(milliseconds != NULL);
    TD_TRY(check_readable(start));
    TD_TRY(check_readable(end));
    TD_REQUIRE(start->record_id != 0 && end->record_id != 0 && start->context == end->context &&
                   ((start->flags | end->flags) & CU_EVENT_DISABLE_TIMING) == 0,
               CUDA_ERROR_INVALID_HANDLE);
    TD_REQUIRE(td_point_reached(start->point) && td_point_reached(end->point), CUDA_ERROR_NOT_READY);
    *milliseconds = (float)((double)(end->time - start->time) / OB_MILLISECOND);
    return CUDA_SUCCESS;
}

#undef cuEventElapsedTime
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end)
{
    return cuEventElapsedTime_v2(milliseconds, start, end);
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned flags)
{
    TD_ENTER_STREAM(stream, handle);
    TD_TRY(check(event));
    TD_VALID(flags <= CU_EVENT_WAIT_EXTERNAL);
    if (flags == CU_EVENT_WAIT_EXTERNAL)
        return stream->capture != NULL ? CUDA_ERROR_NOT_SUPPORTED : CUDA_ERROR_ILLEGAL_STATE;
    if (event->shared != NULL && event->capture_id == 0)
        return td_shared_event_wait(event->shared, stream);
    if (event->capture_id == 0 && event->record_id == 0)
        return CUDA_SUCCESS;
    if (event->capture_id != 0 || stream->capture != NULL)
        return td_capture_join(stream, event->capture_id, &event->captured_nodes);
    return td_stream_submit_after(stream, td_work_create(CU_GRAPH_NODE_TYPE_WAIT_EVENT, NULL, 0), event->point);
}

CUresult cuIpcGetEventHandle(CUipcEventHandle *handle, CUevent event)
{
    TD_ENTER();
    TD_TRY(check(event));
    TD_VALID(handle != NULL);
    TD_REQUIRE(event->shared != NULL, CUDA_ERROR_INVALID_HANDLE);
    td_shared_event_export(event->shared, handle);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenEventHandle(CUevent *event, CUipcEventHandle handle)
{
    TD_TRY(cuEventCreate(event, CU_EVENT_DISABLE_TIMING));
    TD_LOCKED();
    CUresult result = td_shared_event_import(&handle, &(*event)->shared);
    if (result != CUDA_SUCCESS)
        td_object_destroy(*event);
    return result;
}
