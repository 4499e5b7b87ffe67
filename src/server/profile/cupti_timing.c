#include "server/profile/cupti_timing.h"

#include <cupti_activity.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/compiler.h"
#include "base/log.h"
#include "server/core/driver.h"
#include "server/core/worker_config.h"
#include "server/profile/profile.h"
#include "server/profile/records.h"
#include "server/progress/park.h"

enum { BUFFER_SIZE = 256 << 10, CALLS_REMEMBERED = 1 << 20 };

#define CUPTI_FUNCTIONS(EACH)                                                                                          \
    EACH(cuptiSubscribe)                                                                                               \
    EACH(cuptiUnsubscribe)                                                                                             \
    EACH(cuptiGetStreamId)                                                                                             \
    EACH(cuptiEnableDomain)                                                                                            \
    EACH(cuptiGetResultString)                                                                                         \
    EACH(cuptiActivityRegisterCallbacks)                                                                               \
    EACH(cuptiActivityRegisterTimestampCallback)                                                                       \
    EACH(cuptiActivityEnable)                                                                                          \
    EACH(cuptiActivityDisable)                                                                                         \
    EACH(cuptiActivityFlushAll)                                                                                        \
    EACH(cuptiActivityGetNextRecord)                                                                                   \
    EACH(cuptiActivityGetNumDroppedRecords)

static struct {
#define DECLARE(name) __typeof__(name) *name; // NOLINT(bugprone-macro-parentheses)
    CUPTI_FUNCTIONS(DECLARE)
#undef DECLARE
} cupti;

/* The newer one fails on an older driver. */
static const char *const usual_places[] = {
    "libcupti.so.13",
    "libcupti.so.12",
    "/usr/local/cuda/lib64/libcupti.so.13",
    "/usr/local/cuda/lib64/libcupti.so.12",
    "/usr/local/cuda/extras/CUPTI/lib64/libcupti.so.13",
    "/usr/local/cuda/extras/CUPTI/lib64/libcupti.so.12",
};

static const CUpti_ActivityKind kinds[] = {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMCPY,
                                           CUPTI_ACTIVITY_KIND_MEMCPY2, CUPTI_ACTIVITY_KIND_MEMSET};

static CUpti_SubscriberHandle subscriber;
static _Atomic size_t buffers_out;

/* Held through each use of CUPTI, so that no flush returns while another is still reading a buffer. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* For the latest driver calls: CUPTI's number in the upper half, and the client's in the lower. */
static _Atomic uint64_t *calls;

static void note_call(void *unused, CUpti_CallbackDomain domain, CUpti_CallbackId function, const void *details)
{
    (void)unused, (void)function;
    const CUpti_CallbackData *call = details;
    uint32_t correlation = domain == CUPTI_CB_DOMAIN_DRIVER_API ? ob_profile_correlation() : 0;
    if (correlation == 0)
        return;
    if (call->callbackSite == CUPTI_API_ENTER)
        calls[call->correlationId % CALLS_REMEMBERED] = (uint64_t)call->correlationId << 32 | correlation;
    else
        ob_profile_expect_records();
}

static uint32_t clients_correlation(uint32_t own)
{
    uint64_t call = calls[own % CALLS_REMEMBERED];
    return call >> 32 == own ? (uint32_t)call : 0;
}

/* Every kind of record has these members, each in a place of its own. Later versions only add to the end. */
#define COMMON_MEMBERS(from)                                                                                           \
    .start = (int64_t)(from)->start, .end = (int64_t)(from)->end,                                                      \
    .correlation = clients_correlation((from)->correlationId), .device = (int32_t)(from)->deviceId,                    \
    .context = (from)->contextId, .stream = (from)->streamId, .graph_node = (uint32_t)(from)->graphNodeId

static ob_work_record read_kernel(const CUpti_ActivityKernel9 *kernel)
{
    return (ob_work_record){COMMON_MEMBERS(kernel),
                            .kind = OB_WORK_KERNEL,
                            .name = ob_work_records_name(kernel->name),
                            .grid = {kernel->gridX, kernel->gridY, kernel->gridZ},
                            .block = {kernel->blockX, kernel->blockY, kernel->blockZ},
                            .static_shared = kernel->staticSharedMemory,
                            .dynamic_shared = kernel->dynamicSharedMemory,
                            .local_bytes = kernel->localMemoryPerThread,
                            .registers = kernel->registersPerThread};
}

