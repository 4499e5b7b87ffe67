/* An encrypted stream of numbered messages between two processes, which outlives the connections that carry it.
 *
 * Any number of threads may send. One thread at a time may receive (`ob_link_poll`, `ob_link_read`), while others send
 * or sleep in `ob_link_wait`. A sender that is blocked never holds up the receiver. No call raises SIGPIPE. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

#include "base/error.h"

typedef struct ob_link ob_link;

#define OB_LINK_MAX_MESSAGE ((size_t)64 << 20)

/* Sends the parts as one message. Blocks while the peer is too far behind; the parts may be reused on return. */
ob_status ob_link_send(ob_link *link, const struct iovec *parts, size_t count);

/* Never blocks. OB_OK: the next message has arrived, and the caller must read all `*size` bytes of it before
 * polling again. OB_AGAIN: none yet. Anything else: the link is dead, for good. */
ob_status ob_link_poll(ob_link *link, size_t *size);

/* Reads the next `size` bytes of the current message. */
ob_status ob_link_read(ob_link *link, void *to, size_t size);

/* Waits for the next message and reads it whole. One of more than `capacity` bytes ends the link. */
ob_status ob_link_receive(ob_link *link, void *to, size_t capacity, size_t *size);

/* Sleeps until `ob_link_poll` may have something other than OB_AGAIN to say, or for `timeout_ms` (negative: no limit).
 * Bytes that another thread buffers meanwhile do not wake it, so a receiver polls until OB_AGAIN before it leaves. */
void ob_link_wait(ob_link *link, int timeout_ms);

/* Brackets a spell of polling, with true and then false. Meanwhile a transport may save the system calls that would
 * wake the threads in `ob_link_wait`; they are woken at the end for whatever is left. */
void ob_link_spin(ob_link *link, bool begins);

/* Whether it is known to have died. What arrived before may still be unread. */
bool ob_link_has_failed(const ob_link *link);

/* Why the link died, as a phrase such as "connection reset by peer". */
const char *ob_link_failure(const ob_link *link);

/* Whether it died for lack of memory at this end, which the peer cannot be told. */
bool ob_link_ran_out(const ob_link *link);

/* Ends the link and wakes every thread that is blocked in it. What was sent before still arrives. */
void ob_link_shutdown(ob_link *link);

/* For a process that is exiting: the link goes on working, but the peer will not take its end for a cut. */
void ob_link_expect_exit(ob_link *link);

/* Waits a short while for the peer to have all that was sent, and frees the link. No other thread may be using it. */
void ob_link_close(ob_link *link);

/* For the child of a fork: closes its copy of the descriptors without a word to the peer. Async-signal-safe. */
void ob_link_abandon(ob_link *link);
