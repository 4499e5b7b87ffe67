/* The inside of include/outboard/link.h.
 *
 *     hub.c       its life, its endpoints, its loop     meeting.c   dialing, and one connection for two peers
 *     listener.c  new endpoints                         service.c   the loop of a listener with a handler
 *     endpoint.c  messages                              result.c    failures and timeouts
 *     placing.c   where large payloads land */
#pragma once

#include <outboard/link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "link/engine.h"

/* Random. It names a hub, or a listener with a handler, by whatever address that is reached. */
typedef struct ob_identity {
    uint8_t bytes[16];
} ob_identity;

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
    ob_hub *hub;
    ob_link *link;
    ob_identity peer;
    uint32_t peer_format;
    uint64_t sent_before, received_before; /* the link's messages that the meeting took */
    bool is_served;                        /* by a handler at this end */
    atomic_bool is_cut;
    _Atomic(void *) context;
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

ob_result ob_result_fail(ob_result result, const char *format, ...) OB_PRINTF(2, 3);
ob_result ob_result_exhausted(void);
ob_result ob_result_missing(const char *function);

/* Passes on the engine's failure, with `cure` in place of one that only suits the `outboard` command. */
ob_result ob_result_adopt(ob_result result, const ob_error *error, const char *cure);

ob_result ob_result_parse_address(const char *text, ob_address *address);

/* As `ob_link_terms` takes it. */
int64_t ob_deadline_after(int timeout_ms);

static inline ob_result ob_result_late(int timeout_ms)
{
    return timeout_ms == OB_NO_WAIT ? OB_RESULT_AGAIN : OB_RESULT_TIMED_OUT;
}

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

/* The link's tag for a message whose payload starts at `offset`. */
uint64_t ob_placing_tag(size_t offset, uint32_t channel, uint64_t reply_to);

/* ---- endpoint.c ---- */

/* Adds it to an epoll set, where it shows as ready at first. */
bool ob_endpoint_watch(ob_endpoint *endpoint, int set);
void ob_endpoint_unwatch(ob_endpoint *endpoint, int set);

/* Keeps its descriptor readable if a receiver has left before it heard AGAIN. */
void ob_endpoint_rearm(ob_endpoint *endpoint);

/* `ob_endpoint_receive` with no checks. */
ob_result ob_endpoint_take(ob_endpoint *endpoint, int timeout_ms, ob_incoming *message);

/* False while the parked reply still finds no room. */
bool ob_endpoint_unpark(ob_endpoint *endpoint);
