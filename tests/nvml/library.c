/* A test NVML, for the test driver's devices. It has one function of each shape that Outboard must carry, and like the
 * real one it trusts its handles: a bad one that got this far would crash it. */
#include <nvml.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/compiler.h"
#include "values.h"

#define REQUIRE(condition, error)                                                                                      \
    do {                                                                                                               \
        if (!(condition))                                                                                              \
            return NVML_ERROR_##error;                                                                                 \
    } while (0)
#define ENTER(arguments_are_valid)                                                                                     \
    REQUIRE(initializations > 0, UNINITIALIZED);                                                                       \
    REQUIRE(arguments_are_valid, INVALID_ARGUMENT)

struct nvmlDevice_st {
    unsigned index, power_limit;
    bool is_given_out; /* since the library last started */
    bool was_found_by_uuid;
};
struct nvmlEventSet_st {
    _Atomic(nvmlDevice_t) pending; /* Registering a device raises one event. */
};
struct nvmlGpuInstance_st {
    nvmlDevice_t device;
};
struct nvmlGpmSample_st {
    unsigned tick;
};

static struct nvmlDevice_st devices[8];
static struct nvmlGpuInstance_st instances[OB_COUNT(devices)][TEST_INSTANCES];
static unsigned device_count, initializations, ticks;

