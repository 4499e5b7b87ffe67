/* The one answer from the driver's undocumented tables that depends on the GPU. */
#include <string.h>

#include "server/driver.h"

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
    CUresult (*get)(uint8_t **, size_t *) = ((void *const *)table)[GET_TOPOLOGY];
    CUresult (*release)(uint8_t *, size_t) = ((void *const *)table)[FREE_TOPOLOGY];

    uint8_t *found = NULL;
    CUresult result = get(&found, size);
    if (result != CUDA_SUCCESS || found == NULL)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_NOT_SUPPORTED;
    if (*size <= OB_MAX_TOPOLOGY)
        memcpy(bytes, found, *size);
    release(found, *size);
    return *size <= OB_MAX_TOPOLOGY ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}
