/* Starting the driver for a client, and describing its devices. */
#include <stdio.h>
#include <stdlib.h>

#include "base/reserve.h"
#include "protocol/release.h"
#include "protocol/wire.h"
#include "server/core/driver.h"
#include "server/core/environment.h"
#include "server/core/outbox.h"
#include "server/core/window.h"
#include "server/kernel/remembered.h"
#include "server/process/visible_devices.h"
#include "server/progress/core_dump.h"

CUresult ob_serve_obHello(int *driver_version, uint64_t *address_space_end, char *texts, uint64_t digest, uint32_t room,
                          ob_signature_list *list, uint64_t *signatures)
{
    *list = (ob_signature_list){ob_release_own(), digest == ob_signatures_digest() ? 0 : ob_min(room, OB_OP_COUNT)};
    if (list->count > 0)
        memcpy(signatures, ob_signatures, list->count * sizeof *signatures);
    *address_space_end = ob_address_space_end();
    size_t used = 0;
    for (int code = 0; code <= CUDA_ERROR_UNKNOWN && used < OB_MAX_ERROR_TEXTS; code++) {
        const char *text;
        if (ob_driver.cuGetErrorString(code, &text) == CUDA_SUCCESS)
            used += (size_t)snprintf(texts + used, OB_MAX_ERROR_TEXTS - used, "%d %s\n", code, text);
    }
    return ob_driver.cuDriverGetVersion(driver_version);
}

/* Only these: others name files or libraries, which would be the server's. */
static bool is_clients_to_set(const char *name)
{
    static const char *const allowed[] = {
        "CUDA_AUTO_BOOST",
        "CUDA_CACHE_DISABLE",
        "CUDA_COREDUMP_SHOW_PROGRESS",
        "CUDA_DEVICE_MAX_CONNECTIONS",
        "CUDA_DEVICE_MAX_COPY_CONNECTIONS",
        "CUDA_DISABLE_JIT",
        "CUDA_DISABLE_PTX_JIT",
        "CUDA_ENABLE_LIGHTWEIGHT_COREDUMP",
        "CUDA_FORCE_JIT",
        "CUDA_FORCE_PTX_JIT",
        "CUDA_LAUNCH_BLOCKING",
        "CUDA_MANAGED_FORCE_DEVICE_ALLOC",
        "CUDA_MODULE_DATA_LOADING",
        "CUDA_MODULE_LOADING",
        "CUDA_SCALE_LAUNCH_QUEUES",
    };
    for (size_t i = 0; i < OB_COUNT(allowed); i++)
        if (strcmp(name, allowed[i]) == 0)
            return true;
    return false;
}

static bool take_environment(const char *environment, size_t size)
{
    const char *visible = NULL, *order = NULL, *dumps = NULL, *dump_flags = NULL;
    for (size_t at = 0; at < size; at += strlen(environment + at) + 1) {
        char name[64];
        size_t length = strcspn(environment + at, "=");
        if (environment[at + length] != '=' || length >= sizeof name)
            continue;
        snprintf(name, sizeof name, "%.*s", (int)length, environment + at);
        const char *value = environment + at + length + 1;
        if (strcmp(name, "CUDA_VISIBLE_DEVICES") == 0)
            visible = value;
        else if (strcmp(name, "CUDA_DEVICE_ORDER") == 0)
            order = value;
        else if (strcmp(name, "CUDA_ENABLE_COREDUMP_ON_EXCEPTION") == 0)
            dumps = value;
        else if (strcmp(name, "CUDA_COREDUMP_GENERATION_FLAGS") == 0)
            dump_flags = value;
        else if (is_clients_to_set(name) && !ob_environment_set(name, value))
            return false;
    }
    return ob_core_dump_take_variables(dumps, dump_flags) && ob_visible_devices_narrow(visible, order);
}

static bool is_on(const char *variable)
{
    const char *value = getenv(variable);
    return value != NULL && strcmp(value, "0") != 0;
}

static CUresult describe_device(CUdevice device, ob_device_facts *facts)
{
    facts->is_jit_forced = is_on("CUDA_FORCE_PTX_JIT") || is_on("CUDA_FORCE_JIT");
    for (int i = 0; i < OB_DEVICE_ATTRIBUTES; i++)
        facts->has_attribute[i] = ob_driver.cuDeviceGetAttribute(&facts->attributes[i], i, device) == CUDA_SUCCESS;
    ob_driver.cuDeviceGetUuid(&facts->whole_uuid, device);
    CUresult result = ob_driver.cuDeviceGetName(facts->name, sizeof facts->name, device);
    if (result == CUDA_SUCCESS)
        result = ob_driver.cuDeviceGetUuid_v2(&facts->uuid, device);
    return result == CUDA_SUCCESS ? ob_driver.cuDeviceTotalMem_v2(&facts->total_memory, device) : result;
}

CUresult ob_serve_obInit(unsigned flags, const char *environment, size_t size, int *count, ob_device_facts *devices,
                         int *loading_mode, size_t *answers_size, uint8_t *answers, uint64_t answers_format)
{
    if (count == NULL || devices == NULL || loading_mode == NULL || answers_size == NULL || answers == NULL ||
        (size > 0 && (environment == NULL || environment[size - 1] != '\0')))
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result = take_environment(environment, size) ? ob_driver.cuInit(flags) : CUDA_ERROR_OPERATING_SYSTEM;
    ob_window_close_driver_zone();
    if (result == CUDA_SUCCESS)
        result = ob_driver.cuDeviceGetCount(count);
    *count = (int)ob_min((size_t)*count, OB_MAX_DEVICES);
    for (int i = 0; result == CUDA_SUCCESS && i < *count; i++)
        result = describe_device(i, &devices[i]);
    if (result != CUDA_SUCCESS)
        return result;
    CUmoduleLoadingMode mode;
    *loading_mode = ob_driver.cuModuleGetLoadingMode(&mode) == CUDA_SUCCESS ? (int)mode : 0;
    *answers_size = ob_remembered_open(devices, *count, answers_format, answers);
    return CUDA_SUCCESS;
}

CUresult ob_serve_obEcho(uint64_t value)
{
    ob_outbox_send((ob_notice){.type = OB_NOTICE_ECHO, .detail = value}, NULL);
    return CUDA_SUCCESS;
}