nvmlReturn_t nvmlInitWithFlags(unsigned flags)
{
    REQUIRE(flags <= (NVML_INIT_FLAG_NO_GPUS | NVML_INIT_FLAG_NO_ATTACH), INVALID_ARGUMENT);
    if (initializations++ > 0)
        return NVML_SUCCESS;
    const char *count = getenv("OUTBOARD_TEST_DEVICES");
    device_count = count == NULL ? 1 : ob_min(strtoul(count, NULL, 10), OB_COUNT(devices));
    for (unsigned i = 0; i < device_count; i++)
        devices[i] = (struct nvmlDevice_st){i, TEST_POWER_LIMIT, false, false};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlInit_v2(void)
{
    return nvmlInitWithFlags(0);
}

nvmlReturn_t nvmlShutdown(void)
{
    ENTER(1);
    initializations--;
    return NVML_SUCCESS;
}

const char *nvmlErrorString(nvmlReturn_t result)
{
    return result == NVML_ERROR_NO_PERMISSION ? TEST_NO_PERMISSION : "Some error of the test NVML";
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int *version)
{
    ENTER(version != NULL);
    const char *chosen = getenv("OUTBOARD_TEST_DRIVER_VERSION");
    *version = chosen != NULL ? (int)strtol(chosen, NULL, 10) : 13000;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count)
{
    ENTER(count != NULL);
    *count = device_count;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device)
{
    ENTER(device != NULL && index < device_count);
    devices[index].is_given_out = true;
    *device = &devices[index];
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t device, unsigned *index)
{
    ENTER(device != NULL && device->is_given_out && index != NULL);
    *index = device->index;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned length)
{
    ENTER(device != NULL && device->is_given_out && name != NULL);
    REQUIRE(length >= sizeof TEST_NAME, INSUFFICIENT_SIZE);
    memcpy(name, TEST_NAME, sizeof TEST_NAME);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned length)
{
    ENTER(device != NULL && uuid != NULL);
    int size = snprintf(uuid, length, "GPU-3%u6f7574-626f-6172-642d-746573742d3%u", device->index, device->index);
    return (unsigned)size < length ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_SIZE;
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device)
{
    static struct nvmlDevice_st mig_device = {.is_given_out = true};
    ENTER(uuid != NULL && device != NULL);
    if (strcmp(uuid, TEST_MIG_UUID) == 0) {
        *device = &mig_device;
        return NVML_SUCCESS;
    }
    for (unsigned i = 0; i < device_count; i++) {
        char own[NVML_DEVICE_UUID_V2_BUFFER_SIZE];
        if (nvmlDeviceGetUUID(&devices[i], own, sizeof own) == NVML_SUCCESS && strcmp(own, uuid) == 0) {
            devices[i].was_found_by_uuid = true;
            return nvmlDeviceGetHandleByIndex_v2(i, device);
        }
    }
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *pci)
{
    ENTER(device != NULL && pci != NULL);
    *pci = (nvmlPciInfo_t){.bus = device->index + 1};
    snprintf(pci->busId, sizeof pci->busId, NVML_DEVICE_PCI_BUS_ID_FMT, NVML_DEVICE_PCI_BUS_ID_FMT_ARGS(pci));
    return NVML_SUCCESS;
}

/* It leaves some members alone, and the end of the struct, as the older form of a call does. */
nvmlReturn_t nvmlDeviceGetPciInfo_v2(nvmlDevice_t device, nvmlPciInfo_t *pci)
{
    ENTER(device != NULL && pci != NULL);
    pci->bus = 0xff00;
    pci->pciSubSystemId = device->index;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t device, int *major, int *minor)
{
    ENTER(device != NULL && major != NULL && minor != NULL);
    *major = 9;
    *minor = 0;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetP2PStatus(nvmlDevice_t from, nvmlDevice_t to, nvmlGpuP2PCapsIndex_t what,
                                    nvmlGpuP2PStatus_t *status)
{
    ENTER(from != NULL && to != NULL && status != NULL);
    *status = (from->index * 3 + to->index * 2 + what) % NVML_P2P_STATUS_UNKNOWN;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNvLinkCapability(nvmlDevice_t device, unsigned link, nvmlNvLinkCapability_t what,
                                           unsigned *has_it)
{
    ENTER(device != NULL && link < NVML_NVLINK_MAX_LINKS && has_it != NULL);
    REQUIRE(link < TEST_LINKS, NOT_SUPPORTED);
    *has_it = (device->index + link + what) % 2;
    return NVML_SUCCESS;
}

/* Its GPU has a passing trouble, until its handle is next looked up by UUID. */
nvmlReturn_t nvmlDeviceGetBoardId(nvmlDevice_t device, unsigned *id)
{
    ENTER(device != NULL && id != NULL);
    REQUIRE(device->was_found_by_uuid, UNKNOWN);
    *id = device->index;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *id, nvmlDevice_t *device)
{
    ENTER(id != NULL && device != NULL);
    for (unsigned i = 0; i < device_count; i++) {
        nvmlPciInfo_t own;
        if (nvmlDeviceGetPciInfo_v3(&devices[i], &own) == NVML_SUCCESS && strcmp(own.busId, id) == 0)
            return nvmlDeviceGetHandleByIndex_v2(i, device);
    }
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetPowerManagementLimit(nvmlDevice_t device, unsigned *limit)
{
    ENTER(device != NULL && limit != NULL);
    *limit = device->power_limit;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceSetPowerManagementLimit(nvmlDevice_t device, unsigned limit)
{
    ENTER(device != NULL);
    device->power_limit = limit;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory)
{
    ENTER(device != NULL && memory != NULL);
    REQUIRE(memory->version == nvmlMemory_v2, ARGUMENT_VERSION_MISMATCH);
    memory->total = TEST_MEMORY;
    memory->free = test_gpu_figure("free", TEST_MEMORY);
    memory->reserved = memory->used = 0;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNvLinkInfo(nvmlDevice_t device, nvmlNvLinkInfo_t *info)
{
    ENTER(device != NULL && info != NULL);
    REQUIRE(info->version == nvmlNvLinkInfo_v1 || info->version == nvmlNvLinkInfo_v2, ARGUMENT_VERSION_MISMATCH);
    ((nvmlNvLinkInfo_v1_t *)info)->isNvleEnabled = 1;
    if (info->version == nvmlNvLinkInfo_v2)
        info->firmwareInfo.numValidEntries = 1;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceProfileInfoV(nvmlDevice_t device, unsigned profile,
                                                  nvmlGpuInstanceProfileInfo_v2_t *info)
{
    ENTER(device != NULL && info != NULL);
    REQUIRE(info->version == nvmlGpuInstanceProfileInfo_v3, ARGUMENT_VERSION_MISMATCH);
    ((nvmlGpuInstanceProfileInfo_v3_t *)info)->capabilities = profile;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCpuAffinity(nvmlDevice_t device, unsigned words, unsigned long *set)
{
    ENTER(device != NULL && set != NULL && words > 0);
    memset(set, 0, words * sizeof *set);
    set[0] = 1;
    return NVML_SUCCESS;
}

/* Returns the count as NVML does, and says whether the caller's array has room. */
static int has_room(unsigned *count, unsigned needed, const void *array)
{
    unsigned room = array == NULL ? 0 : *count;
    *count = needed;
    return room >= needed;
}

enum { MAX_SIBLINGS = 64 };

/* With the figure "siblings", the GPU's processes are the children of this one's parent, as a server's workers are. */
static unsigned list_siblings(unsigned *pids)
{
    char text[1024], *next = text;
    snprintf(text, sizeof text, "/proc/%d/task/%d/children", getppid(), getppid());
    FILE *file = test_gpu_figure("siblings", 0) != 0 ? fopen(text, "re") : NULL;
    if (file == NULL)
        return 0;
    unsigned count = 0;
    for (bool has_any = fgets(text, sizeof text, file) != NULL; has_any && count < MAX_SIBLINGS; count++) {
        if ((pids[count] = strtoul(next, &next, 10)) == 0)
            break;
    }
    fclose(file);
    return count;
}

nvmlReturn_t nvmlDeviceGetAccountingPids(nvmlDevice_t device, unsigned *count, unsigned *pids)
{
    ENTER(device != NULL && count != NULL);
    unsigned siblings[MAX_SIBLINGS];
    REQUIRE(has_room(count, list_siblings(siblings), pids), INSUFFICIENT_SIZE);
    for (unsigned i = 0; i < *count; i++)
        pids[i] = siblings[i];
    return NVML_SUCCESS;
}

/* Its start time gives away the pid that was asked about. */
nvmlReturn_t nvmlDeviceGetAccountingStats(nvmlDevice_t device, unsigned pid, nvmlAccountingStats_t *stats)
{
    ENTER(device != NULL && stats != NULL);
    REQUIRE(pid > 0 && pid <= 1 << 22, NOT_FOUND); /* the kernel gives no higher pid */
    *stats = (nvmlAccountingStats_t){.startTime = pid};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetProcessesUtilizationInfo(nvmlDevice_t device, nvmlProcessesUtilizationInfo_t *info)
{
    ENTER(device != NULL && info != NULL);
    unsigned siblings[MAX_SIBLINGS];
    REQUIRE(has_room(&info->processSamplesCount, list_siblings(siblings), info->procUtilArray), INSUFFICIENT_SIZE);
    for (unsigned i = 0; i < info->processSamplesCount; i++)
        info->procUtilArray[i] = (nvmlProcessUtilizationInfo_v1_t){.timeStamp = siblings[i], .pid = siblings[i]};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlSystemGetProcessName(unsigned pid, char *name, unsigned length)
{
    ENTER(name != NULL && length > 0);
    snprintf(name, length, "process %u of the server", pid);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *infos)
{
    ENTER(device != NULL && count != NULL);
    unsigned siblings[MAX_SIBLINGS], sibling_count = list_siblings(siblings);
    if (sibling_count > 0) {
        REQUIRE(has_room(count, sibling_count, infos), INSUFFICIENT_SIZE);
        for (unsigned i = 0; i < sibling_count; i++)
            infos[i] = (nvmlProcessInfo_t){.pid = siblings[i], .usedGpuMemory = test_gpu_figure("siblings", 0)};
        return NVML_SUCCESS;
    }
    REQUIRE(has_room(count, 2, infos), INSUFFICIENT_SIZE);
    infos[0] = (nvmlProcessInfo_t){.pid = TEST_PID, .usedGpuMemory = TEST_MEMORY};
    unsigned long long own = test_gpu_figure("own", 0); /* of the worker whose helper asks */
    infos[1] = (nvmlProcessInfo_t){.pid = own != 0 ? (unsigned)getppid() : 0, .usedGpuMemory = own};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetRunningProcessDetailList(nvmlDevice_t device, nvmlProcessDetailList_t *list)
{
    ENTER(device != NULL && list != NULL);
    REQUIRE(list->version == nvmlProcessDetailList_v1, ARGUMENT_VERSION_MISMATCH);
    REQUIRE(has_room(&list->numProcArrayEntries, 1, list->procArray), INSUFFICIENT_SIZE);
    list->procArray[0] = (nvmlProcessDetail_v1_t){.pid = TEST_PID + list->mode};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlSystemGetTopologyGpuSet(unsigned cpu, unsigned *count, nvmlDevice_t *array)
{
    ENTER(cpu == 0 && count != NULL);
    REQUIRE(has_room(count, device_count, array), INSUFFICIENT_SIZE);
    for (unsigned i = 0; i < device_count; i++)
        nvmlDeviceGetHandleByIndex_v2(i, &array[i]);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuInstances(nvmlDevice_t device, unsigned profile, nvmlGpuInstance_t *array, unsigned *count)
{
    ENTER(device != NULL && profile == 0 && array != NULL && count != NULL);
    for (*count = 0; *count < TEST_INSTANCES; ++*count) {
        array[*count] = &instances[device->index][*count];
        array[*count]->device = device;
    }
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpuInstanceGetInfo(nvmlGpuInstance_t instance, nvmlGpuInstanceInfo_t *info)
{
    ENTER(instance != NULL && info != NULL);
    *info = (nvmlGpuInstanceInfo_t){.device = instance->device, .id = instance - instances[instance->device->index]};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t *values)
{
    ENTER(device != NULL && count >= 0 && values != NULL);
    for (int i = 0; i < count; i++) {
        values[i].nvmlReturn = values[i].fieldId == 0 ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS;
        values[i].value.ullVal = 100ULL * values[i].fieldId + values[i].scopeId;
    }
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set)
{
    ENTER(set != NULL);
    *set = calloc(1, sizeof **set);
    return *set == NULL ? NVML_ERROR_MEMORY : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types, nvmlEventSet_t set)
{
    ENTER(device != NULL && types == TEST_EVENT && set != NULL);
    set->pending = device;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *data, unsigned timeout_ms)
{
    ENTER(set != NULL && data != NULL);
    for (; set->pending == NULL && timeout_ms > 0; timeout_ms--)
        usleep(1000);
    REQUIRE(set->pending != NULL, TIMEOUT);
    *data = (nvmlEventData_t){.device = atomic_exchange(&set->pending, NULL), .eventType = TEST_EVENT};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set)
{
    ENTER(set != NULL);
    free(set);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmSampleAlloc(nvmlGpmSample_t *sample)
{
    ENTER(sample != NULL);
    *sample = calloc(1, sizeof **sample);
    return *sample == NULL ? NVML_ERROR_MEMORY : NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmSampleGet(nvmlDevice_t device, nvmlGpmSample_t sample)
{
    ENTER(device != NULL && sample != NULL);
    sample->tick = ++ticks;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmMetricsGet(nvmlGpmMetricsGet_t *get)
{
    ENTER(get != NULL && get->sample1 != NULL && get->sample2 != NULL && get->numMetrics <= NVML_GPM_METRIC_MAX);
    for (nvmlGpmMetric_t *metric = get->metrics; metric < get->metrics + get->numMetrics; metric++) {
        metric->nvmlReturn = metric->metricId == 0 ? NVML_ERROR_INVALID_ARGUMENT : NVML_SUCCESS;
        if (metric->metricId == 0)
            continue;
        metric->value = metric->metricId * (get->sample2->tick - get->sample1->tick);
        metric->metricInfo.shortName = metric->metricId % 2 ? "odd" : "even";
        metric->metricInfo.unit = "%";
    }
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmSampleFree(nvmlGpmSample_t sample)
{
    ENTER(sample != NULL);
    free(sample);
    return NVML_SUCCESS;
}
