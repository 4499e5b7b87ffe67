/* Connects the two queue pairs through RDMA CM. The server listens on a fresh port of the socket's own address, and
 * names it over the socket. Anyone on the fabric can call that port, so both ends prove the secret there too. */
#include <errno.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/fd.h"
#include "link/rdma/rdma.h"

enum { TO_SERVER, TO_CLIENT, DIRECTIONS, MOST_RETRIES = 7, RESOLVE_MS = 4000, BACKLOG = 8 };

typedef struct invitation {
    uint16_t port; /* in network order; 0: the server cannot, for this reason */
    char reason[254];
} invitation;

/* RDMA CM's private data, of which a request holds 56 bytes. */
typedef struct offer {
    uint64_t ring_address;
    uint32_t ring_key;
    uint16_t direction, from_client;
    ob_secret proof; /* of the fields above */
} offer;

typedef union socket_address {
    struct sockaddr any;
    struct sockaddr_in ipv4;
    struct sockaddr_in6 ipv6;
} socket_address;

typedef struct event {
    enum rdma_cm_event_type type;
    struct rdma_cm_id *id;
    offer offer;
} event;

typedef struct attempt {
    ob_rdma_connection *connection;
    const ob_establishment *from;
    socket_address local, peer;
    ob_error error;
} attempt;

static bool fail(attempt *a, const char *step)
{
    int cause = errno;
    const char *cure = cause == ENOMEM ? "raise the limit on locked memory (ulimit -l)" : "check `rdma link`";
    ob_error_set(&a->error, OB_SYSTEM, "RDMA: cannot %s (%s); %s, or use tcp://", step, strerror(cause), cure);
    return false;
}

static bool fail_without_device(attempt *a)
{
    ob_error_set(&a->error, OB_SYSTEM,
                 "the connection does not go through an InfiniBand or RoCE device; use the address of the server's "
                 "RDMA interface, or tcp://");
    return false;
}

static bool fail_waiting(attempt *a, ob_status status)
{
    ob_error_set(&a->error, status, "the peer %s while RDMA was being set up; check its log, and the fabric",
                 status == OB_TIMED_OUT ? "did not answer" : "hung up");
    return false;
}

/* A listener on both families gives IPv4 addresses in IPv6 form, in which no device knows them. */
static void make_plain(socket_address *address)
{
    if (address->any.sa_family == AF_INET6 && IN6_IS_ADDR_V4MAPPED(&address->ipv6.sin6_addr)) {
        struct in_addr ipv4 = {address->ipv6.sin6_addr.s6_addr32[3]};
        address->ipv4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = ipv4};
    }
    address->ipv4.sin_port = 0; /* It lies at the same offset in both families. */
}

static ob_rdma_queue *queue_for(const attempt *a, unsigned direction)
{
    return (direction == TO_SERVER) == a->from->is_client ? &a->connection->out.queue : &a->connection->in.queue;
}

static bool prove(const attempt *a, const offer *made, ob_secret *proof)
{
    return ob_secret_derive(a->from->secret, made, offsetof(offer, proof), proof);
}

static bool take_offer(attempt *a, const offer *theirs, unsigned direction)
{
    ob_secret proof;
    if (!prove(a, theirs, &proof) || !ob_secret_equal(&proof, &theirs->proof) || theirs->direction != direction ||
        theirs->from_client == a->from->is_client)
        return false;
    a->connection->out.ring_address = theirs->ring_address;
    a->connection->out.ring_key = theirs->ring_key;
    return true;
}

/* Requests the connection, or accepts it. */
static bool make_offer(attempt *a, unsigned direction)
{
    ob_rdma_connection *c = a->connection;
    ob_rdma_queue *queue = queue_for(a, direction);
    if (!ob_rdma_equip(c, queue))
        return fail(a, "set up its queues and memory");
    offer ours = {(uintptr_t)c->in.ring->addr, c->in.ring->rkey, direction, a->from->is_client, {{0}}};
    struct rdma_conn_param terms = {&ours, sizeof ours, .retry_count = MOST_RETRIES, .rnr_retry_count = MOST_RETRIES};
    return (prove(a, &ours, &ours.proof) &&
            (a->from->is_client ? ob_rdma.rdma_connect : ob_rdma.rdma_accept)(queue->id, &terms) == 0) ||
           fail(a, "connect");
}

static bool next_event(attempt *a, event *next)
{
    ob_rdma_connection *c = a->connection;
    struct pollfd waits[] = {{.fd = c->events->fd, .events = POLLIN}, {.fd = c->socket, .events = POLLRDHUP}};
    if (ob_now() >= a->from->deadline || ob_fd_poll(waits, OB_COUNT(waits), a->from->deadline) <= 0)
        return fail_waiting(a, OB_TIMED_OUT);
    if (waits[0].revents == 0)
        return fail_waiting(a, OB_CLOSED);
    struct rdma_cm_event *got;
    if (ob_rdma.rdma_get_cm_event(c->events, &got) != 0)
        return fail(a, "connect");
    *next = (event){.type = got->event, .id = got->id};
    if (got->param.conn.private_data != NULL && got->param.conn.private_data_len >= sizeof next->offer)
        memcpy(&next->offer, got->param.conn.private_data, sizeof next->offer);
    ob_rdma.rdma_ack_cm_event(got);
    return true;
}

