#include "client/cupti/buffers.h"

#include <pthread.h>

#include "client/cupti/cupti.h"

/* Zeroes after a record of the GPU's work, for a profiler that was built with a later version of its struct. */
enum { SPARE_BYTES = 64 };

/* Held while the profiler's functions run. Calls that those make are not traced, and so do not come back here. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static CUpti_BuffersCallbackRequestFunc request;
static CUpti_BuffersCallbackCompleteFunc complete;
static struct {
    uint8_t *bytes;
    size_t size, used, most_records, records;
} buffer;
static _Atomic size_t dropped;

static void after_fork_in_child(void)
{
    pthread_mutex_init(&lock, NULL);
}

__attribute__((constructor)) static void set_up(void)
{
    pthread_atfork(NULL, NULL, after_fork_in_child);
}

static size_t size_of(CUpti_ActivityKind kind)
{
    switch (kind) {
    case CUPTI_ACTIVITY_KIND_DRIVER:
    case CUPTI_ACTIVITY_KIND_RUNTIME:
        return sizeof(CUpti_ActivityAPI);
    case CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION:
        return sizeof(CUpti_ActivityExternalCorrelation);
    case CUPTI_ACTIVITY_KIND_KERNEL:
    case CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL:
        return sizeof(CUpti_ActivityKernel10) + SPARE_BYTES;
    case CUPTI_ACTIVITY_KIND_MEMCPY:
        return sizeof(CUpti_ActivityMemcpy6) + SPARE_BYTES;
    case CUPTI_ACTIVITY_KIND_MEMSET:
        return sizeof(CUpti_ActivityMemset4) + SPARE_BYTES;
    default:
        return 0;
    }
}

static void give_back(void)
{
    if (buffer.bytes != NULL)
        complete(NULL, 0, buffer.bytes, buffer.size, buffer.used);
    memset(&buffer, 0, sizeof buffer);
}

static bool has_room(size_t size, size_t count)
{
    return buffer.bytes != NULL && buffer.used + size <= buffer.size &&
           (buffer.most_records == 0 || buffer.records + count <= buffer.most_records);
}

void ob_cupti_buffers_add(const ob_cupti_record *records, size_t count)
{
    size_t size = 0;
    for (size_t i = 0; i < count; i++)
        size += size_of(records[i].kind);
    pthread_mutex_lock(&lock);
    if (!has_room(size, count) && request != NULL) {
        give_back();
        request(&buffer.bytes, &buffer.size, &buffer.most_records);
    }
    if (has_room(size, count)) {
        memset(buffer.bytes + buffer.used, 0, size);
        for (const ob_cupti_record *each = records; each < records + count; each++) {
            memcpy(buffer.bytes + buffer.used, each, ob_min(size_of(each->kind), sizeof *each));
            buffer.used += size_of(each->kind);
        }
        buffer.records += count;
    } else {
        dropped += count;
    }
    pthread_mutex_unlock(&lock);
}

void ob_cupti_buffers_give_back(void)
{
    pthread_mutex_lock(&lock);
    give_back();
    pthread_mutex_unlock(&lock);
}

void ob_cupti_note_dropped(size_t records)
{
    dropped += records;
}

CUptiResult ob_cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc new_request,
                                              CUpti_BuffersCallbackCompleteFunc new_complete)
{
    if (new_request == NULL || new_complete == NULL)
        return CUPTI_ERROR_INVALID_PARAMETER;
    pthread_mutex_lock(&lock);
    if (new_complete != complete) /* PyTorch and JAX may take turns in one process */
        give_back();
    request = new_request;
    complete = new_complete;
    pthread_mutex_unlock(&lock);
    return CUPTI_SUCCESS;
}

CUptiResult ob_cuptiActivityGetNextRecord(uint8_t *bytes, size_t size, CUpti_Activity **record)
{
    if (bytes == NULL || record == NULL)
        return CUPTI_ERROR_INVALID_PARAMETER;
    size_t next = *record != NULL ? (size_t)((uint8_t *)*record - bytes) + size_of((*record)->kind) : 0;
    if (next >= size)
        return CUPTI_ERROR_MAX_LIMIT_REACHED;
    *record = (CUpti_Activity *)(bytes + next);
    return size_of((*record)->kind) > 0 ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_KIND;
}

CUptiResult ob_cuptiActivityGetNumDroppedRecords(CUcontext context, uint32_t stream, size_t *count)
{
    (void)context, (void)stream;
    if (count == NULL)
        return CUPTI_ERROR_INVALID_PARAMETER;
    *count = atomic_exchange(&dropped, 0);
    return CUPTI_SUCCESS;
}

/* Each tunes how NVIDIA's library gathers records, and none changes what they say. */
CUptiResult ob_cuptiActivitySetAttribute(CUpti_ActivityAttribute attribute, size_t *size, void *value)
{
    if (size == NULL || value == NULL)
        return CUPTI_ERROR_INVALID_PARAMETER;
    return attribute <= CUPTI_ACTIVITY_ATTR_DEVICE_BUFFER_SIZE_DEVICE_GRAPHS
               ? CUPTI_SUCCESS
               : ob_cupti_refuse("cuptiActivitySetAttribute with an attribute that is newer than CUDA 13.0");
}
