/* Frames: what travels on a lane, and the memory that holds them at both ends. See docs/internals/link.md. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/compiler.h"
#include "link/core/ends.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the wire is little-endian");

/* The most in one frame: a quarter of a mebibyte and its caller's header. It stays in a core's own cache. */
#define OB_PIECE_SIZE ((size_t)260 << 10)

typedef enum ob_frame_kind {
    /* Counted, and kept until acknowledged. */
    OB_FRAME_MESSAGE,      /* a small message, whole */
    OB_FRAME_ANNOUNCEMENT, /* a large message's place in the order; the body is its size */
    OB_FRAME_PIECE,        /* of a large message */
    OB_FRAME_GOODBYE,      /* numbered as a last message */
    /* Of one connection only. */
    OB_FRAME_HELLO,
    OB_FRAME_REPORT,  /* only the header's news; also the heartbeat */
    OB_FRAME_EXITING, /* a report from a process that is about to end */
} ob_frame_kind;

/* Each has a window of its own, so that neither waits for the other. */
typedef enum ob_size_class { OB_SMALL, OB_LARGE, OB_SIZE_CLASSES } ob_size_class;

enum { OB_FRAME_URGENT = 1, OB_FRAME_EXPRESS = 2 };

typedef struct ob_frame_header {
    uint32_t size; /* of the body */
    uint8_t kind;
    uint8_t sequence;
    uint16_t flags;
    uint64_t number;
    union {
        uint64_t acknowledged; /* every message up to this one has arrived whole */
        uint64_t tag;          /* of a piece's message */
    };
    union {
        uint32_t taken[OB_SIZE_CLASSES]; /* the cost of all that the receiver has taken, modulo 2^32 */
        struct {
            uint32_t message_size, index;
        } piece;
    };
} ob_frame_header;

/* The body of a connection's first frame. */
typedef struct ob_hello {
    uint64_t received; /* counted frames on this lane, over all its connections */
    int64_t grace;
    ob_socket_ends ends;
    uint8_t bulk_lanes;
    uint8_t insists; /* on that many, because a user said so */
    uint16_t unused;
} ob_hello;

typedef struct ob_frame {
    struct ob_frame *next;
    /* The end of a piece's body may lie elsewhere: in the sender's own memory, or where the receiver wants it. */
    uint8_t *outside;
    struct ob_frame *copy;                 /* holds those bytes, once the sender has recalled them */
    void (*preview)(const void *, size_t); /* as in ob_link_terms, until it has been called */
    uint32_t outside_size;
    bool is_recallable, is_pooled;
    ob_frame_header header;
    uint8_t body[]; /* follows the header without a gap */
} ob_frame;

static inline size_t ob_frame_own_size(const ob_frame *frame)
{
    return frame->header.size - frame->outside_size;
}

/* Large frames are reused, because fresh pages cost more than encrypting them. */
typedef struct ob_frame_pool {
    pthread_mutex_t lock;
    ob_frame *spare;
    bool was_used;
} ob_frame_pool;

/* With room for `capacity` bytes. Null without memory. */
ob_frame *ob_frame_new(ob_frame_pool *pool, ob_frame_header header, size_t capacity);
void ob_frame_free(ob_frame_pool *pool, ob_frame *frame);
void ob_frame_free_list(ob_frame_pool *pool, ob_frame *first);

/* Gives the spare frames back, unless one was taken since the last call. */
void ob_frame_pool_trim(ob_frame_pool *pool);

static inline size_t ob_piece_count(size_t message_size)
{
    return (message_size + OB_PIECE_SIZE - 1) / OB_PIECE_SIZE;
}

/* What a message counts for in its window. */
static inline uint32_t ob_message_cost(size_t size)
{
    enum { BOOKKEEPING = 160 };
    return (uint32_t)size + BOOKKEEPING;
}

/* A message may be sent while no more than this is sent and not yet taken. */
static inline uint32_t ob_window(ob_size_class size_class)
{
    return size_class == OB_SMALL ? 16 << 20 : 65 << 20;
}
