#include "client/memory/mirror.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/log.h"
#include "client/memory/escape.h"
#include "client/memory/exchange.h"
#include "client/memory/paging.h"
#include "client/model/activity.h"
#include "client/model/backlog.h"
#include "client/model/visit.h"
#include "client/session/entry.h"
#include "client/session/records.h"
#include "client/session/tickets.h"
#include "generated/client_calls.h"
#include "memwatch/mappings.h"

/* Held while a range is being shared, so that no other thread uses it early. Taken before the client's lock. */
static pthread_mutex_t sharing = PTHREAD_MUTEX_INITIALIZER;

/* Held within that, for the one round trip in which the worker has the memory but not its contents. */
static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;

static bool mirrors_may_hold_addresses(const ob_thread *thread)
{
    const ob_mirrors *all = ob_model_of(thread)->mirrors;
    return all != NULL && all->wide_count > 0;
}

static CUresult pick_id(const ob_thread *thread, uint32_t *id)
{
    CUresult result = ob_exchange_start(thread->session);
    if (result == CUDA_SUCCESS)
        *id = ++ob_model_of(thread)->mirrors->last_id;
    return result;
}

/* Nothing keeps a mirror's changes behind the downloads that were queued while there was none. */
static CUresult await_unheld_downloads(ob_thread *thread)
{
    return ob_ticket_await_all(thread, &thread->session->unheld_downloads);
}

static CUresult track(const ob_thread *thread, ob_range *range, uint32_t id, ob_context *context, bool is_paged)
{
    ob_mirrors *all = ob_model_of(thread)->mirrors;
    unsigned traits = ob_exchange_traits(range) | (is_paged ? OB_REPLICA_PAGED : 0);
    if (ob_replica_add(all->replica, id, range->base, ob_exchange_size(range), traits) != OB_OK)
        return CUDA_ERROR_OUT_OF_MEMORY;
    if (is_paged)
        ob_pager_adopt(all->pager, id);
    ob_range_use_by(thread, range)->is_paged = is_paged;
    ob_exchange_attach(thread->session, range, id, context);
    return CUDA_SUCCESS;
}

static void untrack(ob_session *session, ob_range *range)
{
    const ob_mirrors *all = session->model->mirrors;
    const ob_range_use *use = &range->uses[session->number];
    if (use->mirror != 0 && use->is_paged)
        ob_pager_remove(all->pager, ob_exchange_detach(session, range));
    else if (use->mirror != 0)
        ob_replica_remove(all->replica, ob_exchange_detach(session, range));
}

void ob_mirror_let_go(ob_range *range)
{
    ob_escape_forget(range);
    OB_EACH_SESSION (session)
        untrack(session, range);
}

bool ob_mirror_has_room_for(const ob_thread *thread, const ob_range *range)
{
    return range->base + range->size < ob_model_of(thread)->worker_address_end;
}

static CUresult open_on_worker(ob_thread *thread, const ob_range *range, uint32_t id, ob_context *context,
                               bool is_paged)
{
    if (!ob_mirror_has_room_for(thread, range))
        return ob_unsupported(
            "letting kernels reach registered memory above the server's highest address (this machine "
            "has more address bits; allocate it with cudaHostAlloc)");
    ob_context *target = thread->target;
    thread->target = context;
    CUresult result = ob_call_obMirrorOpen(thread, id, range->base, ob_exchange_size(range),
                                           ob_exchange_flags(range) | (is_paged ? OB_MIRROR_PAGED : 0));
    thread->target = target;
    if (result == CUDA_ERROR_NOT_SUPPORTED)
        return ob_unsupported("host memory in kernels, on a GPU that cannot use the host's address for it,");
    if (result != CUDA_ERROR_ALREADY_MAPPED)
        return result;
    ob_log("kernels cannot reach the memory registered at %#" PRIx64
           ", because the server has something else at that address; run again, or allocate it with cudaHostAlloc",
           range->base);
    return CUDA_ERROR_MAP_FAILED;
}

