/* nvml_scenarios NAME: an ordinary NVML program that checks one behaviour, on a test NVML with two devices. */
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "base/compiler.h"
#include "expect.h"
#include "values.h"

enum { UNTOUCHED = 0x5a };

static nvmlDevice_t gpu; /* the second device */

static unsigned index_of(nvmlDevice_t device)
{
    unsigned index;
    OK(nvmlDeviceGetIndex(device, &index));
    return index;
}

/* Memory that ends where a page does, with nothing mapped after it. */
static void *at_end_of_memory(size_t size)
{
    size_t page = getpagesize();
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    EQUAL(mprotect(pages + page, page, PROT_NONE), 0);
    return memset(pages + page - size, UNTOUCHED, size);
}

static void strings(void)
{
    char *name = at_end_of_memory(sizeof TEST_NAME + 1), uuid[NVML_DEVICE_UUID_V2_BUFFER_SIZE];
    FAILS(nvmlDeviceGetName(gpu, name, sizeof TEST_NAME - 1), INSUFFICIENT_SIZE);
    EQUAL(name[0], UNTOUCHED);
    OK(nvmlDeviceGetName(gpu, name, UINT_MAX));
    EQUAL(strcmp(name, TEST_NAME), 0);
    EQUAL(name[sizeof TEST_NAME], UNTOUCHED);
    FAILS(nvmlDeviceGetName(gpu, NULL, 64), INVALID_ARGUMENT);
    FAILS(nvmlDeviceGetName(NULL, name, 64), INVALID_ARGUMENT);

    nvmlDevice_t found = NULL;
    OK(nvmlDeviceGetUUID(gpu, uuid, sizeof uuid));
    OK(nvmlDeviceGetHandleByUUID(uuid, &found));
    FAILS(nvmlDeviceGetHandleByUUID("", &found), NOT_FOUND);
    FAILS(nvmlDeviceGetHandleByUUID(NULL, &found), INVALID_ARGUMENT);
    EQUAL(found, gpu);
    EQUAL(strcmp(nvmlErrorString(NVML_ERROR_NO_PERMISSION), TEST_NO_PERMISSION), 0);
}

static void arrays(void)
{
    nvmlProcessInfo_t *infos = at_end_of_memory(3 * sizeof *infos);
    unsigned count = 0;
    FAILS(nvmlDeviceGetComputeRunningProcesses_v3(gpu, &count, NULL), INSUFFICIENT_SIZE);
    EQUAL(count, 2);
    count = 1;
    FAILS(nvmlDeviceGetComputeRunningProcesses_v3(gpu, &count, infos), INSUFFICIENT_SIZE);
    EQUAL(*(char *)infos, UNTOUCHED);
    count = UINT_MAX;
    OK(nvmlDeviceGetComputeRunningProcesses_v3(gpu, &count, infos));
    EQUAL(count, 2);
    EQUAL(infos[0].usedGpuMemory, TEST_MEMORY);
    EQUAL(infos[1].computeInstanceId, 0);
    EQUAL(*(char *)&infos[2], UNTOUCHED);
    FAILS(nvmlDeviceGetComputeRunningProcesses_v3(gpu, NULL, infos), INVALID_ARGUMENT);

    unsigned long *cpus = at_end_of_memory(2 * sizeof *cpus);
    OK(nvmlDeviceGetCpuAffinity(gpu, 2, cpus));
    EQUAL(cpus[0] == 1 && cpus[1] == 0, 1);

    nvmlFieldValue_t fields[] = {{.fieldId = 7, .scopeId = 3}, {.fieldId = 0}};
    OK(nvmlDeviceGetFieldValues(gpu, OB_COUNT(fields), fields));
    EQUAL(fields[0].value.ullVal, 703);
    FAILS(fields[1].nvmlReturn, NOT_SUPPORTED);
    FAILS(nvmlDeviceGetFieldValues(gpu, -1, fields), INVALID_ARGUMENT);
}

