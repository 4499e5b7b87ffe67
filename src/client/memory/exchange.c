#include "client/memory/exchange.h"

#include <stdlib.h>
#include <sys/prctl.h>

#include "base/log.h"
#include "base/thread.h"
#include "client/memory/escape.h"
#include "client/model/activity.h"
#include "client/session/entry.h"
#include "client/session/packed_download.h"
#include "client/session/parcel.h"
#include "memwatch/mappings.h"
#include "mirror/diff.h"
#include "mirror/packed_diff.h"
#include "mirror/replica_poll.h"

/* How long the program must send nothing before we ask whether its kernels have finished. */
#define QUIET_BEFORE_ASKING (20 * OB_MILLISECOND)

/* ---- Ranges ---- */

unsigned ob_exchange_traits(const ob_range *range)
{
    if (range->kind == OB_RANGE_REGISTERED)
        return range->is_anonymous ? OB_REPLICA_BORROWED : OB_REPLICA_FOREIGN;
    return range->kind == OB_RANGE_MANAGED ? OB_REPLICA_MANAGED : OB_REPLICA_OWN;
}

unsigned ob_exchange_flags(const ob_range *range)
{
    return (ob_range_is_read_only(range) ? OB_MIRROR_READ_ONLY : 0) |
           (range->kind == OB_RANGE_MANAGED ? OB_MIRROR_MANAGED : 0);
}

size_t ob_exchange_size(const ob_range *range)
{
    return range->is_ours && range->size > OB_PAGE_BYTES ? ob_align_up(range->size, OB_PAGE_BYTES) : range->size;
}

static size_t compared_bytes(const ob_range *range, const ob_range_use *use)
{
    return use->is_paged || range->size <= OB_PAGE_BYTES ? 0 : range->size;
}

static void stir(ob_mirrors *all)
{
    all->last_sending = ob_now();
    ob_doorbell_ring(&all->stirred);
}

void ob_exchange_attach(ob_session *session, ob_range *range, uint32_t id, ob_context *context)
{
    ob_mirrors *all = session->model->mirrors;
    ob_range_use *use = &range->uses[session->number];
    all->compared_bytes += compared_bytes(range, use);
    all->wide_count += range->size >= sizeof(uint64_t);
    if (context != NULL)
        all->last_context = context;
    use->context = context;
    session->model->mirror_count++;
    use->mirror = id;
    stir(all);
}

uint32_t ob_exchange_detach(ob_session *session, ob_range *range)
{
    ob_range_use *use = &range->uses[session->number];
    session->model->mirrors->compared_bytes -= compared_bytes(range, use);
    session->model->mirrors->wide_count -= range->size >= sizeof(uint64_t);
    session->model->mirror_count--;
    use->is_paged = false;
    return atomic_exchange(&use->mirror, 0);
}

/* ---- An address that the program stores in mirrored memory needs a mirror before it is sent. The commands that use it
 * may be in the ring by then, so this passes them by, and takes no part in the client's lock. ---- */

static bool has_no_escape(void *context, const void *bytes, size_t size)
{
    ob_session *session = context;
    ob_mirrors *all = session->model->mirrors;
    if (!ob_ranges_lack_mirrors(session))
        return true;
    pthread_mutex_lock(&all->escaped_lock);
    ob_escape_find(session, bytes, size, true, &all->escaped);
    bool has_any = all->escaped.size > 0;
    all->has_escaped = has_any;
    pthread_mutex_unlock(&all->escaped_lock);
    return !has_any;
}

static bool is_opened(void *session)
{
    return ((ob_session *)session)->model->mirrors->is_opened || ob_session_has_ended(session);
}

static void open_out_of_turn(ob_mirrors *all, ob_range *range)
{
    ob_session *session = all->session;
    ob_range_use *use = &range->uses[session->number];
    ob_context *context = range->session == session ? range->context : all->last_context;
    ob_mirror_opening opening = {++all->last_id, ob_exchange_flags(range), range->base, ob_exchange_size(range),
                                 context != NULL ? context->node.id : 0};
    if (ob_debug > 0)
        ob_log("kernels can reach %zu bytes of host memory since its address was stored in other such memory",
               range->size);
    all->is_opened = false;
    ob_session_send(session, OB_MESSAGE_MIRROR, OB_MIRROR_OPEN, &opening, sizeof opening);
    ob_doorbell_sleep(&session->ticket_done, is_opened, session, -1);
    session->connection.counters->round_trips++;
    if (!all->is_opened || all->opening_result != CUDA_SUCCESS) {
        use->is_out_of_reach = true; /* a kernel that really uses it will fault */
    } else if (ob_replica_add(all->replica, opening.id, opening.start, opening.size, ob_exchange_traits(range)) ==
               OB_OK) {
        ob_exchange_attach(session, range, opening.id, context);
        all->has_unpaged = true;
        all->may_await_downloads = true;
    } else {
        ob_session_lack_memory(session);
    }
}

