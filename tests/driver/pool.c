/* Stream-ordered pools. They keep nothing in reserve, and a graph's memory is never given back. */
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "graph_heap.h"
#include "packing.h"
#include "stream.h"

enum { STEP = 32 << 20 };

/* Never freed, so that its memory may outlive it. */
struct CUmemPoolHandle_st {
    td_object object;
    td_device *device;
    CUmemAllocationHandleType handle_types;
    bool on_host;
    size_t max_size; /* or zero */
    uint64_t attributes[CU_MEMPOOL_ATTR_USED_MEM_HIGH + 1];
    CUmemAccess_flags access[TD_MAX_DEVICES];
};

static CUmemoryPool defaults[TD_MAX_DEVICES], chosen[TD_MAX_DEVICES];
static CUmemoryPool *all_pools; /* so that no leak is reported */
static size_t pool_count;

static void release(void *pool)
{
    CUmemoryPool *current = &chosen[((CUmemoryPool)pool)->device->ordinal];
    *current = *current == pool ? NULL : *current;
}

static const td_kind pool_kind = {release};

#define TD_ENTER_POOL(pool)                                                                                            \
    TD_ENTER();                                                                                                        \
    TD_VALID(td_object_is(pool, &pool_kind))

static CUmemoryPool create(td_device *device, CUmemAllocationHandleType handle_types)
{
    CUmemoryPool pool = td_object_create(&pool_kind, sizeof *pool, NULL);
    pool->device = device;
    pool->handle_types = handle_types;
    pool->access[device->ordinal] = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    for (int i = CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES; i < CU_MEMPOOL_ATTR_RELEASE_THRESHOLD; i++)
        pool->attributes[i] = 1;
    all_pools = td_grow(all_pools, pool_count + 1, sizeof(CUmemoryPool));
    return all_pools[pool_count++] = pool;
}

static CUmemoryPool pool_of(td_device *device, bool current)
{
    if (defaults[device->ordinal] == NULL)
        defaults[device->ordinal] = create(device, CU_MEM_HANDLE_TYPE_NONE);
    return current && chosen[device->ordinal] != NULL ? chosen[device->ordinal] : defaults[device->ordinal];
}

static CUresult get_pool(CUmemoryPool *pool, CUdevice ordinal, bool current)
{
    TD_ENTER_DEVICE(device, ordinal);
    TD_VALID(pool != NULL);
    *pool = pool_of(device, current);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *pool, CUdevice ordinal)
{
    return get_pool(pool, ordinal, false);
}

CUresult cuDeviceGetMemPool(CUmemoryPool *pool, CUdevice ordinal)
{
    return get_pool(pool, ordinal, true);
}

CUresult cuDeviceSetMemPool(CUdevice ordinal, CUmemoryPool pool)
{
    TD_ENTER_POOL(pool);
    TD_VALID(pool->device->ordinal == ordinal);
    chosen[ordinal] = pool;
    return CUDA_SUCCESS;
}

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *properties)
{
    TD_VALID(pool != NULL && properties != NULL && properties->allocType != CU_MEM_ALLOCATION_TYPE_INVALID);
    TD_ENTER_DEVICE(device, properties->location.id);
    *pool = create(device, properties->handleTypes);
    (*pool)->on_host = properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE;
    (*pool)->max_size = ob_align_up(properties->maxSize, STEP);
    return CUDA_SUCCESS;
}

CUresult cuMemPoolDestroy(CUmemoryPool pool)
{
    TD_ENTER_POOL(pool);
    TD_VALID(pool != defaults[pool->device->ordinal]);
    td_object_destroy(pool);
    return CUDA_SUCCESS;
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t kept)
{
    (void)kept;
    TD_ENTER_POOL(pool);
    return CUDA_SUCCESS;
}

static size_t size_of(CUmemPool_attribute attribute)
{
    return attribute < CU_MEMPOOL_ATTR_RELEASE_THRESHOLD ? sizeof(int) : sizeof(uint64_t);
}

CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value)
{
    TD_ENTER_POOL(pool);
    TD_VALID(value != NULL && attribute > 0 && attribute < OB_COUNT(pool->attributes));
    memcpy(value, &pool->attributes[attribute], size_of(attribute));
    return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value)
{
    TD_ENTER_POOL(pool);
    TD_VALID(value != NULL && attribute > 0 && attribute < OB_COUNT(pool->attributes));
    TD_VALID(attribute != CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT && attribute != CU_MEMPOOL_ATTR_USED_MEM_CURRENT);
    if (attribute <= CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) {
        memcpy(&pool->attributes[attribute], value, size_of(attribute));
        return CUDA_SUCCESS;
    }
    TD_VALID(*(const uint64_t *)value == 0);
    pool->attributes[attribute] = pool->attributes[attribute - 1];
    return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAccess(CUmemoryPool pool, const CUmemAccessDesc *access, size_t count)
{
    TD_ENTER_POOL(pool);
    TD_VALID(access != NULL || count == 0);
    for (size_t i = 0; i < count; i++) {
        td_device *device;
        TD_TRY(td_device_find(access[i].location.id, &device));
        pool->access[device->ordinal] = access[i].flags;
    }
    return CUDA_SUCCESS;
}

CUresult cuMemPoolGetAccess(CUmemAccess_flags *flags, CUmemoryPool pool, CUmemLocation *location)
{
    TD_VALID(flags != NULL && location != NULL);
    TD_ENTER_DEVICE(device, location->id);
    TD_VALID(td_object_is(pool, &pool_kind));
    *flags = pool->access[device->ordinal];
    return CUDA_SUCCESS;
}

/* Each count is followed by its high-water mark. */
static void count(CUmemoryPool pool, CUmemPool_attribute current, uint64_t change)
{
    pool->attributes[current] += change;
    pool->attributes[current + 1] = ob_max(pool->attributes[current + 1], pool->attributes[current]);
    if (current == CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)
        pool->device->used_memory += change;
}

/* Memory is in use until the call that frees it, and reserved until its stream gets there. */
static void end_use(td_allocation *allocation)
{
    if (!allocation->is_freed)
        count(allocation->source, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, -allocation->size);
    allocation->is_freed = true;
}

static void let_go(td_allocation *allocation)
{
    end_use(allocation);
    count(allocation->source, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, -allocation->size);
    munmap((void *)allocation->start, allocation->size);
}

static CUresult allocate_for_node(CUdeviceptr *address, size_t size, td_device *device, CUgraphNode node)
{
    node->params.alloc = (CUDA_MEM_ALLOC_NODE_PARAMS_v2){
        {CU_MEM_ALLOCATION_TYPE_PINNED, .location = {CU_MEM_LOCATION_TYPE_DEVICE, device->ordinal}}, .bytesize = size};
    TD_TRY(td_graph_heap_allocate(node, device));
    *address = node->params.alloc.dptr;
    return CUDA_SUCCESS;
}

static CUresult allocate(CUdeviceptr *address, size_t size, CUmemoryPool pool, CUstream stream)
{
    TD_VALID(address != NULL && td_object_is(pool, &pool_kind));
    if (stream->capture == NULL)
        TD_TRY(td_capture_refuse_unsafe());
    *address = 0;
    if (size == 0)
        return CUDA_SUCCESS;
    TD_REQUIRE(size <= TD_DEVICE_MEMORY - pool->device->used_memory, CUDA_ERROR_OUT_OF_MEMORY);
    TD_REQUIRE(pool->max_size == 0 || pool->attributes[CU_MEMPOOL_ATTR_USED_MEM_CURRENT] + size <= pool->max_size,
               CUDA_ERROR_OUT_OF_MEMORY);
    if (stream->capture != NULL)
        TD_TRY(td_stream_submit(stream, td_work_create(CU_GRAPH_NODE_TYPE_MEM_ALLOC, NULL, 0)));
    if (stream->capture != NULL && td_packs)
        return allocate_for_node(address, size, pool->device, stream->capture_tails.items[0]);
    td_allocation *allocation;
    TD_TRY(td_allocation_map(NULL, TD_POOLED, size, &allocation));
    allocation->device = pool->device;
    allocation->source = pool;
    allocation->in_host_pool = pool->on_host;
    allocation->let_go = let_go;
    allocation->of_graph = stream->capture != NULL;
    count(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, size);
    count(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, size);
    *address = allocation->start;
    return CUDA_SUCCESS;
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t size, CUstream handle)
{
    TD_ENTER_STREAM(stream, handle);
    return allocate(address, size, pool_of(stream->context->device, true), stream);
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *address, size_t size, CUmemoryPool pool, CUstream handle)
{
    TD_ENTER_STREAM(stream, handle);
    return allocate(address, size, pool, stream);
}

static CUresult run_free(const td_work *work, CUstream stream)
{
    (void)stream;
    TD_LOCKED();
    td_allocation *allocation = td_allocation_at((CUdeviceptr)work->word.address);
    if (allocation != NULL && allocation->id == work->word.value)
        td_object_destroy(allocation);
    return CUDA_SUCCESS;
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream handle)
{
    TD_ENTER_STREAM(stream, handle);
    if (stream->capture == NULL)
        TD_TRY(td_capture_refuse_unsafe());
    if (address == 0)
        return CUDA_SUCCESS;
    td_work of_graph = {.type = CU_GRAPH_NODE_TYPE_MEM_FREE};
    if (td_graph_heap_prepare_free(&of_graph, address))
        return td_stream_submit(stream, td_work_clone(&of_graph));
    td_allocation *allocation = td_allocation_at(address);
    TD_VALID(allocation != NULL && allocation->start == address &&
             (allocation->origin == TD_POOLED || allocation->origin == TD_DEVICE));
    TD_VALID(stream->capture == NULL || allocation->of_graph);
    if (stream->capture == NULL && allocation->let_go == let_go)
        end_use(allocation);
    td_work *work = td_work_create(CU_GRAPH_NODE_TYPE_MEM_FREE, stream->capture == NULL ? run_free : NULL, 0);
    work->word.address = (void *)address;
    work->word.value = allocation->id;
    return td_stream_submit(stream, work);
}

CUresult cuMemPoolExportToShareableHandle(void *file, CUmemoryPool pool, CUmemAllocationHandleType type,
                                          unsigned long long flags)
{
    TD_ENTER_POOL(pool);
    TD_VALID(file != NULL && flags == 0 && (type & pool->handle_types) == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    *(int *)file = memfd_create("test-driver-pool", MFD_CLOEXEC);
    return write(*(int *)file, &pool->on_host, 1) == 1 ? CUDA_SUCCESS : CUDA_ERROR_OPERATING_SYSTEM;
}

CUresult cuMemPoolImportFromShareableHandle(CUmemoryPool *pool, void *file, CUmemAllocationHandleType type,
                                            unsigned long long flags)
{
    TD_ENTER_DEVICE(device, 0);
    TD_VALID(pool != NULL && flags == 0 && fcntl((int)(intptr_t)file, F_GET_SEALS) >= 0);
    *pool = create(device, type);
    return pread((int)(intptr_t)file, &(*pool)->on_host, 1, 0) == 1 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemPoolExportPointer(CUmemPoolPtrExportData *data, CUdeviceptr address)
{
    TD_ENTER();
    td_allocation *allocation = td_allocation_at(address);
    TD_VALID(allocation != NULL && allocation->let_go == let_go && ((CUmemoryPool)allocation->source)->handle_types);
    return td_allocation_export(allocation, data);
}

CUresult cuMemPoolImportPointer(CUdeviceptr *address, CUmemoryPool pool, CUmemPoolPtrExportData *data)
{
    TD_ENTER_POOL(pool);
    TD_VALID(address != NULL && data != NULL);
    td_allocation *allocation;
    TD_TRY(td_allocation_import(NULL, data, &allocation));
    allocation->origin = TD_POOLED;
    allocation->device = pool->device;
    allocation->source = pool;
    allocation->in_host_pool = pool->on_host;
    *address = allocation->start;
    return CUDA_SUCCESS;
}