static void versioned_structs(void)
{
    nvmlMemory_v2_t *memory = at_end_of_memory(sizeof *memory);
    FAILS(nvmlDeviceGetMemoryInfo_v2(gpu, memory), ARGUMENT_VERSION_MISMATCH);
    memory->version = 2;
    FAILS(nvmlDeviceGetMemoryInfo_v2(gpu, memory), ARGUMENT_VERSION_MISMATCH);
    memory->version = nvmlMemory_v2;
    OK(nvmlDeviceGetMemoryInfo_v2(gpu, memory));
    EQUAL(memory->total, TEST_MEMORY);
    EQUAL(memory->used, 0);

    nvmlNvLinkInfo_v1_t *older = at_end_of_memory(sizeof *older);
    older->version = nvmlNvLinkInfo_v1;
    OK(nvmlDeviceGetNvLinkInfo(gpu, (void *)older));
    EQUAL(older->isNvleEnabled, 1);

    nvmlGpuInstanceProfileInfo_v3_t newer = {.version = nvmlGpuInstanceProfileInfo_v3};
    OK(nvmlDeviceGetGpuInstanceProfileInfoV(gpu, 9, (void *)&newer));
    EQUAL(newer.capabilities, 9);
}

static void embedded_pointers(void)
{
    nvmlProcessDetailList_t list = {.version = nvmlProcessDetailList_v1, .mode = 1};
    FAILS(nvmlDeviceGetRunningProcessDetailList(gpu, &list), INSUFFICIENT_SIZE);
    EQUAL(list.numProcArrayEntries, 1);
    nvmlProcessDetail_v1_t *details = list.procArray = at_end_of_memory(sizeof *details);
    OK(nvmlDeviceGetRunningProcessDetailList(gpu, &list));
    EQUAL(list.procArray, details);
    EQUAL(details->pid % 10000000, TEST_PID + 1); /* Outboard marks a server's processes */
}

static void handles(void)
{
    nvmlDevice_t all[2];
    unsigned count = OB_COUNT(all);
    OK(nvmlSystemGetTopologyGpuSet(0, &count, all));
    EQUAL(index_of(all[0]), 0);
    EQUAL(all[1], gpu);

    nvmlGpuInstance_t *instances = at_end_of_memory(TEST_INSTANCES * sizeof(nvmlGpuInstance_t));
    count = 0;
    OK(nvmlDeviceGetGpuInstances(gpu, 0, instances, &count));
    EQUAL(count, TEST_INSTANCES);
    nvmlGpuInstanceInfo_t info;
    OK(nvmlGpuInstanceGetInfo(instances[2], &info));
    EQUAL(info.device, gpu);
    EQUAL(info.id, 2);
}

static void *await_event(void *set)
{
    nvmlEventData_t event;
    OK(nvmlEventSetWait_v2(set, &event, UINT_MAX));
    EQUAL(event.eventType, TEST_EVENT);
    return event.device;
}

/* The event comes only from a call that has to pass the waiting thread. */
static void events(void)
{
    nvmlEventSet_t set;
    nvmlEventData_t event = {.device = gpu};
    OK(nvmlEventSetCreate(&set));
    FAILS(nvmlEventSetWait_v2(set, &event, 0), TIMEOUT);
    EQUAL(event.device, gpu);
    pthread_t waiter;
    void *device;
    EQUAL(pthread_create(&waiter, NULL, await_event, set), 0);
    FAILS(nvmlEventSetWait_v2(set, &event, 100), TIMEOUT);
    OK(nvmlDeviceRegisterEvents(gpu, TEST_EVENT, set));
    EQUAL(pthread_join(waiter, &device), 0);
    EQUAL(device, gpu);
    OK(nvmlEventSetFree(set));
}

static void gpm(void)
{
    nvmlGpmMetricsGet_t get = {.version = NVML_GPM_METRICS_GET_VERSION, .numMetrics = 3};
    get.metrics[0].metricId = 5;
    get.metrics[1].metricInfo.unit = "the caller's";
    get.metrics[2].metricId = 6;
    OK(nvmlGpmSampleAlloc(&get.sample1));
    OK(nvmlGpmSampleAlloc(&get.sample2));
    OK(nvmlGpmSampleGet(gpu, get.sample1));
    OK(nvmlGpmSampleGet(gpu, get.sample2));
    OK(nvmlGpmMetricsGet(&get));
    const char *first_name = get.metrics[0].metricInfo.shortName;
    OK(nvmlGpmMetricsGet(&get));
    EQUAL(get.metrics[0].metricInfo.shortName, first_name);
    EQUAL(strcmp(first_name, "odd"), 0);
    EQUAL(strcmp(get.metrics[1].metricInfo.unit, "the caller's"), 0);
    EQUAL(strcmp(get.metrics[2].metricInfo.shortName, "even"), 0);
    EQUAL(get.metrics[2].value, 6);
    get.numMetrics = NVML_GPM_METRIC_MAX + 1;
    FAILS(nvmlGpmMetricsGet(&get), INVALID_ARGUMENT);
    OK(nvmlGpmSampleFree(get.sample1));
    OK(nvmlGpmSampleFree(get.sample2));
}

