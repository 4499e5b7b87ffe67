#include "client/session/parcel.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/thread.h"
#include "client/session/holdings.h"
#include "client/session/interrupt.h"
#include "client/session/packed_download.h"
#include "client/session/transfer_progress.h"
#include "client/session/uplink.h"
#include "content/cost_model.h"
#include "content/thread_pool.h"
#include "job/environment.h"

#define LOOK_FOR_AN_END (100 * OB_MILLISECOND)
#define PATIENCE OB_SECOND /* beyond the time that a few pieces need on the link */
#define SOON_SECONDS 2
#define LEAST_SOON_BYTES ((size_t)4 << 20)

/* Of parcels whose commands the worker waits for, more would only take memory. */
enum { FOREGROUND_WINDOW = 64 };

typedef enum stage { UNUSED, BEING_PREPARED, QUEUED, BEING_SENT, SENT_AS_REFERENCE, SENT_FOR_GOOD } stage;

/* Its bytes stay until the worker has taken them: by then the program may have overwritten its own. */
typedef struct parcel {
    ob_task task;
    ob_parcels *all;
    _Atomic stage stage; /* says whose the rest is: a helper's, the sending thread's, or that of the worker's notices */
    ob_parcel_label label;
    ob_parcel_plan plan;
    uint8_t *bytes;
    size_t body_size;
    bool may_refer;
    bool is_promised; /* under `lock` */
    _Atomic bool is_abandoned;
} parcel;

typedef struct spare {
    struct spare *next;
} spare;

struct ob_parcels {
    ob_session *session;
    pid_t process;
    parcel window[OB_PARCEL_WINDOW];
    uint64_t next_serial, stalled_serial; /* under the client's lock, as is the next */
    bool has_sender;
    _Atomic uint64_t taken_count;
    _Atomic uint64_t background_end, promised_end; /* one past the last serial of each kind */
    _Atomic size_t unsent[2];                      /* bytes in the foreground and in the background */
    ob_doorbell notified;

    pthread_mutex_t lock; /* to look at others' parcels, or to put one into or out of use; never held for long */
    spare *spares;
    _Atomic unsigned queued_count;
    ob_doorbell queued;

    ob_parcel_wishes wishes; /* fixed by ob_parcels_start */
    ob_holdings holdings;
    ob_holdings hashed; /* by this session, if it may move */
    _Atomic bool has_holdings, server_lacks_cache, server_is_full;
    _Atomic unsigned server_helpers;
    ob_uplink uplink;
    atomic_bool may_compress; /* from `wishes`, for threads that were sending before it was set */
};

ob_parcels *ob_parcels_create(ob_session *session)
{
    ob_parcels *all = calloc(1, sizeof *all);
    if (all == NULL)
        return NULL;
    all->session = all->uplink.session = session;
    all->process = getpid();
    all->stalled_serial = UINT64_MAX;
    all->server_helpers = OB_THREAD_POOL_MAX_SIZE;
    for (size_t i = 0; i < OB_PARCEL_WINDOW; i++)
        all->window[i].all = all;
    return all;
}

void ob_parcels_start(ob_parcels *all)
{
    all->wishes = (ob_parcel_wishes){!ob_environment_is_on(OB_ENV_NO_CACHE),
                                     !ob_environment_is_on(OB_ENV_NO_COMPRESSION), ob_thread_pool_size()};
    all->may_compress = all->wishes.compression;
    ob_uplink_send(&all->uplink, OB_PARCEL_WISHES, &all->wishes, sizeof all->wishes);
}

static bool await(ob_parcels *all, ob_condition ready, void *argument, int64_t deadline)
{
    if (ob_spin_until(ready, argument))
        return true;
    while (!ob_session_has_ended(all->session) && ob_now() < deadline)
        if (ob_interrupt_sleep(&all->notified, ready, argument, LOOK_FOR_AN_END))
            return true;
    return false;
}

double ob_parcels_link_rate(ob_parcels *all)
{
    return ob_uplink_rate(&all->uplink);
}

bool ob_parcels_may_compress(const ob_parcels *all)
{
    return all->may_compress;
}