static ob_work_record read_copy(const CUpti_ActivityMemcpy5 *copy)
{
    static const uint8_t ends[][2] = {
        [CUPTI_ACTIVITY_MEMCPY_KIND_HTOD] = {OB_WORK_HOST, OB_WORK_DEVICE},
        [CUPTI_ACTIVITY_MEMCPY_KIND_DTOH] = {OB_WORK_DEVICE, OB_WORK_HOST},
        [CUPTI_ACTIVITY_MEMCPY_KIND_HTOA] = {OB_WORK_HOST, OB_WORK_ARRAY},
        [CUPTI_ACTIVITY_MEMCPY_KIND_ATOH] = {OB_WORK_ARRAY, OB_WORK_HOST},
        [CUPTI_ACTIVITY_MEMCPY_KIND_ATOA] = {OB_WORK_ARRAY, OB_WORK_ARRAY},
        [CUPTI_ACTIVITY_MEMCPY_KIND_ATOD] = {OB_WORK_ARRAY, OB_WORK_DEVICE},
        [CUPTI_ACTIVITY_MEMCPY_KIND_DTOA] = {OB_WORK_DEVICE, OB_WORK_ARRAY},
        [CUPTI_ACTIVITY_MEMCPY_KIND_DTOD] = {OB_WORK_DEVICE, OB_WORK_DEVICE},
        [CUPTI_ACTIVITY_MEMCPY_KIND_HTOH] = {OB_WORK_HOST, OB_WORK_HOST},
        [CUPTI_ACTIVITY_MEMCPY_KIND_PTOP] = {OB_WORK_DEVICE, OB_WORK_PEER},
    };
    const uint8_t *end = ends[copy->copyKind < OB_COUNT(ends) ? copy->copyKind : CUPTI_ACTIVITY_MEMCPY_KIND_DTOD];
    return (ob_work_record){COMMON_MEMBERS(copy), .kind = OB_WORK_COPY, .bytes = copy->bytes, .from = end[0],
                            .to = end[1]};
}

static ob_work_record read_peer_copy(const CUpti_ActivityMemcpyPtoP4 *copy)
{
    return (ob_work_record){COMMON_MEMBERS(copy), .kind = OB_WORK_COPY, .bytes = copy->bytes, .to = OB_WORK_PEER};
}

static ob_work_record read_memset(const CUpti_ActivityMemset4 *set)
{
    return (ob_work_record){COMMON_MEMBERS(set), .kind = OB_WORK_MEMSET, .bytes = set->bytes, .value = set->value,
                            .to = set->memoryKind == CUPTI_ACTIVITY_MEMORY_KIND_PINNED ? OB_WORK_HOST : OB_WORK_DEVICE};
}

static ob_work_record read_activity(const CUpti_Activity *activity)
{
    switch (activity->kind) {
    case CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL:
        return read_kernel((const void *)activity);
    case CUPTI_ACTIVITY_KIND_MEMCPY:
        return read_copy((const void *)activity);
    case CUPTI_ACTIVITY_KIND_MEMCPY2:
        return read_peer_copy((const void *)activity);
    case CUPTI_ACTIVITY_KIND_MEMSET:
        return read_memset((const void *)activity);
    default:
        return (ob_work_record){0};
    }
}

static void lend_buffer(uint8_t **buffer, size_t *size, size_t *most_records)
{
    *buffer = malloc(BUFFER_SIZE);
    *size = *buffer != NULL ? BUFFER_SIZE : 0;
    *most_records = 0;
    buffers_out += *buffer != NULL;
}

static void take_buffer(CUcontext context, uint32_t stream, uint8_t *buffer, size_t size, size_t used)
{
    (void)size;
    for (CUpti_Activity *each = NULL; cupti.cuptiActivityGetNextRecord(buffer, used, &each) == CUPTI_SUCCESS;) {
        ob_work_record record = read_activity(each);
        if (record.correlation != 0 && record.start != 0 && record.end >= record.start) /* else it has not finished */
            ob_work_records_add(&record);
    }
    size_t dropped = 0;
    cupti.cuptiActivityGetNumDroppedRecords(context, stream, &dropped);
    ob_work_records_note_lost(dropped);
    buffers_out -= buffer != NULL;
    free(buffer);
}

