/* A stream of bytes from one process to another, through memory that they share.
 *
 * The peer can write all of that memory at any time. So each end keeps its own count in private, checks the peer's
 * before each use, and only ever copies bytes in or out. Nothing here makes a system call. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/uio.h>

#include "base/compiler.h"

enum { OB_BYTE_RING_SIZE = 1 << 20, OB_BYTE_RING_BROKEN = -1 };

/* What one end tells the other. The counts only grow. An end stores `sleeps` and then loads the other's `count`, which
 * stores `count` and then loads `sleeps`, so one of them sees the other. */
typedef struct ob_byte_ring_side {
    OB_CACHE_ALIGNED _Atomic uint64_t count;
    OB_CACHE_ALIGNED atomic_uint sleeps;
    atomic_uint is_hushed; /* another of its threads is polling; ordered as `sleeps` is */
} ob_byte_ring_side;

/* The shared part. All zeroes is an empty ring. */
typedef struct ob_byte_ring {
    ob_byte_ring_side writer, reader;
    OB_CACHE_ALIGNED uint8_t bytes[OB_BYTE_RING_SIZE];
} ob_byte_ring;

/* The private part, for one thread at a time. */
typedef struct ob_byte_ring_end {
    uint8_t *bytes;
    ob_byte_ring_side *own, *peer;
    uint64_t lead;  /* how far this end may be ahead of the peer: the whole ring for the writer, 0 for the reader */
    uint64_t count; /* bytes moved so far */
    size_t usable;  /* bytes that could be moved at the last look, less those moved since */
} ob_byte_ring_end;

ob_byte_ring_end ob_byte_ring_writer(ob_byte_ring *ring);
ob_byte_ring_end ob_byte_ring_reader(ob_byte_ring *ring);

/* These return how many bytes they moved, or OB_BYTE_RING_BROKEN if the peer's count is impossible. */
ptrdiff_t ob_byte_ring_write(ob_byte_ring_end *writer, const struct iovec *parts, size_t count);
ptrdiff_t ob_byte_ring_read(ob_byte_ring_end *reader, void *to, size_t capacity);

/* Asks to be woken. False if there is something to do already. */
bool ob_byte_ring_arm(ob_byte_ring_end *end);

/* Puts that request off, or renews it. False if there is something to do already. */
bool ob_byte_ring_hush(ob_byte_ring_end *end, bool is_hushed);

/* For after a move. True once for each time that the peer has asked to be woken. */
bool ob_byte_ring_must_wake_peer(ob_byte_ring_end *end);
