/* Virtual memory. A mapping has a range record only while its own device may read and write it, or while the host
 * may and it has a mirror: otherwise the driver judges each use. */
#include <stdlib.h>
#include <unistd.h>

#include "base/table.h"
#include "client/memory/memory.h"
#include "client/memory/mirror.h"
#include "client/memory/shareable.h"
#include "client/model/device.h"
#include "client/session/window.h"
#include "generated/client_calls.h"

typedef struct mapping {
    size_t size;
    CUmemLocation location;
    uint64_t serial;
    bool host_access;
} mapping;

static ob_table mappings; /* by address */
static uint64_t last_serial;

CUresult ob_cuMemAddressReserve(ob_thread *thread, CUdeviceptr *ptr, size_t size, size_t alignment, CUdeviceptr addr,
                                unsigned long long flags)
{
    /* An address is only a hint, and outside the window the program may have memory there. */
    if (addr % (size_t)getpagesize() == 0 && !(ob_window_is_servers(addr) && ob_window_is_servers(addr + size - 1)))
        addr = 0;
    CUresult result =
        ob_window_explain(thread->session, ob_call_cuMemAddressReserve(thread, ptr, size, alignment, addr, flags));
    if (result != CUDA_SUCCESS || ob_window_claim(thread->session, *ptr, size))
        return result;
    ob_call_cuMemAddressFree(thread, *ptr, size);
    return CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult ob_cuMemCreate(ob_thread *thread, CUmemGenericAllocationHandle *handle, size_t size,
                        const CUmemAllocationProp *prop, unsigned long long flags)
{
    ob_shareable_sweep(thread);
    if (prop != NULL && prop->location.type == CU_MEM_LOCATION_TYPE_DEVICE)
        ob_device_note_taken(prop->location.id, size);
    return ob_call_cuMemCreate(thread, handle, size, prop, flags);
}

CUresult ob_cuMemMap(ob_thread *thread, CUdeviceptr ptr, size_t size, size_t offset,
                     CUmemGenericAllocationHandle handle, unsigned long long flags)
{
    CUmemLocation location;
    CUresult result = ob_call_obAllocationMap(thread, ptr, size, offset, handle, flags, &location);
    if (result != CUDA_SUCCESS)
        return result;
    ob_memory_forget(ptr, ob_memory_serial(ptr)); /* of a mapping whose cuMemUnmap is still on its way back */
    mapping *made = ob_table_get(&mappings, ptr);
    if (made == NULL && ((made = malloc(sizeof *made)) == NULL || !ob_table_put(&mappings, ptr, made))) {
        free(made);
        ob_call_cuMemUnmap(thread, ptr, size);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    *made = (mapping){size, location, ++last_serial, false};
    return CUDA_SUCCESS;
}

static void let_go_of_mirror(ob_range *range)
{
    ob_mirror_let_go(range);
    ob_window_clear(range->base, range->size);
}

static CUresult open_mirror(ob_thread *thread, CUdeviceptr base, size_t size)
{
    ob_range *range = ob_range_add(thread, base, size, OB_RANGE_PINNED, NULL, NULL);
    if (range == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    uint64_t serial = range->serial;
    range->let_go = let_go_of_mirror;
    CUresult result = ob_mirror_adopt(thread, range);
    if (result != CUDA_SUCCESS)
        ob_memory_forget(base, serial);
    return result;
}

static CUresult open_mirrors(ob_thread *thread, CUdeviceptr address, size_t size)
{
    CUresult result = CUDA_SUCCESS;
    const mapping *mapped;
    for (CUdeviceptr at = address;
         result == CUDA_SUCCESS && at - address < size && (mapped = ob_table_get(&mappings, at)) != NULL;) {
        CUdeviceptr base = at;
        at += mapped->size;
        if (mapped->host_access && ob_memory_serial(base) == 0)
            result = open_mirror(thread, base, mapped->size);
    }
    return result;
}

/* Of the mappings that lie wholly at these addresses. The worker refuses a call that would change part of another. */
static CUresult close_mirrors(ob_thread *thread, CUdeviceptr address, size_t size)
{
    CUresult result = CUDA_SUCCESS;
    const ob_range *range;
    for (CUdeviceptr at = address; result == CUDA_SUCCESS && (range = ob_range_from(at)) != NULL &&
                                   range->base - address < size && range->base + range->size - address <= size;) {
        uint64_t base = range->base, serial = range->serial;
        at = base + range->size;
        if (range->let_go != let_go_of_mirror)
            continue;
        result = ob_mirror_close_owned(thread, &range->node);
        ob_memory_forget(base, serial);
    }
    return result;
}

CUresult ob_cuMemUnmap(ob_thread *thread, CUdeviceptr ptr, size_t size)
{
    uint64_t newest = last_serial;
    CUresult result = close_mirrors(thread, ptr, size);
    if (result == CUDA_SUCCESS)
        result = ob_call_cuMemUnmap(thread, ptr, size);
    if (result != CUDA_SUCCESS) {
        open_mirrors(thread, ptr, size);
        return result;
    }
    /* The driver passes over holes. Removing an entry may move another into its slot. */
    for (size_t i = 0; i < mappings.capacity; i++) {
        for (ob_table_slot slot; (slot = mappings.slots[i]).key != 0 && slot.key - ptr < size &&
                                 ((const mapping *)slot.value)->serial <= newest;) {
            ob_memory_forget(slot.key, ob_memory_serial(slot.key));
            ob_table_remove(&mappings, slot.key);
            free(slot.value);
        }
    }
    return CUDA_SUCCESS;
}

static void note_access(const ob_thread *thread, CUdeviceptr base, mapping *mapped, bool whole,
                        const CUmemAccessDesc *access)
{
    if (ob_location_is_host(access->location))
        mapped->host_access = whole && access->flags != CU_MEM_ACCESS_FLAGS_PROT_NONE;
    if (mapped->location.type != CU_MEM_LOCATION_TYPE_DEVICE || access->location.type != CU_MEM_LOCATION_TYPE_DEVICE ||
        access->location.id != mapped->location.id)
        return;
    ob_range *range = NULL;
    if (access->flags != CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
        ob_memory_forget(base, ob_memory_serial(base));
    else if (whole && ob_memory_serial(base) == 0)
        range = ob_range_add(thread, base, mapped->size, OB_RANGE_PART, NULL, NULL);
    if (range != NULL)
        range->device = mapped->location.id;
}

CUresult ob_cuMemSetAccess(ob_thread *thread, CUdeviceptr ptr, size_t size, const CUmemAccessDesc *desc, size_t count)
{
    CUresult result = ob_host_access_among(desc, count) != NULL ? close_mirrors(thread, ptr, size) : CUDA_SUCCESS;
    if (result == CUDA_SUCCESS)
        result = ob_call_cuMemSetAccess(thread, ptr, size, desc, count);
    mapping *mapped;
    for (size_t at = 0; result == CUDA_SUCCESS && at < size && (mapped = ob_table_get(&mappings, ptr + at)) != NULL;
         at += mapped->size)
        for (size_t i = 0; i < count; i++)
            note_access(thread, ptr + at, mapped, mapped->size <= size - at, &desc[i]);
    CUresult opened = open_mirrors(thread, ptr, size);
    return result != CUDA_SUCCESS ? result : opened;
}

CUresult ob_cuMemExportToShareableHandle(ob_thread *thread, void *shareableHandle, CUmemGenericAllocationHandle handle,
                                         CUmemAllocationHandleType handleType, unsigned long long flags)
{
    ob_shareable shareable;
    CUresult result =
        ob_call_obAllocationExport(thread, shareableHandle != NULL ? &shareable : NULL, handle, handleType, flags);
    return result == CUDA_SUCCESS ? ob_shareable_hand_out(thread, &shareable, handleType, shareableHandle) : result;
}

CUresult ob_cuMemImportFromShareableHandle(ob_thread *thread, CUmemGenericAllocationHandle *handle, void *osHandle,
                                           CUmemAllocationHandleType shHandleType)
{
    ob_shareable shareable;
    CUresult result = ob_shareable_take_in(thread, osHandle, shHandleType, &shareable);
    if (result != CUDA_SUCCESS)
        return result;
    return ob_shareable_note_import(thread, ob_call_obAllocationImport(thread, handle, shareable, shHandleType));
}
