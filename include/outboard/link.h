/* Encrypted messages between processes, delivered once and in order across dropped connections. Link with -loutboard.
 * docs/reference/link-library.md is the manual.
 *
 * Any thread may call any function, except that one thread at a time receives from an endpoint, and that nothing may be
 * in use when it is freed. The child of a fork closes its copies of the connections, and must make its own hub.
 * Each `timeout_ms` is a limit, OB_NO_WAIT or OB_FOREVER. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct ob_hub ob_hub;
typedef struct ob_listener ob_listener;
typedef struct ob_endpoint ob_endpoint;
typedef struct ob_byte_stream ob_byte_stream;

enum { OB_NO_WAIT = 0, OB_FOREVER = -1 };
enum { OB_MIN_KEY = 16, OB_MAX_METADATA = 64 << 10, OB_MAX_PAYLOAD = 63 << 20, OB_MAX_CHANNEL = 255 };

/* Later versions may add failures. Outputs are written only on success. */
typedef enum ob_result {
    OB_RESULT_OK = 0,
    OB_RESULT_AGAIN = 1,       /* OB_NO_WAIT was given, and the call would have waited */
    OB_RESULT_TIMED_OUT = 2,   /* nothing was done; the call may be repeated */
    OB_RESULT_CLOSED = 3,      /* the endpoint has ended for good */
    OB_RESULT_UNREACHABLE = 4, /* no attempt to connect succeeded in time */
    OB_RESULT_REFUSED = 5,     /* the peer has another key, version or "tls" setting */
    OB_RESULT_INVALID = 6,     /* a bad argument */
    OB_RESULT_SYSTEM = 7,      /* the system denied memory, a thread, a descriptor or an address */
} ob_result;

/* One line on the calling thread's last failure, AGAIN and TIMED_OUT aside. */
const char *ob_last_error(void);

/* Structs only ever grow at their end. Set `struct_size` to their sizeof, and zero what you do not use. */

enum {
    OB_SEND_URGENT = 1, /* the peer acknowledges it at once, and not with other traffic or after some 10 ms */
    /* A large payload is not copied, and must stay as it is until the message is acknowledged or the endpoint's last
     * close has returned. Not for `ob_endpoint_reply`. */
    OB_SEND_LEND = 2,
};

typedef struct ob_outgoing {
    size_t struct_size;
    const void *metadata;
    size_t metadata_size;
    const struct iovec *parts; /* of the payload */
    size_t part_count;
    uint64_t reply_to; /* the id of the peer's message that this one answers, or 0 */
    uint32_t channel;  /* messages of one channel arrive in order, and may overtake a large one of another */
    uint32_t flags;
} ob_outgoing;

typedef struct ob_incoming {
    size_t struct_size;
    uint64_t id; /* what the sender was given */
    uint64_t reply_to;
    const void *metadata; /* aligned for any type; valid until the next receive */
    size_t metadata_size;
    size_t payload_size;
    uint32_t channel;
    uint32_t reserved;
    void *payload; /* where the endpoint's placer had it put; otherwise null, and it is to be read */
} ob_incoming;

/* What is known of a large message when its first bytes come. Later versions may add fields. */
typedef struct ob_arrival {
    size_t struct_size;
    uint64_t reply_to;
    size_t payload_size;
    uint32_t channel;
    uint32_t reserved;
} ob_arrival;

/* Gives `payload_size` bytes for the lanes to put a payload in, or null to have it kept and read as usual. They are the
 * link's until a receive gives the message, or the endpoint's last close has returned. Messages may come here out of
 * order. It runs on any thread, for one message at a time, and must not block or call this library. */
typedef void *ob_placer(void *context, const ob_arrival *arrival);

/* ---- A hub: a key, settings, and the listeners and endpoints that share them ---- */

/* Peers must hold the same key: at least OB_MIN_KEY random bytes, never a password. */
ob_result ob_hub_create(const void *key, size_t key_size, ob_hub **hub);

/* Closes its listeners and endpoints too. */
void ob_hub_destroy(ob_hub *hub);

/* Sets "lanes", "paths", "bind", "socket-buffer", "cpus", "grace" or "tls" for later listeners and connections. */
ob_result ob_hub_set(ob_hub *hub, const char *name, const char *value);

/* Gives the hub's endpoint for the peer at `address`. If there is none, dials until the timeout, with back-off;
 * OB_NO_WAIT only looks up. Each success takes one `ob_endpoint_close`. */
ob_result ob_hub_connect(ob_hub *hub, const char *address, int timeout_ms, ob_endpoint **endpoint);

/* Gives either an endpoint that may have a message, have room again or have ended, or a listener that may have a new
 * endpoint; the other becomes null. They take turns. For one thread at a time, which should also be the one to receive
 * and to close. */
ob_result ob_hub_wait(ob_hub *hub, int timeout_ms, ob_endpoint **endpoint, ob_listener **listener);

/* Once `ob_hub_wait` has said AGAIN, becomes readable when it may have more to say. Only poll it. */
int ob_hub_descriptor(const ob_hub *hub);

/* ---- A listener ---- */

/* Runs on the listener's thread, for one request at a time. Of `from` it may call only `ob_endpoint_read` and
 * `ob_endpoint_reply`, and only until it returns. */
typedef void ob_request_handler(void *context, ob_endpoint *from, const ob_incoming *request);

/* Port 0 takes a free one. With a `handler`, the listener keeps its endpoints and gives it all their messages. */
ob_result ob_listener_open(ob_hub *hub, const char *address, ob_request_handler *handler, void *context,
                           ob_listener **listener);

/* Ends the endpoints that it still holds. Those it gave out live on, but no longer survive a cut. Not for a handler. */
void ob_listener_close(ob_listener *listener);

