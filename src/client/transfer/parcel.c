#include "client/transfer/parcel.h"

#include <stdlib.h>

#include "base/clock.h"
#include "client/session/session.h"
#include "client/session/waits.h"
#include "client/transfer/holdings.h"
#include "client/transfer/packed_download.h"
#include "content/crew.h"
#include "content/pace.h"
#include "job/environment.h"

#define LOOK_FOR_AN_END (100 * OB_MILLISECOND)
#define PATIENCE OB_SECOND /* beyond the time that a few pieces need on the link */

typedef enum stage { BEING_PREPARED, SENT_AS_REFERENCE, SENT_IN_FULL } stage;

/* Its bytes stay until the worker has taken them: by then the program may have overwritten its own. */
typedef struct parcel {
    ob_task task;
    _Atomic stage stage; /* once sent, only the worker's notices touch the parcel */
    ob_parcel_label label;
    ob_parcel_plan plan;
    uint8_t *bytes;
} parcel;

static parcel parcels[OB_PARCEL_WINDOW];
static uint64_t next_serial; /* under the session's lock */
static _Atomic uint64_t taken_count;
static ob_doorbell notified;

static ob_parcel_wishes wishes; /* fixed by ob_parcels_start */
static _Atomic bool has_holdings, server_lacks_cache, server_is_full;
static _Atomic unsigned server_helpers = OB_CREW_MAX_SIZE;

static pthread_mutex_t viewing = PTHREAD_MUTEX_INITIALIZER;
static ob_link_view uplink;

/* Keeps a body behind its label, and a reference behind the bytes that it names. */
static pthread_mutex_t sending = PTHREAD_MUTEX_INITIALIZER;

/* Not express: a label that overtook other bytes would have them timed as its body. */
static void send_part(ob_parcel_message what, const void *body, size_t size)
{
    if (ob_the_session.ended == CUDA_SUCCESS)
        ob_session_submit((ob_message_head){OB_MESSAGE_PARCEL, what}, body, size, (ob_link_terms){0});
}

void ob_parcels_start(void)
{
    wishes = (ob_parcel_wishes){!ob_environment_is_on(OB_ENV_NO_CACHE), !ob_environment_is_on(OB_ENV_NO_COMPRESSION),
                                ob_crew_size()};
    send_part(OB_PARCEL_WISHES, &wishes, sizeof wishes);
}

static bool await(ob_condition ready, void *argument, int64_t deadline)
{
    if (ob_spin_until(ready, argument))
        return true;
    while (ob_the_session.ended == CUDA_SUCCESS && ob_now() < deadline)
        if (ob_doorbell_sleep(&notified, ready, argument, LOOK_FOR_AN_END))
            return true;
    return false;
}

static ob_journey journey_of(const ob_parcel_plan *plan)
{
    pthread_mutex_lock(&viewing);
    double rate = ob_link_view_rate(&uplink);
    pthread_mutex_unlock(&viewing);
    return (ob_journey){plan->size, plan->total, rate, ob_crew_size(), server_helpers};
}

static size_t claim_timing(size_t size)
{
    pthread_mutex_lock(&viewing);
    size_t timed = ob_link_view_claim_timing(&uplink, size, ob_now());
    pthread_mutex_unlock(&viewing);
    return timed;
}

/* ---- On helper threads ---- */

/* The caller holds `sending`. */
static void send_probe(const parcel *own)
{
    send_part(OB_PARCEL_PROBE, NULL, 0);
    send_part(OB_PARCEL_BODY, own->bytes, own->plan.timed);
}

static void send_parcel(parcel *own, bool may_refer)
{
    ob_parcel_label label = own->label;
    bool refers = may_refer && ob_holdings_include(&label.digest);
    ob_codec *codec = !refers && wishes.compression ? ob_codec_borrow() : NULL;
    size_t size = label.size;
    if (codec != NULL) {
        ob_journey journey = journey_of(&own->plan);
        label.packing = ob_pace_pack(codec, &journey, own->bytes, ob_codec_buffer(codec), &size);
    }
    label.keep = label.keep && !server_is_full;

    pthread_mutex_lock(&sending);
    refers = refers || (may_refer && ob_holdings_include(&label.digest)); /* another helper had the same bytes */
    if (own->plan.timed > 0 && (refers || size < OB_MIN_TIMED))
        send_probe(own);
    own->plan.timed = 0;
    if (!refers && label.packing != OB_PACKING_NONE)
        memcpy(own->bytes, ob_codec_buffer(codec), size);
    own->stage = refers ? SENT_AS_REFERENCE : SENT_IN_FULL;
    send_part(refers ? OB_PARCEL_REFERENCE : OB_PARCEL_LABEL, &label, sizeof label);
    if (!refers && ob_the_session.ended == CUDA_SUCCESS) /* the peer has it by the time that it is taken */
        ob_session_submit((ob_message_head){OB_MESSAGE_PARCEL, OB_PARCEL_BODY}, own->bytes, size,
                          (ob_link_terms){.loan = OB_LINK_LENT});
    if (!refers && label.keep)
        ob_holdings_add(&label.digest);
    pthread_mutex_unlock(&sending);
    ob_codec_return(codec);
}

static bool is_set(void *flag)
{
    return *(_Atomic bool *)flag;
}

static void prepare(ob_task *task)
{
    parcel *own = (parcel *)task;
    if (own->plan.cached && await(is_set, &has_holdings, INT64_MAX) && !server_lacks_cache) {
        int64_t started = ob_now();
        ob_digest_piece(own->bytes, own->label.size, &own->label.digest);
        own->label.keep = true;
        ob_pace_note_hashed(own->label.size, ob_now() - started);
    }
    send_parcel(own, own->label.keep);
}

