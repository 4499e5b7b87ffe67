/* The outermost replacements. A call that runs out of memory is tried again while room is being made for it. */
#include "server/core/accounting.h"
#include "server/core/call.h"
#include "server/core/gauge.h"
#include "server/quota/books.h"

/* With this much free beyond what a call asked for, it failed for another reason, such as a pool's own limit. */
#define PLENTY (64 * OB_MIB)

_Thread_local ob_attempt ob_last_attempt;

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

typedef struct attempts {
    ob_room_wait wait;
    bool has_seen_plenty, is_load;
} attempts;

static bool await_room(attempts *state)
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
    bool has_just_come = (state->wait.since != 0 || state->wait.quiet_tries > 0) && !state->has_seen_plenty;
    state->has_seen_plenty = true;
    return has_just_come;
}

/* What these take of host memory shows only afterwards, so they are refused to a key that is over its limit. */
static bool takes_host_memory(ob_op op)
{
    return op == OB_OP_cuDevicePrimaryCtxRetain || op == OB_OP_cuCtxCreate_v2 || op == OB_OP_cuCtxCreate_v3 ||
           op == OB_OP_cuModuleLoadDataEx || op == OB_OP_cuLibraryLoadData;
}

static bool begin_attempt(attempts *state, ob_op op)
{
    state->is_load = op == OB_OP_cuModuleLoadDataEx || op == OB_OP_cuLibraryLoadData;
    ob_last_attempt = (ob_attempt){OB_RESOURCE_GPU, OB_CURRENT_DEVICE, 0};
    ob_room_begin_allocating();
    uint64_t lacking = takes_host_memory(op) ? ob_accounting_host_lack(0) : 0;
    if (lacking > 0)
        ob_last_attempt = (ob_attempt){OB_RESOURCE_KEY_HOST, OB_HOST, lacking};
    return lacking == 0;
}

/* The client gives back its headroom, and repeats the call, before any other session is troubled. */
static bool is_for_the_client(const attempts *state)
{
    const ob_call *call = ob_call_current();
    return call != NULL && !call->is_dispatchers && !state->is_load && ob_account_headroom(ob_own_account) > 0;
}

static bool tries_again(attempts *state, CUresult result)
{
    ob_room_end_allocating();
    return result == CUDA_ERROR_OUT_OF_MEMORY && !ob_is_drawing && !is_for_the_client(state) && await_room(state);
}

#include "generated/retry_wrappers.h"

void ob_quota_install_retries(void)
{
    install_wrappers();
}
