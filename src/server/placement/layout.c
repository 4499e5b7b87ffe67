#include "server/placement/layout.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/sorted.h"
#include "base/table.h"
#include "server/core/handles.h"
#include "server/handover/contexts.h"
#include "server/handover/obstacle.h"

typedef struct entry {
    ob_region region;
    struct entry *allocation; /* of a mapping */

    /* Of an allocation. */
    unsigned handles, mappings, writable_mappings;
    bool may_hold_data;
} entry;

static ob_driver_functions inner;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ob_sorted regions[OB_REGION_KINDS]; /* by address; allocations by serial */
static ob_table allocations;               /* by handle, while there is one */
static uint64_t last_serial;

/* ---- The list. The caller holds the lock. ---- */

static uint64_t key_of(const entry *listed)
{
    return listed->region.kind == OB_REGION_ALLOCATION ? listed->region.serial : listed->region.address;
}

static entry *next_after(ob_region_kind kind, const entry *previous)
{
    return ob_sorted_above(&regions[kind], previous != NULL ? key_of(previous) : 0);
}

static entry *find(ob_region_kind kind, uint64_t address)
{
    entry *found = address != 0 ? ob_sorted_above(&regions[kind], address - 1) : NULL;
    return found != NULL && found->region.address == address ? found : NULL;
}

static void lose_track(void)
{
    ob_move_forbid("the server has lost track of its memory");
}

static entry *add(entry fresh)
{
    entry *added = malloc(sizeof *added);
    fresh.region.serial = ++last_serial;
    bool is_taken = fresh.region.kind != OB_REGION_ALLOCATION && find(fresh.region.kind, fresh.region.address) != NULL;
    if (added != NULL && !is_taken && ob_sorted_add(&regions[fresh.region.kind], key_of(&fresh), added))
        return memcpy(added, &fresh, sizeof fresh);
    free(added);
    lose_track();
    return NULL;
}

static void remove_entry(entry *gone)
{
    ob_sorted_remove(&regions[gone->region.kind], key_of(gone));
    free(gone);
}

static void drop_if_unused(entry *allocation)
{
    if (allocation->handles == 0 && ob_table_get(&allocations, allocation->region.address) == allocation)
        ob_table_remove(&allocations, allocation->region.address);
    if (allocation->handles == 0 && allocation->mappings == 0)
        remove_entry(allocation);
}

/* The first mapping from `address` up to `end`. */
static entry *mapping_within(uint64_t address, uint64_t end)
{
    entry *found = address != 0 ? ob_sorted_above(&regions[OB_REGION_MAPPING], address - 1) : NULL;
    return found != NULL && found->region.address < end ? found : NULL;
}

/* ---- Blocks and reservations ---- */

static CUresult note(CUresult result, const CUdeviceptr *address, ob_region made)
{
    if (result != CUDA_SUCCESS)
        return result;
    CUcontext context = NULL;
    if (made.kind == OB_REGION_BLOCK)
        inner.cuCtxGetCurrent(&context);
    made.context = ob_handles_name_of(OB_HANDLE_CUcontext, context);
    made.address = *address;
    pthread_mutex_lock(&lock);
    add((entry){.region = made});
    pthread_mutex_unlock(&lock);
    return result;
}

static CUresult allocate(CUdeviceptr *address, size_t size)
{
    return note(inner.cuMemAlloc_v2(address, size), address, (ob_region){.kind = OB_REGION_BLOCK, .size = size});
}

static CUresult allocate_managed(CUdeviceptr *address, size_t size, unsigned flags)
{
    ob_contexts_begin_change();
    CUresult result = note(inner.cuMemAllocManaged(address, size, flags), address,
                           (ob_region){.kind = OB_REGION_BLOCK, .size = size, .is_managed = true});
    ob_contexts_end_change();
    return result;
}