bool ob_parcels_pack_commands(ob_parcels *all)
{
    enum { FASTEST_LINK = 64 << 20 }; /* zstd takes small batches several times as fast */
    double rate = all->may_compress ? ob_uplink_rate(&all->uplink) : 0;
    return rate > 0 && rate <= FASTEST_LINK;
}

static ob_transfer_facts facts_of(ob_parcels *all, const ob_parcel_plan *plan)
{
    return (ob_transfer_facts){plan->size, plan->total, ob_parcels_link_rate(all), ob_thread_pool_size(),
                               all->server_helpers};
}

static bool is_background(const parcel *own)
{
    return own->plan.stream != 0;
}

/* Oldest first. The caller holds `lock`. */
// NOLINTBEGIN(bugprone-macro-parentheses): `each` is a name to declare
#define EACH_PARCEL(each, all)                                                                                         \
    for (uint64_t i_ = 0; i_ < OB_PARCEL_WINDOW; i_++)                                                                 \
        for (parcel *each = &(all)->window[((all)->taken_count + i_) % OB_PARCEL_WINDOW];                              \
             (each) != NULL && (each)->stage != UNUSED; (each) = NULL)
// NOLINTEND(bugprone-macro-parentheses)

/* ---- On the sending thread ---- */

static bool has_queued(void *all)
{
    return ((ob_parcels *)all)->queued_count > 0;
}

/* What the worker's dispatcher waits for comes first. Background uploads take turns, in the order of their streams. */
static parcel *pick(ob_parcels *all, ob_handle last_stream)
{
    parcel *best = NULL;
    uint64_t nearest = 0;
    pthread_mutex_lock(&all->lock);
    EACH_PARCEL (each, all) {
        if (each->stage != QUEUED)
            continue;
        uint64_t distance = is_background(each) ? ((each->plan.stream - last_stream - 1) >> 1) + 1 : 0;
        if (best == NULL || distance < nearest) {
            best = each;
            nearest = distance;
        }
    }
    all->queued_count--;
    pthread_mutex_unlock(&all->lock);
    return best;
}

static void send_parcel(ob_parcels *all, parcel *own)
{
    own->stage = BEING_SENT;
    ob_parcel_label label = own->label;
    label.keep = label.keep && !all->server_is_full;
    bool is_abandoned = own->is_abandoned, background = is_background(own);
    bool refers = !is_abandoned && own->may_refer && ob_holdings_include(&all->holdings, &label.digest);
    ob_uplink_choose_sequence(&all->uplink, background);
    const uint8_t *bytes = own->bytes;
    size_t body_size = is_abandoned || refers ? 0 : own->body_size;
    if (own->plan.timed > 0 && body_size < OB_MIN_TIMED)
        ob_uplink_send_probe(&all->uplink, bytes, own->plan.timed);
    own->plan.timed = 0;
    own->stage = refers ? SENT_AS_REFERENCE : SENT_FOR_GOOD;
    if (body_size == 0)
        ob_uplink_send(&all->uplink, refers ? OB_PARCEL_REFERENCE : OB_PARCEL_ABANDONED, &label, sizeof label);
    else
        ob_uplink_send_body(&all->uplink, &label, bytes, body_size, background);
    if (body_size > 0 && label.keep)
        ob_holdings_add(&all->holdings, &label.digest);
    all->unsent[background] -= label.size;
    ob_doorbell_ring(&all->notified);
}

static void *keep_sending(void *argument)
{
    ob_parcels *all = argument;
    for (ob_handle last_stream = 0;;) {
        ob_doorbell_wait(&all->queued, has_queued, all);
        parcel *own = pick(all, last_stream);
        if (is_background(own))
            last_stream = own->plan.stream;
        send_parcel(all, own);
    }
    return NULL;
}

/* ---- On helper threads ---- */

static void pack(parcel *own)
{
    ob_codec *codec = ob_codec_borrow();
    if (codec == NULL)
        return;
    ob_transfer_facts facts = facts_of(own->all, &own->plan);
    own->label.packing = ob_cost_pack(codec, &facts, own->bytes, ob_codec_buffer(codec), &own->body_size);
    if (own->label.packing != OB_PACKING_NONE)
        memcpy(own->bytes, ob_codec_buffer(codec), own->body_size);
    ob_codec_return(codec);
}

