/* Giving up the resident pages whose time is up. A page is first moved out of the program's reach and then compared, so
 * no write can be missed. Its twin stays, and so a page that comes back unchanged does not cross the link again. */
#include <string.h>

#include "base/clock.h"
#include "base/compiler.h"
#include "content/thread_pool.h"
#include "mirror/pager_state.h"

/* Between commands, pages stay while the program is still reading through others. */
#define PAUSE_BEFORE_EVICTING (100 * OB_MILLISECOND)

enum { MOST_AT_ONCE = OB_PAGING_SCRATCH_BYTES / OB_PAGE_BYTES, HUGE_PAGE = 512, PART = 256 }; /* in pages */

static bool is_held(const ob_pager *pager, uintptr_t address)
{
    const ob_addresses *holds = (const ob_addresses *)pager->holds.bytes;
    for (size_t i = 0; i < pager->holds.size / sizeof *holds; i++)
        if (holds[i].start < address + OB_PAGE_BYTES && address < holds[i].end)
            return true;
    return false;
}

static bool is_due(const ob_pager *pager, const ob_replica_range *range, size_t page, int64_t now)
{
    return range->pages[page].residence == OB_PAGE_RESIDENT && !range->pages[page].is_kept &&
           ob_page_policy_is_due(&pager->policy, range, page, now) && !is_held(pager, ob_page_address(range, page));
}

/* Most long runs were only read, which several threads can find out at once. */
typedef struct taken_run {
    const uint8_t *pages, *twin;
    size_t count;
    bool differs[MOST_AT_ONCE / PART];
} taken_run;

static void check_part(void *argument, size_t part)
{
    taken_run *run = argument;
    size_t offset = part * PART * OB_PAGE_BYTES, size = ob_min(run->count - part * PART, PART) * OB_PAGE_BYTES;
    run->differs[part] = memcmp(run->pages + offset, run->twin + offset, size) != 0;
}

/* Returns how many it could. */
static size_t evict_run(ob_pager *pager, ob_replica_range *range, size_t first, size_t count)
{
    count = ob_paging_take(&pager->paging, ob_page_address(range, first), count * OB_PAGE_BYTES) / OB_PAGE_BYTES;
    if (count == 0)
        return 0;
    ob_twin_changes changes = {0};
    taken_run run = {
        pager->paging.scratch, (const uint8_t *)&range->twin.copy[ob_page_line(range, first)], count, {false}};
    ob_thread_pool_for_each((count + PART - 1) / PART, check_part, &run);
    for (size_t done = 0; done < count; done += PART)
        if (run.differs[done / PART])
            ob_twin_compare_moved(&range->twin, ob_page_line(range, first + done),
                                  ob_min(count - done, PART) * OB_PAGE_LINES, run.pages + done * OB_PAGE_BYTES,
                                  &changes);
    ob_paging_empty_scratch(&pager->paging, count * OB_PAGE_BYTES);
    if (changes.lines > 0 && pager->replica->held_since == 0)
        pager->replica->held_since = ob_now();
    for (size_t page = first; page < first + count; page++)
        range->pages[page].residence = OB_PAGE_ABSENT;
    ob_page_set_assign(&range->watched, first, first + count, false);
    ob_pager_request(pager, (ob_page_request){range->id, OB_PAGES_UNWATCH, first, count, 0, 0});
    return count;
}

static void evict_from(ob_pager *pager, ob_replica_range *range, int64_t now)
{
    size_t pages = range->watched.pages;
    for (size_t first = 0, end; (first = ob_page_set_next(&range->watched, first)) < pages; first = end) {
        size_t offset = ob_page_address(range, first) / OB_PAGE_BYTES % HUGE_PAGE;
        size_t room = offset == 0 ? MOST_AT_ONCE : HUGE_PAGE - offset;
        for (end = first; end < ob_min(first + room, pages) && is_due(pager, range, end, now);)
            end++;
        size_t evicted = end > first ? evict_run(pager, range, first, end - first) : 0;
        if (first + evicted < end)
            ob_page_policy_extend(&pager->policy, &range->pages[first + evicted]);
        if (first + evicted < end || end == first)
            end = first + evicted + 1;
    }
}

/* A device may be writing to a pinned page. CUDA allows that for host memory, but not for managed memory. */
static bool may_evict_from(const ob_pager *pager, ob_replica_range *range)
{
    return !range->is_kept && (pager->paging.sees_pins || (range->traits & OB_REPLICA_MANAGED)) &&
           ob_replica_can_reach(range);
}

void ob_pager_evict(ob_pager *pager, ob_replica_urgency urgency)
{
    ob_pager_begin(pager);
    if (urgency == OB_REPLICA_NOW) {
        pager->publishes++;
        ob_page_policy_note_publish(&pager->policy);
    }
    int64_t now = ob_now();
    bool is_time = urgency == OB_REPLICA_NOW || now - pager->last_arrival > PAUSE_BEFORE_EVICTING;
    OB_EACH_PAGED_RANGE(range, pager)
    {
        range->is_fresh &= urgency != OB_REPLICA_NOW;
        if (is_time && may_evict_from(pager, range))
            evict_from(pager, range, now);
    }
    ob_pager_end(pager);
}
