/* Records out of the socket, and messages out of records. */
#include <errno.h>
#include <string.h>
#include <sys/socket.h>

#include "link/fd.h"
#include "link/state.h"

#define TOO_LONG "a message was longer than expected"

static bool is_empty(const ob_tls_buffer *buffer)
{
    return buffer->start == buffer->end;
}

ob_status ob_link_fill(ob_link *link)
{
    ob_tls_buffer *sealed = &link->in.sealed;
    ssize_t got = recv(link->socket, sealed->bytes, sealed->capacity, MSG_DONTWAIT);
    if (got > 0) {
        sealed->start = 0;
        sealed->end = (size_t)got;
        return OB_OK;
    }
    if (ob_likely(got < 0 && (errno == EAGAIN || errno == EINTR)))
        return OB_AGAIN;
    return ob_link_end(link, ob_link_explain(got < 0 ? errno : 0));
}

static ob_status next_record(ob_link *link, void *to, size_t *size)
{
    for (;;) {
        ob_status status = is_empty(&link->in.sealed) ? ob_link_fill(link) : OB_OK;
        if (status != OB_OK)
            return status;
        status = ob_tls_unseal(link->tls, to, size);
        if (ob_unlikely(status == OB_INVALID))
            return ob_link_end(link, "data was damaged or forged on the way");
        if (status == OB_OK)
            return OB_OK;
    }
}

/* Goes on filling `to` from offset `*done`, without blocking. OB_OK once all `size` bytes are there. */
static ob_status take(ob_link *link, uint8_t *to, size_t size, size_t *done)
{
    ob_tls_buffer *plain = &link->in.plain;
    while (*done < size) {
        size_t piece = ob_min(size - *done, plain->end - plain->start);
        ob_status status = OB_OK;
        if (piece > 0) {
            memcpy(to + *done, plain->bytes + plain->start, piece);
            plain->start += piece;
        } else if (size - *done >= OB_TLS_RECORD) {
            status = next_record(link, to + *done, &piece);
        } else {
            size_t record_size;
            status = next_record(link, plain->bytes, &record_size);
            plain->start = 0;
            plain->end = status == OB_OK ? record_size : 0;
        }
        if (status != OB_OK)
            return status;
        *done += piece;
    }
    return OB_OK;
}

static void note_what_is_buffered(ob_link *link)
{
    bool buffered = link->in.unread == 0 && !(is_empty(&link->in.plain) && is_empty(&link->in.sealed));
    atomic_store_explicit(&link->in.next_is_buffered, buffered, memory_order_relaxed);
}

static ob_status begin_message(ob_link *link, size_t *size)
{
    const ob_frame_header *header = &link->in.header;
    if (ob_unlikely(header->kind != 0 || header->lane != 0 || header->number != link->in.number + 1))
        return ob_link_end(link, "the peer sent a message out of order");
    if (ob_unlikely(header->size > OB_LINK_MAX_MESSAGE))
        return ob_link_end(link, "the peer sent a message over the size limit");
    link->in.number++;
    link->in.header_size = 0;
    *size = link->in.unread = header->size;
    return OB_OK;
}

ob_status ob_link_poll(ob_link *link, size_t *size)
{
    if (ob_unlikely(atomic_load(&link->ended)))
        return OB_CLOSED;
    if (ob_unlikely(link->in.unread > 0))
        return ob_link_end(link, TOO_LONG);
    ob_status status = take(link, (uint8_t *)&link->in.header, sizeof link->in.header, &link->in.header_size);
    if (status == OB_OK)
        status = begin_message(link, size);
    note_what_is_buffered(link);
    return status;
}

ob_status ob_link_read(ob_link *link, void *to, size_t size)
{
    if (ob_unlikely(atomic_load(&link->ended)))
        return OB_CLOSED;
    if (ob_unlikely(size > link->in.unread))
        return ob_link_end(link, "a message was shorter than expected");
    size_t done = 0;
    ob_status status;
    while ((status = take(link, to, size, &done)) == OB_AGAIN) {
        if (ob_link_await(link, POLLIN, OB_NO_DEADLINE) != OB_OK)
            return OB_CLOSED;
    }
    link->in.unread -= done;
    note_what_is_buffered(link);
    return status;
}

ob_status ob_link_receive(ob_link *link, void *to, size_t capacity, size_t *size)
{
    ob_status status;
    while ((status = ob_link_poll(link, size)) == OB_AGAIN)
        ob_link_wait(link, -1);
    if (status != OB_OK)
        return status;
    return *size <= capacity ? ob_link_read(link, to, *size) : ob_link_end(link, TOO_LONG);
}
