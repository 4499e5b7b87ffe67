/* Which ranges a pager has. */
#include <stdlib.h>

#include "base/compiler.h"
#include "mirror/pager_state.h"

static bool overlaps(const ob_bounds *bounds, uintptr_t start, size_t size)
{
    return start < bounds->end && (start >= bounds->start || bounds->start - start < size);
}

bool ob_pager_may_cover(const ob_pager *pager, uintptr_t start, size_t size)
{
    bool may = overlaps(&pager->own, start, size);
    for (size_t i = 0; !may && i < OB_PAGER_MAX_BORROWED && pager->borrowed[i].start != 0; i++)
        may = overlaps(&pager->borrowed[i], start, size);
    return may;
}

/* Null if there is no room. The start of a slot that has been used is never zero again. */
static ob_bounds *bounds_for(ob_pager *pager, const ob_replica_range *range)
{
    if (!(range->traits & OB_REPLICA_BORROWED))
        return &pager->own;
    for (ob_bounds *slot = pager->borrowed; slot < pager->borrowed + OB_PAGER_MAX_BORROWED; slot++)
        if (slot->end == 0)
            return slot;
    return NULL;
}

static void watch(ob_pager *pager, ob_replica_range *range, size_t first, size_t end)
{
    ob_page_set_assign(&range->watched, first, end, true);
    for (size_t page = first; range->pages != NULL && page < end; page++)
        ob_page_policy_lease(&pager->policy, &range->pages[page], range->watched.pages, true);
    ob_pager_request(pager, (ob_page_request){range->id, OB_PAGES_WATCH, first, end - first, 0, 0});
}

static void watch_touched_pages(ob_pager *pager, ob_replica_range *range)
{
    enum { AT_ONCE = 16384 };
    bool touched[AT_ONCE];
    for (size_t first = 0, count; first < range->watched.pages; first += count) {
        count = ob_min(range->watched.pages - first, AT_ONCE);
        ob_paging_find_touched(ob_page_address(range, first), count, touched);
        for (size_t i = 0, end = 0; i < count; i = end) {
            while (end < count && touched[end] == touched[i])
                end++;
            if (touched[i])
                watch(pager, range, first + i, first + end);
        }
    }
}

static void adopt(ob_pager *pager, ob_replica_range *range, bool was_compared)
{
    size_t count = range->watched.pages;
    ob_bounds *bounds = bounds_for(pager, range);
    range->pages = bounds != NULL ? calloc(count, sizeof(ob_page)) : NULL;
    if (range->pages != NULL) {
        bounds->start = bounds->end != 0 ? ob_min(bounds->start, range->twin.start) : range->twin.start;
        bounds->end = ob_max(bounds->end, range->twin.end);
        if (!ob_paging_register(&pager->paging, ob_page_address(range, 0), count * OB_PAGE_BYTES)) {
            free(range->pages);
            range->pages = NULL;
        }
    }
    range->is_fresh = !was_compared;
    range->diffs_when_fresh = pager->replica->sent;
    if (range->pages == NULL) {
        watch(pager, range, 0, count);
        return;
    }
    ob_pager_request(pager, (ob_page_request){.range = range->id, .verb = OB_PAGES_UNWATCH}); /* pages the device's */
    watch_touched_pages(pager, range);
}

ob_status ob_pager_adopt(ob_pager *pager, uint32_t id)
{
    ob_pager_begin(pager);
    ob_replica_range *range = ob_replica_find(pager->replica, id);
    bool was_compared = range != NULL && !ob_replica_is_paged(range);
    bool is_paged = range != NULL && ob_replica_page(range);
    if (is_paged)
        adopt(pager, range, was_compared);
    ob_pager_end(pager);
    return is_paged ? OB_OK : OB_NO_MEMORY;
}

static void let_go(ob_pager *pager, ob_replica_range *range)
{
    size_t count = range->watched.pages;
    for (size_t page = 0; pager->coming > 0 && page < count; page++)
        pager->coming -= range->pages[page].residence == OB_PAGE_COMING;
    if (pager->stall.page - range->twin.start < range->twin.end - range->twin.start)
        pager->stall.page = 0;
    if (ob_replica_can_reach(range))
        ob_paging_unregister(&pager->paging, ob_page_address(range, 0), count * OB_PAGE_BYTES);
    free(range->pages);
}

void ob_pager_remove(ob_pager *pager, uint32_t id)
{
    ob_replica_lock(pager->replica);
    ob_replica_range *range = ob_replica_find(pager->replica, id);
    for (ob_bounds *slot = pager->borrowed; range != NULL && slot < pager->borrowed + OB_PAGER_MAX_BORROWED; slot++)
        if (slot->start == range->twin.start)
            slot->end = 0;
    if (range != NULL && range->pages != NULL)
        let_go(pager, range);
    if (range != NULL)
        ob_replica_unlist(pager->replica, range);
    ob_replica_unlock(pager->replica);
}

bool ob_pager_is_hasty(void)
{
    return getenv("OUTBOARD_TEST_HASTY_PAGING") != NULL;
}