/* A GPU maps whole pages, so a kernel could read a neighbour on the same page without a fault: as stale zeros. */
static void open_with_neighbours(ob_mirrors *all, uint64_t start, uint64_t end)
{
    uint64_t page = ob_page_size();
    for (ob_range *range; (range = ob_escape_range_from(start)) != NULL && range->base < end;) {
        start = range->base + range->size;
        const ob_range_use *use = &range->uses[all->session->number];
        if (use->mirror != 0 || use->is_opening || use->is_out_of_reach || ob_session_has_ended(all->session))
            continue;
        open_out_of_turn(all, range);
        open_with_neighbours(all, range->base & ~(page - 1), ob_align_up(start, page));
    }
}

static void open_escaped(ob_mirrors *all)
{
    ob_escape_freeze();
    pthread_mutex_lock(&all->escaped_lock);
    ob_buffer bases = all->escaped;
    all->escaped = (ob_buffer){0};
    pthread_mutex_unlock(&all->escaped_lock);
    for (const uint64_t *base = (const uint64_t *)bases.bytes; base < (const uint64_t *)(bases.bytes + bases.size);
         base++)
        open_with_neighbours(all, *base, *base + 1);
    all->openings++;
    pthread_mutex_lock(&all->escaped_lock);
    all->has_escaped = all->escaped.size > 0;
    pthread_mutex_unlock(&all->escaped_lock);
    ob_escape_thaw();
    ob_buffer_free(&bases);
}

void ob_exchange_scan_upload(ob_session *session, const void *bytes, size_t size)
{
    ob_buffer bases = {0};
    if (ob_ranges_lack_mirrors(session))
        ob_escape_find(session, bytes, size, true, &bases);
    if (bases.size == 0)
        return;
    ob_buffer_free(&bases);
    ob_lock();
    CUresult result = ob_exchange_start(session);
    ob_unlock();
    if (result == CUDA_SUCCESS && !has_no_escape(session, bytes, size))
        open_escaped(session->model->mirrors);
}

/* ---- Sending ---- */

/* Diffs do not time the link. One that nothing else has timed is taken to be fast if it is near. */
static bool pack(ob_session *session, const void *diff, size_t size, ob_buffer *packed)
{
    if (!ob_parcels_may_compress(session->parcels))
        return false;
    double rate = ob_parcels_link_rate(session->parcels);
    return (rate > 0 || session->waits.round_trip >= OB_MILLISECOND) && ob_diff_pack(diff, size, rate, packed);
}

static ob_status send_diff(void *session, const void *diff, size_t size)
{
    ob_model *model = ((ob_session *)session)->model;
    model->mirror_diffs_sent++;
    if (atomic_exchange(&model->mirrors->is_next_diff_in_turn, false))
        ob_session_send(session, OB_MESSAGE_MIRROR, OB_MIRROR_IN_TURN, NULL, 0);
    ob_buffer packed = {0};
    CUresult result =
        pack(session, diff, size, &packed)
            ? ob_session_send(session, OB_MESSAGE_MIRROR, OB_MIRROR_PACKED_DIFF, packed.bytes, packed.size)
            : ob_session_send(session, OB_MESSAGE_MIRROR, OB_MIRROR_DIFF, diff, size);
    ob_buffer_free(&packed);
    return result == CUDA_SUCCESS ? OB_OK : OB_CLOSED;
}

static void publish(ob_mirrors *all, ob_replica_urgency urgency)
{
    if (all->pager != NULL)
        ob_pager_evict(all->pager, urgency);
    for (uint64_t openings = UINT64_MAX; openings != all->openings && !ob_session_has_ended(all->session);) {
        openings = all->openings;
        ob_status status = ob_replica_publish(all->replica, urgency);
        if (status == OB_OK)
            all->last_change = ob_now();
        if (status == OB_NO_MEMORY)
            ob_session_end(all->session, "out of memory for the changes to host memory that kernels can reach");
        if (ob_unlikely(all->has_escaped))
            open_escaped(all);
    }
}

/* One that is still being queued raced with the address, and waiting for it here would keep it from leaving. */
static bool has_bypassing_download(const ob_session *session)
{
    bool has = false;
    ob_escape_freeze();
    const ob_range *range;
    for (uint64_t at = 0; !has && (range = ob_escape_range_from(at)) != NULL; at = range->base + range->size) {
        const ob_range_use *use = &range->uses[session->number];
        has = use->mirror != 0 && use->pending_downloads > 0 && use->unsent_downloads == 0;
    }
    ob_escape_thaw();
    return has;
}

void ob_exchange_publish(ob_session *session, bool is_before_commands)
{
    if (ob_likely(session->model->mirror_count == 0))
        return;
    ob_mirrors *all = session->model->mirrors;
    publish(all, OB_REPLICA_NOW);
    stir(all);
    /* A download that was queued before its target had a mirror bypasses that, and later work must find its bytes. */
    while (is_before_commands && all->may_await_downloads && atomic_exchange(&all->may_await_downloads, false)) {
        while (has_bypassing_download(session) && !ob_session_has_ended(session))
            usleep(100);
        publish(all, OB_REPLICA_NOW);
    }
}

