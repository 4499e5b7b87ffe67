#include "link/rdma/rdma.h"

#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "link/tcp/tcp_transport.h"

/* Writes complete without the peer's process, so only a dead path takes this long. */
#define FLUSH_TIME (2 * OB_SECOND)

static ob_status check_usable(const ob_link_settings *settings, ob_error *error)
{
    ob_status status = settings->unencrypted
                           ? ob_rdma_load(error)
                           : ob_error_set(error, OB_INVALID,
                                          "rdma:// does not encrypt your data; if you trust the fabric, give both ends "
                                          "--unencrypted, or else use tcp://");
    errno = ENODEV;
    return status;
}

static ob_status dial(const ob_address *address, const char *from, const ob_link_settings *settings, int64_t deadline,
                      int *socket, ob_error *error)
{
    ob_status status = check_usable(settings, error);
    return status != OB_OK ? status : ob_tcp_transport.dial(address, from, settings, deadline, socket, error);
}

static ob_status start_listening(ob_address *address, const ob_link_settings *settings, int *socket, ob_error *error)
{
    ob_status status = check_usable(settings, error);
    return status != OB_OK ? status : ob_tcp_transport.listen(address, settings, socket, error);
}

static ob_status establish(const ob_establishment *from, ob_connection **made, ob_error *error)
{
    ob_status status = check_usable(from->settings, error);
    ob_rdma_connection *c = status == OB_OK ? ob_rdma_create(from->socket) : NULL;
    if (c == NULL) {
        close(from->socket);
        return status != OB_OK ? status : ob_error_set(error, OB_NO_MEMORY, "out of memory");
    }
    status = ob_rdma_connect(c, from, error);
    if (status == OB_OK)
        *made = &c->base;
    else
        ob_rdma_destroy(c);
    return status;
}

/* The peer hears first through the socket, even if another process holds a copy of it. */
static void close_connection(ob_connection *connection, bool orderly)
{
    ob_rdma_connection *c = (ob_rdma_connection *)connection;
    if (orderly && ob_rdma_flush(c, ob_now() + FLUSH_TIME))
        shutdown(c->socket, SHUT_WR);
    else /* This sends a reset. */
        (void)connect(c->socket, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof(struct sockaddr));
    ob_rdma_destroy(c);
}

const ob_transport ob_rdma_transport = {
    .in_place_from = OB_RDMA_IN_PLACE_FROM,
    .dial = dial,
    .listen = start_listening,
    .establish = establish,
    .send = ob_rdma_send,
    .receive = ob_rdma_receive,
    .watch = ob_rdma_watch,
    .close = close_connection,
    .abandon = ob_rdma_abandon,
};
