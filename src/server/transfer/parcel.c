#include "server/transfer/parcel.h"

#include <pthread.h>

#include "base/clock.h"
#include "base/doorbell.h"
#include "content/codec.h"
#include "link/engine.h"
#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/core/outbox.h"
#include "server/progress/packed_download.h"
#include "server/progress/progress.h"
#include "server/transfer/cache.h"

typedef enum stage { EXPECTED, IN_PROGRESS, READY, TAKEN } stage;

typedef struct parcel {
    ob_task task;
    _Atomic stage stage; /* says whose the rest is: the reading thread's, a helper's, or the dispatcher's */
    ob_parcel_label label;
    ob_piece *piece, *packed; /* `piece` is null if it was abandoned */
    bool is_admitted;

    /* A background parcel's bytes and its command meet here, and whichever comes second delivers it. */
    _Atomic bool is_met;
    ob_lease landing; /* a gate, and then room for `size` bytes */
    size_t size;
} parcel;

/* The word that a stream waits for. */
typedef struct gate {
    _Alignas(64) _Atomic uint32_t is_open;
} gate;

static parcel parcels[OB_PARCEL_WINDOW];
static _Atomic uint64_t taken_count;
static pthread_mutex_t retiring = PTHREAD_MUTEX_INITIALIZER; /* keeps the receipts in order */
static ob_doorbell readied;
static uint64_t claimed_count; /* the dispatcher's own */

static pthread_mutex_t metering = PTHREAD_MUTEX_INITIALIZER;
static ob_link_meter uplink;

/* The reading thread's own. */
static bool has_wishes, awaits_body;
static parcel *labelled; /* null for a probe */
static int64_t labelled_at;
static ob_piece *arriving;

static _Noreturn void refuse(void)
{
    ob_outbox_give_up("the client sent a malformed parcel");
}

static void hand_on(parcel *own, void (*run)(ob_task *))
{
    own->task.run = run;
    if (!ob_thread_pool_submit(&own->task))
        ob_outbox_give_up("cannot start a thread; raise the server's limits on processes and memory");
}

static void finish(parcel *own)
{
    if (own->piece != NULL)
        ob_piece_release(own->piece);
    pthread_mutex_lock(&metering);
    ob_link_meter meter = uplink;
    pthread_mutex_unlock(&metering);
    pthread_mutex_lock(&retiring);
    own->stage = TAKEN;
    for (parcel *oldest; (oldest = &parcels[taken_count % OB_PARCEL_WINDOW])->stage == TAKEN;) {
        oldest->is_met = false;
        oldest->stage = EXPECTED;
        ob_outbox_send_express(
            (ob_notice){OB_NOTICE_PARCEL, OB_PARCEL_TAKEN, taken_count++, ob_cache_takes_more(), sizeof meter}, &meter);
    }
    pthread_mutex_unlock(&retiring);
    ob_doorbell_ring(&readied);
}

/* Never calls the driver or waits for the dispatcher, so the stream goes on whatever those are blocked in. */
static void deliver(ob_task *task)
{
    parcel *own = (parcel *)task;
    gate *closed = (gate *)own->landing.bytes;
    if (own->label.size != own->size)
        refuse();
    if (own->piece != NULL)
        memcpy(closed + 1, own->piece->bytes, own->size);
    else
        memset(closed + 1, 0, own->size);
    closed->is_open = 1;
    ob_staging_let_go(&own->landing);
    finish(own);
}

static void make_ready(parcel *own)
{
    if (atomic_exchange(&own->is_met, true)) {
        hand_on(own, deliver);
        return;
    }
    own->stage = READY;
    ob_doorbell_ring(&readied);
}

/* ---- On helper threads ---- */

static void find(ob_task *task)
{
    parcel *own = (parcel *)task;
    ob_notice missing = {.type = OB_NOTICE_PARCEL, .code = OB_PARCEL_MISSING, .subject = own->label.serial};
    if ((own->piece = ob_cache_find(own->piece, &own->label.digest, own->label.size)) != NULL) {
        make_ready(own);
    } else {
        own->stage = EXPECTED;
        ob_outbox_send_express(missing, NULL);
    }
}

static void open_up(ob_task *task)
{
    parcel *own = (parcel *)task;
    ob_piece *piece = own->piece, *packed = own->packed;
    bool is_admitted = own->is_admitted;
    if (packed != NULL) {
        ob_codec *codec = ob_codec_borrow();
        if (codec == NULL)
            ob_outbox_give_up("the server is out of memory");
        if (!ob_codec_unpack(codec, own->label.packing, packed->bytes, packed->size, piece->bytes, piece->size))
            refuse();
        ob_codec_return(codec);
        ob_piece_release(packed);
    }
    make_ready(own); /* a false digest would harm only the cache, so the upload need not wait for the check */
    if (is_admitted)
        ob_cache_check(piece);
}