/* Downloads that were queued before now bypass the mirror, and later work must find their bytes in it. */
static CUresult await_bypassing_downloads(ob_thread *thread, ob_range_use *use)
{
    CUresult result = CUDA_SUCCESS;
    while (result == CUDA_SUCCESS && use->pending_downloads > 0)
        result = ob_ticket_await_all(thread, &use->pending_downloads);
    return result;
}

static void open_for_stored_addresses(const ob_thread *thread)
{
    if (ob_likely(!mirrors_may_hold_addresses(thread)))
        return;
    ob_pause();
    ob_exchange_publish(thread->session, false);
    ob_resume();
}

static CUresult open_and_track(ob_thread *thread, ob_range *range)
{
    if (ob_debug > 0)
        ob_log("kernels can reach %zu bytes of host memory since %s", range->size, ob_ops[thread->entry].name);
    /* The worker's registration goes with a context, which should live as long as the range. */
    ob_context *context = range->session == thread->session ? range->context : ob_context_on(thread->session);
    ob_range_use *use = ob_range_use_by(thread, range);
    uint32_t id;
    CUresult result = pick_id(thread, &id);
    bool suits_paging = result == CUDA_SUCCESS && ob_paging_suits_range(thread, range);
    bool is_paged = suits_paging && (!use->is_in_uploads || ob_activity_is_over(thread->session));
    use->is_in_uploads = !is_paged;
    if (result == CUDA_SUCCESS)
        result = open_on_worker(thread, range, id, context, is_paged);
    if (result != CUDA_SUCCESS)
        return result;
    result = await_bypassing_downloads(thread, use);
    if (result == CUDA_SUCCESS && !ob_record_is_removed(&range->node))
        result = track(thread, range, id, context, is_paged);
    if (!ob_range_has_mirror(thread, range))
        ob_call_obMirrorClose(thread, &id, 1);
    else if (suits_paging && !is_paged)
        ob_model_of(thread)->mirrors->has_unpaged = true;
    return result;
}

static void set_opening(ob_range_use *use, bool is_opening)
{
    ob_escape_freeze();
    use->is_opening = is_opening;
    ob_escape_thaw();
}

/* The caller holds `sharing`. */
static CUresult share_one(ob_thread *thread, ob_range *range)
{
    ob_range_use *use = ob_range_use_by(thread, range);
    CUresult result = await_bypassing_downloads(thread, use);
    if (result != CUDA_SUCCESS)
        return result;
    ob_lock_also(&opening);
    open_for_stored_addresses(thread); /* launches that are already queued may use this one's */
    set_opening(use, true);
    if (!ob_record_is_removed(&range->node) && !ob_range_has_mirror(thread, range))
        result = open_and_track(thread, range);
    set_opening(use, false);
    pthread_mutex_unlock(&opening);
    return result;
}

void ob_mirror_await_opening(const ob_thread *thread)
{
    if (ob_likely(ob_model_of(thread)->mirrors_opening == 0) || !mirrors_may_hold_addresses(thread))
        return;
    ob_lock_also(&opening);
    pthread_mutex_unlock(&opening);
}

/* A GPU maps whole pages, so a kernel could read a neighbour on the same page without a fault: as stale zeros. */
static CUresult share_with_neighbours(ob_thread *thread, ob_range *range)
{
    CUresult result = share_one(thread, range);
    uint64_t page = ob_page_size(), at = range->base & ~(page - 1), end = ob_align_up(range->base + range->size, page);
    for (ob_range *next; result == CUDA_SUCCESS && (next = ob_range_from(at)) != NULL && next->base < end;) {
        at = next->base + next->size;
        if (next != range && ob_range_is_host(next) && !ob_range_has_mirror(thread, next))
            result = share_with_neighbours(thread, next);
    }
    return result;
}

CUresult ob_mirror_share(ob_thread *thread, ob_range *range)
{
    ob_may_pause();
    if (ob_likely(ob_range_has_mirror(thread, range)))
        return CUDA_SUCCESS;
    ob_lock_also(&sharing);
    ob_model_of(thread)->mirrors_opening++;
    CUresult result = await_unheld_downloads(thread);
    if (result == CUDA_SUCCESS)
        result = share_with_neighbours(thread, range);
    ob_model_of(thread)->mirrors_opening--;
    pthread_mutex_unlock(&sharing);
    return result;
}