/* With the real port. Valid until it is closed. */
const char *ob_listener_address(const ob_listener *listener);

/* Gives the next endpoint that `ob_hub_connect` has not given already. It takes one `ob_endpoint_close`. */
ob_result ob_listener_accept(ob_listener *listener, int timeout_ms, ob_endpoint **endpoint);

/* Readable while there is an endpoint to accept. Only poll it. */
int ob_listener_descriptor(const ob_listener *listener);

/* ---- An endpoint ---- */

/* Takes the whole message or none of it, and waits while the peer is too far behind. The buffers may be reused on
 * return, unless they are lent. Ids count from 1; `id` may be null. */
ob_result ob_endpoint_send(ob_endpoint *endpoint, const ob_outgoing *message, int timeout_ms, uint64_t *id);

/* Waits until every message up to `id` has arrived whole in the peer's process. */
ob_result ob_endpoint_await_acknowledgement(ob_endpoint *endpoint, uint64_t id, int timeout_ms);

/* Takes the next message, and drops what is unread of the last. CLOSED comes only after all that has arrived. */
ob_result ob_endpoint_receive(ob_endpoint *endpoint, int timeout_ms, ob_incoming *message);

/* Makes the `ob_endpoint_receive` or `ob_byte_stream_wait` that is waiting give up as if its time had passed. If none
 * is, the next one that would wait does. */
void ob_endpoint_wake(ob_endpoint *endpoint);

/* Fills the parts with the next bytes of that message's payload. Never waits. */
ob_result ob_endpoint_read(ob_endpoint *endpoint, const struct iovec *parts, size_t count);

/* Has `placer` asked about later messages of more than 260 KiB, which then arrive without a copy. Null ends that. */
ob_result ob_endpoint_set_placer(ob_endpoint *endpoint, ob_placer *placer, void *context);

/* For a handler, at most once a request. Sets `reply_to` itself, and never waits. The buffers may be reused on return.
 */
ob_result ob_endpoint_reply(ob_endpoint *from, const ob_outgoing *reply);

/* Once `ob_endpoint_receive` has said AGAIN, becomes readable when a message may have come, the endpoint has ended, or
 * there may be room for a send that was turned down. Only a receive clears it. Only poll it. */
int ob_endpoint_descriptor(const ob_endpoint *endpoint);

typedef enum ob_endpoint_state {
    OB_ENDPOINT_CONNECTED = 0,
    OB_ENDPOINT_CUT = 1, /* messages queue until it is back */
    OB_ENDPOINT_ENDED = 2,
} ob_endpoint_state;

ob_endpoint_state ob_endpoint_get_state(const ob_endpoint *endpoint);

/* For how many milliseconds its connection has been down; -1 while it is up. */
int64_t ob_endpoint_get_cut_ms(const ob_endpoint *endpoint);

/* Why it has ended, as a phrase such as "closed at this end"; null until it has. Valid until it is closed. */
const char *ob_endpoint_get_failure(const ob_endpoint *endpoint);

/* A pointer of the caller's own, null at first. */
void ob_endpoint_set_context(ob_endpoint *endpoint, void *context);
void *ob_endpoint_get_context(const ob_endpoint *endpoint);

/* Ends it for all its holders, and wakes the threads that wait in it. It must still be closed. */
void ob_endpoint_shutdown(ob_endpoint *endpoint);

/* The same, but what the peer does not have yet is dropped. Lent and placed memory is yours again on return, and the
 * close will not wait for the peer. */
void ob_endpoint_abort(ob_endpoint *endpoint);

/* The last close ends and frees it, after waiting some seconds at most for the peer to have all that was sent. */
void ob_endpoint_close(ob_endpoint *endpoint);

/* ---- A byte stream: an endpoint with no message boundaries, and so no limit on size ----
 *
 * One thread at a time writes and flushes, and one waits, expects and reads. Writes and reads take as long as they
 * need; `ob_endpoint_shutdown` ends them. After one has failed, the endpoint has ended. */

enum { OB_MIN_LOAN = 512 << 10 }; /* a shorter run is copied at both ends */

/* Both peers do this, once, while no other thread uses the endpoint. It then refuses sends, receives and placers. The
 * endpoint's last close frees the stream. */
ob_result ob_byte_stream_open(ob_endpoint *endpoint, ob_byte_stream **stream);

/* Queues the bytes, which must stay as they are until the next flush. With OB_SEND_LEND in `flags`, OB_MIN_LOAN or more
 * are not copied, and must stay until `ob_byte_stream_recall` too. */
ob_result ob_byte_stream_write(ob_byte_stream *stream, const void *bytes, size_t size, uint32_t flags);
ob_result ob_byte_stream_flush(ob_byte_stream *stream);

/* Gives back all that has been lent. Waits up to `timeout_ms` for the peer to have it, and then copies what the peer
 * still lacks, so a slow peer cannot hold your memory. Any thread may call it. */
void ob_byte_stream_recall(ob_byte_stream *stream, int timeout_ms);

/* Waits until there is a byte to read. The endpoint's descriptor works with it as with `ob_endpoint_receive`. */
ob_result ob_byte_stream_wait(ob_byte_stream *stream, int timeout_ms);

/* Reads exactly `size` bytes. A null `to` drops them. */
ob_result ob_byte_stream_read(ob_byte_stream *stream, void *to, size_t size);

/* Says where coming bytes will be read to: those after what earlier such calls cover, or else the next. Large runs then
 * arrive there without a copy. The memory is the link's until all expected bytes are read, or a read has failed. */
ob_result ob_byte_stream_expect(ob_byte_stream *stream, void *to, size_t size);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
