#include "link/wire.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/fd.h"

/* Batches start small and double, so that the peer is decrypting a frame's start while we encrypt the rest. */
enum { FIRST_BATCH = 2 * OB_TLS_RECORD, SEALED_OUT = OB_WIRE_BATCH + OB_TLS_SEALED_RECORD };

static ob_tls_buffer carve(uint8_t **space, size_t capacity)
{
    *space += capacity;
    return (ob_tls_buffer){.bytes = *space - capacity, .capacity = capacity};
}

static ob_status explain_exhausted(ob_error *error)
{
    return ob_error_set(error, OB_NO_MEMORY,
                        "cannot set up a connection; this process is out of memory, so raise its limit");
}

ob_status ob_wire_open(const ob_transport *transport, const ob_establishment *from, ob_wire **wire, ob_error *error)
{
    ob_wire *made = aligned_alloc(_Alignof(ob_wire), sizeof *made + OB_TLS_RECORD + OB_WIRE_BATCH + SEALED_OUT);
    if (made == NULL) {
        close(from->socket);
        return explain_exhausted(error);
    }
    *made = (ob_wire){.ends = ob_socket_describe(from->socket, from->is_client),
                      .is_local = ob_socket_is_local(from->socket),
                      .batch = FIRST_BATCH};
    uint8_t *space = (uint8_t *)(made + 1);
    made->plain_in = carve(&space, OB_TLS_RECORD);
    made->sealed_in = carve(&space, OB_WIRE_BATCH);
    made->sealed_out = carve(&space, SEALED_OUT);
    ob_status status = transport->establish(from, &made->connection, error);
    if (status != OB_OK) {
        free(made);
        return status;
    }
    if (transport->needs_tls && !from->settings->unencrypted) {
        made->tls = ob_tls_new(from->is_client, from->secret, &made->sealed_in, &made->sealed_out);
        if (made->tls == NULL) {
            ob_wire_close(made, false);
            return explain_exhausted(error);
        }
        if (from->settings->key_lifetime > 0)
            ob_tls_set_key_lifetime(made->tls, from->settings->key_lifetime);
        if (from->is_client && ob_tls_handshake(made->tls) == OB_AGAIN)
            ob_wire_flush(made);
    }
    *wire = made;
    return OB_OK;
}

void ob_wire_close(ob_wire *wire, bool orderly)
{
    if (wire == NULL)
        return;
    wire->connection->transport->close(wire->connection, orderly);
    ob_tls_free(wire->tls);
    free(wire);
}

ob_status ob_wire_note_trouble(ob_wire *wire, int trouble)
{
    int known = 0;
    if (!atomic_compare_exchange_strong(&wire->trouble, &known, trouble) && known == OB_WIRE_CLOSED)
        atomic_store(&wire->trouble, trouble);
    return OB_CLOSED;
}

static ob_status judge(ob_wire *wire, ob_flow flow)
{
    if (ob_likely(flow == OB_FLOW_MOVED || flow == OB_FLOW_BLOCKED))
        return flow == OB_FLOW_MOVED ? OB_OK : OB_AGAIN;
    return ob_wire_note_trouble(wire, flow == OB_FLOW_CLOSED ? OB_WIRE_CLOSED : errno != 0 ? errno : EIO);
}

static ob_status send_some(ob_wire *wire, const struct iovec *parts, size_t count, size_t *done)
{
    size_t moved = 0;
    ob_status status = judge(wire, wire->connection->transport->send(wire->connection, parts, count, &moved));
    *done += status == OB_OK ? moved : 0;
    return status;
}

static ob_status send_sealed(ob_wire *wire)
{
    ob_tls_buffer *sealed = &wire->sealed_out;
    while (sealed->start < sealed->end) {
        struct iovec rest = {sealed->bytes + sealed->start, sealed->end - sealed->start};
        ob_status status = send_some(wire, &rest, 1, &sealed->start);
        if (status != OB_OK)
            return status;
    }
    sealed->start = sealed->end = 0;
    return OB_OK;
}

ob_status ob_wire_flush(ob_wire *wire)
{
    ob_status status = send_sealed(wire);
    if (status == OB_OK)
        wire->batch = FIRST_BATCH;
    return status;
}

static ob_status seal_some(ob_wire *wire, struct iovec part, size_t *done)
{
    if (wire->sealed_out.end >= wire->batch) {
        ob_status status = send_sealed(wire);
        if (status != OB_OK)
            return status;
        /* Nothing can overtake what is sealed, so that is kept as short as the transport's own queue. */
        size_t most = wire->connection->most_unsent;
        wire->batch = ob_min(2 * wire->batch, most != 0 ? ob_min(most / 2, OB_WIRE_BATCH) : OB_WIRE_BATCH);
    }
    size_t size = ob_min(part.iov_len, OB_TLS_RECORD);
    if (ob_unlikely(!ob_tls_seal(wire->tls, part.iov_base, size)))
        return ob_wire_note_trouble(wire, ENOMEM);
    *done += size;
    return OB_OK;
}