/* Other things may lie on its first and last pages. */
static bool make_zeros(uint64_t base, size_t size)
{
    uint64_t page = ob_page_size(), end = base + size, first_page = base & ~(page - 1);
    uint64_t inner = ob_min(ob_align_up(base, page), end), inner_end = ob_max(end & ~(page - 1), inner);
    if (mprotect(ob_pointer_to(first_page), end - first_page, PROT_READ | PROT_WRITE) != 0)
        return false;
    if (inner < inner_end && madvise(ob_pointer_to(inner), inner_end - inner, MADV_DONTNEED) != 0)
        inner_end = inner;
    memset(ob_pointer_to(base), 0, inner - base);
    memset(ob_pointer_to(inner_end), 0, end - inner_end);
    return true;
}

CUresult ob_mirror_adopt(ob_thread *thread, ob_range *range)
{
    uint32_t id;
    CUresult result = make_zeros(range->base, range->size) ? pick_id(thread, &id) : CUDA_ERROR_OUT_OF_MEMORY;
    if (result == CUDA_SUCCESS)
        result = track(thread, range, id, range->context, false); /* first: the value arrives before the answer */
    if (result == CUDA_SUCCESS)
        result = await_unheld_downloads(thread);
    if (result == CUDA_SUCCESS)
        result = ob_call_obMirrorAdopt(thread, id, range->base, range->size);
    return result == CUDA_ERROR_NOT_SUPPORTED
               ? ob_unsupported("a __managed__ variable, on a GPU without concurrent managed access,")
               : result;
}

CUresult ob_mirror_allocate_managed(ob_thread *thread, size_t size, uint64_t *base, uint32_t *id)
{
    CUresult result = pick_id(thread, id);
    if (result != CUDA_SUCCESS)
        return result;
    ob_model_of(thread)->mirrors_opening++;
    CUdeviceptr address = 0;
    if ((result = await_unheld_downloads(thread)) == CUDA_SUCCESS)
        result = ob_call_obManagedAllocate(thread, &address, ob_align_up(size, OB_PAGE_BYTES), *id);
    ob_model_of(thread)->mirrors_opening--;
    *base = address;
    return result;
}

CUresult ob_mirror_page_managed(const ob_thread *thread, ob_range *range, uint32_t id)
{
    return track(thread, range, id, range->context, true);
}

/* Registered memory stays the program's. Its mirror is about to close, and the device's work is done. */
static void fetch_what_outlives(const ob_thread *thread, const ob_range *range)
{
    if (range->kind == OB_RANGE_REGISTERED && ob_range_use_by(thread, range)->is_paged)
        ob_paging_end(thread, range->base, range->size);
}

CUresult ob_mirror_close_opened(ob_thread *thread, ob_range *range)
{
    const ob_range_use *use = ob_range_use_by(thread, range);
    fetch_what_outlives(thread, range);
    ob_context *target = thread->target;
    thread->target = use->context;
    CUresult result = ob_backlog_is_clear(thread, NULL) ? ob_submit_obMirrorDrop(thread, OB_WAIT, use->mirror)
                                                        : ob_call_obMirrorClose(thread, &(uint32_t){use->mirror}, 1);
    thread->target = target;
    if (result == CUDA_SUCCESS)
        untrack(thread->session, range);
    return result;
}

uint32_t ob_mirror_set_aside(const ob_thread *thread, ob_range *range)
{
    return ob_exchange_detach(thread->session, range);
}

void ob_mirror_give(const ob_thread *thread, ob_range *range, uint32_t id)
{
    ob_exchange_attach(thread->session, range, id, range->context);
}

void ob_mirror_drop(ob_thread *thread, ob_context *context, uint32_t id)
{
    ob_context *target = thread->target;
    thread->target = context;
    ob_replica_remove(ob_model_of(thread)->mirrors->replica, id);
    ob_submit_obMirrorDrop(thread, ob_post_if(ob_backlog_is_clear(thread, NULL)), id); /* it waits for the device */
    thread->target = target;
}

