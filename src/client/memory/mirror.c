#include "client/memory/mirror.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include "base/log.h"
#include "base/thread.h"
#include "client/model/activity.h"
#include "client/model/backlog.h"
#include "client/model/visit.h"
#include "client/session/entry.h"
#include "client/session/records.h"
#include "client/session/tickets.h"
#include "generated/client_calls.h"
#include "memwatch/mappings.h"
#include "mirror/diff.h"
#include "mirror/replica_poll.h"

/* How long the program must send nothing before we ask whether its kernels have finished. */
#define QUIET_BEFORE_ASKING (20 * OB_MILLISECOND)

typedef struct ob_mirrors {
    ob_session *session;
    ob_replica *replica;
    uint32_t last_id;
    _Atomic int64_t last_sending, last_change;
    int64_t idle_since;  /* the polling thread's: a sending after which no work was left */
    ob_doorbell stirred; /* rung when `last_sending` changes */
    ob_buffer arriving;  /* one thread at a time receives */
} ob_mirrors;

/* Held while a range is being shared, so that no other thread uses it early. Taken before the client's lock. */
static pthread_mutex_t sharing = PTHREAD_MUTEX_INITIALIZER;

/* ---- Exchanging bytes ---- */

static ob_status send_diff(void *session, const void *diff, size_t size)
{
    ((ob_session *)session)->model->mirror_diffs_sent++;
    return ob_session_send(session, OB_MESSAGE_MIRROR, OB_MIRROR_DIFF, diff, size) == CUDA_SUCCESS ? OB_OK : OB_CLOSED;
}

static void publish(ob_mirrors *all, ob_replica_urgency urgency)
{
    ob_status status = ob_replica_publish(all->replica, urgency);
    if (status == OB_OK)
        all->last_change = ob_now();
    if (status == OB_NO_MEMORY)
        ob_session_end(all->session, "out of memory for the changes to host memory that kernels can reach");
}

static void stir(ob_mirrors *all)
{
    all->last_sending = ob_now();
    ob_doorbell_ring(&all->stirred);
}

void ob_mirror_publish(ob_session *session)
{
    if (ob_likely(session->model->mirror_count == 0))
        return;
    publish(session->model->mirrors, OB_REPLICA_NOW);
    stir(session->model->mirrors);
}

ob_status ob_mirror_receive(ob_session *session, const ob_notice *notice)
{
    ob_mirrors *all = session->model->mirrors;
    if (all == NULL || notice->size == 0 || notice->size > OB_DIFF_MAX_BYTES)
        return OB_INVALID;
    all->arriving.size = 0;
    uint8_t *diff = ob_buffer_extend(&all->arriving, notice->size);
    if (diff == NULL)
        return OB_NO_MEMORY;
    ob_status status = ob_link_read(session->connection.link, diff, notice->size);
    all->last_change = ob_now();
    return status == OB_OK ? ob_replica_apply(all->replica, diff, notice->size) : status;
}

static bool is_idle(ob_thread *thread)
{
    ob_lock();
    bool idle = ob_session_has_ended(thread->session) || ob_model_of(thread)->mirror_count == 0 ||
                ob_activity_has_ceased(thread);
    ob_unlock();
    return idle;
}

/* Returns the time of a sending after which no work is left. */
static int64_t poll_until_idle(ob_thread *thread, ob_mirrors *all)
{
    for (int64_t took = 0;;) {
        ob_replica_nap(all->last_change, took);
        int64_t started = ob_now(), sending = all->last_sending;
        if (started - sending > QUIET_BEFORE_ASKING && is_idle(thread))
            return sending;
        publish(all, OB_REPLICA_WHEN_SETTLED);
        took = ob_now() - started;
    }
}

static bool has_sent_again(void *argument)
{
    const ob_mirrors *all = argument;
    return all->last_sending != all->idle_since;
}

/* A program may talk to a running kernel through memory alone, so both ends keep looking while any may be running. */
static void *poll_while_busy(void *argument)
{
    ob_mirrors *all = argument;
    prctl(PR_SET_TIMERSLACK, (unsigned long)OB_MICROSECOND);
    ob_thread *thread = ob_enter_early(OB_OP_obStreamMark);
    if (thread == NULL)
        ob_session_end(all->session, "out of memory, or too many threads use CUDA at once");
    else
        thread->session = all->session;
    while (!ob_session_has_ended(all->session)) {
        ob_doorbell_sleep(&all->stirred, has_sent_again, all, -1);
        ob_session_send(all->session, OB_MESSAGE_MIRROR, OB_MIRROR_BUSY, NULL, 0);
        all->idle_since = poll_until_idle(thread, all);
        ob_session_send(all->session, OB_MESSAGE_MIRROR, OB_MIRROR_IDLE, NULL, 0);
    }
    return NULL;
}

/* ---- Opening and closing ---- */

static CUresult start(ob_session *session)
{
    ob_curtain *curtain = ob_curtain_open();
    if (curtain == NULL && ob_debug > 0)
        ob_log("userfaultfd is refused, so changes to host memory are stored in plain view");
    else if (ob_debug > 0 && !ob_curtain_holds_system_calls(curtain))
        ob_log(
            "userfaultfd is only for user mode, so pages of host memory that change in part are stored in plain view");
    ob_mirrors *all = calloc(1, sizeof *all);
    if (all == NULL || (all->replica = ob_replica_create(OB_REPLICA_HOST, curtain, send_diff, session)) == NULL) {
        free(all);
        return ob_session_lack_memory(session);
    }
    all->session = session;
    session->model->mirrors = all;
    return ob_thread_start("ob-mirror", poll_while_busy, all) ? CUDA_SUCCESS : ob_session_lack_thread(session);
}

