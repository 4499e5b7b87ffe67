#include "server/move/memory.h"

#include <stdlib.h>

#include "base/sorted.h"
#include "base/table.h"
#include "server/handover/contexts.h"
#include "server/handover/outlet.h"
#include "server/memory/virtual_memory.h"
#include "server/move/uploads.h"
#include "server/placement/managed_placement.h"
#include "server/placement/placement.h"

/* ---- Leaving ---- */

ob_status ob_memory_send(const ob_buffer *regions, ob_error *error)
{
    ob_draft draft = {0};
    ob_draft_value(&draft, regions->bytes, regions->size);
    return ob_outlet_send(OB_RECORD_LAYOUT, &draft, error);
}

static void write_name(void *draft, uint64_t name, CUmemGenericAllocationHandle real)
{
    ob_draft_word(draft, name);
    ob_draft_word(draft, ob_layout_allocation_serial(real));
}

ob_status ob_memory_send_names(ob_error *error)
{
    ob_draft draft = {0};
    uint64_t last_name = ob_allocations_visit(write_name, &draft);
    ob_draft_word(&draft, 0);
    ob_draft_word(&draft, last_name);
    return ob_outlet_send(OB_RECORD_NAMES, &draft, error);
}

/* ---- Arriving ---- */

typedef struct rebuilt {
    ob_region region;                    /* as the other worker has it */
    CUmemGenericAllocationHandle handle; /* of an allocation, until a name takes it */
    uint64_t mapped_at;                  /* of an allocation */
    bool is_listed;
} rebuilt;

static ob_table by_serial;
static ob_sorted writable; /* by their ends */
static ob_live_contexts contexts;

/* Pinned, so that reading the next piece goes on beside the upload of this one. */
enum { STAGING_SIZE = 32 * OB_MOVE_PIECE };
static uint8_t *staging;
static size_t staged;

static CUresult map(rebuilt *mapping)
{
    const ob_region *region = &mapping->region;
    rebuilt *allocation = ob_table_get(&by_serial, region->allocation);
    if (allocation == NULL || allocation->region.kind != OB_REGION_ALLOCATION)
        ob_arrival_refuse();
    allocation->mapped_at = region->address;
    CUmemAccessDesc access[OB_MAX_DEVICES];
    size_t count = 0;
    for (int device = 0; device < OB_MAX_DEVICES; device++)
        if (region->access[device] != CU_MEM_ACCESS_FLAGS_PROT_NONE)
            access[count++] = (CUmemAccessDesc){{CU_MEM_LOCATION_TYPE_DEVICE, device}, region->access[device]};
    CUresult result = ob_driver.cuMemMap(region->address, region->size, 0, allocation->handle, 0);
    return result == CUDA_SUCCESS && count > 0 ? ob_driver.cuMemSetAccess(region->address, region->size, access, count)
                                               : result;
}

static void make(rebuilt *added)
{
    ob_region *region = &added->region;
    region->properties.win32HandleMetaData = NULL;
    if (region->kind == OB_REGION_RESERVATION) {
        ob_place_reservation(region->address, region->size);
    } else if (region->kind == OB_REGION_BLOCK) {
        ob_arrival_must(ob_move_enter(region->context), "its memory");
        if (!region->is_managed)
            ob_place_block(region->context, region->address, region->size);
    } else if (region->kind == OB_REGION_ALLOCATION) {
        ob_arrival_must(ob_driver.cuMemCreate(&added->handle, region->size, &region->properties, 0), "its memory");
    } else if (region->kind == OB_REGION_MAPPING) {
        ob_arrival_must(map(added), "its mappings");
    }
    if (!ob_table_put(&by_serial, region->serial, added) ||
        (ob_region_is_writable(region) && !ob_sorted_add(&writable, region->address + region->size, added)))
        ob_arrival_must(CUDA_ERROR_OUT_OF_MEMORY, "its memory");
}

static void undo(rebuilt *gone)
{
    const ob_region *region = &gone->region;
    ob_move_enter(region->context);
    ob_arrival_must(region->kind == OB_REGION_RESERVATION  ? ob_driver.cuMemAddressFree(region->address, region->size)
                    : region->kind == OB_REGION_BLOCK      ? ob_driver.cuMemFree_v2(region->address)
                    : region->kind == OB_REGION_ALLOCATION ? ob_driver.cuMemRelease(gone->handle)
                                                           : ob_driver.cuMemUnmap(region->address, region->size),
                    "what the program freed meanwhile");
    if (region->kind == OB_REGION_RESERVATION || region->kind == OB_REGION_BLOCK)
        ob_placement_note_freed(region->address);
    if (ob_region_is_writable(region))
        ob_sorted_remove(&writable, region->address + region->size);
    free(gone);
}

static bool undo_if_unlisted(void *value, const void *kind)
{
    rebuilt *each = value;
    if (each->is_listed || each->region.kind != *(const uint32_t *)kind)
        return false;
    undo(each);
    return true;
}

static bool is_sound(const ob_region *region)
{
    CUmemLocation location = region->properties.location;
    return region->serial != 0 && region->kind < OB_REGION_KINDS && location.id >= 0 && location.id < OB_MAX_DEVICES &&
           (region->kind < OB_REGION_ALLOCATION || location.type == CU_MEM_LOCATION_TYPE_DEVICE);
}

