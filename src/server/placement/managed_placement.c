/* Managed memory has ranges of its own. For each the driver asks Linux for addresses anywhere, almost a step more than
 * it needs, and trims them to whole steps. So Linux is left one gap of just that size. */
#include "server/placement/managed_placement.h"

#include <inttypes.h>
#include <sys/mman.h>

#include "base/reserve.h"
#include "memwatch/mappings.h"
#include "server/core/outbox.h"
#include "server/placement/placement.h"

#define STEP (UINT64_C(32) << 20)
#define WHAT "its managed memory"

enum { MOST_MISSES = 64 };

typedef struct span {
    uint64_t start, end;
} span;

/* Of spans: mappings that keep Linux from other gaps, and managed memory that keeps the driver from other slots. */
static ob_buffer stoppers, plugs;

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

/* Smaller gaps stay, for the other threads. */
static void stop_gaps(size_t least)
{
    size_t size = least;
    while (size < ob_address_space_end() / 4)
        size *= 2;
    for (; size >= least; size /= 2)
        for (void *got;
             (got = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) != MAP_FAILED;)
            note(&stoppers, ob_handle_of(got), size);
}

/* Allocates `size` bytes at its start. Another thread may map something into the gap first. */
static void open_range(span range, size_t size)
{
    uint64_t margin = STEP - ob_page_size(), gap = range.start - margin;
    if (!ob_placement_set_aside(range.start, range.end, margin))
        fail(range.start);
    CUdeviceptr trial; /* which tells a lack of room from a miss, and lets the driver set itself up */
    ob_arrival_must(ob_driver.cuMemAllocManaged(&trial, size, CU_MEM_ATTACH_GLOBAL), WHAT);
    ob_arrival_must(ob_driver.cuMemFree_v2(trial), WHAT);
    stop_gaps(range.end - gap);
    munmap(ob_pointer_to(gap), range.end - gap);
    bool is_open =
        allocate_at(range.start, size) == CUDA_SUCCESS && ob_reserve_addresses(gap, margin, MAP_FIXED_NOREPLACE);
    while (stoppers.size > 0) {
        span stopper = take_last(&stoppers);
        munmap(ob_pointer_to(stopper.start), stopper.end - stopper.start);
    }
    if (!is_open)
        ob_arrival_start_over("its driver does not reserve the addresses of the session's managed memory");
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
    ob_arrival_must(ob_move_enter(blocks->context), WHAT);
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
        ob_arrival_must(ob_move_enter(each->context), WHAT);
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

/* From the top down, since each range borrows the addresses below it. */
void ob_place_managed(const ob_region *blocks, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (blocks[i].kind != OB_REGION_BLOCK || blocks[i].size == 0 || blocks[i].size > OB_LARGEST_WINDOW ||
            blocks[i].address > UINT64_MAX / 2 || (i > 0 && blocks[i].address < end_of(&blocks[i - 1])))
            ob_arrival_refuse();
    for (size_t end = count, first; end > 0; end = first) {
        for (first = end - 1; first > 0 && ob_align_up(end_of(&blocks[first - 1]), STEP) > blocks[first].address;)
            first--;
        span range = {blocks[first].address & ~(STEP - 1), ob_align_up(end_of(&blocks[end - 1]), STEP)};
        place_range(range, blocks + first, end - first);
    }
    while (plugs.size > 0)
        ob_arrival_must(ob_driver.cuMemFree_v2(take_last(&plugs).start), WHAT);
    ob_buffer_free(&plugs);
    ob_buffer_free(&stoppers);
}
