/* A pool counts for all that it has in reserve, used or not. */
#include <stdlib.h>

#include "server/quota/books.h"

/* A pool grows by this much at a time, and so may pass the limit by less. */
#define POOL_STEP (32 * OB_MIB)

struct ob_pool {
    struct ob_pool *next;
    CUmemoryPool handle; /* null once it is destroyed; its memory stays until that is freed */
    CUdevice device;     /* or OB_HOST */
    uint64_t counted, allocated;
};

static ob_pool *pools;

static ob_pool *find(CUmemoryPool handle)
{
    ob_pool *each = pools;
    while (each != NULL && (each->handle != handle || handle == NULL))
        each = each->next;
    return each;
}

static ob_pool *add(CUmemoryPool handle, CUdevice device)
{
    ob_pool *added = malloc(sizeof *added);
    if (added == NULL)
        return NULL;
    *added = (ob_pool){pools, handle, device, 0, 0};
    pools = added;
    return added;
}

static void recount(ob_pool *pool)
{
    cuuint64_t reserved = pool->allocated;
    if (pool->handle != NULL)
        ob_unmetered.cuMemPoolGetAttribute(pool->handle, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &reserved);
    ob_books_add(pool->device, reserved - pool->counted);
    pool->counted = reserved;
}

void ob_pools_survey(bool trim)
{
    for (ob_pool **link = &pools, *each; (each = *link) != NULL;) {
        if (trim && each->handle != NULL)
            ob_unmetered.cuMemPoolTrimTo(each->handle, 0);
        recount(each);
        if (each->handle == NULL && each->allocated == 0) {
            *link = each->next;
            free(each);
        } else {
            link = &each->next;
        }
    }
}

void ob_pool_note_free(ob_pool *pool, uint64_t size)
{
    pool->allocated -= size;
}

/* ---- From here on, the replacements take the lock. ---- */

/* What an imported pool or a device's default one is for shows in its first allocation. */
static ob_pool *find_or_add(CUmemoryPool handle, CUdeviceptr address, CUdevice device)
{
    if (find(handle) != NULL)
        return find(handle);
    unsigned type = 0;
    ob_unmetered.cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address);
    ob_unmetered.cuPointerGetAttribute(&device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address);
    return add(handle, type == CU_MEMORYTYPE_HOST || !ob_books_has_device(device) ? OB_HOST : device);
}

static uint64_t least_growth(const ob_pool *pool, uint64_t size)
{
    if (pool == NULL)
        return size;
    return size - ob_min(size, pool->counted - ob_min(pool->counted, pool->allocated));
}

/* False if the pool grew further past the limit than its step explains, as when its reserve was busy or in pieces. */
static bool note_allocation(CUmemoryPool handle, CUdeviceptr address, size_t size, CUdevice device, uint64_t advance)
{
    ob_pool *pool = find_or_add(handle, address, device);
    if (pool == NULL) {
        ob_books_add(device, advance);
        return true;
    }
    uint64_t before = pool->counted;
    pool->allocated += size;
    ob_blocks_remember(address, size, NULL, pool);
    recount(pool);
    return pool->counted <= before ||
           ob_books_is_within(pool->device, POOL_STEP + (pool->device == device ? advance : 0));
}

static CUresult call_driver(CUdeviceptr *address, size_t size, CUmemoryPool chosen, CUstream stream)
{
    return chosen != NULL ? ob_unmetered.cuMemAllocFromPoolAsync(address, size, chosen, stream)
                          : ob_unmetered.cuMemAllocAsync(address, size, stream);
}

static CUresult allocate_in_graph(CUdeviceptr *address, size_t size, CUmemoryPool chosen, CUstream stream)
{
    pthread_mutex_lock(&ob_books_lock);
    bool is_admitted = ob_graphs_admit(size);
    pthread_mutex_unlock(&ob_books_lock);
    return is_admitted ? call_driver(address, size, chosen, stream) : CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult allocate_from(CUdeviceptr *address, size_t size, CUmemoryPool chosen, CUstream stream)
{
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    ob_unmetered.cuStreamIsCapturing(stream, &capture);
    if (capture != CU_STREAM_CAPTURE_STATUS_NONE)
        return allocate_in_graph(address, size, chosen, stream);

    CUdevice device = 0;
    CUmemoryPool handle = chosen;
    if (ob_unmetered.cuStreamGetDevice(stream, &device) != CUDA_SUCCESS)
        ob_unmetered.cuCtxGetDevice(&device);
    if (size == 0 || !ob_books_has_device(device) ||
        (chosen == NULL && ob_unmetered.cuDeviceGetMemPool(&handle, device) != CUDA_SUCCESS))
        return call_driver(address, size, chosen, stream); /* it takes nothing, or fails */

    pthread_mutex_lock(&ob_books_lock);
    const ob_pool *known = find(handle);
    device = known != NULL ? known->device : device;
    uint64_t advance = least_growth(known, size);
    bool has_room = ob_books_take(device, advance);
    pthread_mutex_unlock(&ob_books_lock);
    if (!has_room)
        return CUDA_ERROR_OUT_OF_MEMORY;

    CUresult result = call_driver(address, size, chosen, stream);
    pthread_mutex_lock(&ob_books_lock);
    has_room = result != CUDA_SUCCESS || note_allocation(handle, *address, size, device, advance);
    ob_books_subtract(device, advance);
    pthread_mutex_unlock(&ob_books_lock);
    if (!has_room)
        ob_driver.cuMemFreeAsync(*address, stream);
    return has_room ? result : CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult allocate(CUdeviceptr *address, size_t size, CUstream stream)
{
    return allocate_from(address, size, NULL, stream);
}

static CUresult note_pool(CUresult result, const CUmemoryPool *handle, const CUmemLocation *location)
{
    OB_BOOKS_LOCKED();
    CUdevice device;
    if (result == CUDA_SUCCESS && location != NULL && find(*handle) == NULL && ob_books_locate(*location, &device))
        add(*handle, device);
    return result;
}

static CUresult create(CUmemoryPool *handle, const CUmemPoolProps *properties)
{
    return note_pool(ob_unmetered.cuMemPoolCreate(handle, properties), handle,
                     properties != NULL ? &properties->location : NULL);
}

static CUresult get_default(CUmemoryPool *handle, CUmemLocation *location, CUmemAllocationType type)
{
    return note_pool(ob_unmetered.cuMemGetDefaultMemPool(handle, location, type), handle, location);
}

static CUresult get_current(CUmemoryPool *handle, CUmemLocation *location, CUmemAllocationType type)
{
    return note_pool(ob_unmetered.cuMemGetMemPool(handle, location, type), handle, location);
}

/* Under the lock, so that no survey asks about a pool that is gone. The call does not wait. */
static CUresult destroy(CUmemoryPool handle)
{
    OB_BOOKS_LOCKED();
    CUresult result = ob_unmetered.cuMemPoolDestroy(handle);
    ob_pool *pool = result == CUDA_SUCCESS ? find(handle) : NULL;
    if (pool != NULL)
        pool->handle = NULL;
    ob_pools_survey(false);
    return result;
}

void ob_quota_install_pools(void)
{
    ob_driver.cuMemAllocAsync = allocate;
    ob_driver.cuMemAllocFromPoolAsync = allocate_from;
    ob_driver.cuMemPoolCreate = create;
    ob_driver.cuMemGetDefaultMemPool = get_default;
    ob_driver.cuMemGetMemPool = get_current;
    ob_driver.cuMemPoolDestroy = destroy;
}
