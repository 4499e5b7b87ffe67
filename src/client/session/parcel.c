#include "client/session/parcel.h"

#include <stdlib.h>

#include "base/clock.h"
#include "client/session/holdings.h"
#include "client/session/packed_download.h"
#include "content/cost_model.h"
#include "content/thread_pool.h"
#include "job/environment.h"

#define LOOK_FOR_AN_END (100 * OB_MILLISECOND)
#define PATIENCE OB_SECOND /* beyond the time that a few pieces need on the link */

typedef enum stage { BEING_PREPARED, SENT_AS_REFERENCE, SENT_IN_FULL } stage;

/* Its bytes stay until the worker has taken them: by then the program may have overwritten its own. */
typedef struct parcel {
    ob_task task;
    ob_parcels *all;
    _Atomic stage stage; /* once sent, only the worker's notices touch the parcel */
    ob_parcel_label label;
    ob_parcel_plan plan;
    uint8_t *bytes;
} parcel;

struct ob_parcels {
    ob_session *session;
    parcel window[OB_PARCEL_WINDOW];
    uint64_t next_serial, stalled_serial; /* under the client's lock */
    _Atomic uint64_t taken_count;
    ob_doorbell notified;

    ob_parcel_wishes wishes; /* fixed by ob_parcels_start */
    ob_holdings holdings;
    _Atomic bool has_holdings, server_lacks_cache, server_is_full;
    _Atomic unsigned server_helpers;

    pthread_mutex_t viewing;
    ob_link_view uplink;
    pthread_mutex_t sending; /* keeps a body behind its label, and a reference behind the bytes that it names */
};

ob_parcels *ob_parcels_create(ob_session *session)
{
    ob_parcels *all = calloc(1, sizeof *all);
    if (all == NULL)
        return NULL;
    all->session = session;
    all->stalled_serial = UINT64_MAX;
    all->server_helpers = OB_THREAD_POOL_MAX_SIZE;
    for (size_t i = 0; i < OB_PARCEL_WINDOW; i++)
        all->window[i].all = all;
    return all;
}

/* Not express: a label that overtook other bytes would have them timed as its body. */
static void send_part(ob_parcels *all, ob_parcel_message what, const void *body, size_t size)
{
    if (!ob_session_has_ended(all->session))
        ob_session_submit(all->session, (ob_message_head){OB_MESSAGE_PARCEL, what}, body, size, (ob_link_terms){0});
}

void ob_parcels_start(ob_parcels *all)
{
    all->wishes = (ob_parcel_wishes){!ob_environment_is_on(OB_ENV_NO_CACHE),
                                     !ob_environment_is_on(OB_ENV_NO_COMPRESSION), ob_thread_pool_size()};
    send_part(all, OB_PARCEL_WISHES, &all->wishes, sizeof all->wishes);
}

static bool await(ob_parcels *all, ob_condition ready, void *argument, int64_t deadline)
{
    if (ob_spin_until(ready, argument))
        return true;
    while (!ob_session_has_ended(all->session) && ob_now() < deadline)
        if (ob_doorbell_sleep(&all->notified, ready, argument, LOOK_FOR_AN_END))
            return true;
    return false;
}

static ob_transfer_facts facts_of(ob_parcels *all, const ob_parcel_plan *plan)
{
    pthread_mutex_lock(&all->viewing);
    double rate = ob_link_view_rate(&all->uplink);
    pthread_mutex_unlock(&all->viewing);
    return (ob_transfer_facts){plan->size, plan->total, rate, ob_thread_pool_size(), all->server_helpers};
}

static size_t claim_timing(ob_parcels *all, size_t size)
{
    pthread_mutex_lock(&all->viewing);
    size_t timed = ob_link_view_claim_timing(&all->uplink, size, ob_now());
    pthread_mutex_unlock(&all->viewing);
    return timed;
}

/* ---- On helper threads ---- */