ob_status ob_wire_write(ob_wire *wire, const struct iovec parts[2], size_t *done)
{
    ob_status status = OB_OK;
    while (status == OB_OK && *done < parts[0].iov_len + parts[1].iov_len) {
        bool in_first = *done < parts[0].iov_len;
        size_t offset = in_first ? *done : *done - parts[0].iov_len;
        const struct iovec *part = in_first ? &parts[0] : &parts[1];
        struct iovec rest[] = {{(uint8_t *)part->iov_base + offset, part->iov_len - offset}, parts[1]};
        status = wire->tls != NULL ? seal_some(wire, rest[0], done)
                                   : send_some(wire, rest, in_first && parts[1].iov_len > 0 ? 2 : 1, done);
    }
    return status;
}

static ob_status receive_some(ob_wire *wire, void *to, size_t capacity, size_t *size)
{
    if (wire->reads_left == 0)
        return OB_AGAIN;
    wire->reads_left--;
    return judge(wire, wire->connection->transport->receive(wire->connection, to, capacity, size));
}

static ob_status fill_if_empty(ob_wire *wire)
{
    ob_tls_buffer *sealed = &wire->sealed_in;
    if (sealed->start < sealed->end)
        return OB_OK;
    size_t size = 0;
    ob_status status = receive_some(wire, sealed->bytes, sealed->capacity, &size);
    if (status == OB_OK) {
        sealed->start = 0;
        sealed->end = size;
    }
    return status;
}

/* `capacity` is at least a record's size. */
static ob_status next_bytes(ob_wire *wire, void *to, size_t capacity, size_t *size)
{
    if (wire->tls == NULL)
        return receive_some(wire, to, capacity, size);
    for (;;) {
        ob_status status = fill_if_empty(wire);
        if (status != OB_OK)
            return status;
        status = ob_tls_unseal(wire->tls, to, size);
        if (status == OB_OK)
            return OB_OK;
        if (ob_unlikely(status != OB_AGAIN))
            return ob_wire_note_trouble(wire, status == OB_NO_MEMORY ? ENOMEM : OB_WIRE_DAMAGED);
    }
}

ob_status ob_wire_read(ob_wire *wire, void *to, size_t size, size_t *done)
{
    ob_tls_buffer *plain = &wire->plain_in;
    while (*done < size) {
        size_t piece = ob_min(size - *done, plain->end - plain->start);
        ob_status status = OB_OK;
        if (piece > 0) {
            memcpy((uint8_t *)to + *done, plain->bytes + plain->start, piece);
            plain->start += piece;
        } else if (size - *done >= OB_TLS_RECORD) {
            status = next_bytes(wire, (uint8_t *)to + *done, size - *done, &piece);
        } else {
            size_t buffered = 0;
            status = next_bytes(wire, plain->bytes, plain->capacity, &buffered);
            plain->start = 0;
            plain->end = status == OB_OK ? buffered : 0;
        }
        if (status != OB_OK)
            return status;
        *done += piece;
    }
    return OB_OK;
}

bool ob_wire_watch(ob_wire *wire, short direction, struct pollfd *wait)
{
    return wire->connection->transport->watch(wire->connection, direction, wait) &&
           (direction != POLLIN || !ob_wire_has_buffered_input(wire));
}

static bool await(ob_wire *wire, short direction, int64_t deadline)
{
    struct pollfd wait;
    return !ob_wire_watch(wire, direction, &wait) || ob_fd_poll(&wait, 1, deadline) > 0;
}

ob_status ob_wire_handshake(ob_wire *wire, int64_t deadline)
{
    while (wire->tls != NULL) {
        ob_status progress = ob_tls_handshake(wire->tls), status;
        while ((status = ob_wire_flush(wire)) == OB_AGAIN) {
            if (!await(wire, POLLOUT, deadline))
                return OB_TIMED_OUT;
        }
        if (progress != OB_AGAIN || status != OB_OK)
            return progress != OB_OK && progress != OB_AGAIN ? progress : status;
        if (!await(wire, POLLIN, deadline))
            return OB_TIMED_OUT;
        wire->reads_left = 1;
        if (fill_if_empty(wire) == OB_CLOSED)
            return OB_CLOSED;
    }
    return OB_OK;
}

const char *ob_wire_explain(int trouble)
{
    switch (trouble) {
    case OB_WIRE_CLOSED:
        return "connection closed by peer";
    case OB_WIRE_DAMAGED:
        return "data was damaged or forged on the way";
    case ECONNRESET:
        return "connection reset by peer";
    case ETIMEDOUT:
        return "the peer stopped answering";
    case EHOSTUNREACH:
    case ENETUNREACH:
    case ENETDOWN:
        return "no route to the peer";
    case EADDRNOTAVAIL:
        return "this machine's address changed";
    case ENOMEM:
        return "out of memory";
    case EFAULT:
        return "a message's memory is not mapped";
    case EBADF:
    case ENOTSOCK:
        return "the program closed the connection's descriptor";
    default:
        return "network error";
    }
}