static void resend(ob_task *task)
{
    send_parcel((parcel *)task, false);
}

/* ---- On the program's threads ---- */

static bool may_cache(void)
{
    return wishes.cache && !server_lacks_cache;
}

static bool would_pack(const ob_journey *journey, const uint8_t *bytes)
{
    if (!wishes.compression || !ob_pace_may_pack(journey))
        return false;
    ob_codec *codec = ob_codec_borrow();
    ob_packing packing = ob_pace_choose_packing(codec, journey, bytes);
    ob_codec_return(codec);
    return packing != OB_PACKING_NONE;
}

bool ob_parcel_plan_upload(const uint8_t *bytes, size_t size, size_t total, ob_parcel_plan *plan)
{
    enum { SMALLEST_TAIL = 4096 };
    if (size < SMALLEST_TAIL || (!may_cache() && !wishes.compression))
        return false;
    *plan = (ob_parcel_plan){bytes, size, total, false, claim_timing(size)};
    ob_journey journey = journey_of(plan);
    plan->cached = may_cache() && ob_pace_should_hash(&journey);
    return plan->cached || plan->timed > 0 || would_pack(&journey, bytes);
}

ob_parcel_plan ob_parcel_plan_image(const uint8_t *bytes, size_t size, size_t total)
{
    ob_parcel_plan plan = {bytes, size, total, false, may_cache() || wishes.compression ? claim_timing(size) : 0};
    plan.cached = may_cache() && journey_of(&plan).link_rate < OB_FAST_LINK; /* code is sure to come again */
    return plan;
}

static bool is_in_window(void *serial)
{
    return *(uint64_t *)serial < taken_count + OB_PARCEL_WINDOW;
}

bool ob_parcels_are_moving(void)
{
    static uint64_t stalled_serial = UINT64_MAX;
    uint64_t serial = next_serial;
    if (is_in_window(&serial) || serial == stalled_serial)
        return is_in_window(&serial);
    double rate = journey_of(&(ob_parcel_plan){0}).link_rate;
    int64_t crossing = rate > 1 ? (int64_t)(OB_CREW_MAX_SIZE * OB_CONTENT_PIECE / rate * OB_SECOND) : 0;
    ob_pause();
    bool has_room = await(is_in_window, &serial, ob_now() + PATIENCE + crossing);
    ob_resume();
    if (!has_room)
        stalled_serial = serial;
    return has_room;
}

static CUresult capture(uint64_t serial, const ob_parcel_plan *plan)
{
    if (!await(is_in_window, &serial, INT64_MAX))
        return ob_the_session.ended;
    parcel *own = &parcels[serial % OB_PARCEL_WINDOW];
    if (own->bytes == NULL && (own->bytes = malloc(OB_CONTENT_PIECE)) == NULL)
        return ob_session_end("out of memory for an upload; raise this process's limit");
    memcpy(own->bytes, plan->bytes, plan->size);
    own->task.run = prepare;
    own->label = (ob_parcel_label){.serial = serial, .size = (uint32_t)plan->size};
    own->plan = *plan;
    return ob_crew_give(&own->task) ? CUDA_SUCCESS
                                    : ob_session_end("cannot start a thread; raise the limits on processes and memory");
}

CUresult ob_parcel_send(const ob_parcel_plan *plan)
{
    uint64_t serial = next_serial++;
    ob_wait wait = ob_wait_begin();
    ob_pause();
    CUresult result = capture(serial, plan);
    ob_resume();
    ob_wait_end_sending(wait);
    return result;
}

/* ---- On the thread that reads ---- */

static ob_status take_holdings(ob_link *link, const ob_notice *notice)
{
    ob_status status = ob_holdings_receive(link, notice);
    server_lacks_cache = notice->subject == 0;
    server_helpers = (unsigned)ob_min(ob_max(notice->detail, 1), OB_CREW_MAX_SIZE);
    has_holdings = true;
    ob_doorbell_ring(&notified);
    return status;
}

static ob_status take_missing(const ob_notice *notice)
{
    parcel *own = &parcels[notice->subject % OB_PARCEL_WINDOW];
    if (notice->size != 0 || own->stage != SENT_AS_REFERENCE || own->label.serial != notice->subject)
        return OB_INVALID;
    own->stage = BEING_PREPARED;
    ob_holdings_remove(&own->label.digest);
    own->task.run = resend;
    return ob_crew_give(&own->task) ? OB_OK : OB_NO_MEMORY;
}

static ob_status take_receipt(ob_link *link, const ob_notice *notice)
{
    ob_link_meter meter;
    parcel *own = &parcels[notice->subject % OB_PARCEL_WINDOW];
    if (notice->size != sizeof meter || notice->subject != taken_count || own->stage == BEING_PREPARED)
        return OB_INVALID;
    ob_status status = ob_link_read(link, &meter, sizeof meter);
    if (status != OB_OK)
        return status;
    pthread_mutex_lock(&viewing);
    ob_link_view_update(&uplink, &meter, ob_now());
    pthread_mutex_unlock(&viewing);
    server_is_full = notice->detail == 0;
    own->stage = BEING_PREPARED;
    taken_count++;
    ob_doorbell_ring(&notified);
    return OB_OK;
}

ob_status ob_parcel_receive(ob_link *link, const ob_notice *notice)
{
    switch (notice->code) {
    case OB_PARCEL_HOLDINGS:
        return take_holdings(link, notice);
    case OB_PARCEL_MISSING:
        return take_missing(notice);
    case OB_PARCEL_TAKEN:
        return take_receipt(link, notice);
    case OB_PARCEL_CLOCK_START:
    case OB_PARCEL_CLOCK_STOP:
        return ob_packed_download_clock(notice);
    default:
        return OB_INVALID;
    }
}
