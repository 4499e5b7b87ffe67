#include "server/process/device_resource.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/table.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ob_table issued;

CUresult ob_device_resource_remember(const CUdevResource *resource)
{
    uint64_t key = ob_hash(0, resource, sizeof *resource);
    CUresult result = CUDA_SUCCESS;
    pthread_mutex_lock(&lock);
    if (ob_table_get(&issued, key) == NULL) {
        CUdevResource *kept = malloc(sizeof *kept);
        if (kept == NULL || !ob_table_put(&issued, key, memcpy(kept, resource, sizeof *kept))) {
            free(kept);
            result = CUDA_ERROR_OUT_OF_MEMORY;
        }
    }
    pthread_mutex_unlock(&lock);
    return result;
}

CUresult ob_device_resource_check(const CUdevResource *resource)
{
    if (resource->type == CU_DEV_RESOURCE_TYPE_INVALID)
        return CUDA_ERROR_INVALID_RESOURCE_TYPE;
    pthread_mutex_lock(&lock);
    const void *given = resource, *kept = ob_table_get(&issued, ob_hash(0, given, sizeof *resource));
    pthread_mutex_unlock(&lock);
    bool was_issued = kept != NULL && memcmp(kept, given, sizeof *resource) == 0;
    return was_issued ? CUDA_SUCCESS : CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION;
}
