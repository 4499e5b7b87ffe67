/* Memory from stream-ordered pools. That of a pool with an arena is carved out here. For any other pool, and for a
 * graph, only the driver knows the address and whether there is room. */
#include "client/memory/pool.h"

#include "base/table.h"
#include "client/memory/host_memory.h"
#include "client/memory/memory.h"
#include "client/memory/pool_carving.h"
#include "client/memory/pool_mirror.h"
#include "client/memory/pool_settings.h"
#include "client/memory/shareable.h"
#include "client/model/capture.h"
#include "client/session/entry.h"
#include "client/session/records.h"
#include "client/session/window.h"
#include "generated/client_calls.h"

/* ---- Stand-ins ----
 * The program gets ordinary pinned or managed memory. The pool's own lies unused, and keeps its limits and counts true.
 */

typedef struct stand_in {
    CUdeviceptr base;
    uint64_t serial;
} stand_in;

static ob_buffer freed;     /* stand-ins that wait for captures to end */
static ob_table graphs_own; /* the bases of those for graphs, by the driver's address. Each launch uses them again. */

static CUresult stand_in_for(ob_thread *thread, CUdeviceptr *address, size_t size, ob_range_kind kind, ob_handle pool,
                             bool for_graph)
{
    ob_context *context;
    uint64_t base;
    unsigned flags = kind == OB_RANGE_MANAGED ? CU_MEM_ATTACH_GLOBAL : 0;
    CUresult result = ob_context_usable(thread, &context);
    if (result == CUDA_SUCCESS)
        result = ob_host_memory_allocate(thread, size, kind, flags, &base);
    ob_range *range = result == CUDA_SUCCESS ? ob_range_at(base) : NULL;
    if (range == NULL)
        return result;
    if (for_graph && !ob_table_put(&graphs_own, *address, ob_pointer_to(base)))
        return CUDA_ERROR_OUT_OF_MEMORY;
    range->pool = for_graph ? 0 : pool;
    range->in_pool = *address;
    *address = base;
    return CUDA_SUCCESS;
}

bool ob_pool_is_for_host(const CUmemPoolProps *properties)
{
    return properties->allocType == CU_MEM_ALLOCATION_TYPE_MANAGED || ob_location_is_host(properties->location);
}

CUresult ob_pool_stand_in_for_node(ob_thread *thread, CUDA_MEM_ALLOC_NODE_PARAMS_v2 *node)
{
    bool managed = node->poolProps.allocType == CU_MEM_ALLOCATION_TYPE_MANAGED;
    return stand_in_for(thread, &node->dptr, node->bytesize, managed ? OB_RANGE_MANAGED : OB_RANGE_PINNED, 0, true);
}

CUdeviceptr ob_pool_address_for_driver(CUdeviceptr address)
{
    const ob_range *range = ob_range_at(address);
    return range != NULL && range->base == address && range->in_pool != 0 ? range->in_pool : address;
}

CUdeviceptr ob_pool_address_for_program(CUdeviceptr address)
{
    CUdeviceptr base = address != 0 ? ob_handle_of(ob_table_get(&graphs_own, address)) : 0;
    return base != 0 && ob_pool_address_for_driver(base) == address ? base : address;
}

/* Freeing host memory waits for the context's work, which a capture forbids. */
static CUresult release_freed(ob_thread *thread)
{
    CUresult result = CUDA_SUCCESS;
    while (result == CUDA_SUCCESS && freed.size > 0 && !ob_capture_is_any_active()) {
        stand_in last;
        freed.size -= sizeof last;
        memcpy(&last, freed.bytes + freed.size, sizeof last);
        const ob_range *range = ob_memory_with_serial(last.base, last.serial);
        if (range != NULL)
            result = ob_host_memory_free(thread, range->base, range->kind);
    }
    return result;
}