static bool fail_on(attempt *a, const event *got)
{
    ob_error_set(&a->error, got->type == RDMA_CM_EVENT_REJECTED ? OB_CLOSED : OB_UNREACHABLE,
                 "cannot reach the server over RDMA (%s); check that both ends are on one fabric, or use tcp://",
                 ob_rdma.rdma_event_str(got->type));
    return false;
}

static bool await(attempt *a, enum rdma_cm_event_type wanted, event *got)
{
    return next_event(a, got) && (got->type == wanted || fail_on(a, got));
}

/* Binds to the socket's own address, which picks the device. iWARP has no writes with immediate data. */
static bool open_id(attempt *a, struct rdma_cm_id **id)
{
    ob_rdma_connection *c = a->connection;
    if ((c->events == NULL && (c->events = ob_rdma.rdma_create_event_channel()) == NULL) ||
        ob_rdma.rdma_create_id(c->events, id, NULL, RDMA_PS_TCP) != 0)
        return fail(a, "open the connection manager");
    return (ob_rdma.rdma_bind_addr(*id, &a->local.any) == 0 && (*id)->verbs != NULL &&
            (*id)->verbs->device->transport_type == IBV_TRANSPORT_IB) ||
           fail_without_device(a);
}

static bool call(attempt *a, unsigned direction)
{
    struct rdma_cm_id **id = &queue_for(a, direction)->id;
    event got = {0};
    bool connected = open_id(a, id) &&
                     (ob_rdma.rdma_resolve_addr(*id, NULL, &a->peer.any, RESOLVE_MS) == 0 || fail_without_device(a)) &&
                     await(a, RDMA_CM_EVENT_ADDR_RESOLVED, &got) &&
                     (ob_rdma.rdma_resolve_route(*id, RESOLVE_MS) == 0 || fail(a, "find a route")) &&
                     await(a, RDMA_CM_EVENT_ROUTE_RESOLVED, &got) && make_offer(a, direction) &&
                     await(a, RDMA_CM_EVENT_ESTABLISHED, &got);
    if (!connected || take_offer(a, &got.offer, direction))
        return connected;
    ob_error_set(&a->error, OB_DENIED,
                 "what answered over RDMA does not hold the key; check who else is on the fabric");
    return false;
}

static bool connect_client(attempt *a)
{
    invitation invited;
    ob_status status = ob_fd_receive(a->connection->socket, &invited, sizeof invited, a->from->deadline);
    if (status != OB_OK)
        return fail_waiting(a, status);
    if (invited.port == 0) {
        ob_error_set(&a->error, OB_SYSTEM, "on the server: %.*s", (int)sizeof invited.reason, invited.reason);
        return false;
    }
    a->peer.ipv4.sin_port = invited.port;
    return call(a, TO_SERVER) && call(a, TO_CLIENT);
}

/* A caller without the proof gets no queue, and does not end the wait for the real one. */
static bool answer_calls(attempt *a)
{
    for (unsigned accepted = 0, established = 0; established < DIRECTIONS;) {
        event got;
        if (!next_event(a, &got))
            return false;
        if (got.type == RDMA_CM_EVENT_ESTABLISHED) {
            established++;
        } else if (got.type != RDMA_CM_EVENT_CONNECT_REQUEST) {
            return fail_on(a, &got);
        } else if (accepted < DIRECTIONS && take_offer(a, &got.offer, accepted)) {
            queue_for(a, accepted)->id = got.id;
            if (!make_offer(a, accepted++))
                return false;
        } else {
            ob_rdma.rdma_reject(got.id, NULL, 0);
            ob_rdma.rdma_destroy_id(got.id);
        }
    }
    return true;
}

static bool connect_server(attempt *a)
{
    struct rdma_cm_id *listener = NULL;
    invitation inviting = {0};
    bool good = open_id(a, &listener) && (ob_rdma.rdma_listen(listener, BACKLOG) == 0 || fail(a, "listen"));
    if (good)
        inviting.port = ob_rdma.rdma_get_src_port(listener);
    else
        snprintf(inviting.reason, sizeof inviting.reason, "%.*s", (int)sizeof inviting.reason - 1, a->error.message);
    ob_status status = ob_fd_send(a->connection->socket, &inviting, sizeof inviting, a->from->deadline);
    good = good && (status == OB_OK ? answer_calls(a) : fail_waiting(a, status));
    if (listener != NULL)
        ob_rdma.rdma_destroy_id(listener);
    return good;
}

/* The client is connected a moment before the server is. Were it to send and close in that moment, the server would
 * take the hang-up for a failure. */
static bool agree(attempt *a)
{
    char ready = 1;
    int socket = a->connection->socket;
    ob_status status = a->from->is_client ? ob_fd_receive(socket, &ready, 1, a->from->deadline)
                                          : ob_fd_send(socket, &ready, 1, a->from->deadline);
    return status == OB_OK || fail_waiting(a, status);
}

ob_status ob_rdma_connect(ob_rdma_connection *connection, const ob_establishment *from, ob_error *error)
{
    attempt a = {.connection = connection, .from = from};
    bool good = (getsockname(from->socket, &a.local.any, &(socklen_t){sizeof a.local}) == 0 &&
                 getpeername(from->socket, &a.peer.any, &(socklen_t){sizeof a.peer}) == 0) ||
                fail_waiting(&a, OB_CLOSED);
    make_plain(&a.local);
    make_plain(&a.peer);
    if (good && (from->is_client ? connect_client(&a) : connect_server(&a)) && agree(&a))
        return OB_OK;
    return ob_error_set(error, a.error.status, "%s", a.error.message);
}