/* ---- Receiving ---- */

static void note_collision(void *session, uintptr_t address, bool is_managed)
{
    static atomic_bool has_warned;
    if (is_managed)
        ob_session_end(session, OB_MANAGED_COLLISION, (uint64_t)address);
    else if (!atomic_exchange(&has_warned, true))
        ob_log(OB_MAPPED_COLLISION, (uint64_t)address);
}

static ob_status receive_diff(ob_mirrors *all, size_t size)
{
    uint8_t *diff = ob_buffer_extend(&all->arriving, size);
    ob_status status = diff != NULL ? ob_link_read(all->session->connection.link, diff, size) : OB_NO_MEMORY;
    all->last_change = ob_now();
    return status == OB_OK ? ob_replica_apply(all->replica, diff, size) : status;
}

static ob_status receive_reply(ob_mirrors *all)
{
    ob_status status = ob_link_read(all->session->connection.link, &all->reply, sizeof all->reply);
    return status == OB_OK && ob_page_reply_bytes(&all->reply) == 0 ? ob_pager_receive(all->pager, &all->reply, "")
                                                                    : status;
}

static ob_status receive_pages(ob_mirrors *all, const ob_notice *notice)
{
    ob_ticket_terms terms = {.size = ob_page_reply_bytes(&all->reply)};
    if (terms.size == 0 || (!notice->detail && notice->size != terms.size))
        return OB_INVALID;
    terms.to = notice->detail ? NULL : ob_link_current_place(all->session->connection.link).bytes;
    if (terms.to == NULL && (terms.to = ob_buffer_extend(&all->arriving, terms.size)) == NULL)
        return OB_NO_MEMORY;
    ob_status status = notice->detail ? ob_packed_download_receive(all->session, notice, &terms)
                                      : ob_link_read(all->session->connection.link, terms.to, terms.size);
    return status == OB_OK ? ob_pager_receive(all->pager, &all->reply, terms.to) : status;
}

void *ob_exchange_place_pages(ob_session *session, size_t size)
{
    const ob_mirrors *all = session->model->mirrors;
    return all != NULL && all->pager != NULL ? ob_pager_land(all->pager, size) : NULL;
}

ob_status ob_exchange_receive(ob_session *session, const ob_notice *notice)
{
    ob_mirrors *all = session->model->mirrors;
    if (all == NULL)
        return OB_INVALID;
    all->arriving.size = 0;
    switch (notice->subject) {
    case OB_MIRROR_DIFF:
        return notice->size > 0 && notice->size <= OB_DIFF_MAX_BYTES ? receive_diff(all, notice->size) : OB_INVALID;
    case OB_MIRROR_PAGES:
        return all->pager != NULL && notice->size == sizeof all->reply ? receive_reply(all) : OB_INVALID;
    case OB_MIRROR_PAGE_BYTES:
        return receive_pages(all, notice);
    case OB_MIRROR_OPEN:
        all->opening_result = (CUresult)notice->code;
        all->is_opened = true;
        ob_doorbell_ring(&session->ticket_done);
        return notice->size == 0 ? OB_OK : OB_INVALID;
    default:
        return OB_INVALID;
    }
}

/* ---- Polling ---- */

bool ob_exchange_is_idle(ob_session *session)
{
    if (!ob_quick_lock_try(&ob_the_lock.lock))
        return false;
    bool is_idle = ob_activity_is_over(session);
    ob_quick_lock_release(&ob_the_lock.lock);
    return is_idle;
}

static bool has_ceased(ob_thread *thread)
{
    ob_lock();
    bool has = ob_session_has_ended(thread->session) || ob_model_of(thread)->mirror_count == 0 ||
               ob_activity_has_ceased(thread);
    ob_unlock();
    return has;
}

/* Returns the time of a sending after which no work is left. The program may be reading through many pages by then,
 * which neither end should compare. */
static int64_t poll_until_idle(ob_thread *thread, ob_mirrors *all)
{
    for (int64_t took = 0;;) {
        ob_replica_nap(all->last_change, took);
        int64_t started = ob_now(), sending = all->last_sending;
        if (started - sending > QUIET_BEFORE_ASKING ? has_ceased(thread)
                                                    : all->pager != NULL && ob_exchange_is_idle(all->session))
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

CUresult ob_exchange_start(ob_session *session)
{
    if (session->model->mirrors != NULL)
        return CUDA_SUCCESS;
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
    all->may_page = true;
    pthread_mutex_init(&all->escaped_lock, NULL);
    ob_replica_observe(all->replica, (ob_replica_observer){has_no_escape, note_collision});
    session->model->mirrors = all;
    return ob_thread_start("ob-mirror", poll_while_busy, all) ? CUDA_SUCCESS : ob_session_lack_thread(session);
}