static uint64_t read_clock(void)
{
    return (uint64_t)ob_now();
}

static CUptiResult switch_kinds(bool is_on)
{
    CUptiResult result = cupti.cuptiEnableDomain(is_on, subscriber, CUPTI_CB_DOMAIN_DRIVER_API);
    for (size_t i = 0; result == CUPTI_SUCCESS && i < OB_COUNT(kinds); i++)
        result = is_on ? cupti.cuptiActivityEnable(kinds[i]) : cupti.cuptiActivityDisable(kinds[i]);
    return result;
}

/* Returns null, or what went wrong. The library stays loaded either way, since it may have started threads. */
static const char *attach(void *library)
{
#define FIND(name)                                                                                                     \
    if ((cupti.name = dlsym(library, #name)) == NULL)                                                                  \
        return "it lacks " #name;
    CUPTI_FUNCTIONS(FIND)
#undef FIND
    CUptiResult result = cupti.cuptiSubscribe(&subscriber, note_call, NULL);
    if (result == CUPTI_SUCCESS) {
        /* Driver 580 refuses to checkpoint such a process. */
        ob_park_forbid("CUPTI has timed its kernels; serve with --cupti none to park such sessions");
        if ((result = cupti.cuptiActivityRegisterTimestampCallback(read_clock)) == CUPTI_SUCCESS &&
            (result = cupti.cuptiActivityRegisterCallbacks(lend_buffer, take_buffer)) == CUPTI_SUCCESS &&
            (result = switch_kinds(true)) == CUPTI_SUCCESS)
            return NULL;
        switch_kinds(false);
        cupti.cuptiUnsubscribe(subscriber);
    }
    const char *name = "an unknown error";
    cupti.cuptiGetResultString(result, &name);
    return name;
}

static bool try_file(const char *path, bool is_expected)
{
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    const char *failure = library != NULL ? attach(library) : dlerror();
    if (failure != NULL && (library != NULL || is_expected))
        ob_log("cannot time kernels with %.300s (%s); name another with --cupti, or none", path, failure);
    return failure == NULL;
}

bool ob_cupti_timing_seems_possible(void)
{
    const ob_worker_config *config = ob_worker_config_get();
    bool is_there = config->cupti[0] != '\0';
    for (size_t i = 0; !is_there && i < OB_COUNT(usual_places); i++)
        is_there = usual_places[i][0] == '/' && access(usual_places[i], R_OK) == 0;
    return is_there && !config->shuns_cupti;
}

bool ob_cupti_timing_attach(void)
{
    const ob_worker_config *config = ob_worker_config_get();
    if (config->shuns_cupti || (calls == NULL && (calls = calloc(CALLS_REMEMBERED, sizeof *calls)) == NULL))
        return false;
    if (config->cupti[0] != '\0')
        return try_file(config->cupti, true);
    for (size_t i = 0; i < OB_COUNT(usual_places); i++)
        if (try_file(usual_places[i], false))
            return true;
    return false;
}

bool ob_cupti_timing_switch(bool is_on)
{
    pthread_mutex_lock(&lock);
    bool is_done = switch_kinds(is_on) == CUPTI_SUCCESS;
    pthread_mutex_unlock(&lock);
    return is_done;
}

bool ob_cupti_timing_collect(bool is_forced)
{
    pthread_mutex_lock(&lock);
    cupti.cuptiActivityFlushAll(is_forced ? CUPTI_ACTIVITY_FLAG_FLUSH_FORCED : 0);
    pthread_mutex_unlock(&lock);
    return buffers_out > 0;
}

bool ob_cupti_timing_stream_id(CUstream stream, uint32_t *id)
{
    CUcontext context = NULL;
    ob_driver.cuCtxGetCurrent(&context);
    pthread_mutex_lock(&lock);
    bool is_known = cupti.cuptiGetStreamId(context, stream, id) == CUPTI_SUCCESS;
    pthread_mutex_unlock(&lock);
    return is_known;
}
