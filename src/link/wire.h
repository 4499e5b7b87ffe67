/* One connection as a stream of plain bytes: the transport, with TLS over it where that is needed. Nothing but the
 * handshake blocks. One thread at a time writes, while another reads. */
#pragma once

#include <stdatomic.h>

#include "link/core/ends.h"
#include "link/core/transport.h"
#include "link/tls.h"

/* Large enough to make system calls cheap, small enough to stay in a core's own cache. */
enum { OB_WIRE_BATCH = 256 << 10 };

/* Beside errno's values. */
enum { OB_WIRE_CLOSED = -1, OB_WIRE_DAMAGED = -2 };

typedef struct ob_wire {
    ob_connection *connection;
    ob_tls *tls; /* null if unencrypted */
    ob_socket_ends ends;
    bool is_local;
    atomic_int trouble; /* 0 while it works */

    OB_CACHE_ALIGNED size_t batch;
    ob_tls_buffer sealed_out;

    OB_CACHE_ALIGNED unsigned reads_left; /* before `ob_wire_read` says OB_AGAIN; the reader sets it */
    ob_tls_buffer sealed_in, plain_in;
} ob_wire;

/* Takes over the socket, even on failure. A client's first TLS flight leaves at once, and nothing is read before the
 * handshake. */
ob_status ob_wire_open(const ob_transport *transport, const ob_establishment *from, ob_wire **wire, ob_error *error);

/* Proves that both ends hold the secret. OB_OK, OB_DENIED, OB_NO_MEMORY, OB_TIMED_OUT or OB_CLOSED. */
ob_status ob_wire_handshake(ob_wire *wire, int64_t deadline);

void ob_wire_close(ob_wire *wire, bool orderly);

/* These go on from offset `*done`, and give OB_OK at the end, OB_AGAIN or OB_CLOSED. What is written may stay in a
 * buffer until a flush. */
ob_status ob_wire_write(ob_wire *wire, const struct iovec parts[2], size_t *done);
ob_status ob_wire_read(ob_wire *wire, void *to, size_t size, size_t *done);
ob_status ob_wire_flush(ob_wire *wire);

static inline bool ob_wire_has_buffered_input(const ob_wire *wire)
{
    return wire->plain_in.start < wire->plain_in.end || wire->sealed_in.start < wire->sealed_in.end;
}

/* As the transport's `watch`. */
bool ob_wire_watch(ob_wire *wire, short direction, struct pollfd *wait);

/* Keeps the first cause, except that an error replaces OB_WIRE_CLOSED: once one thread has been told of a reset, the
 * other sees only the end of the stream. Returns OB_CLOSED. */
ob_status ob_wire_note_trouble(ob_wire *wire, int trouble);

/* A static phrase. */
const char *ob_wire_explain(int trouble);