static void pack_and_queue(ob_task *task)
{
    parcel *own = (parcel *)task;
    ob_parcels *all = own->all;
    bool is_held = own->may_refer && ob_holdings_include(&all->holdings, &own->label.digest);
    if (all->wishes.compression && !own->plan.is_trial && !is_held && !own->is_abandoned &&
        own->label.packing == OB_PACKING_NONE)
        pack(own);
    own->stage = QUEUED;
    all->queued_count++;
    ob_doorbell_ring(&all->queued);
}

static bool is_set(void *flag)
{
    return *(_Atomic bool *)flag;
}

static void prepare(ob_task *task)
{
    parcel *own = (parcel *)task;
    ob_parcels *all = own->all;
    if (own->plan.cached && !own->is_abandoned && await(all, is_set, &all->has_holdings, INT64_MAX) &&
        !all->server_lacks_cache) {
        int64_t started = ob_now();
        ob_digest_piece(own->bytes, own->label.size, &own->label.digest);
        own->label.keep = own->may_refer = true;
        ob_cost_note_hashed(own->label.size, ob_now() - started);
        if (all->session->mover != NULL)
            ob_holdings_add(&all->hashed, &own->label.digest);
    }
    pack_and_queue(task);
}

/* ---- On the program's threads ---- */

static bool may_cache(ob_parcels *all)
{
    return all->wishes.cache && !all->server_lacks_cache;
}

static bool would_pack(ob_parcels *all, const ob_transfer_facts *facts, const uint8_t *bytes)
{
    if (!all->wishes.compression || !ob_cost_may_pack(facts))
        return false;
    ob_codec *codec = ob_codec_borrow();
    ob_packing packing = ob_cost_choose_packing(codec, facts, bytes);
    ob_codec_return(codec);
    return packing != OB_PACKING_NONE;
}

/* On a slow link every piece gains, since only parcels are paced. */
bool ob_parcel_plan_upload(ob_parcels *all, const uint8_t *bytes, size_t size, size_t total, ob_parcel_plan *plan)
{
    enum { SMALLEST_TAIL = 4096, SMALLEST_CACHED_UPLOAD = 256 << 10 };
    if (size < SMALLEST_TAIL)
        return false;
    *plan = (ob_parcel_plan){
        .bytes = bytes, .size = size, .total = total, .timed = ob_uplink_claim_timing(&all->uplink, size)};
    if ((plan->is_trial = ob_uplink_claim_trial(&all->uplink, size, total)))
        return true;
    ob_transfer_facts facts = facts_of(all, plan);
    plan->cached = may_cache(all) && total >= SMALLEST_CACHED_UPLOAD && ob_cost_should_hash(&facts);
    return plan->cached || plan->timed > 0 || facts.link_rate <= OB_SLOW_LINK || would_pack(all, &facts, bytes);
}

ob_parcel_plan ob_parcel_plan_image(ob_parcels *all, const uint8_t *bytes, size_t size, size_t total)
{
    ob_parcel_plan plan = {.bytes = bytes, .size = size, .total = total};
    plan.timed = may_cache(all) || all->wishes.compression ? ob_uplink_claim_timing(&all->uplink, size) : 0;
    plan.cached = may_cache(all) && ob_parcels_link_rate(all) < OB_FAST_LINK; /* code is sure to come again */
    return plan;
}

typedef struct turn {
    const ob_parcels *all;
    uint64_t serial;
    bool is_background;
} turn;

static bool is_in_window(void *argument)
{
    const turn *wanted = argument;
    uint64_t taken = wanted->all->taken_count;
    bool is_wide = wanted->is_background || wanted->all->background_end > taken;
    return wanted->serial < taken + (is_wide ? OB_PARCEL_WINDOW : FOREGROUND_WINDOW);
}

static int64_t patience(ob_parcels *all)
{
    double rate = ob_parcels_link_rate(all);
    return PATIENCE + (rate > 1 ? (int64_t)(OB_THREAD_POOL_MAX_SIZE * OB_CONTENT_PIECE / rate * OB_SECOND) : 0);
}