static CUresult pick_id(const ob_thread *thread, uint32_t *id)
{
    CUresult result = ob_model_of(thread)->mirrors != NULL ? CUDA_SUCCESS : start(thread->session);
    if (result == CUDA_SUCCESS)
        *id = ++ob_model_of(thread)->mirrors->last_id;
    return result;
}

/* Nothing keeps a mirror's changes behind the downloads that were queued while there was none. */
static CUresult await_unheld_downloads(ob_thread *thread)
{
    return ob_ticket_await_all(thread, &thread->session->unheld_downloads);
}

static void attach(const ob_thread *thread, ob_range *range, uint32_t id, ob_context *context)
{
    ob_range_use_by(thread, range)->mirror = id;
    ob_range_use_by(thread, range)->context = context;
    ob_model_of(thread)->mirror_count++;
    stir(ob_model_of(thread)->mirrors);
}

static CUresult track(const ob_thread *thread, ob_range *range, uint32_t id, ob_context *context)
{
    ob_model *model = ob_model_of(thread);
    ob_replica_memory memory = range->kind != OB_RANGE_REGISTERED ? OB_REPLICA_OWN
                               : range->is_anonymous              ? OB_REPLICA_BORROWED
                                                                  : OB_REPLICA_FOREIGN;
    if (ob_replica_add(model->mirrors->replica, id, range->base, range->size, memory) != OB_OK)
        return CUDA_ERROR_OUT_OF_MEMORY;
    attach(thread, range, id, context);
    return CUDA_SUCCESS;
}

static void untrack(ob_session *session, ob_range *range)
{
    ob_range_use *use = &range->uses[session->number];
    if (use->mirror == 0)
        return;
    ob_replica_remove(session->model->mirrors->replica, use->mirror);
    use->mirror = 0;
    session->model->mirror_count--;
}

void ob_mirror_let_go(ob_range *range)
{
    OB_EACH_SESSION (session)
        untrack(session, range);
}

bool ob_mirror_has_room_for(const ob_thread *thread, const ob_range *range)
{
    return range->base + range->size < ob_model_of(thread)->worker_address_end;
}

static CUresult open_on_worker(ob_thread *thread, const ob_range *range, uint32_t id, ob_context *context)
{
    if (!ob_mirror_has_room_for(thread, range))
        return ob_unsupported(
            "letting kernels reach registered memory above the server's highest address (this machine "
            "has more address bits; allocate it with cudaHostAlloc)");
    ob_context *target = thread->target;
    thread->target = context;
    CUresult result = ob_call_obMirrorOpen(thread, id, range->base, range->size, ob_range_is_read_only(range));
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

/* The caller holds `sharing`. */
static CUresult share_one(ob_thread *thread, ob_range *range)
{
    if (ob_record_is_removed(&range->node) || ob_range_has_mirror(thread, range))
        return CUDA_SUCCESS;
    if (ob_debug > 0)
        ob_log("kernels can reach %zu bytes of host memory since %s", range->size, ob_ops[thread->entry].name);
    /* The worker's registration goes with a context, which should live as long as the range. */
    ob_context *context = range->session == thread->session ? range->context : ob_context_on(thread->session);
    uint32_t id;
    CUresult result = pick_id(thread, &id);
    if (result == CUDA_SUCCESS)
        result = open_on_worker(thread, range, id, context);
    if (result != CUDA_SUCCESS)
        return result;
    /* Downloads that were queued before now bypass the mirror, and later work must find their bytes in it. */
    _Atomic unsigned *pending = &ob_range_use_by(thread, range)->pending_downloads;
    while (result == CUDA_SUCCESS && *pending > 0)
        result = ob_ticket_await_all(thread, pending);
    if (result == CUDA_SUCCESS && !ob_record_is_removed(&range->node))
        result = track(thread, range, id, context);
    if (!ob_range_has_mirror(thread, range))
        ob_call_obMirrorClose(thread, &id, 1);
    return result;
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
        result = track(thread, range, id, range->context); /* first: the value arrives before the answer */
    if (result == CUDA_SUCCESS)
        result = await_unheld_downloads(thread);
    if (result == CUDA_SUCCESS)
        result = ob_call_obMirrorAdopt(thread, id, range->base, range->size);
    return result == CUDA_ERROR_NOT_SUPPORTED
               ? ob_unsupported("a __managed__ variable, on a GPU without concurrent managed access,")
               : result;
}

CUresult ob_mirror_close_opened(ob_thread *thread, ob_range *range)
{
    const ob_range_use *use = ob_range_use_by(thread, range);
    ob_context *target = thread->target;
    thread->target = use->context;
    CUresult result = ob_backlog_is_clear(thread, NULL) ? ob_submit_obMirrorDrop(thread, OB_WAIT, use->mirror)
                                                        : ob_call_obMirrorClose(thread, &use->mirror, 1);
    thread->target = target;
    if (result == CUDA_SUCCESS)
        untrack(thread->session, range);
    return result;
}

uint32_t ob_mirror_set_aside(const ob_thread *thread, ob_range *range)
{
    uint32_t id = ob_range_use_by(thread, range)->mirror;
    ob_range_use_by(thread, range)->mirror = 0;
    ob_model_of(thread)->mirror_count--;
    return id;
}

void ob_mirror_give(const ob_thread *thread, ob_range *range, uint32_t id)
{
    attach(thread, range, id, range->context);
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

CUresult ob_mirror_close_owned(ob_thread *thread, const ob_node *owner)
{
    if (ob_unlikely(ob_session_count > 1) && owner != NULL)
        part_from_other_sessions(thread, owner);
    if (ob_likely(ob_model_of(thread)->mirror_count == 0))
        return CUDA_SUCCESS;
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
