#include "client/session/packed_download.h"

#include <stdlib.h>

#include "base/buffer.h"
#include "base/clock.h"
#include "client/session/session.h"
#include "content/codec.h"
#include "content/thread_pool.h"

typedef struct ob_downlink {
    ob_task reporting;
    ob_session *session;
    ob_buffer body;
    int64_t clock_started; /* it runs on while we unpack, because the next download is crossing the link meanwhile */
    pthread_mutex_t lock;  /* guards the rest */
    ob_link_meter meter;
    bool report_is_due;
} ob_downlink;

typedef struct download {
    const ob_packed_part *heads;
    const uint8_t *parts[OB_MAX_DOWNLOAD_PARTS];
    uint8_t *to;
    size_t size;
    _Atomic ob_status status;
} download;

static void unpack_part(void *argument, size_t part)
{
    download *whole = argument;
    size_t offset = part * OB_DOWNLOAD_PART, packed_size = whole->heads[part].size;
    size_t size = ob_min(whole->size - offset, OB_DOWNLOAD_PART);
    if (whole->heads[part].packing == OB_PACKING_NONE && packed_size == size) {
        memcpy(whole->to + offset, whole->parts[part], size);
        return;
    }
    /* Through our own memory, since zstd scribbles on its output before it gets each byte right. */
    ob_codec *codec = ob_codec_borrow();
    if (codec == NULL)
        whole->status = OB_NO_MEMORY;
    else if (ob_codec_unpack(codec, whole->heads[part].packing, whole->parts[part], packed_size, ob_codec_buffer(codec),
                             size))
        memcpy(whole->to + offset, ob_codec_buffer(codec), size);
    else
        whole->status = OB_INVALID;
    ob_codec_return(codec);
}

static ob_status unpack(const ob_buffer *body, uint8_t *to, size_t size)
{
    download whole = {.heads = (const ob_packed_part *)body->bytes, .to = to, .size = size};
    size_t count = ob_download_part_count(size), used = count * sizeof *whole.heads;
    for (size_t part = 0; part < count; used += whole.heads[part++].size) {
        if (whole.heads[part].size > body->size - used)
            return OB_INVALID;
        whole.parts[part] = body->bytes + used;
    }
    ob_thread_pool_for_each(count, unpack_part, &whole);
    return whole.status;
}

static ob_status unpack_rows(const ob_buffer *body, const ob_ticket_terms *terms)
{
    ob_buffer rows = {0};
    ob_status status = ob_buffer_extend(&rows, terms->size) ? unpack(body, rows.bytes, terms->size) : OB_NO_MEMORY;
    for (size_t done = 0, row = 0; status == OB_OK && done < terms->size; done += terms->row_size, row++)
        memcpy(ob_ticket_row(terms, row), rows.bytes + done, ob_min(terms->row_size, terms->size - done));
    ob_buffer_free(&rows);
    return status;
}

ob_status ob_packed_download_receive(ob_session *session, const ob_notice *notice, const ob_ticket_terms *terms)
{
    ob_buffer *body = &session->downlink->body;
    size_t parts = ob_download_part_count(terms->size);
    if (notice->size > terms->size || parts > OB_MAX_DOWNLOAD_PARTS || notice->size <= parts * sizeof(ob_packed_part))
        return OB_INVALID;
    body->size = 0;
    if (ob_buffer_extend(body, notice->size) == NULL)
        return OB_NO_MEMORY;
    ob_status status = ob_link_read(session->connection.link, body->bytes, body->size);
    if (status != OB_OK)
        return status;
    return terms->row_size != 0 ? unpack_rows(body, terms) : unpack(body, terms->to, terms->size);
}

/* On a helper, because the thread that reads must never wait to send. */
static void report(ob_task *task)
{
    ob_downlink *downlink = (ob_downlink *)task;
    pthread_mutex_lock(&downlink->lock);
    ob_link_meter meter = downlink->meter;
    downlink->report_is_due = false;
    pthread_mutex_unlock(&downlink->lock);
    if (!ob_session_has_ended(downlink->session))
        ob_session_send(downlink->session, OB_MESSAGE_PARCEL, OB_PARCEL_METER, &meter, sizeof meter);
}

ob_downlink *ob_downlink_create(ob_session *session)
{
    ob_downlink *downlink = malloc(sizeof *downlink);
    if (downlink != NULL)
        *downlink = (ob_downlink){.reporting.run = report, .session = session, .lock = PTHREAD_MUTEX_INITIALIZER};
    return downlink;
}

ob_status ob_packed_download_clock(ob_session *session, const ob_notice *notice)
{
    ob_downlink *downlink = session->downlink;
    if (notice->code == OB_PARCEL_CLOCK_START) {
        downlink->clock_started = ob_now();
    } else {
        pthread_mutex_lock(&downlink->lock);
        ob_link_meter_add(&downlink->meter, notice->detail, ob_now() - downlink->clock_started);
        downlink->report_is_due = downlink->report_is_due || ob_thread_pool_submit(&downlink->reporting);
        pthread_mutex_unlock(&downlink->lock);
    }
    return notice->size == 0 ? OB_OK : OB_INVALID;
}
