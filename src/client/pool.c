/* Stream-ordered pools. Allocating waits, since only the driver knows the address and whether there is room. */
#include "client/capture.h"
#include "client/entry.h"
#include "client/host_memory.h"
#include "client/memory.h"
#include "client/records.h"
#include "client/shareable.h"
#include "generated/client_calls.h"

/* Only pools whose memory the host can reach have a record. */
typedef struct host_pool {
    ob_node node;
    ob_range_kind kind;
} host_pool;

static CUresult note_pool(CUmemoryPool handle, CUmemLocation location, CUmemAllocationType type)
{
    if (type != CU_MEM_ALLOCATION_TYPE_MANAGED && !ob_location_is_host(location))
        return CUDA_SUCCESS;
    host_pool *pool = ob_record_ensure(OB_HANDLE_CUmemoryPool, ob_handle_of(handle), sizeof *pool, NULL, NULL);
    if (pool == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    pool->kind = type == CU_MEM_ALLOCATION_TYPE_MANAGED ? OB_RANGE_MANAGED : OB_RANGE_PINNED;
    return CUDA_SUCCESS;
}

CUresult ob_cuMemPoolCreate(ob_thread *thread, CUmemoryPool *pool, const CUmemPoolProps *poolProps)
{
    CUresult result = ob_call_cuMemPoolCreate(thread, pool, poolProps);
    return result == CUDA_SUCCESS ? note_pool(*pool, poolProps->location, poolProps->allocType) : result;
}

CUresult ob_cuMemGetDefaultMemPool(ob_thread *thread, CUmemoryPool *pool_out, CUmemLocation *location,
                                   CUmemAllocationType type)
{
    CUresult result = ob_call_cuMemGetDefaultMemPool(thread, pool_out, location, type);
    return result == CUDA_SUCCESS ? note_pool(*pool_out, location != NULL ? *location : (CUmemLocation){0}, type)
                                  : result;
}

CUresult ob_cuMemGetMemPool(ob_thread *thread, CUmemoryPool *pool, CUmemLocation *location, CUmemAllocationType type)
{
    CUresult result = ob_call_cuMemGetMemPool(thread, pool, location, type);
    return result == CUDA_SUCCESS ? note_pool(*pool, location != NULL ? *location : (CUmemLocation){0}, type) : result;
}

CUresult ob_cuMemPoolDestroy(ob_thread *thread, CUmemoryPool pool)
{
    CUresult result = ob_call_cuMemPoolDestroy(thread, pool);
    if (result == CUDA_SUCCESS)
        ob_record_remove(OB_HANDLE_CUmemoryPool, pool);
    return result;
}

/* The program gets ordinary pinned or managed memory. The pool's own lies unused, and keeps its limits and counts true.
 */
static CUresult stand_in_for(ob_thread *thread, ob_memory_facts *facts, const host_pool *pool)
{
    ob_context *context;
    uint64_t base;
    unsigned flags = pool->kind == OB_RANGE_MANAGED ? CU_MEM_ATTACH_GLOBAL : CU_MEMHOSTALLOC_DEVICEMAP;
    CUresult result = ob_context_usable(thread, &context);
    if (result == CUDA_SUCCESS)
        result = ob_host_memory_allocate(thread, facts->size, pool->kind, flags, &base);
    ob_range *range = result == CUDA_SUCCESS ? ob_range_at(base) : NULL;
    if (range != NULL) {
        range->pool = pool->node.id;
        range->in_pool = facts->address;
        facts->address = base;
    }
    return result;
}

static CUresult free_stand_in(ob_thread *thread, ob_range range, ob_stream *stream)
{
    if (ob_capture_is_any_active())
        return ob_unsupported("freeing a pool's host or managed memory during a capture");
    CUstream handle = stream->handle;
    CUresult result = ob_stream_synchronize(thread, stream);
    if (result == CUDA_SUCCESS)
        result = ob_host_memory_free(thread, range.base, range.kind);
    return result == CUDA_SUCCESS ? ob_cuMemFreeAsync(thread, range.in_pool, handle) : result;
}

static CUresult allocate(ob_thread *thread, CUdeviceptr *address, size_t size, CUmemoryPool pool, CUstream handle)
{
    ob_stream *stream;
    CUresult result = address != NULL ? ob_stream_resolve(thread, handle, &stream) : CUDA_ERROR_INVALID_VALUE;
    if (result != CUDA_SUCCESS)
        return result;
    ob_memory_facts facts;
    bool for_graph = ob_capture_includes(stream);
    const host_pool *found = ob_record_find(OB_HANDLE_CUmemoryPool, pool);
    host_pool on_host = found != NULL && size > 0 ? *found : (host_pool){0};
    if (on_host.node.id != 0 && for_graph)
        return ob_unsupported("a graph that allocates host or managed memory");
    ob_shareable_sweep(thread);
    if ((result = ob_call_obPoolAllocate(thread, &facts, size, pool, stream->handle)) != CUDA_SUCCESS)
        return result;
    ob_range *range = NULL;
    result = on_host.node.id != 0 ? stand_in_for(thread, &facts, &on_host) : ob_memory_note(&facts, NULL, &range);
    if (result != CUDA_SUCCESS)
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
    if (range != NULL && range->pool != 0)
        return free_stand_in(thread, *range, stream);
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
    ob_range *range = ob_range_at(ptr);
    if (range != NULL && range->pool != 0)
        return ob_unsupported("sharing a pool of host memory between processes");
    CUresult result = ob_call_obPoolExportPointer(thread, shareData_out, ptr);
    if (result == CUDA_SUCCESS && (range = ob_range_at(ptr)) != NULL)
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
