/* Mappings. One has a range record only while its own device may read and write it, or while the host may and it has a
 * mirror: otherwise the driver judges each use. */
#include "client/memory/virtual_memory.h"

#include <stdlib.h>

#include "base/sorted.h"
#include "client/memory/allocation.h"
#include "client/memory/mirror.h"
#include "client/memory/pool_carving.h"
#include "client/memory/reservation.h"
#include "client/model/device.h"
#include "client/model/headroom.h"
#include "client/model/memo.h"
#include "client/session/window.h"
#include "generated/client_calls.h"

#define PAGE_TABLES ((size_t)16 << 20) /* a device on which this is little has room for any mapping's */

enum { ACCESS_UNKNOWN = -1 };

typedef struct mapping {
    CUdeviceptr base;
    size_t size;
    CUmemGenericAllocationHandle handle;
    CUmemLocation location;
    uint64_t serial;
    int own_access; /* of the device that it is on */
    bool host_access;
} mapping;

static ob_sorted by_end;
static uint64_t last_serial;

/* The first that these addresses touch, or null. */
static mapping *first_within(CUdeviceptr address, size_t size)
{
    mapping *found = ob_sorted_above(&by_end, address);
    return found != NULL && size > 0 && (found->base <= address || found->base - address < size) ? found : NULL;
}

static mapping *starting_at(CUdeviceptr base)
{
    mapping *found = first_within(base, 1);
    return found != NULL && found->base == base ? found : NULL;
}

bool ob_mappings_overlap(CUdeviceptr address, size_t size)
{
    return first_within(address, size) != NULL;
}

bool ob_mapping_handle_types(CUdeviceptr address, uint64_t *types)
{
    const mapping *mapped = first_within(address, 1);
    const ob_allocation *allocation = mapped != NULL ? ob_allocation_find(mapped->handle) : NULL;
    if (allocation == NULL || !allocation->is_ordinary)
        return false;
    *types = allocation->properties.requestedHandleTypes;
    return true;
}

/* Those that were made by then. */
static void forget_within(CUdeviceptr address, size_t size, uint64_t newest)
{
    mapping *each;
    for (CUdeviceptr at = address; at - address < size && (each = first_within(at, size - (at - address))) != NULL;) {
        at = each->base + each->size;
        if (each->serial > newest)
            continue;
        ob_memory_forget(each->base, ob_memory_serial(each->base));
        ob_allocation_note_unmapped(each->handle);
        ob_sorted_remove(&by_end, at);
        free(each);
    }
}

