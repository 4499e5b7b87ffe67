#include "server/progress/packed_download.h"

#include <pthread.h>
#include <stdatomic.h>

#include "base/buffer.h"
#include "base/clock.h"
#include "content/cost_model.h"
#include "content/thread_pool.h"
#include "server/core/outbox.h"
#include "server/progress/download_flow.h"

static _Atomic unsigned client_helpers; /* zero if it wants no compression */

static pthread_mutex_t viewing = PTHREAD_MUTEX_INITIALIZER;
static ob_link_view downlink;

static size_t bytes_on_the_clock;

/* The parts are packed side by side, each where its own bytes would go, and then closed up. */
typedef struct download {
    const uint8_t *bytes;
    ob_transfer_facts facts; /* of a part */
    ob_packed_part *heads;
    uint8_t *parts;
} download;

void ob_packed_download_start(const ob_parcel_wishes *wishes)
{
    client_helpers = wishes->compression ? (unsigned)ob_min(ob_max(wishes->helpers, 1), OB_THREAD_POOL_MAX_SIZE) : 0;
}

void ob_packed_download_note_meter(const ob_link_meter *meter)
{
    pthread_mutex_lock(&viewing);
    ob_link_view_update(&downlink, meter, ob_now());
    pthread_mutex_unlock(&viewing);
}

static void pack_part(void *argument, size_t part)
{
    const download *whole = argument;
    ob_transfer_facts facts = whole->facts;
    size_t offset = part * OB_DOWNLOAD_PART, size = facts.size = ob_min(facts.total - offset, OB_DOWNLOAD_PART);
    ob_codec *codec = ob_codec_borrow();
    ob_packing packing = ob_cost_pack(codec, &facts, whole->bytes + offset, whole->parts + offset, &size);
    whole->heads[part] = (ob_packed_part){packing, (uint32_t)size};
    ob_codec_return(codec);
}

/* Returns the size of what it put in `body`, or zero if that is no gain. */
static size_t pack(ob_buffer *body, const uint8_t *bytes, size_t size, double link_rate)
{
    size_t count = ob_download_part_count(size), heads_size = count * sizeof(ob_packed_part);
    unsigned senders = (unsigned)ob_min(count, ob_thread_pool_size()),
             receivers = (unsigned)ob_min(count, client_helpers);
    download whole = {bytes, {OB_DOWNLOAD_PART, size, link_rate, senders, receivers}, NULL, NULL};
    body->size = 0;
    if (!ob_cost_may_pack(&whole.facts) || ob_buffer_extend(body, heads_size + size) == NULL)
        return 0;
    whole.heads = (ob_packed_part *)body->bytes;
    whole.parts = body->bytes + heads_size;
    ob_thread_pool_for_each(count, pack_part, &whole);

    size_t packed_size = heads_size;
    for (size_t part = 0; part < count; part++)
        packed_size += whole.heads[part].size;
    if (packed_size >= size)
        return 0;
    for (size_t part = 0, used = 0; part < count; used += whole.heads[part++].size) {
        const uint8_t *from = whole.heads[part].packing != OB_PACKING_NONE ? whole.parts : bytes;
        memmove(whole.parts + used, from + part * OB_DOWNLOAD_PART, whole.heads[part].size);
    }
    return packed_size;
}

/* Puts the notice in the outbox, and returns true, if packing wins. `*timed` becomes the size to stop the clock with.
 */
static bool try_packed(ob_buffer *body, ob_notice notice, const uint8_t *bytes, size_t *timed)
{
    if (ob_likely(notice.size < OB_DOWNLOAD_PART) || ob_download_part_count(notice.size) > OB_MAX_DOWNLOAD_PARTS ||
        client_helpers == 0)
        return false;
    pthread_mutex_lock(&viewing);
    bool must_time = ob_link_view_claim_timing(&downlink, notice.size, ob_now()) > 0;
    double rate = ob_link_view_rate(&downlink);
    pthread_mutex_unlock(&viewing);
    if (!must_time && rate >= OB_FAST_LINK)
        return false;

    size_t packed_size = pack(body, bytes, notice.size, rate);
    bool is_packed = packed_size >= (must_time ? OB_MIN_TIMED : 1);
    *timed = is_packed ? packed_size : notice.size;
    ob_outbox_send((ob_notice){.type = OB_NOTICE_PARCEL, .code = OB_PARCEL_CLOCK_START}, NULL);
    if (is_packed)
        ob_outbox_add((ob_notice){notice.type, notice.code, notice.subject, true, packed_size}, body->bytes);
    return is_packed;
}

void ob_packed_download_stop_clock(size_t timed)
{
    if (ob_unlikely(timed > 0))
        ob_outbox_send((ob_notice){.type = OB_NOTICE_PARCEL, .code = OB_PARCEL_CLOCK_STOP, .detail = timed}, NULL);
}

bool ob_packed_download_begin(ob_notice done, const uint8_t *bytes)
{
    static ob_buffer body;
    return !ob_download_flow_admit(done) || try_packed(&body, done, bytes, &bytes_on_the_clock);
}

void ob_packed_download_end(void)
{
    ob_packed_download_stop_clock(bytes_on_the_clock);
    bytes_on_the_clock = 0;
}

bool ob_packed_download_try(ob_notice notice, const uint8_t *bytes, size_t *timed)
{
    static ob_buffer body;
    return try_packed(&body, notice, bytes, timed);
}