static CUresult allocate_pitched(CUdeviceptr *address, size_t *pitch, size_t width, size_t height, unsigned element)
{
    CUresult result = inner.cuMemAllocPitch_v2(address, pitch, width, height, element);
    return note(result, address,
                (ob_region){.kind = OB_REGION_BLOCK, .size = result == CUDA_SUCCESS ? *pitch * height : 0});
}

static CUresult reserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr hint, unsigned long long flags)
{
    return note(inner.cuMemAddressReserve(address, size, alignment, hint, flags), address,
                (ob_region){.kind = OB_REGION_RESERVATION, .size = size});
}

/* Before the driver has it back, since another thread may then be given the address, and a move may be reading it. */
static entry withdraw(ob_region_kind kind, uint64_t address)
{
    pthread_mutex_lock(&lock);
    entry *found = find(kind, address), copy = found != NULL ? *found : (entry){0};
    if (found != NULL)
        remove_entry(found);
    pthread_mutex_unlock(&lock);
    ob_contexts_await_holders();
    return copy;
}

static CUresult put_back_unless(CUresult result, entry withdrawn)
{
    pthread_mutex_lock(&lock);
    if (result != CUDA_SUCCESS && withdrawn.region.serial != 0)
        add(withdrawn);
    pthread_mutex_unlock(&lock);
    return result;
}

static size_t managed_size_at(uint64_t address)
{
    pthread_mutex_lock(&lock);
    const entry *found = find(OB_REGION_BLOCK, address);
    size_t size = found != NULL && found->region.is_managed ? found->region.size : 0;
    pthread_mutex_unlock(&lock);
    return size;
}

static CUresult free_now(CUdeviceptr address)
{
    bool is_managed = managed_size_at(address) > 0;
    if (is_managed)
        ob_contexts_begin_change();
    entry withdrawn = withdraw(OB_REGION_BLOCK, address);
    CUresult result = put_back_unless(inner.cuMemFree_v2(address), withdrawn);
    if (is_managed)
        ob_contexts_end_change();
    return result;
}

static CUresult free_in_stream(CUdeviceptr address, CUstream stream)
{
    entry withdrawn = withdraw(OB_REGION_BLOCK, address);
    return put_back_unless(inner.cuMemFreeAsync(address, stream), withdrawn);
}

static CUresult free_addresses(CUdeviceptr address, size_t size)
{
    entry withdrawn = withdraw(OB_REGION_RESERVATION, address);
    return put_back_unless(inner.cuMemAddressFree(address, size), withdrawn);
}

static CUresult set_attribute(const void *value, CUpointer_attribute attribute, CUdeviceptr address)
{
    CUresult result = inner.cuPointerSetAttribute(value, attribute, address);
    CUdeviceptr base = 0;
    if (result != CUDA_SUCCESS || attribute != CU_POINTER_ATTRIBUTE_SYNC_MEMOPS ||
        inner.cuPointerGetAttribute(&base, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, address) != CUDA_SUCCESS)
        return result;
    pthread_mutex_lock(&lock);
    entry *found = find(OB_REGION_BLOCK, base);
    if (found != NULL)
        found->region.syncs_memops = *(const unsigned *)value != 0;
    pthread_mutex_unlock(&lock);
    return result;
}

void ob_layout_forget_context(ob_handle context)
{
    pthread_mutex_lock(&lock);
    for (entry *each = next_after(OB_REGION_BLOCK, NULL), *next; each != NULL; each = next) {
        next = next_after(OB_REGION_BLOCK, each);
        if (each->region.context == context)
            remove_entry(each);
    }
    pthread_mutex_unlock(&lock);
}

/* ---- Allocations and mappings ---- */

static bool is_device(CUmemLocation location)
{
    return location.type == CU_MEM_LOCATION_TYPE_DEVICE && location.id >= 0 && location.id < OB_MAX_DEVICES;
}

