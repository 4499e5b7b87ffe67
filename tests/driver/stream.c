/* Streams: their handles, queries and waits. */
#include "stream.h"

/* So many wait their turn, so that a stale handle stays invalid for a long time. */
enum { RESTING_STREAMS = 256 };

static STAILQ_HEAD(, CUstream_st) retired = STAILQ_HEAD_INITIALIZER(retired);
static size_t retired_count;

void td_stream_retire(CUstream stream)
{
    if (stream->has_thread) {
        pthread_cond_signal(&stream->more_work);
        return;
    }
    LIST_REMOVE(stream, in_context);
    STAILQ_INSERT_TAIL(&retired, stream, among_retired);
    retired_count++;
}

static CUstream blank_stream(void)
{
    if (retired_count <= RESTING_STREAMS)
        return td_allocate(sizeof(struct CUstream_st));
    CUstream stream = STAILQ_FIRST(&retired);
    STAILQ_REMOVE_HEAD(&retired, among_retired);
    retired_count--;
    *stream = (struct CUstream_st){.submitted = stream->submitted, .finished = stream->finished};
    return stream;
}

static void release(void *object)
{
    CUstream stream = object;
    td_capture_leave(stream);
    stream->destroyed = true;
    td_stream_retire(stream);
}

static const td_kind stream_kind = {release};

static int allowed_priority(int priority)
{
    return priority > 0 ? 0 : priority < TD_GREATEST_PRIORITY ? TD_GREATEST_PRIORITY : priority;
}

CUstream td_stream_create(CUcontext context, unsigned flags, int priority)
{
    CUstream stream = td_object_adopt(blank_stream(), &stream_kind, context);
    stream->context = context;
    stream->id = td_next_id();
    stream->flags = flags;
    stream->priority = allowed_priority(priority);
    pthread_cond_init(&stream->more_work, NULL);
    LIST_INSERT_HEAD(&context->streams, stream, in_context);
    return stream;
}

static CUstream own_stream(CUcontext context)
{
    static _Thread_local uint64_t thread_id; /* unlike a pthread_t, never reused */
    if (thread_id == 0)
        thread_id = td_next_id();
    CUstream stream;
    LIST_FOREACH (stream, &context->streams, in_context)
        if (stream->per_thread_owner == thread_id && !stream->destroyed)
            return stream;
    stream = td_stream_create(context, CU_STREAM_DEFAULT, 0);
    stream->per_thread_owner = thread_id;
    return stream;
}

CUresult td_stream_resolve(CUstream handle, CUstream *stream)
{
    if (handle == NULL)
        handle = td_per_thread_default ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
    if (handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD) {
        CUcontext context = NULL;
        TD_TRY(td_context_resolve(&context));
        handle = handle == CU_STREAM_LEGACY ? context->legacy_stream : own_stream(context);
    }
    TD_REQUIRE(td_object_is(handle, &stream_kind), CUDA_ERROR_INVALID_HANDLE);
    *stream = handle;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority)
{
    TD_ENTER_CONTEXT(context);
    TD_VALID(stream != NULL && flags <= CU_STREAM_NON_BLOCKING);
    *stream = td_stream_create(context, flags, priority);
    (*stream)->green = td_context_green(NULL);
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags)
{
    return cuStreamCreateWithPriority(stream, flags, 0);
}

CUresult cuStreamDestroy_v2(CUstream handle)
{
    TD_ENTER_STREAM(stream, handle);
    TD_REQUIRE(stream == handle, CUDA_ERROR_INVALID_HANDLE);
    td_object_destroy(stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamGetFlags(CUstream handle, unsigned *flags)
{
    TD_ENTER_STREAM(stream, handle);
    TD_VALID(flags != NULL);
    *flags = stream->flags;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetPriority(CUstream handle, int *priority)
{
    TD_ENTER_STREAM(stream, handle);
    TD_VALID(priority != NULL);
    *priority = stream->priority;
    return CUDA_SUCCESS;
}

CUresult cuStreamSetAttribute(CUstream handle, CUstreamAttrID attribute, const CUstreamAttrValue *value)
{
    TD_ENTER_STREAM(stream, handle);
    TD_VALID(value != NULL);
    if (attribute == CU_STREAM_ATTRIBUTE_SYNCHRONIZATION_POLICY) {
        stream->policy = value->syncPolicy;
        return CUDA_SUCCESS;
    }
    TD_REQUIRE(attribute == CU_STREAM_ATTRIBUTE_PRIORITY, CUDA_ERROR_NOT_SUPPORTED);
    stream->priority = allowed_priority(value->priority);
    return CUDA_SUCCESS;
}

CUresult cuStreamGetAttribute(CUstream handle, CUstreamAttrID attribute, CUstreamAttrValue *value)
{
    TD_ENTER_STREAM(stream, handle);
    TD_VALID(value != NULL);
    TD_REQUIRE(attribute == CU_STREAM_ATTRIBUTE_SYNCHRONIZATION_POLICY, CUDA_ERROR_NOT_SUPPORTED);
    value->syncPolicy = stream->policy;
    return CUDA_SUCCESS;
}

CUresult cuStreamCopyAttributes(CUstream handle, CUstream source_handle)
{
    TD_ENTER_STREAM(stream, handle);
    CUstream source = NULL;
    TD_TRY(td_stream_resolve(source_handle, &source));
    stream->priority = source->priority;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetId(CUstream handle, unsigned long long *id)
{
    TD_ENTER_STREAM(stream, handle);
    TD_VALID(id != NULL);
    *id = stream->id;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetDevice(CUstream handle, CUdevice *ordinal)
{
    TD_ENTER_STREAM(stream, handle);
    TD_VALID(ordinal != NULL);
    *ordinal = stream->context->device->ordinal;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx_v2(CUstream handle, CUcontext *context, CUgreenCtx *green)
{
    TD_ENTER_STREAM(stream, handle);
    TD_VALID(context != NULL || green != NULL);
    if (context != NULL)
        *context = stream->context;
    if (green != NULL)
        *green = (CUgreenCtx)(stream == handle ? stream->green : td_context_green(NULL));
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext *context)
{
    return cuStreamGetCtx_v2(handle, context, NULL);
}

CUresult cuStreamQuery(CUstream handle)
{
    TD_ENTER_STREAM(stream, handle);
    TD_TRY(td_capture_refuse(stream));
    bool legacy = stream == stream->context->legacy_stream;
    CUstream other;
    LIST_FOREACH (other, &stream->context->busy_streams, among_busy)
        if (other == stream || (legacy && td_streams_ordered(stream, other)))
            TD_REQUIRE(td_point_reached(td_stream_end(other)), CUDA_ERROR_NOT_READY);
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream handle)
{
    TD_ENTER_STREAM(stream, handle);
    TD_TRY(td_capture_refuse(stream));
    return td_stream_drain(stream);
}
