/* Memory from `cuMemCreate` lasts until its last handle is released and its last mapping is gone. */
#include <stdlib.h>

#include "protocol/wire.h"
#include "server/quota/books.h"

typedef struct allocation {
    CUmemGenericAllocationHandle handle;
    CUdevice device;
    uint64_t size, references;
} allocation;

typedef struct mapping {
    size_t size;
    allocation *of; /* null for memory that does not count here */
} mapping;

static ob_table allocations, mappings; /* by handle; by address */

static void let_go(allocation *held)
{
    if (held == NULL || --held->references > 0)
        return;
    if (ob_table_get(&allocations, held->handle) == held)
        ob_table_remove(&allocations, held->handle);
    ob_books_subtract(held->device, held->size);
    free(held);
}

/* ---- The replacements take the lock. With no memory for its record, an allocation counts until the session ends. ----
 */

static CUresult create(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties,
                       unsigned long long flags)
{
    CUdevice device;
    if (properties == NULL || !ob_books_locate(properties->location, &device))
        return ob_unmetered.cuMemCreate(handle, size, properties, flags);
    pthread_mutex_lock(&ob_books_lock);
    bool has_room = ob_books_take(device, size);
    pthread_mutex_unlock(&ob_books_lock);
    if (!has_room)
        return CUDA_ERROR_OUT_OF_MEMORY;

    CUresult result = ob_unmetered.cuMemCreate(handle, size, properties, flags);
    OB_BOOKS_LOCKED();
    allocation *made = result == CUDA_SUCCESS ? malloc(sizeof *made) : NULL;
    if (made != NULL)
        *made = (allocation){*handle, device, size, 1};
    if (made != NULL && !ob_table_put(&allocations, *handle, made))
        free(made);
    if (result != CUDA_SUCCESS)
        ob_books_subtract(device, size);
    return result;
}

static allocation *find(CUmemGenericAllocationHandle handle, unsigned more_references)
{
    OB_BOOKS_LOCKED();
    allocation *found = ob_table_get(&allocations, handle);
    if (found != NULL)
        found->references += more_references;
    return found;
}

static CUresult retain(CUmemGenericAllocationHandle *handle, void *address)
{
    CUresult result = ob_unmetered.cuMemRetainAllocationHandle(handle, address);
    if (result == CUDA_SUCCESS)
        find(*handle, 1);
    return result;
}

static CUresult release(CUmemGenericAllocationHandle handle)
{
    allocation *held = find(handle, 0); /* before the handle can be another's */
    CUresult result = ob_unmetered.cuMemRelease(handle);
    OB_BOOKS_LOCKED();
    if (result == CUDA_SUCCESS)
        let_go(held);
    return result;
}

static CUresult map(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                    unsigned long long flags)
{
    allocation *held = find(handle, 1);
    CUresult result = ob_unmetered.cuMemMap(address, size, offset, handle, flags);
    OB_BOOKS_LOCKED();
    mapping *made = result == CUDA_SUCCESS ? malloc(sizeof *made) : NULL;
    if (made != NULL)
        *made = (mapping){size, held};
    if (made != NULL && !ob_table_put(&mappings, address, made))
        free(made);
    if (result != CUDA_SUCCESS)
        let_go(held);
    return result;
}

/* One call may end several mappings, which need not touch. */
static CUresult unmap(CUdeviceptr address, size_t size)
{
    enum { SMALLEST_PAGE = 4096 };
    CUresult result = ob_unmetered.cuMemUnmap(address, size);
    OB_BOOKS_LOCKED();
    for (size_t offset = 0; result == CUDA_SUCCESS && offset < size && mappings.count > 0;) {
        mapping *gone = ob_table_get(&mappings, address + offset);
        if (gone != NULL) {
            ob_table_remove(&mappings, address + offset);
            let_go(gone->of);
        }
        offset += gone != NULL ? gone->size : SMALLEST_PAGE;
        free(gone);
    }
    return result;
}

/* Nothing tells when the last tile of an array has let go of such memory, so it counts until the session ends. */
static CUresult map_arrays(CUarrayMapInfo *changes, unsigned count, CUstream stream)
{
    CUresult result = ob_unmetered.cuMemMapArrayAsync(changes, count, stream);
    for (unsigned i = 0; result == CUDA_SUCCESS && i < count; i++) {
        if (changes[i].memOperationType == CU_MEM_OPERATION_TYPE_MAP)
            find(changes[i].memHandle.memHandle, 1);
    }
    return result;
}

void ob_quota_install_mappings(void)
{
    ob_driver.cuMemCreate = create;
    ob_driver.cuMemRetainAllocationHandle = retain;
    ob_driver.cuMemRelease = release;
    ob_driver.cuMemMap = map;
    ob_driver.cuMemUnmap = unmap;
    ob_driver.cuMemMapArrayAsync = map_arrays;
}