static void hold(entry *allocation, CUmemGenericAllocationHandle handle)
{
    if (allocation == NULL || !ob_table_put(&allocations, handle, allocation)) {
        lose_track();
        return;
    }
    allocation->handles++;
    allocation->region.address = handle;
}

static CUresult create(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties,
                       unsigned long long flags)
{
    CUresult result = inner.cuMemCreate(handle, size, properties, flags);
    if (result != CUDA_SUCCESS)
        return result;
    if (!is_device(properties->location) || properties->type != CU_MEM_ALLOCATION_TYPE_PINNED) {
        ob_move_forbid("it has used host memory from cuMemCreate");
        return result;
    }
    pthread_mutex_lock(&lock);
    hold(add((entry){.region = {.kind = OB_REGION_ALLOCATION, .size = size, .properties = *properties}}), *handle);
    pthread_mutex_unlock(&lock);
    return result;
}

static CUresult retain(CUmemGenericAllocationHandle *handle, void *address)
{
    CUresult result = inner.cuMemRetainAllocationHandle(handle, address);
    if (result != CUDA_SUCCESS)
        return result;
    pthread_mutex_lock(&lock);
    const entry *mapping = next_after(OB_REGION_MAPPING, NULL);
    while (mapping != NULL && ob_handle_of(address) - mapping->region.address >= mapping->region.size)
        mapping = next_after(OB_REGION_MAPPING, mapping);
    hold(mapping != NULL ? mapping->allocation : NULL, *handle);
    pthread_mutex_unlock(&lock);
    return result;
}

/* Under the lock, since another thread may be given the same handle at once. */
static CUresult release(CUmemGenericAllocationHandle handle)
{
    pthread_mutex_lock(&lock);
    CUresult result = inner.cuMemRelease(handle);
    entry *allocation = result == CUDA_SUCCESS && handle != 0 ? ob_table_get(&allocations, handle) : NULL;
    if (allocation != NULL) {
        allocation->handles--;
        drop_if_unused(allocation);
    }
    pthread_mutex_unlock(&lock);
    return result;
}

static CUresult map(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                    unsigned long long flags)
{
    CUresult result = inner.cuMemMap(address, size, offset, handle, flags);
    if (result != CUDA_SUCCESS)
        return result;
    pthread_mutex_lock(&lock);
    entry *allocation = ob_table_get(&allocations, handle);
    if (allocation == NULL || offset != 0 || size != allocation->region.size)
        ob_move_forbid("it has mapped a part of an allocation, or another process's");
    else if (add((entry){.region = {.kind = OB_REGION_MAPPING,
                                    .address = address,
                                    .size = size,
                                    .allocation = allocation->region.serial,
                                    .properties = allocation->region.properties},
                         .allocation = allocation}) != NULL)
        allocation->mappings++;
    pthread_mutex_unlock(&lock);
    return result;
}

/* The mappings leave the list until `settle`, so that no move reads them while the driver changes them. */
static ob_buffer withdraw_mappings(CUdeviceptr address, size_t size)
{
    ob_draft withdrawn = {0};
    pthread_mutex_lock(&lock);
    for (entry *each; (each = mapping_within(address, address + size)) != NULL; remove_entry(each)) {
        each->allocation->writable_mappings -= ob_region_is_writable(&each->region);
        ob_draft_value(&withdrawn, each, sizeof *each);
    }
    pthread_mutex_unlock(&lock);
    if (withdrawn.has_failed)
        lose_track();
    ob_contexts_await_holders();
    return withdrawn.buffer;
}

