/* The test driver, with as much of CUPTI as a worker uses. It records each launch as a kernel of 1,234 ns that is
 * called "from CUPTI", and holds the records back until a flush. */
#include <cupti.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "base/compiler.h"

#pragma GCC visibility push(default)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static CUpti_CallbackFunc subscriber;
static CUpti_TimestampCallbackFunc read_clock;
static CUpti_BuffersCallbackRequestFunc request;
static CUpti_BuffersCallbackCompleteFunc complete;
static atomic_bool calls_back, records_kernels;
static uint8_t *buffer;
static size_t size, used;

static void give_back(void)
{
    if (buffer != NULL)
        complete(NULL, 0, buffer, size, used);
    buffer = NULL;
    size = used = 0;
}

static void add_kernel(uint32_t correlation, unsigned grid)
{
    CUpti_ActivityKernel10 record = {.kind = CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL,
                                     .start = read_clock(),
                                     .name = "from CUPTI",
                                     .gridX = (int32_t)grid,
                                     .correlationId = correlation};
    record.end = record.start + 1234;
    pthread_mutex_lock(&lock);
    if (used + sizeof record > size) {
        give_back();
        request(&buffer, &size, &(size_t){0});
    }
    memcpy(buffer + used, &record, sizeof record);
    used += sizeof record;
    pthread_mutex_unlock(&lock);
}

OB_EXPORT CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                  unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                                  CUstream stream, void **parameters, void **extra)
{
    static atomic_uint last_correlation = 1000;
    CUpti_CallbackData call = {.callbackSite = CUPTI_API_ENTER,
                               .correlationId = atomic_fetch_add(&last_correlation, 3)};
    if (calls_back)
        subscriber(NULL, CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, &call);
    if (records_kernels)
        add_kernel(call.correlationId, grid_x);
    __typeof__(cuLaunchKernel) *launch = dlsym(RTLD_NEXT, "cuLaunchKernel");
    CUresult result =
        launch(function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream, parameters, extra);
    call.callbackSite = CUPTI_API_EXIT;
    if (calls_back)
        subscriber(NULL, CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, &call);
    return result;
}

#pragma GCC diagnostic ignored "-Wunused-parameter"
// NOLINTBEGIN(misc-unused-parameters)

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle *handle, CUpti_CallbackFunc function, void *argument)
{
    subscriber = function;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle handle)
{
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetStreamId(CUcontext context, CUstream stream, uint32_t *id)
{
    return CUPTI_ERROR_UNKNOWN;
}

CUptiResult cuptiGetResultString(CUptiResult result, const char **text)
{
    return CUPTI_ERROR_UNKNOWN;
}

CUptiResult cuptiEnableDomain(uint32_t enable, CUpti_SubscriberHandle handle, CUpti_CallbackDomain domain)
{
    calls_back = enable;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc function)
{
    read_clock = function;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc lend,
                                           CUpti_BuffersCallbackCompleteFunc take)
{
    request = lend;
    complete = take;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind)
{
    records_kernels = records_kernels || kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind)
{
    records_kernels = records_kernels && kind != CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityFlushAll(uint32_t flag)
{
    pthread_mutex_lock(&lock);
    give_back();
    pthread_mutex_unlock(&lock);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t *bytes, size_t valid, CUpti_Activity **record)
{
    *record = (CUpti_Activity *)(*record != NULL ? (uint8_t *)*record + sizeof(CUpti_ActivityKernel10) : bytes);
    return (uint8_t *)*record < bytes + valid ? CUPTI_SUCCESS : CUPTI_ERROR_MAX_LIMIT_REACHED;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext context, uint32_t stream, size_t *dropped)
{
    *dropped = 0;
    return CUPTI_SUCCESS;
}

// NOLINTEND(misc-unused-parameters)