static void counted_initialization(void)
{
    unsigned index;
    OK(nvmlInit_v2());
    OK(nvmlShutdown());
    EQUAL(index_of(gpu), 1);
    OK(nvmlShutdown());
    FAILS(nvmlDeviceGetIndex(gpu, &index), UNINITIALIZED);
    FAILS(nvmlShutdown(), UNINITIALIZED);
    FAILS(nvmlInitWithFlags(1U << 20), INVALID_ARGUMENT);
    FAILS(nvmlDeviceGetCount_v2(&index), UNINITIALIZED);
    OK(nvmlInitWithFlags(NVML_INIT_FLAG_NO_GPUS));
    FAILS(nvmlDeviceGetIndex(gpu, &index), INVALID_ARGUMENT);
    OK(nvmlDeviceGetHandleByIndex_v2(1, &gpu));
    EQUAL(index_of(gpu), 1);
}

static void ask_about_links(nvmlDevice_t *gpus, unsigned from)
{
    for (unsigned link = 0; link < NVML_NVLINK_MAX_LINKS; link++) {
        unsigned has_it = UNTOUCHED + link;
        nvmlReturn_t result = nvmlDeviceGetNvLinkCapability(gpus[from], link, NVML_NVLINK_CAP_P2P_SUPPORTED, &has_it);
        EQUAL(result, link < TEST_LINKS ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED);
        EQUAL(has_it, link < TEST_LINKS ? (from + link) % 2 : UNTOUCHED + link);
    }
    for (unsigned to = 0; to < 2; to++) {
        for (unsigned what = NVML_P2P_CAPS_INDEX_READ; what <= NVML_P2P_CAPS_INDEX_WRITE; what++) {
            nvmlGpuP2PStatus_t status;
            OK(nvmlDeviceGetP2PStatus(gpus[from], gpus[to], what, &status));
            EQUAL(status, (from * 3 + to * 2 + what) % NVML_P2P_STATUS_UNKNOWN);
        }
    }
}

/* As NCCL and PyTorch ask when they start, three times over. */
static void starting(void)
{
    for (int turn = 0; turn < 3; turn++) {
        nvmlDevice_t gpus[2], found;
        unsigned count;
        OK(nvmlDeviceGetCount_v2(&count));
        EQUAL(count, OB_COUNT(gpus));
        for (unsigned i = 0; i < OB_COUNT(gpus); i++)
            OK(nvmlDeviceGetHandleByIndex_v2(i, &gpus[i]));
        for (unsigned i = 0; i < OB_COUNT(gpus); i++) {
            char name[NVML_DEVICE_NAME_V2_BUFFER_SIZE];
            int major = turn, minor = turn;
            nvmlPciInfo_t pci;
            OK(nvmlDeviceGetCudaComputeCapability(gpus[i], &major, &minor));
            OK(nvmlDeviceGetName(gpus[i], name, sizeof name));
            OK(nvmlDeviceGetPciInfo_v3(gpus[i], &pci));
            OK(nvmlDeviceGetHandleByPciBusId_v2(pci.busId, &found));
            EQUAL(major == 9 && minor == 0 && strcmp(name, TEST_NAME) == 0 && found == gpus[i], 1);
            EQUAL(index_of(gpus[i]), i);
            ask_about_links(gpus, i);
        }
    }
}

