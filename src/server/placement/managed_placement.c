/* Managed memory has ranges of its own, and graph memory has one. For each the driver asks Linux for addresses
 * anywhere, almost a step more than it needs, and trims them to whole steps. So Linux is left one gap of just that
 * size. */
#include "server/placement/managed_placement.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/reserve.h"
#include "memwatch/mappings.h"
#include "server/core/outbox.h"
#include "server/handover/contexts.h"
#include "server/placement/graph_placement.h"
#include "server/placement/placement.h"
#include "server/placement/stoppers.h"

#define STEP OB_RANGE_STEP
#define WHAT "its managed memory"

enum { MOST_MISSES = 64 };

typedef struct span {
    uint64_t start, end;
} span;

/* Of spans of managed memory: what keeps the driver from other slots, and what stands in for variables until their code
 * is loaded. */
static ob_buffer plugs, stand_ins;

static void note(ob_buffer *list, uint64_t start, size_t size)
{
    span *added = (span *)ob_buffer_extend(list, sizeof *added);
    if (added == NULL)
        ob_outbox_give_up("the server is out of memory");
    *added = (span){start, start + size};
}

static span take_last(ob_buffer *list)
{
    list->size -= sizeof(span);
    return *(const span *)(list->bytes + list->size);
}

/* What falls elsewhere stays as a plug. */
static CUresult allocate_at(uint64_t address, size_t size)
{
    for (int misses = 0; misses < MOST_MISSES; misses++) {
        CUdeviceptr got;
        CUresult result = ob_driver.cuMemAllocManaged(&got, size, CU_MEM_ATTACH_GLOBAL);
        if (result != CUDA_SUCCESS || got == address)
            return result;
        note(&plugs, got, size);
    }
    return CUDA_ERROR_ALREADY_MAPPED;
}

static _Noreturn void fail(uint64_t address)
{
    ob_outbox_give_up("its driver does not put managed memory at the session's addresses (%#" PRIx64 ")", address);
}

static void must_allocate_at(uint64_t address, size_t size)
{
    CUresult result = allocate_at(address, size);
    if (result == CUDA_ERROR_ALREADY_MAPPED)
        fail(address);
    ob_arrival_must(result, WHAT);
}

static span gap_below(span range)
{
    return (span){range.start - (STEP - ob_page_size()), range.start};
}

/* Memory that came after the first round may lie among addresses that the driver has by now. */
static void leave_one_gap(span range)
{
    span margin = gap_below(range);
    if (!ob_placement_set_aside(range.start, range.end, margin.end - margin.start))
        ob_arrival_start_over("the addresses of the session's managed memory or graph memory are not free");
    ob_stoppers_add(range.end - margin.start);
    munmap(ob_pointer_to(margin.start), range.end - margin.start);
}

/* Another thread may have mapped something into the gap first. */
static void close_gap(span range, bool is_drivers)
{
    span margin = gap_below(range);
    bool is_closed = is_drivers && ob_reserve_addresses(margin.start, margin.end - margin.start, MAP_FIXED_NOREPLACE);
    ob_stoppers_remove();
    if (!is_closed)
        ob_arrival_start_over("its driver does not reserve the addresses of the session's managed or graph memory");
}

/* Allocates `size` bytes at its start. */
static void open_range(span range, size_t size)
{
    CUdeviceptr trial; /* which tells a lack of room from a miss, and lets the driver set itself up */
    ob_arrival_must(ob_driver.cuMemAllocManaged(&trial, size, CU_MEM_ATTACH_GLOBAL), WHAT);
    ob_arrival_must(ob_driver.cuMemFree_v2(trial), WHAT);
    leave_one_gap(range);
    close_gap(range, allocate_at(range.start, size) == CUDA_SUCCESS);
}

static void enter_context_of(const ob_region *region)
{
    if (region->kind == OB_REGION_BLOCK)
        ob_arrival_must(ob_move_enter(region->context), WHAT);
    else
        ob_contexts_enter_any();
}

/* Each plug is whole slots, or lies within one. */
static void fill(uint64_t start, uint64_t end)
{
    for (uint64_t size; start < end; start += size) {
        bool is_part = start % OB_SLOT != 0 || end - start < OB_SLOT;
        size = is_part ? ob_min(end - start, OB_SLOT - start % OB_SLOT) : (end - start) & ~(OB_SLOT - 1);
        must_allocate_at(start, size);
        note(&plugs, start, size);
    }
}