bool ob_parcels_are_moving(ob_parcels *all, bool background)
{
    turn next = {all, all->next_serial, background};
    if (is_in_window(&next) || next.serial == all->stalled_serial)
        return is_in_window(&next);
    ob_wait wait = ob_wait_begin(all->session);
    ob_pause();
    bool has_room = await(all, is_in_window, &next, ob_now() + patience(all));
    ob_resume();
    ob_wait_end_sending(wait);
    if (!has_room)
        all->stalled_serial = next.serial;
    return has_room;
}

static uint8_t *take_buffer(ob_parcels *all)
{
    pthread_mutex_lock(&all->lock);
    spare *taken = all->spares;
    if (taken != NULL)
        all->spares = taken->next;
    pthread_mutex_unlock(&all->lock);
    return taken != NULL ? (uint8_t *)taken : malloc(OB_CONTENT_PIECE);
}

static CUresult capture(ob_parcels *all, uint64_t serial, const ob_parcel_plan *plan)
{
    if (!await(all, is_in_window, &(turn){all, serial, plan->stream != 0}, INT64_MAX))
        return all->session->ended;
    uint8_t *bytes = take_buffer(all);
    if (bytes == NULL)
        return ob_session_end(all->session, "out of memory for an upload; raise this process's limit");
    memcpy(bytes, plan->bytes, plan->size);
    parcel *own = &all->window[serial % OB_PARCEL_WINDOW];
    pthread_mutex_lock(&all->lock);
    own->task.run = prepare;
    own->label = (ob_parcel_label){.serial = serial, .size = (uint32_t)plan->size};
    own->plan = *plan;
    own->bytes = bytes;
    own->body_size = plan->size;
    own->may_refer = own->is_promised = false;
    own->is_abandoned = false;
    own->stage = BEING_PREPARED;
    pthread_mutex_unlock(&all->lock);
    all->unsent[is_background(own)] += plan->size;
    return ob_thread_pool_submit(&own->task) ? CUDA_SUCCESS : ob_session_lack_thread(all->session);
}

CUresult ob_parcel_send(ob_parcels *all, const ob_parcel_plan *plan)
{
    if (!all->has_sender && !(all->has_sender = ob_thread_start("ob-parcels", keep_sending, all)))
        return ob_session_lack_thread(all->session);
    uint64_t serial = all->next_serial++;
    if (plan->stream != 0)
        all->background_end = all->next_serial;
    ob_wait wait = ob_wait_begin(all->session);
    ob_pause();
    CUresult result = capture(all, serial, plan);
    ob_resume();
    ob_wait_end_sending(wait);
    return result;
}

uint64_t ob_parcels_next_serial(const ob_parcels *all)
{
    return all->next_serial;
}

bool ob_parcels_leave_soon(ob_parcels *all, bool background)
{
    size_t unsent = all->unsent[false] + (background ? all->unsent[true] : 0);
    return unsent <= LEAST_SOON_BYTES || (double)unsent <= ob_parcels_link_rate(all) * SOON_SECONDS;
}

static bool foreground_leaves_soon(void *all)
{
    return ob_parcels_leave_soon(all, false);
}

void ob_parcels_await_leaving(ob_parcels *all)
{
    if (foreground_leaves_soon(all))
        return;
    ob_wait wait = ob_wait_begin(all->session);
    ob_pause();
    await(all, foreground_leaves_soon, all, INT64_MAX);
    ob_resume();
    ob_wait_end_sending(wait);
}

void ob_parcels_promise(ob_parcels *all, const ob_thread *poster, uint64_t first)
{
    pthread_mutex_lock(&all->lock);
    for (uint64_t serial = ob_max(first, all->taken_count); serial < all->next_serial; serial++) {
        parcel *own = &all->window[serial % OB_PARCEL_WINDOW];
        if (own->stage != UNUSED && own->label.serial == serial && own->plan.poster == poster) {
            own->is_promised = true;
            all->promised_end = ob_max(all->promised_end, own->plan.cached ? serial + 1 : 0);
        }
    }
    pthread_mutex_unlock(&all->lock);
}