/* Those that stay come back under new serials, with the `access` that they have gained. */
static void settle(ob_buffer *withdrawn, bool are_unmapped, const CUmemAccessDesc *access, size_t count)
{
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < withdrawn->size / sizeof(entry); i++) {
        entry mapping = ((entry *)withdrawn->bytes)[i], *allocation = mapping.allocation;
        for (const CUmemAccessDesc *each = access; count > 0 && each < access + count; each++)
            if (is_device(each->location)) {
                mapping.region.access[each->location.id] = (uint8_t)each->flags;
                allocation->may_hold_data |= each->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
            }
        if (are_unmapped || add(mapping) == NULL) {
            allocation->mappings--;
            drop_if_unused(allocation);
        } else {
            allocation->writable_mappings += ob_region_is_writable(&mapping.region);
        }
    }
    pthread_mutex_unlock(&lock);
    ob_buffer_free(withdrawn);
}

static CUresult unmap(CUdeviceptr address, size_t size)
{
    ob_buffer withdrawn = withdraw_mappings(address, size);
    CUresult result = inner.cuMemUnmap(address, size);
    settle(&withdrawn, result == CUDA_SUCCESS, NULL, 0);
    return result;
}

static CUresult set_access(CUdeviceptr address, size_t size, const CUmemAccessDesc *access, size_t count)
{
    ob_buffer withdrawn = withdraw_mappings(address, size);
    CUresult result = inner.cuMemSetAccess(address, size, access, count);
    settle(&withdrawn, false, access, result == CUDA_SUCCESS ? count : 0);
    return result;
}

void ob_layout_start(void)
{
    inner = ob_driver;
    ob_driver.cuMemAlloc_v2 = allocate;
    ob_driver.cuMemAllocPitch_v2 = allocate_pitched;
    ob_driver.cuMemAllocManaged = allocate_managed;
    ob_driver.cuMemFree_v2 = free_now;
    ob_driver.cuMemFreeAsync = free_in_stream;
    ob_driver.cuPointerSetAttribute = set_attribute;
    ob_driver.cuMemAddressReserve = reserve;
    ob_driver.cuMemAddressFree = free_addresses;
    ob_driver.cuMemCreate = create;
    ob_driver.cuMemRetainAllocationHandle = retain;
    ob_driver.cuMemRelease = release;
    ob_driver.cuMemMap = map;
    ob_driver.cuMemUnmap = unmap;
    ob_driver.cuMemSetAccess = set_access;
}

/* ---- For a move ---- */

ob_status ob_layout_list(ob_buffer *listed, ob_error *error)
{
    ob_draft draft = {0};
    pthread_mutex_lock(&lock);
    for (ob_region_kind kind = 0; kind < OB_REGION_KINDS; kind++)
        for (const entry *each = NULL; (each = next_after(kind, each)) != NULL;)
            ob_draft_value(&draft, &each->region, sizeof each->region);
    pthread_mutex_unlock(&lock);
    *listed = draft.buffer;
    return draft.has_failed ? ob_error_no_memory(error) : OB_OK;
}

bool ob_layout_has(const ob_region *region)
{
    pthread_mutex_lock(&lock);
    const entry *found = find(region->kind, region->address);
    bool is_there = found != NULL && found->region.serial == region->serial;
    pthread_mutex_unlock(&lock);
    return is_there;
}

bool ob_layout_has_managed(uint64_t address, size_t size)
{
    return size > 0 && managed_size_at(address) == size;
}

ob_status ob_layout_check(ob_error *error)
{
    pthread_mutex_lock(&lock);
    const entry *each = next_after(OB_REGION_ALLOCATION, NULL);
    while (each != NULL && (!each->may_hold_data || each->writable_mappings > 0))
        each = next_after(OB_REGION_ALLOCATION, each);
    pthread_mutex_unlock(&lock);
    return each == NULL
               ? OB_OK
               : ob_error_set(error, OB_AGAIN, "it has memory from cuMemCreate that is not mapped for writing");
}

uint64_t ob_layout_allocation_serial(CUmemGenericAllocationHandle real)
{
    pthread_mutex_lock(&lock);
    const entry *found = ob_table_get(&allocations, real);
    uint64_t serial = found != NULL ? found->region.serial : 0;
    pthread_mutex_unlock(&lock);
    return serial;
}
