/* The one answer from the driver's undocumented tables that depends on the GPU. */
#include <string.h>

#include "server/core/driver.h"

enum { GET_TOPOLOGY = 4, FREE_TOPOLOGY = 13 };

CUresult ob_serve_obTopology(uint8_t *bytes, size_t *size)
{
    CUuuid id;
    memcpy(&id, "\x17\x34\xdc\x26\x80\x0d\x47\x45\x87\x26\xc0\xf1\xe7\xdd\x8b\xca", sizeof id);
    const void *table;
    if (bytes == NULL || size == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    if (ob_driver.cuGetExportTable(&table, &id) != CUDA_SUCCESS ||
        *(const size_t *)table <= FREE_TOPOLOGY * sizeof table)
        return CUDA_ERROR_NOT_SUPPORTED;
    CUresult (*get)(uint8_t **, void **) = ((void *const *)table)[GET_TOPOLOGY];
    CUresult (*release)(uint8_t *, void *) = ((void *const *)table)[FREE_TOPOLOGY];

    CUdevice device;
    int multiprocessors = 0;
    if (ob_driver.cuCtxGetDevice(&device) == CUDA_SUCCESS)
        ob_driver.cuDeviceGetAttribute(&multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
    *size = ob_min((size_t)multiprocessors / 2, OB_MAX_TOPOLOGY);

    uint8_t *found = NULL;
    void *token = NULL;
    CUresult result = get(&found, &token);
    if (result != CUDA_SUCCESS || found == NULL)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_NOT_SUPPORTED;
    memcpy(bytes, found, *size);
    release(found, token);
    return CUDA_SUCCESS;
}
