#include "client/memory/paging.h"

#include "client/memory/exchange.h"
#include "client/model/activity.h"
#include "client/session/entry.h"
#include "job/environment.h"
#include "mirror/system_calls.h"

enum {
    /* Smaller ranges arrive with each wait, until there is this much of them. */
    SMALL = 256 << 10,
    ALL_SMALL = 2 << 20,
    /* Less may be part of malloc's heap, and so be handed to our own threads if it is freed while still registered. */
    LEAST_REGISTERED = 32 << 20,
};

static ob_status send_requests(void *session, const ob_page_request *requests, size_t count)
{
    CUresult result = ob_session_send(session, OB_MESSAGE_MIRROR, OB_MIRROR_PAGES, requests, count * sizeof *requests);
    return result == CUDA_SUCCESS ? OB_OK : OB_CLOSED;
}

static bool is_idle(void *session)
{
    return ob_exchange_is_idle(session);
}

static bool has_ended(void *session)
{
    return ob_session_has_ended(session);
}

static void note_wait(void *session, int64_t nanoseconds, bool was_round_trip)
{
    ((ob_session *)session)->connection.counters->round_trips += was_round_trip;
    ob_wait_count_outside(session, OB_OP_obManagedAllocate, was_round_trip ? nanoseconds : 0,
                          was_round_trip ? 0 : nanoseconds);
}

static ob_pager *pager_of(ob_session *session)
{
    static const ob_pager_hooks hooks = {send_requests, is_idle, has_ended, note_wait};
    ob_mirrors *all = session->model->mirrors;
    /* With several servers, each would need the pages that the others have changed. */
    if (all->pager == NULL && all->may_page && ob_session_count == 1 && !ob_environment_is_on(OB_ENV_NO_PAGING))
        all->pager = ob_pager_create(all->replica, &hooks, session->waits.round_trip);
    all->may_page = all->pager != NULL;
    return all->pager;
}

bool ob_paging_suits(ob_thread *thread, ob_range_kind kind, size_t size)
{
    if (size <= OB_PAGE_BYTES || ob_exchange_start(thread->session) != CUDA_SUCCESS)
        return false;
    bool is_large = kind == OB_RANGE_REGISTERED
                        ? size >= LEAST_REGISTERED
                        : size > SMALL || ob_model_of(thread)->mirrors->compared_bytes + size > ALL_SMALL;
    is_large |= ob_pager_is_hasty();
    ob_pager *pager = is_large ? pager_of(thread->session) : NULL;
    if (pager == NULL || ob_pager_holds_system_calls(pager))
        return pager != NULL;
    ob_pause();
    bool is_followed = ob_system_calls_follow(pager) && (kind == OB_RANGE_MANAGED || !ob_system_calls_may_bypass());
    ob_resume();
    return is_followed;
}

/* Managed memory that is not the driver's was found unsuitable when it was made. */
bool ob_paging_suits_range(ob_thread *thread, const ob_range *range)
{
    return (range->kind == OB_RANGE_PINNED ? range->is_ours : range->is_anonymous) &&
           ob_paging_suits(thread, range->kind, range->size);
}

/* Until then the link might be reading a page in place, and its threads cannot wait for one. */
void ob_paging_catch_up(ob_thread *thread)
{
    ob_mirrors *all = ob_model_of(thread)->mirrors;
    if (ob_likely(all == NULL || !all->has_unpaged) || !ob_activity_is_over(thread->session))
        return;
    all->has_unpaged = false;
    ob_range *range;
    for (uint64_t at = 0; (range = ob_range_from(at)) != NULL;) {
        at = range->base + range->size;
        ob_range_use *use = ob_range_use_by(thread, range);
        if (use->mirror == 0 || use->is_paged || !ob_paging_suits_range(thread, range))
            continue;
        if (use->mirror != 0 && !use->is_paged && range->is_watched &&
            ob_pager_adopt(all->pager, use->mirror) == OB_OK) {
            use->is_paged = true;
            all->compared_bytes -= range->size;
        }
    }
}

ob_pager *ob_paging_pager_for(const ob_thread *thread, uint64_t address, size_t size)
{
    const ob_mirrors *all = ob_model_of(thread)->mirrors;
    ob_pager *pager = all != NULL ? all->pager : NULL;
    return pager != NULL && ob_pager_may_cover(pager, address, size) ? pager : NULL;
}

void ob_paging_end(const ob_thread *thread, uint64_t address, size_t size)
{
    ob_pager *pager = ob_paging_pager_for(thread, address, size);
    if (pager == NULL)
        return;
    ob_pause();
    ob_pager_keep(pager, address, size);
    ob_resume();
}

void ob_paging_expect(const ob_thread *thread, uint64_t address, size_t size)
{
    ob_pager *pager = ob_paging_pager_for(thread, address, size);
    if (pager != NULL)
        ob_pager_expect(pager, address, size);
}
