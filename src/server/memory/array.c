#include "server/memory/array.h"

#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/core/handles.h"
#include "server/memory/virtual_memory.h"

void ob_array_forget_if_dead(ob_handle_kind kind, void *handle)
{
    void **real = handle;
    if (!ob_handles_knows(kind, *real))
        *real = NULL;
}

void ob_array_export(ob_handle_kind kind, void *handle)
{
    ob_array_forget_if_dead(kind, handle);
    ob_call_export_all(ob_call_current(), kind, handle, sizeof(void *), 0, false);
}

CUresult ob_array_import(CUresourcetype type, void *handle)
{
    ob_call *call = ob_call_current();
    if (type == CU_RESOURCE_TYPE_ARRAY)
        ob_call_import_all(call, OB_HANDLE_CUarray, handle, sizeof(CUarray));
    if (type == CU_RESOURCE_TYPE_MIPMAPPED_ARRAY)
        ob_call_import_all(call, OB_HANDLE_CUmipmappedArray, handle, sizeof(CUmipmappedArray));
    return call->refusal;
}

static CUresult import_mapping(CUarrayMapInfo *mapping)
{
    CUmemGenericAllocationHandle memory = mapping->memHandle.memHandle;
    if ((mapping->resourceType != CU_RESOURCE_TYPE_ARRAY &&
         mapping->resourceType != CU_RESOURCE_TYPE_MIPMAPPED_ARRAY) ||
        (memory != 0 && !ob_allocation_is_held(memory)))
        return CUDA_ERROR_INVALID_VALUE;
    return ob_array_import(mapping->resourceType, &mapping->resource);
}

CUresult ob_serve_cuMemMapArrayAsync(CUarrayMapInfo *mapInfoList, unsigned int count, CUstream hStream)
{
    CUresult result = mapInfoList != NULL || count == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
    for (unsigned i = 0; result == CUDA_SUCCESS && i < count; i++)
        result = import_mapping(&mapInfoList[i]);
    return result == CUDA_SUCCESS ? ob_driver.cuMemMapArrayAsync(mapInfoList, count, hStream) : result;
}
