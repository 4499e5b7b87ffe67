/* Stream-ordered pools. */
#include "server/core/driver.h"
#include "server/memory/graph_memory.h"
#include "server/memory/memory.h"
#include "server/memory/offers.h"

CUresult ob_serve_cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attr, void *value)
{
    return ob_pool_attribute_size(attr) > 0 ? ob_driver.cuMemPoolSetAttribute(pool, attr, value)
                                            : CUDA_ERROR_INVALID_VALUE;
}

CUresult ob_serve_cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attr, void *value)
{
    return ob_pool_attribute_size(attr) > 0 ? ob_driver.cuMemPoolGetAttribute(pool, attr, value)
                                            : CUDA_ERROR_INVALID_VALUE;
}

/* A captured allocation is a graph's. False when out of memory. */
static bool note_if_captured(CUdeviceptr address, size_t size, CUstream stream)
{
    CUstreamCaptureStatus status;
    return ob_driver.cuStreamIsCapturing(stream, &status) != CUDA_SUCCESS || status == CU_STREAM_CAPTURE_STATUS_NONE ||
           ob_graph_memory_note(address, size);
}

CUresult ob_serve_obPoolAllocate(ob_memory_facts *facts, size_t size, CUmemoryPool pool, CUstream stream)
{
    if (facts == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result = pool != NULL ? ob_driver.cuMemAllocFromPoolAsync(&facts->address, size, pool, stream)
                                   : ob_driver.cuMemAllocAsync(&facts->address, size, stream);
    if (result == CUDA_SUCCESS && size > 0 && !note_if_captured(facts->address, size, stream))
        result = CUDA_ERROR_OUT_OF_MEMORY;
    if (result == CUDA_SUCCESS && size > 0)
        ob_memory_describe(facts->address, facts);
    facts->size = size;
    return result;
}

CUresult ob_serve_obPoolTry(CUstream stream)
{
    CUdeviceptr address;
    CUresult result = ob_driver.cuMemAllocAsync(&address, 0, stream);
    return result == CUDA_SUCCESS ? ob_driver.cuMemFreeAsync(address, stream) : result;
}

CUresult ob_serve_obPoolExport(ob_shareable *shareable, CUmemoryPool pool, CUmemAllocationHandleType type,
                               unsigned long long flags)
{
    CUresult result = shareable != NULL ? ob_driver.cuMemPoolExportToShareableHandle(shareable, pool, type, flags)
                                        : CUDA_ERROR_INVALID_VALUE;
    return result == CUDA_SUCCESS ? ob_offer_shareable(OB_OFFER_POOL, type, shareable) : result;
}

CUresult ob_serve_obPoolImport(CUmemoryPool *pool, ob_shareable shareable, CUmemAllocationHandleType type,
                               unsigned long long flags)
{
    void *os_handle;
    CUresult result = ob_offer_redeem_shareable(OB_OFFER_POOL, type, &shareable, &os_handle);
    if (result != CUDA_SUCCESS)
        return result;
    result = ob_driver.cuMemPoolImportFromShareableHandle(pool, os_handle, type, flags);
    ob_offer_close_shareable(type, os_handle);
    return result;
}

CUresult ob_serve_obPoolExportPointer(CUmemPoolPtrExportData *data, CUdeviceptr address)
{
    CUresult result = data != NULL ? ob_driver.cuMemPoolExportPointer(data, address) : CUDA_ERROR_INVALID_VALUE;
    return result == CUDA_SUCCESS ? ob_offer_handle(OB_OFFER_POOL_POINTER, data, address) : result;
}

CUresult ob_serve_obPoolImportPointer(ob_memory_facts *facts, CUmemoryPool pool, CUmemPoolPtrExportData data)
{
    CUresult result = facts != NULL ? ob_offer_redeem_handle(OB_OFFER_POOL_POINTER, &data) : CUDA_ERROR_INVALID_VALUE;
    if (result == CUDA_SUCCESS)
        result = ob_driver.cuMemPoolImportPointer(&facts->address, pool, &data);
    if (result == CUDA_SUCCESS)
        ob_memory_describe(facts->address, facts);
    return result;
}