static void repeated_questions(void)
{
    static const int fillers[] = {UNTOUCHED, 0, 0xff, 1};
    for (size_t i = 0; i < OB_COUNT(fillers); i++) {
        nvmlPciInfo_t got, expected;
        memset(&got, fillers[i], sizeof got);
        expected = got;
        expected.bus = 0xff00;
        expected.pciSubSystemId = 1;
        OK(nvmlDeviceGetPciInfo_v2(gpu, &got));
        EQUAL(memcmp(&got, &expected, sizeof got), 0);
        FAILS(nvmlDeviceGetPciInfo_v2(gpu, NULL), INVALID_ARGUMENT);

        nvmlDevice_t mig_device;
        unsigned limit;
        OK(nvmlDeviceGetHandleByUUID(TEST_MIG_UUID, &mig_device));
        EQUAL(index_of(mig_device), 0);
        OK(nvmlDeviceGetPowerManagementLimit(gpu, &limit));
    }
    char uuid[NVML_DEVICE_UUID_V2_BUFFER_SIZE];
    unsigned id;
    FAILS(nvmlDeviceGetBoardId(gpu, &id), UNKNOWN);
    OK(nvmlDeviceGetUUID(gpu, uuid, sizeof uuid));
    OK(nvmlDeviceGetHandleByUUID(uuid, &gpu));
    OK(nvmlDeviceGetBoardId(gpu, &id));
}

/* ASan's allocator does not survive a fork while a thread starts or ends, so the threads do neither meanwhile. */
static pthread_barrier_t all_started;
static _Atomic int forks_are_over;

static void *query_often(void *scope)
{
    for (unsigned turn = 0; turn < 200 || !forks_are_over; turn++) {
        if (turn == 1)
            pthread_barrier_wait(&all_started);
        unsigned i = turn % 200 + 1;
        nvmlFieldValue_t field = {.fieldId = i, .scopeId = *(unsigned *)scope};
        OK(nvmlDeviceGetFieldValues(gpu, 1, &field));
        EQUAL(field.value.ullVal, 100 * i + field.scopeId);
    }
    return NULL;
}

static void threads_and_forks(void)
{
    pthread_t threads[4];
    unsigned scopes[OB_COUNT(threads)];
    EQUAL(pthread_barrier_init(&all_started, NULL, OB_COUNT(threads) + 1), 0);
    for (unsigned i = 0; i < OB_COUNT(threads); i++) {
        scopes[i] = i;
        EQUAL(pthread_create(&threads[i], NULL, query_often, &scopes[i]), 0);
    }
    pthread_barrier_wait(&all_started);
    for (int i = 0, status; i < 3; i++) {
        if (fork() == 0) {
            EQUAL(index_of(gpu), 1);
            OK(nvmlDeviceGetPowerManagementLimit(gpu, &(unsigned){0}));
            _exit(nvmlShutdown());
        }
        wait(&status);
        EQUAL(status, 0);
    }
    forks_are_over = 1;
    for (unsigned i = 0; i < OB_COUNT(threads); i++)
        EQUAL(pthread_join(threads[i], NULL), 0);
}

/* The rest hold only through Outboard. */

static void settings(void)
{
    unsigned limit;
    FAILS(nvmlDeviceSetPowerManagementLimit(gpu, 1), NO_PERMISSION);
    FAILS(nvmlDeviceSetPowerManagementLimit(gpu, 2), NO_PERMISSION);
    OK(nvmlDeviceGetPowerManagementLimit(gpu, &limit));
    EQUAL(limit, TEST_POWER_LIMIT);
    FAILS(nvmlDeviceGetFanSpeed(gpu, &limit), FUNCTION_NOT_FOUND);
}

static void bad_handles(void)
{
    unsigned index;
    nvmlEventSet_t set;
    OK(nvmlEventSetCreate(&set));
    FAILS(nvmlDeviceGetIndex((nvmlDevice_t)&index, &index), INVALID_ARGUMENT);
    FAILS(nvmlDeviceGetIndex((nvmlDevice_t)set, &index), INVALID_ARGUMENT);
    FAILS(nvmlEventSetFree((nvmlEventSet_t)gpu), INVALID_ARGUMENT);
    OK(nvmlEventSetFree(set));
    FAILS(nvmlEventSetFree(set), INVALID_ARGUMENT);
    nvmlGpmMetricsGet_t get = {.sample1 = (nvmlGpmSample_t)gpu, .sample2 = (nvmlGpmSample_t)&index};
    FAILS(nvmlGpmMetricsGet(&get), INVALID_ARGUMENT);
}

static void cpu_affinity(void)
{
    cpu_set_t allowed, one, now;
    OK(nvmlDeviceClearCpuAffinity(gpu));
    sched_getaffinity(0, sizeof allowed, &allowed);
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    EQUAL(sched_setaffinity(0, sizeof one, &one), 0);
    OK(nvmlDeviceSetCpuAffinity(gpu));
    FAILS(nvmlDeviceSetCpuAffinity(NULL), INVALID_ARGUMENT);
    sched_getaffinity(0, sizeof now, &now);
    EQUAL(CPU_EQUAL(&now, &one), 1);
    OK(nvmlDeviceClearCpuAffinity(gpu));
    sched_getaffinity(0, sizeof now, &now);
    EQUAL(CPU_EQUAL(&now, &allowed), 1);
}

