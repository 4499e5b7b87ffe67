#include "recorder.h"

#include <inttypes.h>

#include "base/clock.h"
#include "base/compiler.h"

enum { BUFFER_SIZE = 8192 };

static const CUpti_ActivityKind kinds[] = {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMCPY,
                                           CUPTI_ACTIVITY_KIND_MEMSET, CUPTI_ACTIVITY_KIND_DRIVER,
                                           CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION};

static uint64_t read_ticks(void)
{
    return (uint64_t)ob_now() * TICKS_A_NANOSECOND;
}

void mark(const char *name)
{
    printf("{\"kind\":\"mark\",\"name\":\"%s\",\"start\":%" PRIu64 "}\n", name, read_ticks() / TICKS_A_NANOSECOND);
    fflush(stdout);
}

#define PRINT(kind, record, format, ...)                                                                               \
    printf("{\"kind\":\"" kind "\",\"start\":%" PRIu64 ",\"end\":%" PRIu64 ",\"correlation\":%u," format "}\n",        \
           (record)->start / TICKS_A_NANOSECOND, (record)->end / TICKS_A_NANOSECOND, (record)->correlationId,          \
           __VA_ARGS__)
#define PRINT_WORK(kind, record, format, ...)                                                                          \
    PRINT(kind, record, "\"device\":%u,\"context\":%u,\"stream\":%u," format, (record)->deviceId, (record)->contextId, \
          (record)->streamId, __VA_ARGS__)

/* With the structs of CUDA 12, which PyTorch and JAX use. */
static void print_record(const CUpti_Activity *record)
{
    const CUpti_ActivityKernel9 *kernel = (const void *)record;
    const CUpti_ActivityMemcpy5 *copy = (const void *)record;
    const CUpti_ActivityMemset4 *set = (const void *)record;
    const CUpti_ActivityAPI *call = (const void *)record;
    const CUpti_ActivityExternalCorrelation *external = (const void *)record;
    if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)
        PRINT_WORK("kernel", kernel, "\"name\":\"%s\",\"grid\":[%d,%d,%d],\"block\":[%d,%d,%d],\"shared\":%d",
                   kernel->name, kernel->gridX, kernel->gridY, kernel->gridZ, kernel->blockX, kernel->blockY,
                   kernel->blockZ, kernel->dynamicSharedMemory);
    else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY)
        PRINT_WORK("copy", copy, "\"bytes\":%" PRIu64 ",\"ends\":[%u,%u,%u],\"async\":%u", copy->bytes, copy->copyKind,
                   copy->srcKind, copy->dstKind, copy->flags & CUPTI_ACTIVITY_FLAG_MEMCPY_ASYNC);
    else if (record->kind == CUPTI_ACTIVITY_KIND_MEMSET)
        PRINT_WORK("memset", set, "\"bytes\":%" PRIu64 ",\"value\":%u", set->bytes, set->value);
    else if (record->kind == CUPTI_ACTIVITY_KIND_DRIVER)
        PRINT("call", call, "\"id\":%u,\"thread\":%u,\"result\":%u", call->cbid, call->threadId, call->returnValue);
    else if (record->kind == CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION)
        printf("{\"kind\":\"operator\",\"number\":%" PRIu64 ",\"correlation\":%u}\n", external->externalId,
               external->correlationId);
}

static void lend(uint8_t **buffer, size_t *size, size_t *most_records)
{
    *buffer = malloc(*size = BUFFER_SIZE);
    *most_records = 0;
}

static void take_back(CUcontext context, uint32_t stream, uint8_t *buffer, size_t size, size_t used)
{
    (void)size;
    for (CUpti_Activity *record = NULL; cuptiActivityGetNextRecord(buffer, used, &record) == CUPTI_SUCCESS;)
        print_record(record);
    size_t dropped = 0;
    MUST(cuptiActivityGetNumDroppedRecords(context, stream, &dropped));
    if (dropped > 0)
        printf("{\"kind\":\"dropped\",\"count\":%zu}\n", dropped);
    free(buffer);
}

void start_recording(void)
{
    MUST(cuptiActivityRegisterTimestampCallback(read_ticks));
    MUST(cuptiActivityRegisterCallbacks(lend, take_back));
    for (size_t i = 0; i < OB_COUNT(kinds); i++)
        MUST(cuptiActivityEnable(kinds[i]));
}

void stop_recording(void)
{
    for (size_t i = 0; i < OB_COUNT(kinds); i++)
        MUST(cuptiActivityDisable(kinds[i]));
    MUST(cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED));
    fflush(stdout);
}

void begin_operator(uint64_t number)
{
    MUST(cuptiActivityPushExternalCorrelationId(CUPTI_EXTERNAL_CORRELATION_KIND_CUSTOM0, number));
}

void end_operator(void)
{
    MUST(cuptiActivityPopExternalCorrelationId(CUPTI_EXTERNAL_CORRELATION_KIND_CUSTOM0, NULL));
}
