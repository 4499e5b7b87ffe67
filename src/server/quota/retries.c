/* The outermost replacements. A call that runs out of memory is tried again while room is being made for it. */
#include "server/core/gauge.h"
#include "server/process/visible_devices.h"
#include "server/quota/books.h"

/* With this much free beyond what a call asked for, it failed for another reason, such as a pool's own limit. */
#define PLENTY (64 * OB_MIB)

_Thread_local ob_attempt ob_last_attempt;

static ob_driver_functions once;

/* Zero if nothing tells. NVML is the last resort, because it takes a process. */
static uint64_t free_memory(CUdevice device, const char *gpu)
{
    CUdevice current;
    size_t available, total;
    uint64_t measured = 0;
    if (ob_unmetered.cuCtxGetDevice(&current) == CUDA_SUCCESS && current == device &&
        ob_unmetered.cuMemGetInfo_v2(&available, &total) == CUDA_SUCCESS)
        return available;
    ob_gauge_free_memory(gpu, &measured);
    return measured;
}

typedef struct retrying {
    ob_room_wait wait;
    bool has_seen_plenty;
} retrying;

static bool await_room(retrying *state)
{
    ob_attempt failed = ob_last_attempt;
    char gpu[OB_GPU_NAME_SIZE];
    if (failed.lacks != OB_RESOURCE_GPU)
        return ob_room_await(&state->wait, failed.lacks, NULL, failed.bytes);
    if (failed.device == OB_HOST ||
        (failed.device == OB_CURRENT_DEVICE && ob_unmetered.cuCtxGetDevice(&failed.device) != CUDA_SUCCESS) ||
        !ob_device_name(failed.device, gpu))
        return false;
    uint64_t available = free_memory(failed.device, gpu), lacking = failed.bytes - ob_min(failed.bytes, available);
    if (lacking > 0 || available - failed.bytes < PLENTY)
        return ob_room_await(&state->wait, OB_RESOURCE_GPU, gpu, ob_max(lacking, 1));
    bool has_just_come = state->wait.since != 0 && !state->has_seen_plenty;
    state->has_seen_plenty = true;
    return has_just_come;
}

/* What these take of host memory shows only afterwards, so they are refused to a key that is over its limit. */
static bool is_within_host_limit(void)
{
    uint64_t lacking = ob_accounting_host_lack(0);
    if (lacking > 0)
        ob_last_attempt = (ob_attempt){OB_RESOURCE_KEY_HOST, OB_HOST, lacking};
    return lacking == 0;
}

/* Each row: the function, whether it may be called, its parameters, and their names. */
// clang-format off
#define RETRIED(X) \
    X(cuMemAlloc_v2, true, (CUdeviceptr *a, size_t b), (a, b)) \
    X(cuMemAllocPitch_v2, true, (CUdeviceptr *a, size_t *b, size_t c, size_t d, unsigned e), (a, b, c, d, e)) \
    X(cuMemAllocAsync, true, (CUdeviceptr *a, size_t b, CUstream c), (a, b, c)) \
    X(cuMemAllocFromPoolAsync, true, (CUdeviceptr *a, size_t b, CUmemoryPool c, CUstream d), (a, b, c, d)) \
    X(cuMemCreate, true, \
      (CUmemGenericAllocationHandle *a, size_t b, const CUmemAllocationProp *c, unsigned long long d), (a, b, c, d)) \
    X(cuArrayCreate_v2, true, (CUarray *a, const CUDA_ARRAY_DESCRIPTOR *b), (a, b)) \
    X(cuArray3DCreate_v2, true, (CUarray *a, const CUDA_ARRAY3D_DESCRIPTOR *b), (a, b)) \
    X(cuMipmappedArrayCreate, true, (CUmipmappedArray *a, const CUDA_ARRAY3D_DESCRIPTOR *b, unsigned c), (a, b, c)) \
    X(cuCtxSetLimit, true, (CUlimit a, size_t b), (a, b)) \
    X(cuGraphAddNode_v2, true, \
      (CUgraphNode *a, CUgraph b, const CUgraphNode *c, const CUgraphEdgeData *d, size_t e, CUgraphNodeParams *f), \
      (a, b, c, d, e, f)) \
    X(cuModuleGetFunction, true, (CUfunction *a, CUmodule b, const char *c), (a, b, c)) \
    X(cuKernelGetFunction, true, (CUfunction *a, CUkernel b), (a, b)) \
    X(cuFuncLoad, true, (CUfunction a), (a)) \
    X(cuDevicePrimaryCtxRetain, is_within_host_limit(), (CUcontext *a, CUdevice b), (a, b)) \
    X(cuCtxCreate_v2, is_within_host_limit(), (CUcontext *a, unsigned b, CUdevice c), (a, b, c)) \
    X(cuCtxCreate_v3, is_within_host_limit(), \
      (CUcontext *a, CUexecAffinityParam *b, int c, unsigned d, CUdevice e), (a, b, c, d, e)) \
    X(cuModuleLoadDataEx, is_within_host_limit(), \
      (CUmodule *a, const void *b, unsigned c, CUjit_option *d, void **e), (a, b, c, d, e)) \
    X(cuLibraryLoadData, is_within_host_limit(), \
      (CUlibrary *a, const void *b, CUjit_option *c, void **d, unsigned e, CUlibraryOption *f, void **g, unsigned h), \
      (a, b, c, d, e, f, g, h)) \
    X(cuGraphInstantiate_v2, true, (CUgraphExec *a, CUgraph b, CUgraphNode *c, char *d, size_t e), (a, b, c, d, e)) \
    X(cuGraphInstantiateWithFlags, true, (CUgraphExec *a, CUgraph b, unsigned long long c), (a, b, c)) \
    X(cuGraphInstantiateWithParams, true, (CUgraphExec *a, CUgraph b, CUDA_GRAPH_INSTANTIATE_PARAMS *c), (a, b, c))
// clang-format on

#define DEFINE(name, is_allowed, parameters, arguments)                                                                \
    static CUresult retried_##name parameters                                                                          \
    {                                                                                                                  \
        CUresult result;                                                                                               \
        retrying state = {0};                                                                                          \
        do {                                                                                                           \
            ob_last_attempt = (ob_attempt){OB_RESOURCE_GPU, OB_CURRENT_DEVICE, 0};                                     \
            ob_room_begin_allocating();                                                                                \
            result = (is_allowed) ? once.name arguments : CUDA_ERROR_OUT_OF_MEMORY;                                    \
            ob_room_end_allocating();                                                                                  \
        } while (result == CUDA_ERROR_OUT_OF_MEMORY && await_room(&state));                                            \
        return result;                                                                                                 \
    }
RETRIED(DEFINE)

void ob_quota_install_retries(void)
{
    once = ob_driver;
#define INSTALL(name, ...) ob_driver.name = retried_##name;
    RETRIED(INSTALL)
}
