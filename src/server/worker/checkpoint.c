/* A program's checkpoint of itself. No process id of the client's reaches the driver. */
#include <limits.h>
#include <unistd.h>

#include "server/core/driver.h"
#include "server/quota/quota.h"
#include "server/worker/upkeep.h"

enum { MAX_CONTEXTS = 256 };

CUresult ob_serve_obProcessState(int of_worker, CUprocessState *state)
{
    return ob_driver.cuCheckpointProcessGetState(of_worker ? getpid() : INT_MAX, state); /* Linux has no such id */
}

CUresult ob_serve_obProcessCheckpoint(void)
{
    CUcontext contexts[MAX_CONTEXTS];
    size_t count = ob_quota_list_contexts(contexts, MAX_CONTEXTS);
    CUresult result = CUDA_SUCCESS;
    for (size_t i = 0; result == CUDA_SUCCESS && i < ob_min(count, MAX_CONTEXTS); i++)
        if ((result = ob_driver.cuCtxSetCurrent(contexts[i])) == CUDA_SUCCESS)
            result = ob_driver.cuCtxSynchronize();
    ob_driver.cuCtxSetCurrent(NULL);
    return result != CUDA_SUCCESS || count == 0 ? result : ob_upkeep_park_now();
}
