/* Messages into records, and records into the socket. */
#include <errno.h>
#include <string.h>
#include <sys/socket.h>

#include "link/fd.h"
#include "link/state.h"

/* Batches start small and double, so that the peer is decrypting a message's start while we encrypt the rest. */
enum { FIRST_BATCH = 2 * OB_TLS_RECORD };

typedef struct message_writer {
    ob_link *link;
    size_t gathered; /* bytes in `out.gathered` */
    size_t batch;
} message_writer;

ob_status ob_link_flush(ob_link *link)
{
    ob_tls_buffer *sealed = &link->out.sealed;
    while (sealed->start < sealed->end) {
        ssize_t sent =
            send(link->socket, sealed->bytes + sealed->start, sealed->end - sealed->start, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (ob_likely(sent >= 0))
            sealed->start += (size_t)sent;
        else if (errno != EAGAIN && errno != EINTR)
            return ob_link_fail(link, ob_link_explain(errno));
        else if (ob_link_await(link, POLLOUT, OB_NO_DEADLINE) != OB_OK)
            return OB_CLOSED;
    }
    sealed->start = sealed->end = 0;
    return OB_OK;
}

static ob_status write_record(message_writer *writer, const void *plain, size_t size)
{
    ob_link *link = writer->link;
    if (link->out.sealed.end >= writer->batch) {
        writer->batch = ob_min(2 * writer->batch, OB_LINK_BATCH);
        if (ob_link_flush(link) != OB_OK)
            return OB_CLOSED;
    }
    return ob_tls_seal(link->tls, plain, size) ? OB_OK : ob_link_end(link, "encryption failed");
}

/* Whole records are sealed from where they lie; the pieces between them are gathered. */
static ob_status write_part(message_writer *writer, const uint8_t *bytes, size_t size)
{
    uint8_t *gathered = writer->link->out.gathered;
    while (size > 0) {
        size_t piece = ob_min(size, OB_TLS_RECORD - writer->gathered);
        const uint8_t *record = bytes;
        if (piece < OB_TLS_RECORD) {
            memcpy(gathered + writer->gathered, bytes, piece);
            record = gathered;
        }
        writer->gathered = (writer->gathered + piece) % OB_TLS_RECORD;
        if (writer->gathered == 0 && write_record(writer, record, OB_TLS_RECORD) != OB_OK)
            return OB_CLOSED;
        bytes += piece;
        size -= piece;
    }
    return OB_OK;
}

static ob_status write_message(ob_link *link, const struct iovec *parts, size_t count, size_t size)
{
    ob_frame_header header = {.size = (uint32_t)size, .number = ++link->out.number};
    memcpy(link->out.gathered, &header, sizeof header);
    message_writer writer = {.link = link, .gathered = sizeof header, .batch = FIRST_BATCH};
    for (size_t i = 0; i < count; i++) {
        if (write_part(&writer, parts[i].iov_base, parts[i].iov_len) != OB_OK)
            return OB_CLOSED;
    }
    if (writer.gathered > 0 && write_record(&writer, link->out.gathered, writer.gathered) != OB_OK)
        return OB_CLOSED;
    return ob_link_flush(link);
}

ob_status ob_link_send(ob_link *link, const struct iovec *parts, size_t count)
{
    size_t size = 0;
    for (size_t i = 0; i < count; i++) {
        if (ob_unlikely(parts[i].iov_len > OB_LINK_MAX_MESSAGE - size))
            return OB_INVALID;
        size += parts[i].iov_len;
    }
    /* Before the lock as well: in the child of a fork it may be held by a thread that no longer exists. */
    if (ob_unlikely(atomic_load(&link->failure) != NULL))
        return OB_CLOSED;
    pthread_mutex_lock(&link->out.lock);
    ob_status status = atomic_load(&link->failure) == NULL ? write_message(link, parts, count, size) : OB_CLOSED;
    pthread_mutex_unlock(&link->out.lock);
    return status;
}