/* ---- On the thread that reads ---- */

static ob_status read_whole(ob_link *link, size_t size, void *to, size_t expected)
{
    if (size != expected)
        refuse();
    return ob_link_read(link, to, size);
}

static ob_status receive_label(ob_link *link, size_t size, parcel **found)
{
    ob_parcel_label label;
    ob_status status = read_whole(link, size, &label, sizeof label);
    if (status != OB_OK)
        return status;
    parcel *own = &parcels[label.serial % OB_PARCEL_WINDOW];
    if (label.serial - taken_count >= OB_PARCEL_WINDOW || own->stage != EXPECTED || label.size > OB_CONTENT_PIECE)
        refuse();
    own->stage = IN_PROGRESS;
    own->label = label;
    *found = own;
    return OB_OK;
}

static ob_status receive_reference(ob_link *link, size_t size)
{
    parcel *own;
    ob_status status = receive_label(link, size, &own);
    if (status == OB_OK) {
        own->piece = ob_cache_find_unwritten(&own->label.digest);
        hand_on(own, find);
    }
    return status;
}

static ob_status receive_abandonment(ob_link *link, size_t size)
{
    parcel *own;
    ob_status status = receive_label(link, size, &own);
    if (status == OB_OK) {
        own->piece = NULL;
        make_ready(own);
    }
    return status;
}

static void take_in(parcel *own, ob_piece *body)
{
    bool is_packed = own->label.packing != OB_PACKING_NONE;
    if (!is_packed && body->size != own->label.size)
        refuse();
    own->packed = is_packed ? body : NULL;
    own->piece = is_packed ? ob_piece_new(own->label.size) : body;
    own->piece->digest = own->label.digest;
    own->is_admitted = own->label.keep && ob_cache_admit(own->piece);
    if (is_packed || own->is_admitted)
        hand_on(own, open_up);
    else
        make_ready(own);
}

/* At once, since the client times this. It is dropped rather than hold up reading; the next receipt says the same. */
static void report_timing(ob_link *link, ob_link_meter meter)
{
    ob_notice timed = {.type = OB_NOTICE_PARCEL, .code = OB_PARCEL_TIMED, .size = sizeof meter};
    ob_link_submit(link, (struct iovec[]){{&timed, sizeof timed}, {&meter, sizeof meter}}, 2,
                   (ob_link_terms){.express = true}, NULL);
}

static ob_status receive_slice(ob_link *link, size_t size)
{
    if (arriving == NULL)
        arriving = ob_piece_new(0);
    if (size > OB_CONTENT_PIECE - arriving->size)
        refuse();
    arriving->size += size;
    return ob_link_read(link, arriving->bytes + arriving->size - size, size);
}

static ob_status receive_body(ob_link *link, size_t last_slice)
{
    ob_status status = receive_slice(link, last_slice);
    ob_piece *body = arriving;
    size_t size = body->size;
    arriving = NULL;
    pthread_mutex_lock(&metering);
    ob_link_meter_add(&uplink, size, ob_now() - labelled_at);
    pthread_mutex_unlock(&metering);
    if (status == OB_OK && size >= OB_MIN_TIMED)
        report_timing(link, uplink);
    if (status == OB_OK && labelled != NULL)
        take_in(labelled, body);
    else
        ob_piece_release(body);
    return status;
}

static ob_status receive_wishes(ob_link *link, size_t size)
{
    ob_parcel_wishes wishes;
    if (has_wishes)
        refuse();
    has_wishes = true;
    ob_status status = read_whole(link, size, &wishes, sizeof wishes);
    if (status == OB_OK) {
        ob_packed_download_start(&wishes);
        ob_cache_start(wishes.cache);
    }
    return status;
}

static ob_status receive_meter(ob_link *link, size_t size)
{
    ob_link_meter meter;
    ob_status status = read_whole(link, size, &meter, sizeof meter);
    if (status == OB_OK)
        ob_packed_download_note_meter(&meter);
    return status;
}