static void note_sending(ob_parcels *all, size_t size)
{
    pthread_mutex_lock(&all->viewing);
    ob_link_view_note_sending(&all->uplink, size, ob_now());
    pthread_mutex_unlock(&all->viewing);
}

/* The caller holds `sending`. */
static void send_probe(const parcel *own)
{
    ob_parcels *all = own->all;
    pthread_mutex_lock(&all->viewing);
    size_t size = ob_link_view_allow_probe(&all->uplink, own->plan.timed, ob_now());
    pthread_mutex_unlock(&all->viewing);
    if (size == 0)
        return;
    note_sending(all, size);
    send_part(all, OB_PARCEL_PROBE, NULL, 0);
    send_part(all, OB_PARCEL_BODY, own->bytes, size);
}

static void send_parcel(parcel *own, bool may_refer)
{
    ob_parcels *all = own->all;
    ob_parcel_label label = own->label;
    bool refers = may_refer && ob_holdings_include(&all->holdings, &label.digest);
    ob_codec *codec = !refers && all->wishes.compression ? ob_codec_borrow() : NULL;
    size_t size = label.size;
    if (codec != NULL) {
        ob_transfer_facts facts = facts_of(all, &own->plan);
        label.packing = ob_cost_pack(codec, &facts, own->bytes, ob_codec_buffer(codec), &size);
    }
    label.keep = label.keep && !all->server_is_full;

    pthread_mutex_lock(&all->sending);
    refers = refers ||
             (may_refer && ob_holdings_include(&all->holdings, &label.digest)); /* another helper had the same bytes */
    if (own->plan.timed > 0 && (refers || size < OB_MIN_TIMED))
        send_probe(own);
    own->plan.timed = 0;
    if (!refers && label.packing != OB_PACKING_NONE)
        memcpy(own->bytes, ob_codec_buffer(codec), size);
    if (!refers)
        note_sending(all, size);
    own->stage = refers ? SENT_AS_REFERENCE : SENT_IN_FULL;
    send_part(all, refers ? OB_PARCEL_REFERENCE : OB_PARCEL_LABEL, &label, sizeof label);
    if (!refers && !ob_session_has_ended(all->session)) /* the peer has it by the time that it is taken */
        ob_session_submit(all->session, (ob_message_head){OB_MESSAGE_PARCEL, OB_PARCEL_BODY}, own->bytes, size,
                          (ob_link_terms){.loan = OB_LINK_LENT});
    if (!refers && label.keep)
        ob_holdings_add(&all->holdings, &label.digest);
    pthread_mutex_unlock(&all->sending);
    ob_codec_return(codec);
}

static bool is_set(void *flag)
{
    return *(_Atomic bool *)flag;
}

static void prepare(ob_task *task)
{
    parcel *own = (parcel *)task;
    ob_parcels *all = own->all;
    if (own->plan.cached && await(all, is_set, &all->has_holdings, INT64_MAX) && !all->server_lacks_cache) {
        int64_t started = ob_now();
        ob_digest_piece(own->bytes, own->label.size, &own->label.digest);
        own->label.keep = true;
        ob_cost_note_hashed(own->label.size, ob_now() - started);
    }
    send_parcel(own, own->label.keep);
}

