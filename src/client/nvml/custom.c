/* The functions that api/nvml/ marks `custom` or `local`, and the exports that nvml.h does not declare. */
#include <cuda.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "client/nvml/call.h"
#include "client/nvml/session.h"
#include "nvml_functions.h"
#include "protocol/process_ids.h"

enum { EVENT_POLL_MS = 50, MAX_ERROR_CODE = NVML_ERROR_UNKNOWN };

static nvmlReturn_t initialize(size_t index, unsigned flags)
{
    ob_nvml_lock();
    nvmlReturn_t result = ob_nvml_initialize(index, flags);
    ob_nvml_unlock();
    return result;
}

OB_EXPORT nvmlReturn_t nvmlInit(void)
{
    return initialize(OB_nvmlInit, 0);
}

OB_EXPORT nvmlReturn_t nvmlInit_v2(void)
{
    return initialize(OB_nvmlInit_v2, 0);
}

OB_EXPORT nvmlReturn_t nvmlInitWithFlags(unsigned flags)
{
    return initialize(OB_nvmlInitWithFlags, flags);
}

OB_EXPORT nvmlReturn_t nvmlShutdown(void)
{
    ob_nvml_lock();
    nvmlReturn_t result = ob_nvml_shut_down();
    ob_nvml_unlock();
    return result;
}

/* NVML's own words when there is a server to ask, else the code's name. */
OB_EXPORT const char *nvmlErrorString(nvmlReturn_t result)
{
    static const char *known[MAX_ERROR_CODE + 1];
    const char *unlisted = NULL;
    const char **description = (unsigned)result <= MAX_ERROR_CODE ? &known[result] : &unlisted;
    ob_nvml_message request = {.parts = {{(uint8_t *)&result, sizeof result}}}, reply;

    ob_nvml_lock();
    if (*description == NULL && ob_nvml_is_connected() &&
        ob_nvml_exchange(OB_nvmlErrorString, &request, &reply) == NVML_SUCCESS) {
        *description = ob_nvml_label(&reply, 1);
        free(reply.storage);
    }
    const char *answer = *description != NULL ? *description : ob_nvml_error_name(result);
    ob_nvml_unlock();
    return answer;
}

/* NVML queues events, so polling loses none, and the other threads' calls pass between the polls. The worker cuts each
 * call's timeout short. */
static nvmlReturn_t wait_for_event(size_t index, void *const *parameters, unsigned timeout_ms)
{
    int64_t deadline = ob_now() + timeout_ms * OB_MILLISECOND;
    for (;;) {
        nvmlReturn_t result = ob_nvml_call(index, parameters);
        int64_t left = deadline - ob_now();
        if (result != NVML_ERROR_TIMEOUT || left <= 0)
            return result;
        struct timespec pause = {.tv_nsec = (long)ob_min(left, EVENT_POLL_MS * OB_MILLISECOND)};
        if (nanosleep(&pause, NULL) != 0 && errno == EINTR)
            return NVML_ERROR_TIMEOUT; /* as NVML does when a signal arrives */
    }
}

OB_EXPORT nvmlReturn_t nvmlEventSetWait(nvmlEventSet_t set, nvmlEventData_t *data, unsigned timeoutms)
{
    return wait_for_event(OB_nvmlEventSetWait, (void *[]){&set, data, &timeoutms}, timeoutms);
}

OB_EXPORT nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *data, unsigned timeoutms)
{
    return wait_for_event(OB_nvmlEventSetWait_v2, (void *[]){&set, data, &timeoutms}, timeoutms);
}

OB_EXPORT nvmlReturn_t nvmlSystemEventSetWait(nvmlSystemEventSetWaitRequest_t *request)
{
    return wait_for_event(OB_nvmlSystemEventSetWait, (void *[]){request}, request == NULL ? 0 : request->timeoutms);
}

/* As cuDriverGetVersion: never more than this Outboard was built for. */
static nvmlReturn_t get_cuda_version(size_t index, int *version)
{
    nvmlReturn_t result = ob_nvml_call(index, (void *[]){version});
    if (result == NVML_SUCCESS && version != NULL && *version > CUDA_VERSION)
        *version = CUDA_VERSION;
    return result;
}

