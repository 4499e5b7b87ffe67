/* tcp://: the socket of the greeting is itself the connection. */
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "link/tcp/tcp.h"
#include "link/tcp/tcp_transport.h"

#ifndef TCP_RTO_MAX_MS
#define TCP_RTO_MAX_MS 44 /* Linux 6.15 */
#endif

typedef struct tcp_connection {
    ob_connection base;
    int socket;
    bool was_empty; /* at the last receive */
    _Atomic pthread_t last_sender;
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
    *connection = (tcp_connection){.base = {&ob_tcp_transport}, .socket = from->socket};
    ob_tcp_stop_pacing_if_local(from->socket);
    /* Otherwise retransmissions back off, and a path that returns from a short stall lies unused for seconds. */
    setsockopt(from->socket, IPPROTO_TCP, TCP_RTO_MAX_MS, &(int){1000}, sizeof(int));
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
    int socket = socket_of(connection), flags = MSG_DONTWAIT | MSG_NOSIGNAL;
    atomic_store_explicit(&((tcp_connection *)connection)->last_sender, pthread_self(), memory_order_relaxed);
    if (count == 1)
        return judge(send(socket, parts->iov_base, parts->iov_len, flags), moved);
    return judge(sendmsg(socket, &(struct msghdr){.msg_iov = (struct iovec *)parts, .msg_iovlen = count}, flags),
                 moved);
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
    .close = close_connection,
    .abandon = abandon,
};
