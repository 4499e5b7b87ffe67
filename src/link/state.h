/* The inside of a link, shared by link.c (its life), send.c and receive.c. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "link/link.h"
#include "link/tls.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the wire is little-endian");

/* Precedes every message, inside TLS. */
typedef struct ob_frame_header {
    uint32_t size;
    uint16_t kind;         /* 0: a message; the rest are reserved for the link's own frames */
    uint16_t lane;         /* reserved: 0 */
    uint64_t number;       /* from 1, in each direction */
    uint64_t acknowledged; /* reserved for the last number received: 0 */
} ob_frame_header;

/* Large enough to make system calls cheap, small enough to stay in a core's own cache. */
enum { OB_LINK_BATCH = 256 << 10 };

struct ob_link {
    int socket;
    int wake_fd; /* readable once `ended` is set */
    int silence_seconds;
    ob_tls *tls;
    _Atomic(const char *) failure; /* the first cause; sending stops */
    atomic_bool ended;             /* receiving stops too; set after `failure` */

    OB_CACHE_ALIGNED struct {
        pthread_mutex_t lock; /* held for a whole message; guards this struct */
        uint64_t number;
        ob_tls_buffer sealed;
        uint8_t gathered[OB_TLS_RECORD];
        uint8_t sealed_bytes[OB_LINK_BATCH + OB_TLS_SEALED_RECORD];
    } out;

    /* Belongs to the one thread that is receiving. */
    OB_CACHE_ALIGNED struct {
        atomic_bool next_is_buffered; /* a hint for `ob_link_wait`, which other threads call */
        uint64_t number;
        size_t unread; /* of the current message */
        size_t header_size;
        ob_frame_header header;
        ob_tls_buffer sealed, plain;
        uint8_t plain_bytes[OB_TLS_RECORD];
        uint8_t sealed_bytes[OB_LINK_BATCH];
    } in;
};

/* Stops sending. What the peer sent before it went can still be received. `why` is static. Returns OB_CLOSED. */
ob_status ob_link_fail(ob_link *link, const char *why);

/* Stops both directions and wakes every blocked thread. Returns OB_CLOSED. */
ob_status ob_link_end(ob_link *link, const char *why);

/* The phrase for a socket's errno; 0 is the end of the stream. */
const char *ob_link_explain(int socket_error);

/* Sleeps until the socket may be ready for `events`. OB_OK, OB_TIMED_OUT or OB_CLOSED. */
ob_status ob_link_await(ob_link *link, short events, int64_t deadline);

/* Sends all of `out.sealed`. */
ob_status ob_link_flush(ob_link *link);

/* One non-blocking read into `in.sealed`, which must be empty. OB_OK, OB_AGAIN or OB_CLOSED. */
ob_status ob_link_fill(ob_link *link);