static void resend(ob_task *task)
{
    send_parcel((parcel *)task, false);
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

bool ob_parcel_plan_upload(ob_parcels *all, const uint8_t *bytes, size_t size, size_t total, ob_parcel_plan *plan)
{
    enum { SMALLEST_TAIL = 4096 };
    if (size < SMALLEST_TAIL || (!may_cache(all) && !all->wishes.compression))
        return false;
    *plan = (ob_parcel_plan){bytes, size, total, false, claim_timing(all, size)};
    ob_transfer_facts facts = facts_of(all, plan);
    plan->cached = may_cache(all) && ob_cost_should_hash(&facts);
    return plan->cached || plan->timed > 0 || would_pack(all, &facts, bytes);
}

ob_parcel_plan ob_parcel_plan_image(ob_parcels *all, const uint8_t *bytes, size_t size, size_t total)
{
    ob_parcel_plan plan = {bytes, size, total, false,
                           may_cache(all) || all->wishes.compression ? claim_timing(all, size) : 0};
    plan.cached = may_cache(all) && facts_of(all, &plan).link_rate < OB_FAST_LINK; /* code is sure to come again */
    return plan;
}

typedef struct turn {
    const ob_parcels *all;
    uint64_t serial;
} turn;

static bool is_in_window(void *argument)
{
    const turn *wanted = argument;
    return wanted->serial < wanted->all->taken_count + OB_PARCEL_WINDOW;
}

bool ob_parcels_are_moving(ob_parcels *all)
{
    turn next = {all, all->next_serial};
    if (is_in_window(&next) || next.serial == all->stalled_serial)
        return is_in_window(&next);
    double rate = facts_of(all, &(ob_parcel_plan){0}).link_rate;
    int64_t crossing = rate > 1 ? (int64_t)(OB_THREAD_POOL_MAX_SIZE * OB_CONTENT_PIECE / rate * OB_SECOND) : 0;
    ob_pause();
    bool has_room = await(all, is_in_window, &next, ob_now() + PATIENCE + crossing);
    ob_resume();
    if (!has_room)
        all->stalled_serial = next.serial;
    return has_room;
}

static CUresult capture(ob_parcels *all, uint64_t serial, const ob_parcel_plan *plan)
{
    if (!await(all, is_in_window, &(turn){all, serial}, INT64_MAX))
        return all->session->ended;
    parcel *own = &all->window[serial % OB_PARCEL_WINDOW];
    if (own->bytes == NULL && (own->bytes = malloc(OB_CONTENT_PIECE)) == NULL)
        return ob_session_end(all->session, "out of memory for an upload; raise this process's limit");
    memcpy(own->bytes, plan->bytes, plan->size);
    own->task.run = prepare;
    own->label = (ob_parcel_label){.serial = serial, .size = (uint32_t)plan->size};
    own->plan = *plan;
    return ob_thread_pool_submit(&own->task) ? CUDA_SUCCESS : ob_session_lack_thread(all->session);
}

CUresult ob_parcel_send(ob_parcels *all, const ob_parcel_plan *plan)
{
    uint64_t serial = all->next_serial++;
    ob_wait wait = ob_wait_begin(all->session);
    ob_pause();
    CUresult result = capture(all, serial, plan);
    ob_resume();
    ob_wait_end_sending(wait);
    return result;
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
    ob_holdings_remove(&all->holdings, &own->label.digest);
    own->task.run = resend;
    return ob_thread_pool_submit(&own->task) ? OB_OK : OB_NO_MEMORY;
}

static ob_status take_meter(ob_parcels *all, const ob_notice *notice)
{
    ob_link_meter meter;
    if (notice->size != sizeof meter)
        return OB_INVALID;
    ob_status status = ob_link_read(all->session->connection.link, &meter, sizeof meter);
    if (status != OB_OK)
        return status;
    pthread_mutex_lock(&all->viewing);
    ob_link_view_update(&all->uplink, &meter, ob_now());
    pthread_mutex_unlock(&all->viewing);
    return OB_OK;
}

static ob_status take_receipt(ob_parcels *all, const ob_notice *notice)
{
    parcel *own = &all->window[notice->subject % OB_PARCEL_WINDOW];
    if (notice->subject != all->taken_count || own->stage == BEING_PREPARED)
        return OB_INVALID;
    ob_status status = take_meter(all, notice);
    if (status != OB_OK)
        return status;
    all->server_is_full = notice->detail == 0;
    own->stage = BEING_PREPARED;
    all->taken_count++;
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
        return take_meter(all, notice);
    case OB_PARCEL_CLOCK_START:
    case OB_PARCEL_CLOCK_STOP:
        return ob_packed_download_clock(session, notice);
    default:
        return OB_INVALID;
    }
}
