/* A forked child has no link, and would read zeros from absent pages. So they are fetched first. */
#include <sys/mman.h>

#include "base/compiler.h"
#include "mirror/pager_state.h"

/* With a local GPU a child cannot touch managed memory at all, so that is not worth a long wait. */
enum { MOST_MANAGED_PAGES = (256 << 20) / OB_PAGE_BYTES };

static ob_pager *forking_pager;
static pthread_mutex_t forking = PTHREAD_MUTEX_INITIALIZER;
static ob_buffer fetched; /* of ob_addresses */

static void list_what_the_child_gets(ob_pager *pager)
{
    size_t managed_pages = 0;
    OB_EACH_PAGED_RANGE(range, pager)
    managed_pages += range->traits & OB_REPLICA_MANAGED ? range->watched.pages : 0;
    OB_EACH_PAGED_RANGE(range, pager)
    {
        bool is_wanted = !(range->traits & OB_REPLICA_MANAGED) || managed_pages <= MOST_MANAGED_PAGES;
        ob_addresses *entry = is_wanted ? (ob_addresses *)ob_buffer_extend(&fetched, sizeof *entry) : NULL;
        if (entry != NULL)
            *entry = (ob_addresses){range->twin.start, range->twin.end};
    }
}

static void for_each_listed(void (*act)(ob_pager *, uintptr_t, size_t))
{
    const ob_addresses *list = (const ob_addresses *)fetched.bytes;
    for (size_t i = 0; i < fetched.size / sizeof *list; i++)
        act(forking_pager, list[i].start, list[i].end - list[i].start);
}

static void before_fork(void)
{
    if (forking_pager == NULL)
        return;
    pthread_mutex_lock(&forking);
    ob_replica_lock(forking_pager->replica);
    list_what_the_child_gets(forking_pager);
    ob_replica_unlock(forking_pager->replica);
    for_each_listed(ob_pager_hold);
    ob_replica_lock(forking_pager->replica);
}

static void in_parent(void)
{
    if (forking_pager == NULL)
        return;
    ob_replica_unlock(forking_pager->replica);
    for_each_listed(ob_pager_release);
    ob_buffer_free(&fetched);
    pthread_mutex_unlock(&forking);
}

static bool is_whole(const ob_replica_range *range)
{
    for (size_t page = 0; page < range->watched.pages; page++)
        if (range->pages[page].residence != OB_PAGE_RESIDENT)
            return false;
    return true;
}

static void in_child(void)
{
    ob_pager *pager = forking_pager;
    if (pager == NULL)
        return;
    OB_EACH_PAGED_RANGE(range, pager)
    if (!range->unmapped && !is_whole(range))
        mprotect((void *)ob_page_address(range, 0), range->watched.pages * OB_PAGE_BYTES, PROT_NONE);
    pager->own.end = pager->borrowed[0].start = 0; /* it covers nothing here */
    ob_paging_close(&pager->paging);
    forking_pager = NULL;
}

void ob_pager_serve_forks(ob_pager *pager)
{
    forking_pager = pager;
    pthread_atfork(before_fork, in_parent, in_child);
}
