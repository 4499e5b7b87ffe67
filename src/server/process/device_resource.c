/* Device resources. Most of a CUdevResource is the driver's private bytes, which it trusts, so only those that it gave
 * out may come back. */
#include <pthread.h>
#include <stdlib.h>

#include "base/table.h"
#include "server/core/call.h"
#include "server/core/driver.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ob_table issued;

static CUresult remember(const CUdevResource *resources, size_t count, CUresult result)
{
    pthread_mutex_lock(&lock);
    for (size_t i = 0; resources != NULL && i < count && result == CUDA_SUCCESS; i++) {
        uint64_t key = ob_hash(0, &resources[i], sizeof *resources);
        if (ob_table_get(&issued, key) != NULL)
            continue;
        CUdevResource *kept = malloc(sizeof *kept);
        if (kept == NULL || !ob_table_put(&issued, key, memcpy(kept, &resources[i], sizeof *kept))) {
            free(kept);
            result = CUDA_ERROR_OUT_OF_MEMORY;
        }
    }
    pthread_mutex_unlock(&lock);
    return result;
}

static CUresult check(const CUdevResource *resources, size_t count)
{
    CUresult result = CUDA_SUCCESS;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; resources != NULL && i < count && result == CUDA_SUCCESS; i++) {
        const void *given = &resources[i], *kept = ob_table_get(&issued, ob_hash(0, given, sizeof *resources));
        if (resources[i].type == CU_DEV_RESOURCE_TYPE_INVALID)
            result = CUDA_ERROR_INVALID_RESOURCE_TYPE;
        else if (kept == NULL || memcmp(kept, given, sizeof *resources) != 0)
            result = CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION;
    }
    pthread_mutex_unlock(&lock);
    return result;
}

CUresult ob_serve_cuDeviceGetDevResource(CUdevice device, CUdevResource *resource, CUdevResourceType type)
{
    return remember(resource, 1, ob_driver.cuDeviceGetDevResource(device, resource, type));
}

CUresult ob_serve_cuCtxGetDevResource(CUcontext hCtx, CUdevResource *resource, CUdevResourceType type)
{
    return remember(resource, 1, ob_driver.cuCtxGetDevResource(hCtx, resource, type));
}

CUresult ob_serve_cuGreenCtxGetDevResource(CUgreenCtx hCtx, CUdevResource *resource, CUdevResourceType type)
{
    return remember(resource, 1, ob_driver.cuGreenCtxGetDevResource(hCtx, resource, type));
}

CUresult ob_serve_cuDevSmResourceSplitByCount(CUdevResource *result, unsigned int *nbGroups, const CUdevResource *input,
                                              CUdevResource *remaining, unsigned int useFlags, unsigned int minCount)
{
    CUresult outcome = nbGroups != NULL ? check(input, 1) : CUDA_ERROR_INVALID_VALUE;
    if (outcome != CUDA_SUCCESS)
        return outcome;
    unsigned room = *nbGroups;
    outcome = ob_driver.cuDevSmResourceSplitByCount(result, nbGroups, input, remaining, useFlags, minCount);
    return remember(remaining, 1, remember(result, ob_min(room, *nbGroups), outcome));
}

CUresult ob_serve_cuDevResourceGenerateDesc(CUdevResourceDesc *phDesc, CUdevResource *resources,
                                            unsigned int nbResources)
{
    CUresult result = check(resources, nbResources);
    return result == CUDA_SUCCESS ? ob_driver.cuDevResourceGenerateDesc(phDesc, resources, nbResources) : result;
}