/* A session that fails has let go of it too. */
void ob_mirror_recall(ob_thread *thread, ob_range *range)
{
    OB_EACH_SESSION (other) {
        const ob_range_use *use = &range->uses[other->number];
        if (other == thread->session || ob_session_has_ended(other) || (use->mirror == 0 && !use->is_in_copies))
            continue;
        ob_visit before = ob_visit_begin(thread, other);
        for (ob_context *context = ob_context_newest(); context != NULL; context = context->older)
            if (context->session == other && context->active)
                ob_context_synchronize(thread, context);
        ob_commands_flush(thread);
        ob_ticket_await_all(thread, &ob_range_use_by(thread, range)->pending_downloads);
        if (ob_range_has_mirror(thread, range))
            ob_mirror_close_opened(thread, range);
        ob_visit_end(thread, before, CUDA_SUCCESS);
    }
}

static bool is_within(const ob_node *node, const ob_node *owner)
{
    while (node != NULL && node != owner)
        node = node->owner;
    return node != NULL;
}

/* What goes with `owner` besides: other sessions' use of its memory, and this one's mirrors of theirs. */
static void part_from_other_sessions(ob_thread *thread, const ob_node *owner)
{
    ob_range *range;
    for (uint64_t at = 0; (range = ob_range_from(at)) != NULL;) {
        at = range->base + range->size;
        const ob_range_use *use = ob_range_use_by(thread, range);
        if (ob_range_is_on_client(range) && is_within(&range->node, owner))
            ob_mirror_recall(thread, range);
        else if (use->mirror != 0 && use->context != NULL && &use->context->node == owner)
            ob_mirror_close_opened(thread, range);
    }
}

static void prepare_to_close(const ob_thread *thread, const ob_node *context)
{
    ob_range *range;
    for (uint64_t at = 0; (range = ob_range_from(at)) != NULL;) {
        at = range->base + range->size;
        if (range->is_watched && is_within(&range->node, context)) {
            ob_escape_forget(range);
            fetch_what_outlives(thread, range);
        }
    }
}

CUresult ob_mirror_close_owned(ob_thread *thread, const ob_node *owner)
{
    if (ob_unlikely(ob_session_count > 1) && owner != NULL)
        part_from_other_sessions(thread, owner);
    if (ob_likely(ob_model_of(thread)->mirror_count == 0))
        return CUDA_SUCCESS;
    if (owner != NULL && owner->kind == OB_HANDLE_CUcontext)
        prepare_to_close(thread, owner);
    uint32_t *ids = malloc(ob_model_of(thread)->mirror_count * sizeof *ids);
    if (ids == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    size_t count = 0;
    ob_context *target = thread->target;
    for (const ob_node *node = owner; node != NULL; node = ob_registry_next_within(owner, node)) {
        const ob_range *range = (const ob_range *)node;
        if (node->kind == OB_RECORD_RANGE && ob_range_has_mirror(thread, range)) {
            ids[count++] = ob_range_use_by(thread, range)->mirror;
            thread->target = range->context;
        }
    }
    CUresult result = count > 0 ? ob_call_obMirrorClose(thread, ids, count) : CUDA_SUCCESS;
    thread->target = target;
    free(ids);
    return result;
}

/* The target's address may be in mirrored memory already. */
void ob_mirror_settle_target(const ob_thread *thread, ob_place *to)
{
    if (to->kind != OB_PLACE_PINNED)
        return;
    open_for_stored_addresses(thread);
    if (ob_range_has_mirror(thread, to->range))
        to->kind = OB_PLACE_WORKER;
}

bool ob_mirror_begin_download(const ob_thread *thread, const ob_range *target)
{
    bool is_followed = mirrors_may_hold_addresses(thread);
    ob_range_use_by(thread, target)->unsent_downloads += is_followed;
    return is_followed;
}

/* The address may get there next. The thread that sends then waits for the download, which must have left by then. */
CUresult ob_mirror_end_download(ob_thread *thread, const ob_range *target, bool is_followed, CUresult result)
{
    if (ob_likely(!is_followed))
        return result;
    CUresult flushed = ob_commands_flush(thread);
    ob_range_use_by(thread, target)->unsent_downloads--;
    return result != CUDA_SUCCESS ? result : flushed;
}
