#include "client/memory/mirror.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include "base/log.h"
#include "base/thread.h"
#include "client/model/activity.h"
#include "client/session/entry.h"
#include "client/session/records.h"
#include "client/session/tickets.h"
#include "generated/client_calls.h"
#include "memwatch/mappings.h"
#include "mirror/diff.h"
#include "mirror/replica_poll.h"

/* How long the program must send nothing before we ask whether its kernels have finished. */
#define QUIET_BEFORE_ASKING (20 * OB_MILLISECOND)

_Atomic size_t ob_unshared_host_ranges;

static _Atomic(ob_replica *) replica; /* null until there has been a mirror */
static _Atomic size_t mirror_count, opening_count;
static uint32_t last_id;

/* Held while a range is being shared, so that no other thread uses it early. Taken before the session's lock. */
static pthread_mutex_t sharing = PTHREAD_MUTEX_INITIALIZER;

static _Atomic int64_t last_sending, last_change;
static ob_doorbell stirred; /* rung when `last_sending` changes */

/* ---- Exchanging bytes ---- */

static ob_status send_diff(void *unused, const void *diff, size_t size)
{
    (void)unused;
    return ob_session_send(OB_MESSAGE_MIRROR, OB_MIRROR_DIFF, diff, size) == CUDA_SUCCESS ? OB_OK : OB_CLOSED;
}

static void publish(ob_replica_urgency urgency)
{
    ob_status status = ob_replica_publish(replica, urgency);
    if (status == OB_OK)
        last_change = ob_now();
    if (status == OB_NO_MEMORY)
        ob_session_end("out of memory for the changes to host memory that kernels can reach");
}

static void stir(void)
{
    last_sending = ob_now();
    ob_doorbell_ring(&stirred);
}

bool ob_mirror_exists(void)
{
    return mirror_count > 0 || opening_count > 0;
}

void ob_mirror_publish(void)
{
    if (ob_likely(mirror_count == 0))
        return;
    publish(OB_REPLICA_NOW);
    stir();
}

ob_status ob_mirror_receive(ob_link *link, const ob_notice *notice)
{
    static ob_buffer diff; /* one thread at a time receives */
    if (replica == NULL || notice->size == 0 || notice->size > OB_DIFF_MAX_BYTES)
        return OB_INVALID;
    diff.size = 0;
    if (ob_buffer_extend(&diff, notice->size) == NULL)
        return OB_NO_MEMORY;
    ob_status status = ob_link_read(link, diff.bytes, diff.size);
    last_change = ob_now();
    return status == OB_OK ? ob_replica_apply(replica, diff.bytes, diff.size) : status;
}

static bool is_idle(ob_thread *thread)
{
    ob_lock();
    bool idle = ob_the_session.ended != CUDA_SUCCESS || mirror_count == 0 || ob_activity_has_ceased(thread);
    ob_unlock();
    return idle;
}

/* Returns the time of a sending after which no work is left. */
static int64_t poll_until_idle(ob_thread *thread)
{
    for (int64_t took = 0;;) {
        ob_replica_nap(last_change, took);
        int64_t started = ob_now(), sending = last_sending;
        if (started - sending > QUIET_BEFORE_ASKING && is_idle(thread))
            return sending;
        publish(OB_REPLICA_WHEN_SETTLED);
        took = ob_now() - started;
    }
}

static bool has_sent_since(void *time)
{
    return last_sending != *(int64_t *)time;
}

/* A program may talk to a running kernel through memory alone, so both ends keep looking while any may be running. */
static void *poll_while_busy(void *unused)
{
    prctl(PR_SET_TIMERSLACK, (unsigned long)OB_MICROSECOND);
    ob_thread *thread = ob_enter_early(OB_OP_obStreamMark);
    if (thread == NULL)
        ob_session_end("out of memory, or too many threads use CUDA at once");
    for (int64_t settled = 0; ob_the_session.ended == CUDA_SUCCESS;) {
        ob_doorbell_sleep(&stirred, has_sent_since, &settled, -1);
        ob_session_send(OB_MESSAGE_MIRROR, OB_MIRROR_BUSY, NULL, 0);
        settled = poll_until_idle(thread);
        ob_session_send(OB_MESSAGE_MIRROR, OB_MIRROR_IDLE, NULL, 0);
    }
    return unused;
}

/* ---- Opening and closing ---- */

static CUresult start(void)
{
    if (replica != NULL)
        return CUDA_SUCCESS;
    ob_curtain *curtain = ob_curtain_open();
    if (curtain == NULL && ob_the_session.debug > 0)
        ob_log("userfaultfd is refused, so changes to host memory are stored in plain view");
    else if (ob_the_session.debug > 0 && !ob_curtain_holds_system_calls(curtain))
        ob_log(
            "userfaultfd is only for user mode, so pages of host memory that change in part are stored in plain view");
    replica = ob_replica_create(OB_REPLICA_HOST, curtain, send_diff, NULL);
    if (replica == NULL || !ob_thread_start("ob-mirror", poll_while_busy, NULL))
        return ob_session_end("cannot start a thread; raise the limits on processes and memory");
    return CUDA_SUCCESS;
}

/* Nothing keeps a mirror's changes behind the downloads that were queued while there was none. */
static CUresult await_unheld_downloads(ob_thread *thread)
{
    return ob_ticket_await_all(thread, &ob_unheld_downloads);
}

