#include "server/nvml/handles.h"

#include <stdlib.h>
#include <unistd.h>

#include "server/nvml/library.h"

/* Tokens other than a GPU's start from the worker's pid, so one that a forked client inherits means nothing to its new
 * worker. */
enum { SERIAL_BITS = 24 };

struct entry {
    uint64_t token;
    void *handle;
    ob_nvml_handle_type type;
};

static struct entry *entries;
static size_t entry_count;
static uint64_t serial;
static bool has_shut_down; /* NVML then refuses every handle that it has not given out since */

static nvmlDevice_t gpu_at(unsigned index)
{
    __typeof__(nvmlDeviceGetHandleByIndex_v2) *get = ob_nvml_library_find("nvmlDeviceGetHandleByIndex_v2");
    nvmlDevice_t device;
    return get != NULL && get(index, &device) == NVML_SUCCESS ? device : NULL;
}

static uint64_t new_token(void *handle, ob_nvml_handle_type type)
{
    __typeof__(nvmlDeviceGetIndex) *get_index = ob_nvml_library_find("nvmlDeviceGetIndex");
    unsigned index;
    /* A MIG device has an index too, but that leads to another handle. */
    if (type == OB_NVML_DEVICE && get_index != NULL && get_index(handle, &index) == NVML_SUCCESS &&
        index < OB_NVML_MAX_GPUS && gpu_at(index) == handle)
        return OB_NVML_FIRST_GPU_TOKEN + index;
    return ((uint64_t)getpid() << SERIAL_BITS) + serial++;
}

void *ob_nvml_handle_find(uint64_t token, ob_nvml_handle_type type)
{
    for (size_t i = 0; i < entry_count; i++)
        if (entries[i].token == token && entries[i].type == type)
            return entries[i].handle;
    if (type == OB_NVML_DEVICE && !has_shut_down && token - OB_NVML_FIRST_GPU_TOKEN < OB_NVML_MAX_GPUS)
        return gpu_at(token - OB_NVML_FIRST_GPU_TOKEN);
    return NULL;
}

uint64_t ob_nvml_handle_token(void *handle, ob_nvml_handle_type type)
{
    for (size_t i = 0; i < entry_count; i++)
        if (entries[i].handle == handle && entries[i].type == type)
            return entries[i].token;
    struct entry *grown = reallocarray(entries, entry_count + 1, sizeof *entries);
    if (grown == NULL)
        return 0;
    entries = grown;
    entries[entry_count] = (struct entry){new_token(handle, type), handle, type};
    return entries[entry_count++].token;
}

void ob_nvml_handle_forget(uint64_t token)
{
    for (size_t i = 0; i < entry_count; i++)
        if (entries[i].token == token)
            entries[i] = entries[--entry_count];
}

void ob_nvml_handle_forget_all(void)
{
    entry_count = 0;
    has_shut_down = true;
}