/* The driver judges the call, by the pool's own memory. */
static CUresult free_stand_in(ob_thread *thread, ob_range range, ob_stream *stream)
{
    CUstream handle = stream->handle;
    CUresult result = ob_submit_cuMemFreeAsync(thread, OB_WAIT, range.in_pool, handle);
    if (result != CUDA_SUCCESS)
        return result;
    ob_stream_note_work_by_handle(thread, handle);
    ob_range *still = ob_memory_with_serial(range.base, range.serial);
    if (still == NULL || range.pool == 0)
        return CUDA_SUCCESS;
    uint8_t *room = ob_buffer_extend(&freed, sizeof(stand_in));
    if (room == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    memcpy(room, &(stand_in){range.base, range.serial}, sizeof(stand_in));
    still->pool = still->in_pool = 0;
    if (!ob_capture_is_any_active() && (result = ob_stream_resolve(thread, handle, &stream)) == CUDA_SUCCESS)
        result = ob_stream_synchronize(thread, stream);
    return result == CUDA_SUCCESS ? release_freed(thread) : result;
}

/* ---- Allocating and freeing ---- */

static CUresult allocate_in_driver(ob_thread *thread, CUdeviceptr *address, size_t size, CUmemoryPool pool,
                                   const ob_stream *stream)
{
    CUresult result;
    CUstream handle = stream->handle;
    ob_memory_facts facts;
    bool for_graph = ob_capture_includes(stream);
    const ob_pool *found = ob_pool_find(pool);
    ob_pool on_host = found != NULL && found->kind != OB_RANGE_DEVICE && size > 0 ? *found : (ob_pool){0};
    ob_shareable_sweep(thread);
    if ((result = ob_call_obPoolAllocate(thread, &facts, size, pool, stream->handle)) != CUDA_SUCCESS)
        return ob_window_explain(thread->session, result);
    ob_range *range = NULL;
    if (on_host.is_shareable && !for_graph)
        result = ob_pool_mirror_open(thread, &facts, pool);
    else if (on_host.node.id != 0)
        result = stand_in_for(thread, &facts.address, size, on_host.kind, on_host.node.id, for_graph);
    else
        result = ob_memory_note(thread, &facts, NULL, &range);
    if (result != CUDA_SUCCESS)
        ob_submit_cuMemFreeAsync(thread, OB_WAIT, facts.address, handle);
    else
        *address = facts.address;
    if (range != NULL)
        range->frees_surely = !for_graph;
    ob_stream_note_work_by_handle(thread, handle);
    return result;
}

/* Whether a capture in another stream may make the driver refuse to allocate or free in this one. */
static bool is_in_doubt(const ob_thread *thread, const ob_stream *stream)
{
    return ob_capture_is_any_active() &&
           (thread->capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED || ob_stream_may_meet_capture(stream));
}

/* The driver judges an allocation and a free of its own. */
static CUresult try_in_driver(ob_thread *thread, ob_stream *stream)
{
    CUresult result = ob_call_obPoolTry(thread, stream->handle);
    bool is_gone = stream->handle != CU_STREAM_LEGACY && ob_record_is_removed(&stream->node);
    return result == CUDA_SUCCESS && is_gone ? CUDA_ERROR_INVALID_HANDLE : result;
}

static CUresult allocate(ob_thread *thread, CUdeviceptr *address, size_t size, CUmemoryPool chosen, CUstream handle)
{
    ob_stream *stream;
    CUresult result = address != NULL ? ob_stream_resolve(thread, handle, &stream) : CUDA_ERROR_INVALID_VALUE;
    if (result != CUDA_SUCCESS)
        return result;
    if (ob_capture_includes(stream))
        return allocate_in_driver(thread, address, size, chosen, stream);
    CUmemoryPool pool = chosen;
    if (pool == NULL && ob_cuDeviceGetMemPool(thread, &pool, stream->context->facts.device) != CUDA_SUCCESS)
        pool = NULL;
    if (ob_pool_arena(pool) == NULL || (size == 0 && ob_capture_is_any_active()))
        return allocate_in_driver(thread, address, size, chosen, stream);
    if (size == 0) {
        *address = 0;
        return CUDA_SUCCESS;
    }
    if (is_in_doubt(thread, stream) && (result = try_in_driver(thread, stream)) != CUDA_SUCCESS)
        return result;
    ob_shareable_sweep(thread);
    ob_arena *arena = ob_pool_arena(pool);
    return arena != NULL ? ob_carve(thread, arena, size, stream, address) : CUDA_ERROR_INVALID_VALUE;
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

static CUresult free_in_arena(ob_thread *thread, CUdeviceptr address, ob_stream *stream)
{
    uint64_t serial = ob_memory_serial(address);
    if (serial == 0 || ob_capture_includes(stream))
        return ob_submit_cuMemFreeAsync(thread, OB_WAIT, ob_address_of_nothing(thread), stream->handle);
    CUresult result = is_in_doubt(thread, stream) ? try_in_driver(thread, stream) : CUDA_SUCCESS;
    ob_range *range = ob_memory_with_serial(address, serial);
    if (result != CUDA_SUCCESS || range == NULL)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_INVALID_VALUE;
    return ob_carved_free(thread, range, stream);
}

CUresult ob_cuMemFreeAsync(ob_thread *thread, CUdeviceptr dptr, CUstream hStream)
{
    ob_stream *stream;
    CUresult result = ob_stream_resolve(thread, hStream, &stream);
    if (result != CUDA_SUCCESS)
        return result;
    if (ob_arenas_hold(dptr))
        return free_in_arena(thread, dptr, stream);
    if (dptr == 0 && !ob_capture_is_any_active())
        return CUDA_SUCCESS;
    uint64_t serial = ob_memory_serial(dptr);
    const ob_range *range = ob_memory_with_serial(dptr, serial);
    if (range != NULL && ob_pool_is_mirrored(range) && !ob_capture_includes(stream))
        return ob_pool_mirror_free(thread, range, stream);
    if (range != NULL && range->in_pool != 0)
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
    CUresult result = ob_shareable_take_in(thread, handle, handleType, &shareable);
    if (result != CUDA_SUCCESS)
        return result;
    return ob_shareable_note_import(thread, ob_call_obPoolImport(thread, pool_out, shareable, handleType, flags));
}

CUresult ob_cuMemPoolExportPointer(ob_thread *thread, CUmemPoolPtrExportData *shareData_out, CUdeviceptr ptr)
{
    ob_range *range = ob_range_at(ptr);
    bool stands_in = range != NULL && range->in_pool != 0 && !ob_pool_is_mirrored(range);
    CUresult result = ob_call_obPoolExportPointer(thread, shareData_out, stands_in ? range->in_pool : ptr);
    if (result == CUDA_SUCCESS && stands_in) /* driver 580 refuses that itself */
        return ob_unsupported("sharing a pool of managed memory between processes");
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
    CUresult result = ob_shareable_note_import(thread, ob_call_obPoolImportPointer(thread, &facts, pool, *shareData));
    if (result != CUDA_SUCCESS)
        return result;
    result = facts.type == CU_MEMORYTYPE_HOST ? ob_pool_mirror_open(thread, &facts, pool)
                                              : ob_memory_note(thread, &facts, NULL, &range);
    if (result != CUDA_SUCCESS)
        ob_submit_cuMemFree_v2(thread, OB_WAIT, facts.address);
    else
        *ptr_out = facts.address;
    return result;
}
