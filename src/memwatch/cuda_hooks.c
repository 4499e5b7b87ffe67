/* Hooks on the CUDA frees. Every runtime, static or shared, gets the driver's through dlsym and cuGetProcAddress. */
#include <cuda.h>
#include <stdio.h>

#include "base/compiler.h"
#include "memwatch/events.h"
#include "memwatch/hooks.h"

enum { FIRST_WIDE_VERSION = 3020 }; /* Before it, device pointers had 32 bits. */

/* What this thread is freeing, so that a runtime's free and the driver's free inside it make one event. */
static _Thread_local uintptr_t freeing;

/* Zero if the driver knows no allocation there. */
static size_t allocation_size(uintptr_t address)
{
    __typeof__(cuMemGetAddressRange_v2) *get_range = ob_hook_driver_function("cuMemGetAddressRange_v2");
    __typeof__(cuPointerGetAttribute) *get_attribute = ob_hook_driver_function("cuPointerGetAttribute");
    CUdeviceptr base = 0;
    size_t size = 0;
    if (get_range != NULL && get_range(&base, &size, address) == CUDA_SUCCESS && base == address)
        return size;
    /* This way needs no current context. */
    bool known = get_attribute != NULL &&
                 get_attribute(&base, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, address) == CUDA_SUCCESS &&
                 get_attribute(&size, CU_POINTER_ATTRIBUTE_RANGE_SIZE, address) == CUDA_SUCCESS;
    return known && base == address ? size : 0;
}

static bool on_free(ob_hooked_call *call)
{
    uintptr_t address = call->arguments[0], outer = freeing;
    size_t size = address != 0 && address != outer ? allocation_size(address) : 0;
    if (size == 0)
        return false;
    ob_events_publish(OB_MEMORY_CUDA_FREE, address, size, call->hook->name);
    freeing = address;
    ob_hook_forward(call);
    freeing = outer;
    return true;
}

static bool on_unmap(ob_hooked_call *call)
{
    ob_events_publish(OB_MEMORY_CUDA_FREE, call->arguments[0], call->arguments[1], call->hook->name);
    return false;
}

static bool on_reset(ob_hooked_call *call)
{
    ob_events_publish(OB_MEMORY_CUDA_RESET, 0, SIZE_MAX, call->hook->name);
    return false;
}

static bool on_get_proc_address(ob_hooked_call *call)
{
    const char *name = (const char *)call->arguments[0];
    void **function = (void **)call->arguments[1];
    ob_hook_forward(call);
    if ((CUresult)call->result != CUDA_SUCCESS || function == NULL || name == NULL)
        return true;
    int index = ob_hook_find(name);
    if (index < 0 && (int)call->arguments[2] >= FIRST_WIDE_VERSION) {
        char exported[64];
        snprintf(exported, sizeof exported, "%s_v2", name);
        index = ob_hook_find(exported);
    }
    if (index >= 0)
        *function = ob_hook_bind(ob_hook_at(index), *function);
    return true;
}

const ob_hook ob_cuda_hooks[] = {
    {"cuGetProcAddress", OB_HOOK_DRIVER, on_get_proc_address},
    {"cuGetProcAddress_v2", OB_HOOK_DRIVER, on_get_proc_address},
    {"cuMemFree_v2", OB_HOOK_DRIVER, on_free},
    {"cuMemFreeAsync", OB_HOOK_DRIVER, on_free},
    {"cuMemFreeAsync_ptsz", OB_HOOK_DRIVER, on_free},
    {"cuMemFreeHost", OB_HOOK_DRIVER, on_free},
    {"cuIpcCloseMemHandle", OB_HOOK_DRIVER, on_free},
    {"cuMemUnmap", OB_HOOK_DRIVER, on_unmap},
    {"cuCtxDestroy_v2", OB_HOOK_DRIVER, on_reset},
    {"cuDevicePrimaryCtxReset", OB_HOOK_DRIVER, on_reset},
    {"cuDevicePrimaryCtxReset_v2", OB_HOOK_DRIVER, on_reset},
    /* These matter for a shared runtime that found the driver before the hooks were in place. */
    {"cudaFree", OB_HOOK_RUNTIME, on_free},
    {"cudaFreeAsync", OB_HOOK_RUNTIME, on_free},
    {"cudaFreeAsync_ptsz", OB_HOOK_RUNTIME, on_free},
    {"cudaFreeHost", OB_HOOK_RUNTIME, on_free},
    {0},
};
