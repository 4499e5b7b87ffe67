/* Mirrors of memory that the driver has mapped already: __managed__ variables, and mappings and pools on the host. */
#include "memwatch/mappings.h"
#include "server/core/driver.h"
#include "server/memory/memory.h"
#include "server/memory/virtual_memory.h"
#include "server/progress/mirror.h"
#include "server/progress/park.h"

static bool is_managed(uint64_t address)
{
    unsigned managed = 0;
    return ob_driver.cuPointerGetAttribute(&managed, CU_POINTER_ATTRIBUTE_IS_MANAGED, address) == CUDA_SUCCESS &&
           managed;
}

/* Our looking would otherwise drag the pages away from a running kernel, again and again. The advice may be refused. */
static CUresult keep_on_host(uint64_t start, size_t size)
{
    int count = 0, concurrent = 1;
    ob_driver.cuDeviceGetCount(&count);
    for (CUdevice device = 0; device < count && concurrent; device++) {
        ob_driver.cuDeviceGetAttribute(&concurrent, CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS, device);
        ob_driver.cuMemAdvise(start, size, CU_MEM_ADVISE_SET_ACCESSED_BY, device);
    }
    ob_driver.cuMemAdvise(start, size, CU_MEM_ADVISE_SET_PREFERRED_LOCATION, CU_DEVICE_CPU);
    return concurrent ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

static bool is_from_host_pool(uint64_t start, size_t size)
{
    ob_memory_facts facts;
    CUmemoryPool pool = NULL;
    ob_memory_describe(start, &facts);
    return facts.type == CU_MEMORYTYPE_HOST && size > 0 &&
           ob_memory_buffer_id(start) == ob_memory_buffer_id(start + size - 1) &&
           ob_driver.cuPointerGetAttribute(&pool, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, start) == CUDA_SUCCESS &&
           pool != NULL;
}

CUresult ob_serve_obMirrorAdopt(uint32_t id, uint64_t start, size_t size)
{
    if (ob_mirror_could_fit(size) && (ob_mapping_has_host_access(start, size) || is_from_host_pool(start, size))) {
        ob_park_forbid("the host can reach memory from cuMemMap or a pool that can be shared");
        return ob_mirror_add((ob_mirror_span){id, start, size, true, 0});
    }
    if (size == 0 || !ob_mirror_could_fit(size) || !is_managed(start + size - 1))
        return CUDA_ERROR_INVALID_VALUE;
    for (size_t offset = 0; offset < size; offset += ob_page_size())
        if (!is_managed(start + offset))
            return CUDA_ERROR_INVALID_VALUE;
    CUstreamCaptureMode mode = ob_driver_relax_mode();
    ob_park_forbid("it has __managed__ variables");
    CUresult result = keep_on_host(start, size);
    ob_driver_restore_mode(mode);
    return result == CUDA_SUCCESS ? ob_mirror_add((ob_mirror_span){id, start, size, true, OB_MIRROR_MANAGED}) : result;
}