static uint64_t end_of(const ob_region *block)
{
    return block->address + (block->size >= OB_SLOT ? ob_align_up(block->size, OB_SLOT) : block->size);
}

/* A range is as large as its first allocation needs. Where that is not the session's, one that is a slot short makes
 * it, and an anchor in that slot keeps it until something else does. It is left full, so that nothing later falls in.
 */
static void place_range(span range, const ob_region *blocks, size_t count)
{
    enter_context_of(blocks);
    if (count == 1 && blocks->address == range.start) {
        open_range(range, blocks->size);
        fill(end_of(blocks), range.end);
        return;
    }
    uint64_t anchor = range.end - OB_SLOT, done = range.start;
    open_range(range, anchor - range.start);
    must_allocate_at(anchor, OB_SLOT);
    ob_arrival_must(ob_driver.cuMemFree_v2(range.start), WHAT);
    for (const ob_region *each = blocks; each < blocks + count; done = end_of(each++)) {
        enter_context_of(each);
        uint64_t reach = ob_max(done, ob_min(each->address, anchor));
        fill(done, reach);
        if (done <= anchor && end_of(each) > anchor)
            ob_arrival_must(ob_driver.cuMemFree_v2(anchor), WHAT);
        fill(reach, each->address);
        must_allocate_at(each->address, each->size);
    }
    if (done <= anchor)
        note(&plugs, anchor, OB_SLOT);
    fill(done, done <= anchor ? anchor : range.end);
}

static int compare_addresses(const void *a, const void *b)
{
    uint64_t first = ((const ob_region *)a)->address, second = ((const ob_region *)b)->address;
    return (first > second) - (first < second);
}

static bool is_sound(const ob_region *region)
{
    uint64_t granule = region->kind == OB_REGION_GRAPH_RANGE         ? STEP
                       : region->kind == OB_REGION_MANAGED_VARIABLES ? OB_SLOT
                                                                     : 1;
    return (region->kind == OB_REGION_BLOCK || granule > 1) && (region->address | region->size) % granule == 0 &&
           region->size > 0 && region->size <= OB_LARGEST_WINDOW && region->address <= UINT64_MAX / 2;
}

/* From the top down, since each range borrows the addresses below it. */
void ob_place_managed(ob_region *regions, size_t count)
{
    if (count > 0)
        qsort(regions, count, sizeof *regions, compare_addresses);
    for (size_t i = 0; i < count; i++) {
        if (!is_sound(&regions[i]) || (i > 0 && regions[i].address < end_of(&regions[i - 1])))
            ob_arrival_refuse();
        if (regions[i].kind == OB_REGION_MANAGED_VARIABLES)
            note(&stand_ins, regions[i].address, regions[i].size);
    }
    for (size_t end = count, first; end > 0; end = first) {
        for (first = end - 1; first > 0 && ob_align_up(end_of(&regions[first - 1]), STEP) > regions[first].address;)
            first--;
        span range = {regions[first].address & ~(STEP - 1), ob_align_up(end_of(&regions[end - 1]), STEP)};
        if (regions[first].kind == OB_REGION_GRAPH_RANGE) {
            enter_context_of(&regions[first]);
            leave_one_gap(range);
            close_gap(range, ob_place_graph_range(&regions[first]));
        } else {
            place_range(range, regions + first, end - first);
        }
    }
}

/* Small variables have slots of their own, which loads in the same order fill in the same way. */
void ob_place_managed_variables(const ob_wanted_place *places, size_t count)
{
    span *each = (span *)stand_ins.bytes;
    for (size_t i = 0; i < count; i++)
        for (size_t j = 0; j < stand_ins.size / sizeof *each; j++)
            if (places[i].address >= each[j].start && places[i].address < each[j].end) {
                ob_arrival_must(ob_driver.cuMemFree_v2(each[j].start), WHAT);
                each[j] = take_last(&stand_ins);
            }
}

static void free_all(ob_buffer *list)
{
    while (list->size > 0)
        ob_arrival_must(ob_driver.cuMemFree_v2(take_last(list).start), WHAT);
    ob_buffer_free(list);
}

void ob_managed_placement_end(void)
{
    ob_contexts_enter_any();
    free_all(&plugs);
    free_all(&stand_ins);
}