OB_EXPORT nvmlReturn_t nvmlSystemGetCudaDriverVersion(int *cudaDriverVersion)
{
    return get_cuda_version(OB_nvmlSystemGetCudaDriverVersion, cudaDriverVersion);
}

OB_EXPORT nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int *cudaDriverVersion)
{
    return get_cuda_version(OB_nvmlSystemGetCudaDriverVersion_v2, cudaDriverVersion);
}

static nvmlReturn_t name_local_process(unsigned pid, char *name, unsigned length)
{
    nvmlReturn_t result = nvmlDeviceGetCount_v2(&(unsigned){0}); /* fails as any call would before nvmlInit */
    if (result != NVML_SUCCESS || name == NULL || length == 0)
        return result != NVML_SUCCESS ? result : NVML_ERROR_INVALID_ARGUMENT;
    char path[32], text[PATH_MAX];
    snprintf(path, sizeof path, "/proc/%u/cmdline", pid);
    ptrdiff_t size = ob_fd_read_file(path, text, sizeof text);
    if (size < 0)
        return NVML_ERROR_NOT_FOUND;
    snprintf(name, length, "%.*s", (int)size, text);
    return NVML_SUCCESS;
}

OB_EXPORT nvmlReturn_t nvmlSystemGetProcessName(unsigned pid, char *name, unsigned length)
{
    ob_nvml_lock();
    size_t servers = ob_nvml_server_count(), place = pid / OB_SERVER_PID_STEP;
    ob_nvml_unlock();
    if (place == 0 || place > servers)
        return name_local_process(pid, name, length);
    return ob_nvml_call_on(&(size_t){place - 1}, OB_nvmlSystemGetProcessName, (void *[]){&pid, name, &length});
}

static nvmlReturn_t check_device(nvmlDevice_t device)
{
    unsigned index;
    return nvmlDeviceGetIndex(device, &index);
}

/* No processor of the client is nearer to the GPU than another, so the thread's affinity is ideal as it is. */
OB_EXPORT nvmlReturn_t nvmlDeviceSetCpuAffinity(nvmlDevice_t device)
{
    return check_device(device);
}

OB_EXPORT nvmlReturn_t nvmlDeviceClearCpuAffinity(nvmlDevice_t device)
{
    nvmlReturn_t result = check_device(device);
    if (result != NVML_SUCCESS)
        return result;
    cpu_set_t all;
    memset(&all, 0xff, sizeof all);
    return sched_setaffinity(0, sizeof all, &all) == 0 ? NVML_SUCCESS : NVML_ERROR_UNKNOWN;
}

/* Older names, which nvml.h now keeps only as macros. */
OB_EXPORT nvmlReturn_t nvmlGetBlacklistDeviceCount(unsigned *count)
{
    return nvmlGetExcludedDeviceCount(count);
}

OB_EXPORT nvmlReturn_t nvmlGetBlacklistDeviceInfoByIndex(unsigned index, nvmlExcludedDeviceInfo_t *info)
{
    return nvmlGetExcludedDeviceInfoByIndex(index, info);
}

/* nvidia-smi will not start without this undocumented table, but accepts one in which every slot is null. */
OB_EXPORT nvmlReturn_t nvmlInternalGetExportTable(const void **table, const uint8_t *id)
{
    static const uint8_t smi_id_start[] = {0xc4, 0xfe, 0x3e, 0x6c};
    static const void *const empty_table[1024];
    static _Atomic bool explained;
    if (table == NULL || id == NULL)
        return NVML_ERROR_INVALID_ARGUMENT;
    if (memcmp(id, smi_id_start, sizeof smi_id_start) == 0) {
        *table = empty_table;
        return NVML_SUCCESS;
    }
    if (!atomic_exchange(&explained, true))
        ob_log("NVML's private table %02x%02x%02x%02x is not supported; run this tool on the server itself", id[0],
               id[1], id[2], id[3]);
    return NVML_ERROR_NOT_SUPPORTED;
}
