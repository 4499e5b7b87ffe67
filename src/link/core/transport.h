/* What carries a link's bytes, chosen by the scheme of an address.
 *
 * Every connection starts as a stream socket. The greeting proves the key on it, a supervisor may pass it to a worker,
 * and only then does `establish` turn it into the transport's own connection, in the process that will use it. A
 * connection is a reliable stream of bytes. Messages, heartbeats, back-pressure, resuming and TLS are the link's job.
 */
#pragma once

#include <poll.h>
#include <sys/uio.h>

#include "link/core/address.h"
#include "link/core/crypto.h"
#include "link/core/settings.h"

/* The first member of each transport's own struct. */
typedef struct ob_connection {
    const struct ob_transport *transport;
    bool is_distant; /* a round trip is long enough for slow start and losses to matter; fixed by `establish` */

    /* Of a distant one. `send` changes them. */
    bool fills_path;    /* for bulk: further connections beside it would move no more */
    size_t most_unsent; /* otherwise: about what `send` takes beyond what is on its way. 0: no limit */
} ob_connection;

/* How `send` or `receive` went. */
typedef enum ob_flow {
    OB_FLOW_MOVED,   /* at least one byte */
    OB_FLOW_BLOCKED, /* none for now */
    OB_FLOW_CLOSED,  /* the peer's process closed it or died, and all that it sent has been received */
    OB_FLOW_BROKEN,  /* anything else, with errno set; the link dials again */
} ob_flow;

typedef enum ob_route {
    OB_ROUTE_SAME,
    OB_ROUTE_CHANGED, /* new connections would come from another address, but this one may still work */
    OB_ROUTE_LOST,    /* and this one does not */
} ob_route;

typedef struct ob_establishment {
    int socket; /* non-blocking, and the transport's from here on, even on failure */
    bool is_client;
    const ob_secret *secret; /* known to both ends alone, and new for each connection */
    const ob_link_settings *settings;
    int64_t deadline;
    bool is_bulk; /* it is for large messages only */
} ob_establishment;

/* Parts of at least this size that an unencrypted transport is given to send stay in place and unchanged until the peer
 * has received them or the link has failed, even after `send` has counted them as moved. */
enum { OB_STABLE_PART = 4096 };

typedef struct ob_transport {
    bool needs_tls;          /* otherwise the link's bytes travel as they are */
    bool has_lanes;          /* large messages gain from further connections */
    bool establishes_mutely; /* `establish` exchanges no bytes, so it need not wait for the verdict */
    bool is_always_armed;    /* what `watch` gives stays true without further calls, as for a socket */

    /* If not 0, a message of at least this size that is sent with no deadline is not copied: `send` sees the caller's
     * own memory, and the caller waits until the peer has it all. */
    size_t in_place_from;

    /* These give non-blocking, close-on-exec stream sockets. `from` is one entry of `settings->bind`, or empty. A
     * failed `dial` leaves ECONNREFUSED in errno if nobody listens there. `listen` replaces port 0. */
    ob_status (*dial)(const ob_address *address, const char *from, const ob_link_settings *settings, int64_t deadline,
                      int *socket, ob_error *error);
    ob_status (*listen)(ob_address *address, const ob_link_settings *settings, int *socket, ob_error *error);

    /* May be null. Removes what `listen` left behind, once its socket is closed. */
    void (*clean_up)(const ob_address *address);

    /* Runs at both ends at once, and may block until the deadline. */
    ob_status (*establish)(const ob_establishment *from, ob_connection **made, ob_error *error);

    /* Neither blocks or raises SIGPIPE. One thread at a time sends while another receives. After OB_FLOW_BLOCKED, or a
     * short count, the next `send` starts with the bytes that were left. `to` is not touched after `receive` returns.
     */
    ob_flow (*send)(ob_connection *connection, const struct iovec *parts, size_t count, size_t *moved);
    ob_flow (*receive)(ob_connection *connection, void *to, size_t capacity, size_t *moved);

    /* Prepares to sleep until `receive` (POLLIN) or `send` (POLLOUT) may no longer be blocked: fills `wait` with what
     * to poll, always the same for one direction. False if there is no need to sleep. It is called under the same
     * exclusion as that direction's operation, but several threads may then sleep on POLLIN. So a doorbell is cleared
     * only here, never in `receive`, and is left armed whatever the result. */
    bool (*watch)(ob_connection *connection, short direction, struct pollfd *wait);

    /* May be null. While hushed, the peer need not wake those who sleep on POLLIN. False if there is input already, for
     * which they may then not have been woken. Called under the same exclusion as `receive`. */
    bool (*hush)(ob_connection *connection, bool is_hushed);

    /* May be null. For a client's connection that is not for bulk. It needs no exclusion. */
    ob_route (*check_route)(ob_connection *connection);

    /* Frees it. If `orderly`, what was sent still arrives and the peer sees OB_FLOW_CLOSED; if not, the peer should see
     * OB_FLOW_BROKEN. */
    void (*close)(ob_connection *connection, bool orderly);

    /* For the child of a fork: closes its descriptors without a word to the peer. Async-signal-safe. */
    void (*abandon)(ob_connection *connection);
} ob_transport;