static void wait_for_the_test(void)
{
    puts("waiting");
    fflush(stdout);
    EQUAL(getchar(), '\n');
}

static void server_dies(void)
{
    unsigned index;
    wait_for_the_test();
    FAILS(nvmlDeviceGetPowerManagementLimit(gpu, &index), GPU_IS_LOST);
    FAILS(nvmlDeviceGetIndex(gpu, &index), GPU_IS_LOST);
    FAILS(nvmlInit_v2(), DRIVER_NOT_LOADED);
}

/* The first server has two devices, and the second three. */
static void two_servers(void)
{
    nvmlDevice_t all[5], found;
    char uuid[NVML_DEVICE_UUID_V2_BUFFER_SIZE];
    unsigned count;
    OK(nvmlDeviceGetCount_v2(&count));
    EQUAL(count, OB_COUNT(all));
    FAILS(nvmlDeviceGetHandleByIndex_v2(count, &found), INVALID_ARGUMENT);
    for (unsigned i = 0; i < count; i++) {
        nvmlPciInfo_t pci;
        OK(nvmlDeviceGetHandleByIndex_v2(i, &all[i]));
        EQUAL(index_of(all[i]), i);
        OK(nvmlDeviceGetPciInfo_v3(all[i], &pci));
        EQUAL(pci.domain, i < 2 ? 0 : 0x1000);
        OK(nvmlDeviceGetHandleByPciBusId_v2(pci.busId, &found));
        EQUAL(found == all[i], 1);
    }
    OK(nvmlDeviceGetUUID(all[4], uuid, sizeof uuid));
    OK(nvmlDeviceGetHandleByUUID(uuid, &found));
    EQUAL(found == all[4], 1);

    nvmlGpuInstance_t instances[TEST_INSTANCES];
    nvmlGpuInstanceInfo_t info;
    OK(nvmlDeviceGetGpuInstances(all[3], 0, instances, &count));
    OK(nvmlGpuInstanceGetInfo(instances[count - 1], &info));
    EQUAL(info.device == all[3], 1);

    nvmlGpuP2PStatus_t status;
    nvmlEventSet_t set;
    OK(nvmlDeviceGetP2PStatus(all[0], all[2], NVML_P2P_CAPS_INDEX_READ, &status));
    EQUAL(status, NVML_P2P_STATUS_NOT_SUPPORTED);
    OK(nvmlEventSetCreate(&set));
    FAILS(nvmlDeviceRegisterEvents(all[2], nvmlEventTypeAll, set), NOT_SUPPORTED);
    OK(nvmlEventSetFree(set));
}

int main(int argc, char **argv)
{
#define SCENARIO(name)                                                                                                 \
    {                                                                                                                  \
#name, name                                                                                                    \
    }
    static const struct {
        const char *name;
        void (*run)(void);
    } scenarios[] = {
        SCENARIO(strings),
        SCENARIO(arrays),
        SCENARIO(versioned_structs),
        SCENARIO(embedded_pointers),
        SCENARIO(handles),
        SCENARIO(events),
        SCENARIO(gpm),
        SCENARIO(counted_initialization),
        SCENARIO(starting),
        SCENARIO(repeated_questions),
        SCENARIO(threads_and_forks),
        SCENARIO(settings),
        SCENARIO(bad_handles),
        SCENARIO(cpu_affinity),
        SCENARIO(server_dies),
        SCENARIO(two_servers),
    };
    nvmlReturn_t result = nvmlInit_v2();
    if (result != NVML_SUCCESS) {
        EQUAL(nvmlInit_v2(), result);
        puts(nvmlErrorString(result));
        return result;
    }
    OK(nvmlDeviceGetHandleByIndex_v2(1, &gpu));
    for (size_t i = 0; argc == 2 && i < OB_COUNT(scenarios); i++) {
        if (strcmp(argv[1], scenarios[i].name) == 0) {
            scenarios[i].run();
            OK(nvmlShutdown());
            puts("ok");
            return 0;
        }
    }
    return 2;
}
