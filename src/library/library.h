/* The types behind include/outboard/link.h, which is built on src/link, and what its files call in each other.
 *
 *     hub.c       a hub, its endpoints, its loop      meeting.c      dialing, and one connection for two peers
 *     listener.c  new endpoints                       service.c      the loop of a listener with a handler
 *     lifetime.c  making and freeing endpoints        placing.c      where large payloads land
 *     endpoint.c  messages                            byte_stream.c  bytes with no message boundaries
 *     result.c    failures                            prefault.c     pages for the memory that a stream expects */
#pragma once

#include <outboard/link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "base/deadline.h"
#include "library/result.h"
#include "link/engine.h"

/* Random. It names a hub, or a listener with a handler, by whatever address that is reached. */
typedef struct ob_identity {
    uint8_t bytes[16];
} ob_identity;

/* What each message starts with on the link. Its metadata and its payload follow. */
typedef struct ob_envelope {
    uint64_t reply_to;
    uint32_t metadata_size;
    uint32_t channel;
} ob_envelope;

/* What an entry of an epoll set stands for: one of the two. */
typedef struct ob_source {
    ob_endpoint *endpoint;
    ob_listener *listener;
} ob_source;

typedef struct ob_alias {
    struct ob_alias *next;
    ob_address_text address;
} ob_alias;

struct ob_hub {
    ob_secret key;
    ob_identity identity;
    int ready; /* an epoll set of the listeners and endpoints that the program reads itself */

    pthread_mutex_t lock; /* guards the rest, and the marked parts of listeners and endpoints */
    pthread_cond_t thread_left;
    ob_link_settings settings;
    LIST_HEAD(, ob_endpoint) endpoints; /* newest first */
    LIST_HEAD(, ob_listener) listeners;
    ob_endpoint *last_ready;
    bool is_waited_on; /* until then `ready` has no endpoints, since a set slows each of their messages */
};

struct ob_listener {
    ob_source source;
    ob_hub *hub;
    ob_link_acceptor *acceptor;
    ob_address_text address;
    int signal_fd; /* counts `waiting`; with a handler, stops the service instead */

    ob_request_handler *handler;
    void *context;
    ob_identity identity;
    int served; /* an epoll set, with a handler */

    /* Guarded by the hub's lock. */
    LIST_ENTRY(ob_listener) entry;
    TAILQ_HEAD(, ob_endpoint) waiting;
    unsigned threads, backlog; /* the length of `waiting` */
};

struct ob_endpoint {
    ob_source source;
    LIST_ENTRY(ob_endpoint) process_entry; /* in lifetime.c's list */
    ob_hub *hub;                           /* null if it comes from `ob_endpoint_wrap` alone */
    ob_link *link;
    ob_byte_stream *stream; /* or null */
    ob_identity peer;
    uint32_t peer_format;
    uint64_t sent_before, received_before; /* the link's messages that the meeting took */
    bool is_served;                        /* by a handler at this end */
    _Atomic int64_t cut_since;             /* 0: it is connected */
    atomic_bool is_woken;
    _Atomic(void *) context;
    pthread_mutex_t placer_lock;
    ob_placer *placer; /* changed only while the link has none */
    void *placer_context;

    /* Guarded by the hub's lock. */
    LIST_ENTRY(ob_endpoint) entry;
    TAILQ_ENTRY(ob_endpoint) waiting_entry;
    ob_listener *listener; /* that holds it, until the program does */
    unsigned holders;      /* in the program */
    bool is_met;
    bool awaits_set; /* belongs in the hub's `ready` */
    ob_alias *aliases;

    /* Belongs to the thread that is receiving. */
    void *metadata;
    size_t metadata_capacity, unread;
    uint64_t unanswered; /* the request that the handler is at */
    struct {
        struct iovec bytes; /* a reply that found no room; no request is taken until it has left */
        ob_link_terms terms;
        ob_endpoint *next;
    } parked;
};

/* ---- result.c ---- */

/* Passes on the engine's failure, with `cure` in place of one that only suits the `outboard` command. */
ob_result ob_result_adopt(ob_result result, const ob_error *error, const char *cure);

ob_result ob_result_parse_address(const char *text, ob_address *address);

static inline ob_result ob_result_late(int timeout_ms)
{
    return timeout_ms == OB_NO_WAIT ? OB_RESULT_AGAIN : OB_RESULT_TIMED_OUT;
}

/* ---- lifetime.c and byte_stream.c ---- */

/* Once its hub no longer lists it. */
void ob_endpoint_destroy(ob_endpoint *endpoint);
void ob_byte_stream_free(ob_byte_stream *stream);

/* ---- hub.c ---- */

ob_link_settings ob_hub_settings(ob_hub *hub);

/* Takes over `link`, even on failure. `listener` is null for one that was dialed. */
ob_endpoint *ob_hub_add(ob_hub *hub, ob_link *link, ob_listener *listener);

/* Closes and frees it. */
void ob_hub_remove(ob_endpoint *endpoint);

/* Lets `ob_hub_wait` report it. The caller holds the hub's lock. */
bool ob_hub_show(ob_endpoint *endpoint);

/* Makes the program a holder. The caller holds the hub's lock. */
ob_result ob_hub_give(ob_endpoint *endpoint, ob_endpoint **given);

/* ---- meeting.c ---- */

/* Has the two ends say who they are, and agree whether to keep this connection. `keep` runs under the hub's lock if so.
 * OB_AGAIN: they have another. */
ob_status ob_meeting_hold(ob_endpoint *endpoint, const ob_identity *own, int64_t deadline,
                          void (*keep)(ob_endpoint *endpoint));

/* ---- listener.c ---- */

/* Takes a waiting endpoint from its listener. The caller holds the hub's lock. */
void ob_listener_let_go(ob_endpoint *endpoint);

void ob_listener_note_thread_left(ob_listener *listener);

/* ---- service.c ---- */

void *ob_service_run(void *listener);

/* ---- placing.c ---- */

/* A message with a larger `reply_to` is never placed. */
#define OB_PLACING_MAX_REPLY_TO ((UINT64_C(1) << 39) - 1)

/* The link's tag for a message whose payload starts at `offset`. */
uint64_t ob_placing_tag(size_t offset, uint32_t channel, uint64_t reply_to);

/* ---- endpoint.c ---- */

/* Adds it to an epoll set, where it shows as ready at first. */
bool ob_endpoint_watch(ob_endpoint *endpoint, int set);
void ob_endpoint_unwatch(ob_endpoint *endpoint, int set);

/* Keeps its descriptor readable if a receiver has left before it heard AGAIN. */
void ob_endpoint_rearm(ob_endpoint *endpoint);

/* How a receive waits. */
typedef struct ob_patience {
    int timeout_ms;
    bool skips_spin, ignores_wake;
} ob_patience;

/* `ob_endpoint_receive` and `ob_endpoint_send`, for a served endpoint or a byte stream too. */
ob_result ob_endpoint_take(ob_endpoint *endpoint, ob_patience patience, ob_incoming *message);
ob_result ob_endpoint_post(ob_endpoint *endpoint, const ob_outgoing *message, ob_link_loan loan, int timeout_ms,
                           uint64_t *id);

/* Fails unless the program itself may send and receive on it. */
ob_result ob_endpoint_check_plain(const ob_endpoint *endpoint);
ob_result ob_endpoint_explain_closed(const ob_endpoint *endpoint);

/* False while the parked reply still finds no room. */
bool ob_endpoint_unpark(ob_endpoint *endpoint);