static CUresult track(ob_range *range, uint32_t id)
{
    ob_replica_memory memory = range->kind != OB_RANGE_REGISTERED ? OB_REPLICA_OWN
                               : range->is_anonymous              ? OB_REPLICA_BORROWED
                                                                  : OB_REPLICA_FOREIGN;
    if (ob_replica_add(replica, id, range->base, range->size, memory) != OB_OK)
        return CUDA_ERROR_OUT_OF_MEMORY;
    range->mirror = id;
    range->shared = true;
    ob_unshared_host_ranges -= ob_range_is_host(range);
    mirror_count++;
    stir();
    return CUDA_SUCCESS;
}

static void untrack(ob_range *range)
{
    if (!range->shared)
        return;
    ob_replica_remove(replica, range->mirror);
    range->shared = false;
    ob_unshared_host_ranges += ob_range_is_host(range);
    mirror_count--;
}

void ob_mirror_let_go(ob_range *range)
{
    untrack(range);
    ob_unshared_host_ranges -= ob_range_is_host(range);
}

bool ob_mirror_has_room_for(const ob_range *range)
{
    return range->base + range->size < ob_the_session.worker_address_end;
}

static CUresult open_on_worker(ob_thread *thread, const ob_range *range, uint32_t id)
{
    if (!ob_mirror_has_room_for(range))
        return ob_unsupported(
            "letting kernels reach registered memory above the server's highest address (this machine "
            "has more address bits; allocate it with cudaHostAlloc)");
    ob_context *target = thread->target;
    thread->target = range->context; /* the registration must live as long as the range */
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
    if (ob_record_is_removed(&range->node) || range->shared)
        return CUDA_SUCCESS;
    if (ob_the_session.debug > 0)
        ob_log("kernels can reach %zu bytes of host memory since %s", range->size, ob_ops[thread->entry].name);
    uint32_t id = ++last_id;
    CUresult result = start();
    if (result == CUDA_SUCCESS)
        result = open_on_worker(thread, range, id);
    if (result != CUDA_SUCCESS)
        return result;
    /* Downloads that were queued before now bypass the mirror, and later work must find their bytes in it. */
    while (result == CUDA_SUCCESS && range->pending_downloads > 0)
        result = ob_ticket_await_all(thread, &range->pending_downloads);
    if (result == CUDA_SUCCESS && !ob_record_is_removed(&range->node))
        result = track(range, id);
    if (!range->shared)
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
        if (next != range && ob_range_is_host(next) && !next->shared)
            result = share_with_neighbours(thread, next);
    }
    return result;
}

CUresult ob_mirror_share(ob_thread *thread, ob_range *range)
{
    ob_may_pause();
    if (ob_likely(range->shared))
        return CUDA_SUCCESS;
    ob_lock_also(&sharing);
    opening_count++;
    CUresult result = await_unheld_downloads(thread);
    if (result == CUDA_SUCCESS)
        result = share_with_neighbours(thread, range);
    opening_count--;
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
    uint32_t id = ++last_id;
    CUresult result = make_zeros(range->base, range->size) ? start() : CUDA_ERROR_OUT_OF_MEMORY;
    if (result == CUDA_SUCCESS)
        result = track(range, id); /* first, because the variable's value arrives before the answer */
    if (result == CUDA_SUCCESS)
        result = await_unheld_downloads(thread);
    if (result == CUDA_SUCCESS)
        result = ob_call_obMirrorAdopt(thread, id, range->base, range->size);
    return result == CUDA_ERROR_NOT_SUPPORTED
               ? ob_unsupported("a __managed__ variable, on a GPU without concurrent managed access,")
               : result;
}

CUresult ob_mirror_close_owned(ob_thread *thread, const ob_node *owner)
{
    if (ob_likely(mirror_count == 0))
        return CUDA_SUCCESS;
    uint32_t *ids = malloc(mirror_count * sizeof *ids);
    if (ids == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    size_t count = 0;
    ob_context *target = thread->target;
    for (const ob_node *node = owner; node != NULL; node = ob_registry_next_within(owner, node)) {
        const ob_range *range = (const ob_range *)node;
        if (node->kind == OB_RECORD_RANGE && range->shared) {
            ids[count++] = range->mirror;
            thread->target = range->context;
        }
    }
    CUresult result = count > 0 ? ob_call_obMirrorClose(thread, ids, count) : CUDA_SUCCESS;
    thread->target = target;
    free(ids);
    return result;
}

CUresult ob_mirror_close_opened(ob_thread *thread, const ob_range *range)
{
    if (!ob_activity_is_all_synced())
        return ob_mirror_close_owned(thread, &range->node);
    ob_context *target = thread->target;
    thread->target = range->context;
    CUresult result = ob_call_obMirrorDrop(thread, range->mirror);
    thread->target = target;
    return result;
}

void ob_mirror_explain_fault(CUresult fault)
{
    if (fault == CUDA_ERROR_ILLEGAL_ADDRESS && ob_unshared_host_ranges > 0)
        ob_log("a kernel touched an illegal address; if the program works on a local GPU, that may be pinned memory "
               "whose address Outboard never saw: use `outboard run --track-all-host-memory`");
}
