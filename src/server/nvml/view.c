#include "server/nvml/view.h"

#include <nvml.h>
#include <string.h>

#include "server/core/worker_config.h"
#include "server/nvml/library.h"

#define CALL(function, ...)                                                                                            \
    (ob_nvml_library_find_real(#function) != NULL                                                                      \
         ? ((__typeof__(&(function)))ob_nvml_library_find_real(#function))(__VA_ARGS__)                                \
         : NVML_ERROR_FUNCTION_NOT_FOUND)

static nvmlReturn_t get_count(unsigned *count)
{
    nvmlReturn_t result = CALL(nvmlDeviceGetCount_v2, count);
    if (result == NVML_SUCCESS)
        *count = (unsigned)ob_worker_config_get()->gpus.count;
    return result;
}

static nvmlReturn_t get_by_index(unsigned index, nvmlDevice_t *device)
{
    const ob_gpu_list *allowed = &ob_worker_config_get()->gpus;
    return CALL(nvmlDeviceGetHandleByIndex_v2, index < allowed->count ? allowed->gpus[index].number : UINT_MAX, device);
}

/* A MIG device goes with its GPU. */
static bool find_place(nvmlDevice_t device, unsigned *place)
{
    nvmlDevice_t whole, allowed;
    if (CALL(nvmlDeviceGetDeviceHandleFromMigDeviceHandle, device, &whole) != NVML_SUCCESS)
        whole = device;
    for (*place = 0; *place < ob_worker_config_get()->gpus.count; ++*place) {
        if (get_by_index(*place, &allowed) == NVML_SUCCESS && allowed == whole)
            return true;
    }
    return false;
}

static nvmlReturn_t get_index(nvmlDevice_t device, unsigned *index)
{
    nvmlReturn_t result = CALL(nvmlDeviceGetIndex, device, index);
    return result != NVML_SUCCESS || find_place(device, index) ? result : NVML_ERROR_INVALID_ARGUMENT;
}

static nvmlReturn_t screen(nvmlReturn_t result, nvmlDevice_t *device)
{
    if (result != NVML_SUCCESS || find_place(*device, &(unsigned){0}))
        return result;
    *device = NULL;
    return NVML_ERROR_NOT_FOUND;
}

static nvmlReturn_t get_by_uuid(const char *uuid, nvmlDevice_t *device)
{
    return screen(CALL(nvmlDeviceGetHandleByUUID, uuid, device), device);
}

static nvmlReturn_t get_by_versioned_uuid(const nvmlUUID_t *uuid, nvmlDevice_t *device)
{
    return screen(CALL(nvmlDeviceGetHandleByUUIDV, uuid, device), device);
}

static nvmlReturn_t get_by_bus(const char *bus, nvmlDevice_t *device)
{
    return screen(CALL(nvmlDeviceGetHandleByPciBusId_v2, bus, device), device);
}

static nvmlReturn_t get_by_serial(const char *serial, nvmlDevice_t *device)
{
    __typeof__(get_by_serial) *real = ob_nvml_library_find_real("nvmlDeviceGetHandleBySerial"); /* it is deprecated */
    return screen(real(serial, device), device);
}

typedef struct listing {
    unsigned count;
    nvmlDevice_t devices[OB_MAX_GPUS];
} listing;

/* With no room at all, the caller is asking for the count. */
static nvmlReturn_t screen_all(nvmlReturn_t result, const listing *all, unsigned *count, nvmlDevice_t *devices)
{
    if (result != NVML_SUCCESS || count == NULL)
        return result != NVML_SUCCESS ? result : NVML_ERROR_INVALID_ARGUMENT;
    unsigned room = devices != NULL ? *count : 0;
    *count = 0;
    for (unsigned i = 0; i < all->count; i++) {
        if (find_place(all->devices[i], &(unsigned){0}) && ++*count <= room)
            devices[*count - 1] = all->devices[i];
    }
    return room == 0 || *count <= room ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_SIZE;
}

static nvmlReturn_t list_near_cpu(unsigned cpu, unsigned *count, nvmlDevice_t *devices)
{
    listing all = {.count = OB_MAX_GPUS};
    return screen_all(CALL(nvmlSystemGetTopologyGpuSet, cpu, &all.count, all.devices), &all, count, devices);
}

static nvmlReturn_t list_near_gpu(nvmlDevice_t gpu, nvmlGpuTopologyLevel_t level, unsigned *count,
                                  nvmlDevice_t *devices)
{
    listing all = {.count = OB_MAX_GPUS};
    return screen_all(CALL(nvmlDeviceGetTopologyNearestGpus, gpu, level, &all.count, all.devices), &all, count,
                      devices);
}

static nvmlReturn_t list_in_unit(nvmlUnit_t unit, unsigned *count, nvmlDevice_t *devices)
{
    listing all = {.count = OB_MAX_GPUS};
    return screen_all(CALL(nvmlUnitGetDevices, unit, &all.count, all.devices), &all, count, devices);
}

/* `used` becomes the key's own, and `free` what it could still have here. */
static void apply_limit(unsigned long long *total, unsigned long long *used, unsigned long long *available)
{
    *total = ob_min(*total, ob_accounting_limit());
    *used = ob_min(*total, ob_accounting_allocated());
    *available = ob_min(*available, *total - *used);
}

static nvmlReturn_t get_memory(nvmlDevice_t device, nvmlMemory_t *memory)
{
    nvmlReturn_t result = CALL(nvmlDeviceGetMemoryInfo, device, memory);
    if (result == NVML_SUCCESS)
        apply_limit(&memory->total, &memory->used, &memory->free);
    return result;
}

static nvmlReturn_t get_memory_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory)
{
    nvmlReturn_t result = CALL(nvmlDeviceGetMemoryInfo_v2, device, memory);
    if (result == NVML_SUCCESS) {
        apply_limit(&memory->total, &memory->used, &memory->free);
        memory->reserved = memory->total - memory->used - memory->free;
    }
    return result;
}

void *ob_nvml_view_substitute(const char *name, void *real)
{
    static const struct {
        const char *name;
        void *function;
        bool is_for_memory;
    } substitutes[] = {
        {"nvmlDeviceGetCount", get_count, false},
        {"nvmlDeviceGetCount_v2", get_count, false},
        {"nvmlDeviceGetHandleByIndex", get_by_index, false},
        {"nvmlDeviceGetHandleByIndex_v2", get_by_index, false},
        {"nvmlDeviceGetIndex", get_index, false},
        {"nvmlDeviceGetHandleByUUID", get_by_uuid, false},
        {"nvmlDeviceGetHandleByUUIDV", get_by_versioned_uuid, false},
        {"nvmlDeviceGetHandleByPciBusId", get_by_bus, false},
        {"nvmlDeviceGetHandleByPciBusId_v2", get_by_bus, false},
        {"nvmlDeviceGetHandleBySerial", get_by_serial, false},
        {"nvmlSystemGetTopologyGpuSet", list_near_cpu, false},
        {"nvmlDeviceGetTopologyNearestGpus", list_near_gpu, false},
        {"nvmlUnitGetDevices", list_in_unit, false},
        {"nvmlDeviceGetMemoryInfo", get_memory, true},
        {"nvmlDeviceGetMemoryInfo_v2", get_memory_v2, true},
    };
    for (size_t i = 0; i < OB_COUNT(substitutes); i++) {
        bool applies =
            substitutes[i].is_for_memory ? ob_accounting_limit() != 0 : ob_worker_config_get()->gpus.count > 0;
        if (applies && strcmp(name, substitutes[i].name) == 0)
            return substitutes[i].function;
    }
    return real;
}
