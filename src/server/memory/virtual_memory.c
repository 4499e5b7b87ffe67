#include "server/memory/virtual_memory.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/table.h"
#include "server/core/driver.h"
#include "server/memory/offers.h"
#include "server/progress/mirror_pages.h"
#include "server/progress/park.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ob_table references; /* a count for each handle */

/* False if there is none to drop, or no memory for the first. */
static bool change_references(CUmemGenericAllocationHandle handle, int change)
{
    pthread_mutex_lock(&lock);
    int64_t count = (int64_t)ob_handle_of(ob_table_get(&references, handle)) + change;
    bool changed = count > 0 ? ob_table_put(&references, handle, ob_pointer_to((uint64_t)count)) : count == 0;
    if (count == 0)
        ob_table_remove(&references, handle);
    pthread_mutex_unlock(&lock);
    return changed;
}

CUresult ob_allocation_check(const CUmemGenericAllocationHandle *handle)
{
    pthread_mutex_lock(&lock);
    bool held = ob_table_get(&references, *handle) != NULL;
    pthread_mutex_unlock(&lock);
    return held ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult ob_allocation_hold(const CUmemGenericAllocationHandle *handle)
{
    if (change_references(*handle, 1))
        return CUDA_SUCCESS;
    ob_driver.cuMemRelease(*handle);
    return CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult ob_serve_cuMemRelease(CUmemGenericAllocationHandle handle)
{
    if (!change_references(handle, -1)) /* first, so that two threads cannot drop the same reference */
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result = ob_driver.cuMemRelease(handle);
    if (result != CUDA_SUCCESS)
        change_references(handle, 1);
    return result;
}

CUresult ob_serve_obAllocationMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                                  unsigned long long flags, CUmemLocation *location)
{
    if (location == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    CUmemAllocationProp properties = {0};
    if (ob_driver.cuMemGetAllocationPropertiesFromHandle(&properties, handle) == CUDA_SUCCESS)
        *location = properties.location;
    return ob_driver.cuMemMap(address, size, offset, handle, flags);
}

typedef struct grant {
    struct grant *next;
    CUdeviceptr address;
    size_t size;
} grant;

static grant *grants; /* of access to the host */

bool ob_mapping_has_host_access(CUdeviceptr address, size_t size)
{
    pthread_mutex_lock(&lock);
    const grant *each = grants;
    while (each != NULL && (address - each->address >= each->size || size > each->address + each->size - address))
        each = each->next;
    pthread_mutex_unlock(&lock);
    return each != NULL;
}

/* Forgets each grant that these addresses touch, and keeps `added` unless it is null. A grant matters only until its
 * mirrors are made. */
static void replace_grants(CUdeviceptr address, size_t size, grant *added)
{
    pthread_mutex_lock(&lock);
    grant **link = &grants;
    for (grant *each; (each = *link) != NULL;) {
        if (each->address - address < size || address - each->address < each->size) {
            *link = each->next;
            free(each);
        } else {
            link = &each->next;
        }
    }
    *link = added;
    pthread_mutex_unlock(&lock);
}

/* The worker reads and writes a mirror's pages at any time, so they must stay until it is closed. */
CUresult ob_serve_cuMemUnmap(CUdeviceptr ptr, size_t size)
{
    CUresult result = ob_mirror_pages_overlap(ptr, size) ? CUDA_ERROR_INVALID_VALUE : ob_driver.cuMemUnmap(ptr, size);
    if (result == CUDA_SUCCESS)
        replace_grants(ptr, size, NULL);
    return result;
}

CUresult ob_serve_cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc *desc, size_t count)
{
    const CUmemAccessDesc *host = ob_host_access_among(desc, count);
    if (host == NULL)
        return ob_driver.cuMemSetAccess(ptr, size, desc, count);
    if (ob_mirror_pages_overlap(ptr, size))
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result = ob_driver.cuMemSetAccess(ptr, size, desc, count);
    if (result != CUDA_SUCCESS)
        return result;
    grant *added = host->flags != CU_MEM_ACCESS_FLAGS_PROT_NONE ? malloc(sizeof *added) : NULL;
    if (added != NULL)
        *added = (grant){NULL, ptr, size};
    replace_grants(ptr, size, added);
    return added != NULL || host->flags == CU_MEM_ACCESS_FLAGS_PROT_NONE ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult ob_serve_obAllocationExport(ob_shareable *shareable, CUmemGenericAllocationHandle handle,
                                     CUmemAllocationHandleType type, unsigned long long flags)
{
    if (shareable == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result = ob_driver.cuMemExportToShareableHandle(shareable, handle, type, flags);
    return result == CUDA_SUCCESS ? ob_offer_shareable(OB_OFFER_ALLOCATION, type, shareable) : result;
}

CUresult ob_serve_obAllocationImport(CUmemGenericAllocationHandle *handle, ob_shareable shareable,
                                     CUmemAllocationHandleType type)
{
    void *os_handle;
    CUresult result = ob_offer_redeem_shareable(OB_OFFER_ALLOCATION, type, &shareable, &os_handle);
    if (result != CUDA_SUCCESS)
        return result;
    result = ob_driver.cuMemImportFromShareableHandle(handle, os_handle, type);
    ob_offer_close_shareable(type, os_handle);
    return result;
}

CUresult ob_serve_cuMulticastCreate(CUmemGenericAllocationHandle *mcHandle, const CUmulticastObjectProp *prop)
{
    ob_park_forbid("it uses multicast memory");
    return ob_driver.cuMulticastCreate(mcHandle, prop);
}
