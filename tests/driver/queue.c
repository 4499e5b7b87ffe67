/* Runs each stream's work in order on a thread of its own, and waits for it. */
#include "base/thread.h"
#include "core_dump.h"
#include "stream.h"

enum { QUEUE_DEPTH = 1024 }; /* as on a GPU, a full queue blocks its caller */

typedef struct td_step {
    struct td_step *next;
    td_work *work;
    size_t wait_count;
    td_point waits[];
} td_step;

static pthread_cond_t progress = PTHREAD_COND_INITIALIZER;

td_work *td_work_create(CUgraphNodeType type, CUresult (*run)(const td_work *, CUstream), size_t payload_size)
{
    td_work *work = td_allocate(sizeof *work + payload_size);
    work->type = type;
    work->run = run;
    work->payload_size = payload_size;
    return work;
}

td_work *td_work_clone(const td_work *work)
{
    size_t size = sizeof *work + work->payload_size;
    return memcpy(td_allocate(size), work, size);
}

td_point td_stream_end(CUstream stream)
{
    return (td_point){stream, stream->submitted};
}

bool td_point_reached(td_point point)
{
    return point.stream == NULL || point.stream->finished >= point.count;
}

void td_point_wait(td_point point)
{
    while (!td_point_reached(point))
        td_sleep(&progress);
}

bool td_streams_ordered(CUstream a, CUstream b)
{
    CUstream legacy = a->context->legacy_stream;
    return (a == legacy) != (b == legacy) && ((a->flags | b->flags) & CU_STREAM_NON_BLOCKING) == 0;
}

static void run_step(CUstream stream, const td_step *step)
{
    td_device *device = stream->context->device;
    for (size_t i = 0; i < step->wait_count; i++)
        td_point_wait(step->waits[i]);
    if (step->work->run == NULL || (device->fault != CUDA_SUCCESS && !step->work->runs_after_fault))
        return;
    td_unlock();
    CUresult result = step->work->run(step->work, stream);
    td_lock();
    if (device->fault == CUDA_SUCCESS && result != CUDA_SUCCESS) {
        td_core_dump_write(stream->context->flags);
        if (!td_core_dump_hides_fault(stream->context->flags))
            device->fault = result;
    }
}

static void *serve(void *argument)
{
    CUstream stream = argument;
    TD_LOCKED();
    while (stream->first != NULL || !stream->destroyed) {
        td_step *step = stream->first;
        if (step == NULL) {
            td_sleep(&stream->more_work);
            continue;
        }
        run_step(stream, step);
        if ((stream->first = step->next) == NULL)
            LIST_REMOVE(stream, among_busy);
        stream->finished++;
        free(step->work);
        free(step);
        pthread_cond_broadcast(&progress);
    }
    stream->has_thread = false;
    td_stream_retire(stream);
    return NULL;
}

/* An empty step that waits for the busy streams which `stream` follows; for every busy one if `stream` is null. */
static td_step *step_behind(CUcontext context, CUstream stream)
{
    size_t room = 2;
    CUstream other;
    LIST_FOREACH (other, &context->busy_streams, among_busy)
        room++;
    td_step *step = td_allocate(sizeof *step + room * sizeof(td_point));
    LIST_FOREACH (other, &context->busy_streams, among_busy)
        if (stream == NULL || td_streams_ordered(stream, other))
            step->waits[step->wait_count++] = td_stream_end(other);
    return step;
}

CUresult td_stream_submit_after(CUstream stream, td_work *work, td_point after)
{
    if (stream->capture != NULL)
        return td_capture_add(stream, work);
    while (stream->submitted - stream->finished >= QUEUE_DEPTH)
        td_sleep(&progress);
    CUresult result = stream->destroyed ? CUDA_ERROR_INVALID_HANDLE : td_capture_refuse(stream);
    if (result == CUDA_SUCCESS && !stream->has_thread) {
        stream->has_thread = ob_thread_start("test-stream", serve, stream);
        result = stream->has_thread ? CUDA_SUCCESS : CUDA_ERROR_OPERATING_SYSTEM;
    }
    if (result != CUDA_SUCCESS) {
        free(work);
        return result;
    }
    td_step *step = step_behind(stream->context, stream);
    step->waits[step->wait_count++] = after;
    if (stream->context->barrier != NULL)
        step->waits[step->wait_count++] = td_stream_end(stream->context->barrier);
    step->work = work;
    if (stream->first == NULL)
        LIST_INSERT_HEAD(&stream->context->busy_streams, stream, among_busy);
    *(stream->first != NULL ? &stream->last->next : &stream->first) = step;
    stream->last = step;
    stream->submitted++;
    pthread_cond_signal(&stream->more_work);
    return CUDA_SUCCESS;
}

CUresult td_stream_submit(CUstream stream, td_work *work)
{
    return td_stream_submit_after(stream, work, (td_point){0});
}

static CUresult finish(CUcontext context, td_step *step)
{
    for (size_t i = 0; i < step->wait_count; i++)
        td_point_wait(step->waits[i]);
    free(step);
    return context->device->fault;
}

CUresult td_stream_drain(CUstream stream)
{
    if (stream != stream->context->legacy_stream) {
        td_point_wait(td_stream_end(stream));
        return stream->context->device->fault;
    }
    td_step *step = step_behind(stream->context, stream);
    step->waits[step->wait_count++] = td_stream_end(stream);
    return finish(stream->context, step);
}

CUresult td_context_drain(CUcontext context)
{
    return finish(context, step_behind(context, NULL));
}
