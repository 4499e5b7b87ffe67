/* A tunnel multiplexes many connections, and a few control messages (notes), over one pair of pipes. Each connection
 * has its own window, so a process that has stopped reading holds up no other. The link's TLS passes through
 * unopened. */
#pragma once

#include <event2/event.h>
#include <stdbool.h>

#include "cli/via/words.h"
#include "job/job_socket.h"
#include "link/core/address.h"
#include "link/core/crypto.h"

/* The lines that the far end prints before the tunnel starts. The number covers all in this file. */
#define OB_TUNNEL_MARK "@outboard "
#define OB_TUNNEL_READY "ready 1"
#define OB_TUNNEL_GONE "gone"

typedef enum ob_note {
    OB_NOTE_START = 1, /* to the host: ob_start_note, then options for `serve`, each ending with a zero */
    OB_NOTE_STARTED,   /* to the controller: ob_started_note */
    OB_NOTE_STOP,      /* to the host */
    OB_NOTE_STOPPED,   /* to the controller: why, as text */
    OB_NOTE_BEAT,
} ob_note;

typedef struct ob_start_note {
    ob_secret key;
    int64_t grace;
    uint32_t port;
    uint16_t wants_direct, has_standby;
} ob_start_note;

typedef struct ob_started_note {
    char name[64]; /* of the host's socket, for a redial */
    char host[64];
    uint32_t port;
} ob_started_note;

enum { OB_TUNNEL_BEAT_SECONDS = 2, OB_MAX_NOTE = 64 << 10 };

typedef struct ob_tunnel ob_tunnel;

typedef struct ob_tunnel_owner {
    void (*hear)(ob_note note, const void *body, size_t size); /* must not free the tunnel */
    void (*lose)(void);                                        /* may free it */
    int (*dial)(void); /* a socket for a connection that the peer has added, or -1. May be null */
} ob_tunnel_owner;

/* Takes over the descriptors, which must differ. Null without memory. SIGPIPE must be ignored. */
ob_tunnel *ob_tunnel_new(struct event_base *loop, int in, int out, const ob_tunnel_owner *owner);

/* Takes over a non-blocking socket. Only one end adds. */
void ob_tunnel_add(ob_tunnel *tunnel, int socket);

void ob_tunnel_say(ob_tunnel *tunnel, ob_note note, const void *body, size_t size);

/* To be called every OB_TUNNEL_BEAT_SECONDS. Returns for how many beats the peer has been silent. */
unsigned ob_tunnel_beat(ob_tunnel *tunnel);

/* Closes every connection, and the pipes. Takes null. */
void ob_tunnel_free(ob_tunnel *tunnel);
