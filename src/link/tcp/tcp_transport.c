/* tcp://: the socket of the greeting is itself the connection. */
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "link/tcp/route.h"
#include "link/tcp/tcp.h"
#include "link/tcp/tcp_transport.h"
#include "link/tcp/tuning.h"

typedef struct tcp_connection {
    ob_connection base;
    int socket;
    bool was_empty; /* at the last receive */
    _Atomic pthread_t last_sender;
    ob_tcp_tuning tuning;
    ob_tcp_source preferred;
} tcp_connection;

static int socket_of(const ob_connection *connection)
{
    return ((const tcp_connection *)connection)->socket;
}

static ob_status establish(const ob_establishment *from, ob_connection **made, ob_error *error)
{
    tcp_connection *connection = malloc(sizeof *connection);
    if (connection == NULL) {
        close(from->socket);
        return ob_error_set(error, OB_NO_MEMORY, "this process is out of memory; raise its limit");
    }
    *connection = (tcp_connection){.base.transport = &ob_tcp_transport, .socket = from->socket};
    connection->tuning = ob_tcp_tune(from->socket, from->is_bulk, &connection->base);
    if (from->is_client && !from->is_bulk)
        connection->preferred = ob_tcp_preferred_source(from->socket);
    *made = &connection->base;
    return OB_OK;
}

static ob_flow judge(ssize_t result, size_t *moved)
{
    if (result > 0) {
        *moved = (size_t)result;
        return OB_FLOW_MOVED;
    }
    if (result < 0 && (errno == EAGAIN || errno == EINTR))
        return OB_FLOW_BLOCKED;
    return result == 0 || errno == EPIPE ? OB_FLOW_CLOSED : OB_FLOW_BROKEN;
}

static ob_flow send_parts(ob_connection *connection, const struct iovec *parts, size_t count, size_t *moved)
{
    tcp_connection *tcp = (tcp_connection *)connection;
    int flags = MSG_DONTWAIT | MSG_NOSIGNAL;
    atomic_store_explicit(&tcp->last_sender, pthread_self(), memory_order_relaxed);
    ssize_t sent = count == 1 ? send(tcp->socket, parts->iov_base, parts->iov_len, flags)
                              : sendmsg(tcp->socket,
                                        &(struct msghdr){.msg_iov = (struct iovec *)parts, .msg_iovlen = count}, flags);
    if (tcp->tuning.is_watched && sent > 0)
        ob_tcp_note_sent(&tcp->tuning, tcp->socket, (size_t)sent, connection);
    return judge(sent, moved);
}

/* `recv` takes the socket's lock even when there is nothing to read, and whoever finds that taken goes to sleep. So a
 * receiver that spins asks `poll`, which takes none, or it would cost each send of another thread a wake-up. One that
 * does the sending itself saves that system call. */
static ob_flow receive(ob_connection *connection, void *to, size_t capacity, size_t *moved)
{
    tcp_connection *tcp = (tcp_connection *)connection;
    bool is_alone = pthread_equal(atomic_load_explicit(&tcp->last_sender, memory_order_relaxed), pthread_self());
    if (tcp->was_empty && !is_alone && poll(&(struct pollfd){.fd = tcp->socket, .events = POLLIN}, 1, 0) == 0)
        return OB_FLOW_BLOCKED;
    ssize_t got = recv(tcp->socket, to, capacity, MSG_DONTWAIT);
    tcp->was_empty = got < (ssize_t)capacity;
    return judge(got, moved);
}

static bool watch(ob_connection *connection, short direction, struct pollfd *wait)
{
    *wait = (struct pollfd){.fd = socket_of(connection), .events = direction};
    return true;
}

static ob_route check_route(ob_connection *connection)
{
    return ob_tcp_check_route(socket_of(connection), &((tcp_connection *)connection)->preferred);
}

static void abandon(ob_connection *connection)
{
    close(socket_of(connection));
}

static void close_connection(ob_connection *connection, bool orderly)
{
    if (!orderly)
        setsockopt(socket_of(connection), SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1}, sizeof(struct linger));
    abandon(connection);
    free(connection);
}

const ob_transport ob_tcp_transport = {
    .needs_tls = true,
    .has_lanes = true,
    .establishes_mutely = true,
    .is_always_armed = true,
    .dial = ob_tcp_dial,
    .listen = ob_tcp_listen,
    .establish = establish,
    .send = send_parts,
    .receive = receive,
    .watch = watch,
    .check_route = check_route,
    .close = close_connection,
    .abandon = abandon,
};