static CUresult note_mapping(ob_thread *thread, mapping wanted)
{
    forget_within(wanted.base, wanted.size, last_serial); /* whose cuMemUnmap is still on its way back */
    mapping *made = malloc(sizeof *made);
    if (made == NULL || !ob_sorted_add(&by_end, wanted.base + wanted.size, made)) {
        free(made);
        ob_submit_cuMemUnmap(thread, OB_WAIT, wanted.base, wanted.size);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    *made = wanted;
    made->serial = ++last_serial;
    ob_allocation *allocation = ob_allocation_find(wanted.handle);
    if (allocation != NULL)
        allocation->mappings++;
    return CUDA_SUCCESS;
}

static bool is_roomy(const ob_allocation *allocation)
{
    return allocation != NULL && allocation->is_ordinary &&
           ob_headroom_is_little(allocation->properties.location.id, PAGE_TABLES);
}

CUresult ob_cuMemMap(ob_thread *thread, CUdeviceptr ptr, size_t size, size_t offset,
                     CUmemGenericAllocationHandle handle, unsigned long long flags)
{
    const ob_allocation *allocation = ob_allocation_find(handle);
    mapping made = {ptr, size, handle, .own_access = CU_MEM_ACCESS_FLAGS_PROT_NONE};
    bool is_sure = is_roomy(allocation) && allocation->references > 0 && size == allocation->size && offset == 0 &&
                   flags == 0 && ptr % OB_GRANULE == 0 && ob_reservation_holds(ptr, size) &&
                   !ob_mappings_overlap(ptr, size) && ob_virtual_memory_is_calm(thread);
    if (is_sure)
        made.location = allocation->properties.location;
    CUresult result = is_sure ? ob_submit_obAllocationMapWhole(thread, OB_POST, ptr, size, handle)
                              : ob_call_obAllocationMap(thread, ob_reservation_address_for_driver(thread, ptr, size),
                                                        size, offset, handle, flags, &made.location);
    return result == CUDA_SUCCESS ? note_mapping(thread, made) : result;
}

/* Whether these addresses are whole mappings of ordinary allocations, end to end, each of which `passes`. */
static bool is_tiled(const ob_thread *thread, CUdeviceptr address, size_t size,
                     bool (*passes)(const ob_thread *, const ob_allocation *, const void *), const void *argument)
{
    if (size == 0 || !ob_reservation_holds(address, size) || !ob_virtual_memory_is_calm(thread))
        return false;
    for (size_t done = 0; done < size;) {
        const mapping *each = starting_at(address + done);
        const ob_allocation *allocation = each != NULL ? ob_allocation_find(each->handle) : NULL;
        if (allocation == NULL || !allocation->is_ordinary || (done += each->size) > size ||
            !passes(thread, allocation, argument))
            return false;
    }
    return true;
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
         result == CUDA_SUCCESS && at - address < size && (mapped = starting_at(at)) != NULL;) {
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

static bool may_unmap_late(const ob_thread *thread, const ob_allocation *allocation, const void *size)
{
    (void)thread;
    return allocation->references > 0 ||
           ob_headroom_is_little(allocation->properties.location.id, *(const size_t *)size);
}

/* The mappings behind a pool are not the program's. */
static CUdeviceptr outside_arenas(const ob_thread *thread, CUdeviceptr address)
{
    return ob_arenas_hold(address) ? ob_address_of_nothing(thread) : address;
}

/* The driver does not wait for the device here, nor in any other call of this file. */
CUresult ob_cuMemUnmap(ob_thread *thread, CUdeviceptr ptr, size_t size)
{
    ptr = outside_arenas(thread, ptr);
    uint64_t newest = last_serial;
    bool is_sure = is_tiled(thread, ptr, size, may_unmap_late, &size);
    CUresult result = is_sure ? CUDA_SUCCESS : close_mirrors(thread, ptr, size);
    if (result == CUDA_SUCCESS)
        result = ob_submit_cuMemUnmap(thread, ob_post_if(is_sure), ptr, size);
    if (result != CUDA_SUCCESS) {
        open_mirrors(thread, ptr, size);
        return result;
    }
    forget_within(ptr, size, newest); /* the driver passes over holes */
    return CUDA_SUCCESS;
}

typedef struct access_list {
    const CUmemAccessDesc *each;
    size_t count;
} access_list;

static uint64_t proof_of(CUdevice home, const CUmemAccessDesc *access)
{
    return ob_hash(ob_hash(OB_OP_cuMemSetAccess, &home, sizeof home), access, sizeof *access);
}

static bool may_have_access(const ob_thread *thread, const ob_allocation *allocation, const void *argument)
{
    const access_list *list = argument;
    CUdevice home = allocation->properties.location.id;
    for (const CUmemAccessDesc *each = list->each; each < list->each + list->count; each++) {
        bool is_usual = each->location.id == home && each->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        if (each->location.type != CU_MEM_LOCATION_TYPE_DEVICE ||
            !(is_usual || ob_memo_is_proven(thread, proof_of(home, each))))
            return false;
        for (const CUmemAccessDesc *earlier = list->each; earlier < each; earlier++)
            if (earlier->location.id == each->location.id)
                return false;
    }
    return is_roomy(allocation);
}

static void note_access(const ob_thread *thread, mapping *mapped, bool whole, const CUmemAccessDesc *access)
{
    if (ob_location_is_host(access->location))
        mapped->host_access = whole && access->flags != CU_MEM_ACCESS_FLAGS_PROT_NONE;
    if (mapped->location.type != CU_MEM_LOCATION_TYPE_DEVICE || access->location.type != CU_MEM_LOCATION_TYPE_DEVICE)
        return;
    ob_memo_prove(thread, proof_of(mapped->location.id, access));
    if (access->location.id != mapped->location.id)
        return;
    mapped->own_access = whole ? (int)access->flags : ACCESS_UNKNOWN;
    ob_range *range = NULL;
    if (access->flags != CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
        ob_memory_forget(mapped->base, ob_memory_serial(mapped->base));
    else if (whole && ob_memory_serial(mapped->base) == 0)
        range = ob_range_add(thread, mapped->base, mapped->size, OB_RANGE_PART, NULL, NULL);
    if (range != NULL)
        range->device = mapped->location.id;
}

CUresult ob_cuMemSetAccess(ob_thread *thread, CUdeviceptr ptr, size_t size, const CUmemAccessDesc *desc, size_t count)
{
    ptr = outside_arenas(thread, ptr);
    bool is_sure =
        desc != NULL && count > 0 && is_tiled(thread, ptr, size, may_have_access, &(access_list){desc, count});
    CUresult result = ob_host_access_among(desc, count) != NULL ? close_mirrors(thread, ptr, size) : CUDA_SUCCESS;
    if (result == CUDA_SUCCESS)
        result = ob_submit_cuMemSetAccess(thread, ob_post_if(is_sure), ptr, size, desc, count);
    mapping *each;
    for (CUdeviceptr at = ptr; result == CUDA_SUCCESS && at - ptr < size && (each = first_within(at, 1)) != NULL;) {
        at = each->base + each->size;
        for (size_t i = 0; desc != NULL && i < count; i++)
            note_access(thread, each, each->base >= ptr && at - ptr <= size, &desc[i]);
    }
    CUresult opened = open_mirrors(thread, ptr, size);
    return result != CUDA_SUCCESS ? result : opened;
}

CUresult ob_cuMemGetAccess(ob_thread *thread, unsigned long long *flags, const CUmemLocation *location, CUdeviceptr ptr)
{
    const mapping *mapped = first_within(ptr, 1);
    if (flags == NULL || location == NULL || mapped == NULL || mapped->own_access == ACCESS_UNKNOWN ||
        location->type != CU_MEM_LOCATION_TYPE_DEVICE || memcmp(location, &mapped->location, sizeof *location) != 0 ||
        !ob_virtual_memory_is_calm(thread))
        return ob_call_cuMemGetAccess(thread, flags, location, ptr);
    *flags = (unsigned long long)mapped->own_access;
    return CUDA_SUCCESS;
}

CUresult ob_cuMemRetainAllocationHandle(ob_thread *thread, CUmemGenericAllocationHandle *handle, void *addr)
{
    const mapping *mapped = first_within(ob_handle_of(addr), 1);
    CUmemGenericAllocationHandle found = mapped != NULL && handle != NULL ? mapped->handle : 0;
    CUresult result = ob_allocation_retain(thread, found, outside_arenas(thread, ob_handle_of(addr)));
    if (result == CUDA_SUCCESS && handle != NULL)
        *handle = found;
    return result;
}
