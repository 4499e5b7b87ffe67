/* Stream-ordered pools. Allocating waits, since only the driver knows the address and whether there is room. */
#include "client/capture.h"
#include "client/entry.h"
#include "client/memory.h"
#include "client/shareable.h"
#include "generated/client_calls.h"

static CUresult allocate(ob_thread *thread, CUdeviceptr *address, size_t size, CUmemoryPool pool, CUstream handle)
{
    ob_stream *stream;
    CUresult result = address != NULL ? ob_stream_resolve(thread, handle, &stream) : CUDA_ERROR_INVALID_VALUE;
    if (result != CUDA_SUCCESS)
        return result;
    ob_memory_facts facts;
    bool for_graph = ob_capture_includes(stream);
    ob_shareable_sweep(thread);
    if ((result = ob_call_obPoolAllocate(thread, &facts, size, pool, stream->handle)) != CUDA_SUCCESS)
        return result;
    ob_range *range;
    if ((result = ob_memory_note(&facts, NULL, &range)) != CUDA_SUCCESS)
        ob_submit_cuMemFreeAsync(thread, OB_WAIT, facts.address, handle);
    else
        *address = facts.address;
    if (range != NULL)
        range->frees_surely = !for_graph;
    ob_stream_note_work_by_handle(thread, handle);
    return result;
}

CUresult ob_cuMemAllocAsync(ob_thread *thread, CUdeviceptr *dptr, size_t bytesize, CUstream hStream)
{
    return allocate(thread, dptr, bytesize, NULL, hStream);
}

CUresult ob_cuMemAllocFromPoolAsync(ob_thread *thread, CUdeviceptr *dptr, size_t bytesize, CUmemoryPool pool,
                                    CUstream hStream)
{
    return pool != NULL ? allocate(thread, dptr, bytesize, pool, hStream) : CUDA_ERROR_INVALID_VALUE;
}

CUresult ob_cuMemFreeAsync(ob_thread *thread, CUdeviceptr dptr, CUstream hStream)
{
    ob_stream *stream;
    CUresult result = ob_stream_resolve(thread, hStream, &stream);
    if (result != CUDA_SUCCESS)
        return result;
    uint64_t serial = ob_memory_serial(dptr);
    const ob_range *range = ob_memory_with_serial(dptr, serial);
    bool sure = range != NULL && range->frees_surely && range->device == stream->context->facts.device &&
                !ob_capture_is_any_active();
    if ((result = ob_submit_cuMemFreeAsync(thread, ob_post_if(sure), dptr, stream->handle)) != CUDA_SUCCESS)
        return result;
    ob_memory_forget(dptr, serial);
    ob_stream_note_work_by_handle(thread, hStream); /* so that the next wait reaches the driver, which trims then */
    return CUDA_SUCCESS;
}

CUresult ob_cuMemPoolExportToShareableHandle(ob_thread *thread, void *handle_out, CUmemoryPool pool,
                                             CUmemAllocationHandleType handleType, unsigned long long flags)
{
    ob_shareable shareable;
    CUresult result = ob_call_obPoolExport(thread, handle_out != NULL ? &shareable : NULL, pool, handleType, flags);
    return result == CUDA_SUCCESS ? ob_shareable_hand_out(thread, &shareable, handleType, handle_out) : result;
}

CUresult ob_cuMemPoolImportFromShareableHandle(ob_thread *thread, CUmemoryPool *pool_out, void *handle,
                                               CUmemAllocationHandleType handleType, unsigned long long flags)
{
    ob_shareable shareable;
    CUresult result = ob_shareable_take_in(handle, handleType, &shareable);
    if (result != CUDA_SUCCESS)
        return result;
    return ob_shareable_note_import(ob_call_obPoolImport(thread, pool_out, shareable, handleType, flags));
}

CUresult ob_cuMemPoolExportPointer(ob_thread *thread, CUmemPoolPtrExportData *shareData_out, CUdeviceptr ptr)
{
    CUresult result = ob_call_obPoolExportPointer(thread, shareData_out, ptr);
    ob_range *range = ob_range_at(ptr);
    if (result == CUDA_SUCCESS && range != NULL)
        range->frees_surely = false; /* another process may count on the free having been queued */
    return result;
}

CUresult ob_cuMemPoolImportPointer(ob_thread *thread, CUdeviceptr *ptr_out, CUmemoryPool pool,
                                   CUmemPoolPtrExportData *shareData)
{
    if (ptr_out == NULL || shareData == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    ob_memory_facts facts;
    ob_range *range;
    CUresult result = ob_shareable_note_import(ob_call_obPoolImportPointer(thread, &facts, pool, *shareData));
    if (result != CUDA_SUCCESS)
        return result;
    if ((result = ob_memory_note(&facts, NULL, &range)) != CUDA_SUCCESS)
        ob_call_cuMemFree_v2(thread, facts.address);
    else
        *ptr_out = facts.address;
    return result;
}