static void place_new_managed(const ob_region *listed, size_t count)
{
    ob_draft managed = {0};
    for (size_t i = 0; i < count; i++)
        if (ob_region_lies_apart(&listed[i]) && ob_table_get(&by_serial, listed[i].serial) == NULL)
            ob_draft_value(&managed, &listed[i], sizeof *listed);
    ob_arrival_must(managed.has_failed ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS, "its managed memory");
    ob_place_managed((ob_region *)managed.buffer.bytes, managed.buffer.size / sizeof *listed);
    ob_buffer_free(&managed.buffer);
}

void ob_memory_take(ob_reader *record)
{
    size_t count = (size_t)(record->end - record->at) / sizeof(ob_region);
    const ob_region *listed = ob_get_bytes(record, count * sizeof *listed);
    for (size_t i = 0; i < by_serial.capacity; i++)
        if (by_serial.slots[i].key != 0)
            ((rebuilt *)by_serial.slots[i].value)->is_listed = false;
    for (size_t i = 0; i < count; i++) {
        if (!is_sound(&listed[i]))
            ob_arrival_refuse();
        rebuilt *known = ob_table_get(&by_serial, listed[i].serial);
        if (known != NULL) {
            known->is_listed = true;
            known->region.syncs_memops = listed[i].syncs_memops;
        }
    }
    place_new_managed(listed, count);
    for (uint32_t kind = OB_REGION_KINDS; kind-- > OB_REGION_RESERVATION;)
        ob_table_sweep(&by_serial, undo_if_unlisted, &kind);
    for (size_t i = 0; i < count; i++) {
        if (ob_table_get(&by_serial, listed[i].serial) != NULL)
            continue;
        rebuilt *added = ob_arrival_allocate(1, sizeof *added);
        added->region = listed[i];
        make(added);
    }
    ob_contexts_list(&contexts);
}

void ob_memory_take_names(ob_reader *record)
{
    ob_memory_await_writes();
    if (staging != NULL)
        ob_driver.cuMemFreeHost(staging);
    staging = NULL;
    for (uint64_t name; (name = ob_get_word(record)) != 0;) {
        rebuilt *named = ob_table_get(&by_serial, ob_get_word(record));
        if (named == NULL || named->region.kind != OB_REGION_ALLOCATION)
            ob_arrival_refuse();
        CUmemGenericAllocationHandle handle = named->handle;
        if (handle == 0)
            ob_arrival_must(ob_driver.cuMemRetainAllocationHandle(&handle, ob_pointer_to(named->mapped_at)),
                            "a second handle of an allocation");
        named->handle = 0;
        ob_arrival_must(ob_allocation_adopt(name, handle), "its memory");
    }
    ob_allocations_go_on_from(ob_get_word(record));
    for (size_t i = 0; i < by_serial.capacity; i++) {
        const rebuilt *each = by_serial.slots[i].key != 0 ? by_serial.slots[i].value : NULL;
        if (each != NULL && each->handle != 0)
            ob_driver.cuMemRelease(each->handle);
        if (each != NULL && each->region.syncs_memops && ob_move_enter(each->region.context) == CUDA_SUCCESS)
            ob_driver.cuPointerSetAttribute(&(unsigned){1}, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, each->region.address);
    }
    for (const rebuilt *each; (each = ob_sorted_above(&writable, 0)) != NULL;)
        ob_sorted_remove(&writable, each->region.address + each->region.size);
    ob_table_clear(&by_serial, free);
}

static void enter_context_of(uint64_t address, size_t size)
{
    const rebuilt *holder = ob_sorted_above(&writable, address);
    const ob_region *region = holder != NULL ? &holder->region : NULL;
    if (region == NULL || address < region->address || size > region->address + region->size - address)
        ob_arrival_refuse();
    ob_arrival_must(ob_move_enter(region->kind == OB_REGION_BLOCK
                                      ? region->context
                                      : ob_contexts_find(&contexts, region->properties.location.id)),
                    "its memory");
}

void ob_memory_take_bytes(ob_reader *record)
{
    uint64_t address = ob_get_word(record);
    size_t size = (size_t)(record->end - record->at);
    if (size > OB_MOVE_PIECE)
        ob_arrival_refuse();
    if (size > STAGING_SIZE - staged)
        ob_memory_await_writes();
    enter_context_of(address, size);
    if (staging == NULL)
        ob_arrival_must(ob_driver.cuMemHostAlloc((void **)&staging, STAGING_SIZE, CU_MEMHOSTALLOC_PORTABLE),
                        "its memory");
    ob_arrival_must(ob_driver.cuMemcpyHtoDAsync_v2(address, memcpy(staging + staged, record->at, size), size, NULL),
                    "its memory");
    staged += ob_align_up(size, OB_WORD);
    record->at = record->end;
}

/* For the session's next move. */
void ob_memory_take_uploaded_bytes(ob_reader *record)
{
    ob_reader ahead = *record;
    uint64_t address = ob_get_word(&ahead);
    ob_uploads_note(address, (size_t)(ahead.end - ahead.at));
    ob_memory_take_bytes(record);
}

void ob_memory_take_zeros(ob_reader *record)
{
    uint64_t address = ob_get_word(record), size = ob_get_word(record);
    enter_context_of(address, size);
    ob_arrival_must(ob_driver.cuMemsetD8_v2(address, 0, size), "its memory");
}

void ob_memory_await_writes(void)
{
    staged = 0;
    ob_contexts_list(&contexts);
    for (size_t i = 0; i < contexts.count; i++) {
        ob_arrival_must(ob_move_enter(contexts.each[i].name), "its memory");
        ob_arrival_must(ob_driver.cuCtxSynchronize(), "its memory");
    }
}
