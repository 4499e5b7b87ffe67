#include "server/memory/virtual_memory.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/table.h"
#include "server/core/driver.h"
#include "server/memory/offers.h"
#include "server/progress/mirror_pages.h"
#include "server/progress/park.h"
#include "server/quota/headroom.h"

typedef struct allocation {
    CUmemGenericAllocationHandle real;
    uint64_t references;
} allocation;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ob_table allocations; /* by name */
static _Atomic uint64_t last_name;

/* Takes over one of the driver's references. */
static CUresult add_reference(uint64_t name, CUmemGenericAllocationHandle real)
{
    pthread_mutex_lock(&lock);
    allocation *named = ob_table_get(&allocations, name);
    if (named == NULL && name != 0 && (named = malloc(sizeof *named)) != NULL) {
        *named = (allocation){real, 0};
        if (!ob_table_put(&allocations, name, named)) {
            free(named);
            named = NULL;
        }
    }
    CUresult result = named == NULL && name != 0             ? CUDA_ERROR_OUT_OF_MEMORY
                      : named == NULL || named->real != real ? CUDA_ERROR_INVALID_VALUE
                                                             : CUDA_SUCCESS;
    if (result == CUDA_SUCCESS)
        named->references++;
    pthread_mutex_unlock(&lock);
    if (result != CUDA_SUCCESS)
        ob_driver.cuMemRelease(real);
    return result;
}

CUresult ob_allocation_import(CUmemGenericAllocationHandle *handle)
{
    pthread_mutex_lock(&lock);
    const allocation *named = ob_table_get(&allocations, *handle);
    *handle = named != NULL ? named->real : 0;
    pthread_mutex_unlock(&lock);
    return named != NULL ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult ob_allocation_export(CUmemGenericAllocationHandle *handle)
{
    CUmemGenericAllocationHandle real = *handle;
    *handle = atomic_fetch_add(&last_name, OB_ALLOCATION_NAME_STEP) + OB_ALLOCATION_NAME_STEP;
    return add_reference(*handle, real);
}

uint64_t ob_allocations_visit(void (*visit)(void *argument, uint64_t name, CUmemGenericAllocationHandle real),
                              void *argument)
{
    for (size_t i = 0; i < allocations.capacity; i++) {
        const allocation *named = allocations.slots[i].value;
        for (uint64_t held = 0; allocations.slots[i].key != 0 && held < named->references; held++)
            visit(argument, allocations.slots[i].key, named->real);
    }
    return last_name;
}

CUresult ob_allocation_adopt(uint64_t name, CUmemGenericAllocationHandle real)
{
    return add_reference(name, real);
}

void ob_allocations_go_on_from(uint64_t last)
{
    last_name = last;
}

CUresult ob_serve_obAllocationCreate(uint64_t name, size_t size, const CUmemAllocationProp *properties,
                                     unsigned long long flags, uint64_t wanted, ob_allocation_facts *facts)
{
    CUmemGenericAllocationHandle real;
    CUresult result = ob_driver.cuMemCreate(&real, size, properties, flags);
    if (result != CUDA_SUCCESS)
        return result;
    CUmemAllocationProp reported = {0};
    facts->has_same_properties = ob_driver.cuMemGetAllocationPropertiesFromHandle(&reported, real) == CUDA_SUCCESS &&
                                 memcmp(&reported, properties, sizeof reported) == 0;
    ob_driver.cuMemGetAllocationGranularity(&facts->granularity, properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    if ((result = add_reference(name, real)) == CUDA_SUCCESS &&
        properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE)
        facts->grant = ob_headroom_add(properties->location.id, wanted);
    return result;
}

typedef struct request {
    CUmemGenericAllocationHandle real;
    size_t size;
    const CUmemAllocationProp *properties;
} request;

static CUresult create(void *argument)
{
    request *asked = argument;
    return ob_driver.cuMemCreate(&asked->real, asked->size, asked->properties, 0);
}

CUresult ob_serve_obAllocationDraw(uint64_t name, size_t size, const CUmemAllocationProp *properties)
{
    if (properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE)
        return CUDA_ERROR_INVALID_VALUE;
    request asked = {0, size, properties};
    CUresult result = ob_headroom_draw(properties->location.id, size, create, &asked);
    return result == CUDA_SUCCESS ? add_reference(name, asked.real) : result;
}

CUresult ob_serve_obAllocationRetain(uint64_t name, CUdeviceptr address)
{
    CUmemGenericAllocationHandle real;
    CUresult result = ob_driver.cuMemRetainAllocationHandle(&real, ob_pointer_to(address));
    return result == CUDA_SUCCESS ? add_reference(name, real) : result;
}

CUresult ob_serve_obAllocationRelease(uint64_t name)
{
    pthread_mutex_lock(&lock);
    allocation *named = ob_table_get(&allocations, name);
    bool is_held = named != NULL;
    CUmemGenericAllocationHandle real = is_held ? named->real : 0;
    if (is_held && --named->references == 0) { /* first, so that two threads cannot drop the same reference */
        ob_table_remove(&allocations, name);
        free(named);
    }
    pthread_mutex_unlock(&lock);
    CUresult result = is_held ? ob_driver.cuMemRelease(real) : CUDA_ERROR_INVALID_VALUE;
    if (is_held && result != CUDA_SUCCESS)
        add_reference(name, real);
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

CUresult ob_serve_obAllocationMapWhole(CUdeviceptr address, size_t size, CUmemGenericAllocationHandle handle)
{
    return ob_driver.cuMemMap(address, size, 0, handle, 0);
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