uint64_t ob_parcels_abandon(ob_parcels *all)
{
    uint64_t size = 0;
    pthread_mutex_lock(&all->lock);
    EACH_PARCEL (each, all) {
        if (each->stage > QUEUED || each->plan.poster == NULL || each->is_promised || each->is_abandoned)
            continue;
        ob_interrupt_tell(all->session, each->plan.poster);
        each->is_abandoned = true;
        size += each->label.size;
    }
    pthread_mutex_unlock(&all->lock);
    return size;
}

static bool is_taken(void *argument)
{
    const turn *wanted = argument;
    return wanted->serial < wanted->all->taken_count;
}

/* Not behind a long background upload, which nobody wants any more. */
void ob_parcels_finish(ob_parcels *all)
{
    if (all->process != getpid() || all->unsent[true] > LEAST_SOON_BYTES)
        return;
    for (turn next = {all, all->taken_count, false}; next.serial < all->promised_end; next.serial++)
        if (ob_session_has_ended(all->session) || !ob_doorbell_sleep(&all->notified, is_taken, &next, patience(all)))
            return;
}

bool ob_parcels_are_taken(ob_parcels *all)
{
    return all->taken_count == all->next_serial && all->unsent[false] == 0 && all->unsent[true] == 0;
}

void ob_parcels_keep_own(ob_parcels *all, ob_buffer *keys)
{
    ob_holdings_filter(&all->hashed, keys);
}

void ob_parcels_forget_server(ob_parcels *all)
{
    all->has_holdings = all->server_lacks_cache = all->server_is_full = false;
    ob_table_clear(&all->holdings.keys, NULL);
    all->uplink = (ob_uplink){.session = all->session};
}

/* ---- On the thread that reads ---- */

static ob_status take_holdings(ob_parcels *all, const ob_notice *notice)
{
    ob_status status = ob_holdings_receive(&all->holdings, all->session->connection.link, notice);
    all->server_lacks_cache = notice->subject == 0;
    all->server_helpers = (unsigned)ob_min(ob_max(notice->detail, 1), OB_THREAD_POOL_MAX_SIZE);
    all->has_holdings = true;
    ob_doorbell_ring(&all->notified);
    return status;
}

static ob_status take_missing(ob_parcels *all, const ob_notice *notice)
{
    parcel *own = &all->window[notice->subject % OB_PARCEL_WINDOW];
    if (notice->size != 0 || own->stage != SENT_AS_REFERENCE || own->label.serial != notice->subject)
        return OB_INVALID;
    own->stage = BEING_PREPARED;
    own->may_refer = false;
    all->unsent[is_background(own)] += own->label.size;
    ob_holdings_remove(&all->holdings, &own->label.digest);
    own->task.run = pack_and_queue;
    return ob_thread_pool_submit(&own->task) ? OB_OK : OB_NO_MEMORY;
}

static ob_status take_receipt(ob_parcels *all, const ob_notice *notice)
{
    parcel *own = &all->window[notice->subject % OB_PARCEL_WINDOW];
    if (notice->subject != all->taken_count || own->stage < SENT_AS_REFERENCE)
        return OB_INVALID;
    ob_status status = ob_uplink_take_meter(&all->uplink, notice);
    if (status != OB_OK)
        return status;
    all->server_is_full = notice->detail == 0;
    ob_transfer_advance(OB_UP, own->label.size);
    pthread_mutex_lock(&all->lock);
    spare *freed = (spare *)own->bytes;
    freed->next = all->spares;
    all->spares = freed;
    own->stage = UNUSED;
    all->taken_count++;
    pthread_mutex_unlock(&all->lock);
    ob_doorbell_ring(&all->notified);
    return OB_OK;
}

ob_status ob_parcel_receive(ob_session *session, const ob_notice *notice)
{
    ob_parcels *all = session->parcels;
    switch (notice->code) {
    case OB_PARCEL_HOLDINGS:
        return take_holdings(all, notice);
    case OB_PARCEL_MISSING:
        return take_missing(all, notice);
    case OB_PARCEL_TAKEN:
        return take_receipt(all, notice);
    case OB_PARCEL_TIMED:
        return ob_uplink_take_meter(&all->uplink, notice);
    case OB_PARCEL_CLOCK_START:
    case OB_PARCEL_CLOCK_STOP:
        return ob_packed_download_clock(session, notice);
    default:
        return OB_INVALID;
    }
}