ob_status ob_parcel_receive(ob_link *link, uint32_t subject, size_t size)
{
    if (subject == OB_PARCEL_METER)
        return receive_meter(link, size);
    if (awaits_body && subject == OB_PARCEL_SLICE)
        return receive_slice(link, size);
    if (awaits_body != (subject == OB_PARCEL_BODY))
        refuse();
    awaits_body = subject == OB_PARCEL_LABEL || subject == OB_PARCEL_PROBE;
    if (awaits_body)
        labelled_at = ob_now();
    switch (subject) {
    case OB_PARCEL_WISHES:
        return receive_wishes(link, size);
    case OB_PARCEL_REFERENCE:
        return receive_reference(link, size);
    case OB_PARCEL_ABANDONED:
        return receive_abandonment(link, size);
    case OB_PARCEL_LABEL:
        return receive_label(link, size, &labelled);
    case OB_PARCEL_PROBE:
        labelled = NULL;
        if (size != 0)
            refuse();
        return OB_OK;
    case OB_PARCEL_BODY:
        return receive_body(link, size);
    default:
        refuse();
    }
}

/* ---- On the dispatcher ---- */

static bool has_free_place(void *unused)
{
    (void)unused;
    return claimed_count - taken_count < OB_PARCEL_WINDOW;
}

static parcel *claim(void)
{
    if (!ob_call_current()->is_dispatchers)
        refuse();
    ob_doorbell_wait(&readied, has_free_place, NULL);
    return &parcels[claimed_count++ % OB_PARCEL_WINDOW];
}

static bool is_ready(void *own)
{
    return ((parcel *)own)->stage == READY;
}

static void await_bytes(parcel *own, size_t size)
{
    ob_doorbell_wait(&readied, is_ready, own);
    if (own->label.size != size)
        refuse();
}

const uint8_t *ob_parcel_take(size_t size)
{
    parcel *own = claim();
    await_bytes(own, size);
    if (own->piece == NULL)
        refuse();
    return own->piece->bytes;
}

void ob_parcel_finish(void)
{
    finish(&parcels[(claimed_count - 1) % OB_PARCEL_WINDOW]);
}

/* Has the stream wait for the parcel, so the driver itself keeps all that is ordered after the upload behind it. False
 * if it cannot. */
static bool close_gate(parcel *own, size_t size, CUstream stream)
{
    if (size > OB_CONTENT_PIECE || ob_staging_lease(sizeof(gate) + size, &own->landing) != CUDA_SUCCESS)
        return false;
    gate *closed = (gate *)own->landing.bytes;
    closed->is_open = 0;
    own->size = size;
    if (ob_driver.cuStreamWaitValue32_v2(stream, (CUdeviceptr)&closed->is_open, 1, CU_STREAM_WAIT_VALUE_EQ) ==
        CUDA_SUCCESS)
        return true;
    ob_staging_end_lease(&own->landing);
    return false;
}

static CUresult upload_behind_gate(parcel *own, ob_mover move, const void *to, CUstream stream, ob_ticket ticket)
{
    ob_lease lease = own->landing;
    ob_staging_keep(&lease); /* a fault ends the lease, and the bytes still come */
    CUresult copied = move(to, lease.bytes + sizeof(gate), own->size, stream);
    CUresult marked = ob_progress_mark(CUDA_SUCCESS, stream, &lease, ticket, 0);
    if (atomic_exchange(&own->is_met, true)) {
        await_bytes(own, own->size);
        deliver(&own->task);
    }
    return copied != CUDA_SUCCESS ? copied : marked;
}

CUresult ob_parcel_upload(ob_mover move, const void *to, size_t size, ob_handle stream, ob_ticket ticket,
                          bool background)
{
    ob_call *call = ob_call_current();
    CUstream real = ob_call_import(call, OB_HANDLE_CUstream, stream);
    parcel *own = claim();
    if (background && call->refusal == CUDA_SUCCESS && !is_ready(own) && close_gate(own, size, real))
        return upload_behind_gate(own, move, to, real, ticket);
    await_bytes(own, size);
    CUresult result = call->refusal != CUDA_SUCCESS ? ob_progress_refuse(call->refusal, ticket)
                      : own->piece != NULL          ? ob_copy_upload(move, to, own->piece->bytes, size, real, ticket)
                                                    : ob_progress_mark_bare(real, ticket);
    finish(own);
    return result;
}

CUresult ob_serve_obUploadParcel(CUdeviceptr to, size_t size, ob_handle stream, ob_ticket ticket, int background)
{
    return ob_parcel_upload(ob_copy_move_to_device, &to, size, stream, ticket, background);
}

uint64_t ob_parcel_taken_count(void)
{
    return taken_count;
}

void ob_parcel_go_on_from(uint64_t count)
{
    taken_count = claimed_count = count;
}
