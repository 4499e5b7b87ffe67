/* Making pages resident as the device's replies come in. */
#include <string.h>
#include <sys/mman.h>

#include "base/clock.h"
#include "base/compiler.h"
#include "content/thread_pool.h"
#include "mirror/pager_state.h"

typedef struct arrival {
    const ob_pager *pager;
    const ob_replica_range *range;
    const ob_page_reply *reply;
    const uint8_t *changed_pages;
    size_t moved; /* the first pages, which need no filling */
} arrival;

static bool has_changed(const ob_page_reply *reply, size_t index)
{
    return reply->changed[index / 64] >> (index % 64) & 1;
}

static bool is_zeros(const uint8_t *page)
{
    return page[0] == 0 && memcmp(page, page + 1, OB_PAGE_BYTES - 1) == 0;
}

static uint8_t *twin_of(const arrival *a, size_t index)
{
    return (uint8_t *)&a->range->twin.copy[ob_page_line(a->range, a->reply->request.first + index)];
}

static void store_64_pages(void *argument, size_t word)
{
    const arrival *a = argument;
    const uint8_t *from = a->changed_pages + ob_page_reply_changed(a->reply, word) * OB_PAGE_BYTES;
    for (size_t i = 64 * word; i < ob_min(64 * word + 64, a->reply->request.count); i++) {
        if (has_changed(a->reply, i)) {
            memcpy(twin_of(a, i), from, OB_PAGE_BYTES);
            from += OB_PAGE_BYTES;
        }
    }
}

/* A page of zeros takes no memory until it is written. */
static void fill_64_pages(void *argument, size_t word)
{
    const arrival *a = argument;
    size_t last = ob_min(64 * word + 64, a->reply->request.count);
    for (size_t i = ob_max(64 * word, a->moved), end; i < last; i = end) {
        bool zeros = is_zeros(twin_of(a, i));
        for (end = i + 1; end < last && is_zeros(twin_of(a, end)) == zeros;)
            end++;
        if (!ob_paging_fill(&a->pager->paging, ob_page_address(a->range, a->reply->request.first + i),
                            zeros ? NULL : twin_of(a, i), (end - i) * OB_PAGE_BYTES))
            ob_pager_lack_memory();
    }
}

void *ob_pager_land(ob_pager *pager, size_t size)
{
    unsigned slot = (unsigned)__builtin_ctz(~pager->landing_taken);
    if (pager->landing == NULL || size > OB_LANDING_SLOT_BYTES || slot == OB_LANDING_SLOTS)
        return NULL;
    pager->landing_taken |= 1U << slot;
    return pager->landing + (size_t)slot * OB_LANDING_SLOT_BYTES;
}

/* OB_LANDING_SLOTS or more if they are elsewhere. */
static size_t slot_of(const ob_pager *pager, const void *changed_pages)
{
    return pager->landing != NULL ? ((uintptr_t)changed_pages - (uintptr_t)pager->landing) / OB_LANDING_SLOT_BYTES
                                  : SIZE_MAX;
}

static void place_pages(arrival *a)
{
    const ob_page_request *request = &a->reply->request;
    size_t size = request->count * OB_PAGE_BYTES, words = (request->count + 63) / 64;
    bool is_whole = ob_page_reply_bytes(a->reply) == size;
    if (is_whole)
        ob_twin_expect_run(&a->range->twin, ob_page_line(a->range, request->first), request->count * OB_PAGE_LINES);
    ob_thread_pool_for_each(words, store_64_pages, a);
    if (is_whole && slot_of(a->pager, a->changed_pages) < OB_LANDING_SLOTS)
        a->moved =
            ob_paging_move_in(&a->pager->paging, ob_page_address(a->range, request->first), a->changed_pages, size) /
            OB_PAGE_BYTES;
    if (a->moved < request->count)
        ob_thread_pool_for_each(words, fill_64_pages, a);
}

static bool was_asked_for(const ob_replica_range *range, const ob_page_request *request)
{
    bool fits = range->pages != NULL && request->count <= OB_FETCH_MAX_PAGES && ob_page_request_fits(request, range) &&
                request->count <= request->window && request->window <= range->watched.pages;
    for (size_t i = 0; fits && i < request->count; i++)
        fits = range->pages[request->first + i].residence == OB_PAGE_COMING;
    return fits && request->count > 0;
}

static void install(ob_pager *pager, ob_replica_range *range, const ob_page_reply *reply, const void *changed_pages)
{
    const ob_page_request *request = &reply->request;
    pager->last_arrival = ob_now();
    if (pager->stall.page - ob_page_address(range, request->first) < request->count * OB_PAGE_BYTES) {
        pager->hooks.note_wait(pager->replica->context, pager->last_arrival - pager->stall.since,
                               pager->stall.has_asked);
        pager->stall.page = 0;
    }
    ob_page_policy_note_reply(&pager->policy, request, (int64_t)((uint64_t)pager->last_arrival - request->asked_at));
    place_pages(&(arrival){pager, range, reply, changed_pages, 0});
    for (size_t i = 0; i < request->count; i++)
        ob_page_policy_lease(&pager->policy, &range->pages[request->first + i], request->window, has_changed(reply, i));
    ob_page_set_assign(&range->watched, request->first, request->first + request->count, true);
    pager->coming -= request->count;
}

ob_status ob_pager_receive(ob_pager *pager, const ob_page_reply *reply, const void *changed_pages)
{
    ob_replica_lock(pager->replica);
    ob_replica_range *range = ob_replica_find(pager->replica, reply->request.range);
    bool is_valid = range == NULL || was_asked_for(range, &reply->request);
    if (range != NULL && is_valid)
        install(pager, range, reply, changed_pages);
    ob_replica_unlock(pager->replica);
    ob_doorbell_ring(&pager->arrived);
    size_t slot = slot_of(pager, changed_pages);
    if (slot < OB_LANDING_SLOTS) {
        madvise((void *)changed_pages, OB_LANDING_SLOT_BYTES, MADV_DONTNEED);
        pager->landing_taken &= ~(1U << slot);
    }
    return is_valid ? OB_OK : OB_INVALID;
}
