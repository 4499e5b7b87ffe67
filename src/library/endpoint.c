/* Messages. Each is one of the link's: an envelope, the metadata, then the payload. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/sized.h"
#include "library/library.h"
#include "link/state.h"

_Static_assert(sizeof(ob_envelope) + OB_MAX_METADATA + OB_MAX_PAYLOAD <= OB_LINK_MAX_MESSAGE,
               "a message fits the link");
_Static_assert((int)OB_MAX_METADATA <= (int)OB_LINK_ALWAYS_COPIED, "metadata is never lent");

/* The structs' sizes in the first release, which callers may give for ever. A new field must be read or written only if
 * `struct_size` covers it. */
#define FIRST_OUTGOING_SIZE OB_SIZE_THROUGH(ob_outgoing, flags)
#define FIRST_INCOMING_SIZE OB_SIZE_THROUGH(ob_incoming, reserved)
enum { OWN_PARTS = 2, FEW_PARTS = 16 };

ob_result ob_endpoint_explain_closed(const ob_endpoint *endpoint)
{
    return ob_result_fail(OB_RESULT_CLOSED, "the endpoint has ended: %s", ob_link_failure(endpoint->link));
}

static ob_result explain(const ob_endpoint *endpoint, ob_status status, int timeout_ms)
{
    if (status == OB_AGAIN || status == OB_TIMED_OUT)
        return ob_result_late(timeout_ms);
    return status == OB_OK ? OB_RESULT_OK : ob_endpoint_explain_closed(endpoint);
}

static ob_result refuse_struct(const char *name)
{
    return ob_result_fail(OB_RESULT_INVALID, "struct_size is wrong; set it to sizeof(%s)", name);
}

ob_result ob_endpoint_check_plain(const ob_endpoint *endpoint)
{
    if (endpoint->is_served)
        return ob_result_fail(OB_RESULT_INVALID, "a handler may only call ob_endpoint_read and ob_endpoint_reply");
    if (endpoint->stream != NULL)
        return ob_result_fail(OB_RESULT_INVALID, "the endpoint is a byte stream; use the ob_byte_stream functions");
    return OB_RESULT_OK;
}

/* False if a part is null, or they hold more than `most` bytes. */
static bool add_up(const struct iovec *parts, size_t count, size_t most, size_t *size)
{
    *size = 0;
    for (size_t i = 0; i < count; i++) {
        if (parts == NULL || parts[i].iov_len > most - *size || (parts[i].iov_base == NULL && parts[i].iov_len > 0))
            return false;
        *size += parts[i].iov_len;
    }
    return true;
}

static ob_result check_outgoing(const ob_outgoing *message, size_t *size)
{
    if (!ob_sized_is_valid(message, FIRST_OUTGOING_SIZE))
        return refuse_struct("ob_outgoing");
    if ((message->flags & ~(uint32_t)(OB_SEND_URGENT | OB_SEND_LEND)) != 0 ||
        ob_sized_sets_more(message, sizeof *message))
        return ob_result_fail(OB_RESULT_INVALID, "the message sets a flag or field that this library lacks; zero it");
    if (message->channel > OB_MAX_CHANNEL)
        return ob_result_fail(OB_RESULT_INVALID, "the channel is %u; use 0 to %d", message->channel, OB_MAX_CHANNEL);
    if (message->metadata_size > (message->metadata != NULL ? OB_MAX_METADATA : 0))
        return ob_result_fail(OB_RESULT_INVALID, "the metadata is null or over %d KiB; put more in the payload",
                              OB_MAX_METADATA >> 10);
    if (!add_up(message->parts, message->part_count, OB_MAX_PAYLOAD, size))
        return ob_result_fail(OB_RESULT_INVALID, "the payload has a null part or is over %d MiB; send it in pieces",
                              OB_MAX_PAYLOAD >> 20);
    *size += sizeof(ob_envelope) + message->metadata_size;
    return OB_RESULT_OK;
}

static ob_result park(ob_endpoint *endpoint, const struct iovec *parts, size_t count, size_t size, ob_link_terms terms)
{
    uint8_t *bytes = malloc(ob_max(size, sizeof(ob_envelope)));
    if (bytes == NULL)
        return ob_result_exhausted();
    endpoint->parked.bytes = (struct iovec){bytes, size};
    endpoint->parked.terms = terms;
    for (size_t i = 0; i < count; i++) {
        if (parts[i].iov_len > 0)
            bytes = mempcpy(bytes, parts[i].iov_base, parts[i].iov_len);
    }
    return OB_RESULT_OK;
}

bool ob_endpoint_unpark(ob_endpoint *endpoint)
{
    struct iovec *bytes = &endpoint->parked.bytes;
    if (bytes->iov_base != NULL && ob_link_submit(endpoint->link, bytes, 1, endpoint->parked.terms, NULL) == OB_AGAIN)
        return false;
    free(bytes->iov_base);
    bytes->iov_base = NULL;
    return true;
}

ob_result ob_endpoint_post(ob_endpoint *endpoint, const ob_outgoing *message, ob_link_loan loan, int timeout_ms,
                           uint64_t *id)
{
    bool is_reply = endpoint->is_served;
    size_t size = 0;
    ob_result result = check_outgoing(message, &size);
    if (ob_unlikely(result != OB_RESULT_OK))
        return result;
    if (ob_unlikely(is_reply && (message->flags & OB_SEND_LEND)))
        return ob_result_fail(OB_RESULT_INVALID, "a handler cannot learn when a loan ends; drop OB_SEND_LEND");
    size_t count = OWN_PARTS + message->part_count;
    struct iovec few[FEW_PARTS], *parts = count <= FEW_PARTS ? few : calloc(count, sizeof *parts);
    if (ob_unlikely(parts == NULL))
        return ob_result_exhausted();
    ob_envelope head = {is_reply ? endpoint->unanswered : message->reply_to, (uint32_t)message->metadata_size,
                        message->channel};
    parts[0] = (struct iovec){&head, sizeof head};
    parts[1] = (struct iovec){(void *)message->metadata, message->metadata_size};
    for (size_t i = OWN_PARTS; i < count; i++)
        parts[i] = message->parts[i - OWN_PARTS];

    ob_link_terms terms = {.deadline = ob_deadline_after(timeout_ms),
                           .tag = ob_placing_tag(sizeof head + head.metadata_size, head.channel, head.reply_to),
                           .loan = message->flags & OB_SEND_LEND ? OB_LINK_LENT : loan,
                           .sequence = (uint8_t)message->channel,
                           .urgent = (message->flags & OB_SEND_URGENT) != 0};
    uint64_t number;
    ob_status status = ob_link_submit(endpoint->link, parts, count, terms, &number);
    if (status == OB_OK && id != NULL)
        *id = number - endpoint->sent_before;
    result = status == OB_AGAIN && is_reply ? park(endpoint, parts, count, size, terms)
                                            : explain(endpoint, status, timeout_ms);
    if (parts != few)
        free(parts);
    return result;
}

ob_result ob_endpoint_send(ob_endpoint *endpoint, const ob_outgoing *message, int timeout_ms, uint64_t *id)
{
    if (endpoint == NULL || message == NULL)
        return ob_result_missing(__func__);
    ob_result result = ob_endpoint_check_plain(endpoint);
    return result == OB_RESULT_OK ? ob_endpoint_post(endpoint, message, OB_LINK_COPIED, timeout_ms, id) : result;
}

ob_result ob_endpoint_reply(ob_endpoint *from, const ob_outgoing *reply)
{
    if (from == NULL || reply == NULL)
        return ob_result_missing(__func__);
    if (!from->is_served || from->unanswered == 0)
        return ob_result_fail(OB_RESULT_INVALID, "only a handler replies, and once a request; use ob_endpoint_send");
    ob_result result = ob_endpoint_post(from, reply, OB_LINK_COPIED, OB_NO_WAIT, NULL);
    if (result == OB_RESULT_OK)
        from->unanswered = 0;
    return result;
}

ob_result ob_endpoint_await_acknowledgement(ob_endpoint *endpoint, uint64_t id, int timeout_ms)
{
    if (endpoint == NULL)
        return ob_result_missing(__func__);
    if (id == 0 || id > atomic_load(&endpoint->link->last_number) - endpoint->sent_before)
        return ob_result_fail(OB_RESULT_INVALID, "no message has the id %" PRIu64 "; give one from a send", id);
    int64_t deadline = ob_deadline_after(timeout_ms);
    return explain(endpoint, ob_link_await_acknowledgement(endpoint->link, id + endpoint->sent_before, deadline),
                   timeout_ms);
}

typedef struct arrival {
    ob_link *link;
    atomic_bool *is_woken; /* null while that is to be ignored */
    ob_status status;
    size_t size;
} arrival;

/* The flag comes second, since a poll clears the signal that `ob_endpoint_wake` sends after setting it. */
static bool has_news(void *argument)
{
    arrival *next = argument;
    return (next->status = ob_link_poll(next->link, &next->size)) != OB_AGAIN ||
           (next->is_woken != NULL && atomic_load(next->is_woken) && atomic_exchange(next->is_woken, false));
}

static bool spin(arrival *next)
{
    ob_link_spin(next->link, true);
    bool has_ended = ob_spin_until(has_news, next);
    ob_link_spin(next->link, false);
    return has_ended;
}

/* Leaves the descriptor armed if nothing came. */
static void await_arrival(arrival *next, ob_patience patience)
{
    if (has_news(next))
        return;
    int64_t deadline = ob_deadline_after(patience.timeout_ms);
    if (deadline != 0 && !patience.skips_spin && spin(next))
        return;
    do {
        if (!ob_link_arm(next->link))
            continue;
        if (deadline == 0 || ob_now() >= deadline)
            return;
        struct pollfd waits[OB_LINK_WAITS];
        ob_link_list_waits(next->link, waits);
        ob_fd_poll(waits, OB_LINK_WAITS, deadline);
    } while (!has_news(next));
}

static void drop_unread(ob_endpoint *endpoint)
{
    if (endpoint->unread > 0)
        ob_link_skip_rest(endpoint->link);
    endpoint->unread = 0;
}

static ob_status open_envelope(ob_endpoint *endpoint, size_t size, ob_envelope *head)
{
    ob_status status = ob_link_read(endpoint->link, head, sizeof *head);
    if (ob_unlikely(status != OB_OK))
        return status;
    ob_link_place place = ob_link_current_place(endpoint->link);
    if (ob_unlikely(head->metadata_size > ob_min(OB_MAX_METADATA, size - sizeof *head) ||
                    (place.bytes != NULL && place.offset != sizeof *head + head->metadata_size)))
        return ob_link_end(endpoint->link, OB_BROKEN_RULES);
    if (ob_unlikely(head->metadata_size > endpoint->metadata_capacity)) {
        void *larger = realloc(endpoint->metadata, head->metadata_size);
        if (larger == NULL)
            return ob_link_end(endpoint->link, OB_NO_MEMORY_FOR_MESSAGE);
        endpoint->metadata = larger;
        endpoint->metadata_capacity = head->metadata_size;
    }
    endpoint->unread = size - sizeof *head - head->metadata_size;
    return ob_link_read(endpoint->link, endpoint->metadata, head->metadata_size);
}

ob_result ob_endpoint_take(ob_endpoint *endpoint, ob_patience patience, ob_incoming *message)
{
    static const max_align_t no_metadata; /* callers may pass it to memcpy, which takes no null */
    drop_unread(endpoint);
    int timeout_ms = patience.timeout_ms;
    bool heeds_wake = timeout_ms != OB_NO_WAIT && !patience.ignores_wake;
    arrival next = {.link = endpoint->link, .is_woken = heeds_wake ? &endpoint->is_woken : NULL};
    await_arrival(&next, patience);
    if (next.status != OB_OK)
        return explain(endpoint, next.status, timeout_ms);
    ob_envelope head = {0};
    ob_status status = open_envelope(endpoint, next.size, &head);
    *message = (ob_incoming){.struct_size = sizeof *message,
                             .id = ob_link_current_number(endpoint->link) - endpoint->received_before,
                             .reply_to = head.reply_to,
                             .metadata = endpoint->metadata != NULL ? endpoint->metadata : &no_metadata,
                             .metadata_size = head.metadata_size,
                             .payload_size = endpoint->unread,
                             .channel = head.channel,
                             .payload = ob_link_current_place(endpoint->link).bytes};
    return explain(endpoint, status, timeout_ms);
}

ob_result ob_endpoint_receive(ob_endpoint *endpoint, int timeout_ms, ob_incoming *message)
{
    if (endpoint == NULL || message == NULL)
        return ob_result_missing(__func__);
    if (!ob_sized_is_valid(message, FIRST_INCOMING_SIZE))
        return refuse_struct("ob_incoming");
    ob_incoming whole;
    ob_result result = ob_endpoint_check_plain(endpoint);
    if (result == OB_RESULT_OK)
        result = ob_endpoint_take(endpoint, (ob_patience){.timeout_ms = timeout_ms}, &whole);
    if (result == OB_RESULT_OK)
        ob_sized_write(message, &whole, sizeof whole);
    return result;
}

void ob_endpoint_wake(ob_endpoint *endpoint)
{
    if (endpoint == NULL)
        return;
    atomic_store(&endpoint->is_woken, true);
    ob_link_signal(endpoint->link);
}

ob_result ob_endpoint_read(ob_endpoint *endpoint, const struct iovec *parts, size_t count)
{
    if (endpoint == NULL)
        return ob_result_missing(__func__);
    if (endpoint->stream != NULL)
        return ob_endpoint_check_plain(endpoint);
    size_t size;
    if (!add_up(parts, count, endpoint->unread, &size))
        return ob_result_fail(OB_RESULT_INVALID, "a part is null, or they exceed the %zu bytes left of the payload",
                              endpoint->unread);
    endpoint->unread -= size;
    for (size_t i = 0; i < count; i++) {
        if (ob_link_read(endpoint->link, parts[i].iov_base, parts[i].iov_len) != OB_OK)
            return ob_endpoint_explain_closed(endpoint);
    }
    return OB_RESULT_OK;
}

int ob_endpoint_descriptor(const ob_endpoint *endpoint)
{
    return ob_link_descriptor(endpoint->link);
}

bool ob_endpoint_watch(ob_endpoint *endpoint, int set)
{
    ob_link_signal(endpoint->link); /* messages may be buffered already */
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = &endpoint->source};
    return epoll_ctl(set, EPOLL_CTL_ADD, ob_link_descriptor(endpoint->link), &event) == 0;
}

void ob_endpoint_unwatch(ob_endpoint *endpoint, int set)
{
    epoll_ctl(set, EPOLL_CTL_DEL, endpoint->link->descriptor, NULL);
}

void ob_endpoint_rearm(ob_endpoint *endpoint)
{
    if (!ob_link_arm(endpoint->link))
        ob_link_signal(endpoint->link);
}

ob_endpoint_state ob_endpoint_get_state(const ob_endpoint *endpoint)
{
    if (atomic_load(&endpoint->link->failure) != NULL)
        return OB_ENDPOINT_ENDED;
    return atomic_load(&endpoint->cut_since) != 0 ? OB_ENDPOINT_CUT : OB_ENDPOINT_CONNECTED;
}

int64_t ob_endpoint_get_cut_ms(const ob_endpoint *endpoint)
{
    int64_t since = atomic_load(&endpoint->cut_since);
    return since != 0 ? (ob_now() - since) / OB_MILLISECOND : -1;
}

const char *ob_endpoint_get_failure(const ob_endpoint *endpoint)
{
    return atomic_load(&endpoint->link->failure);
}

void ob_endpoint_set_context(ob_endpoint *endpoint, void *context)
{
    atomic_store(&endpoint->context, context);
}

void *ob_endpoint_get_context(const ob_endpoint *endpoint)
{
    return atomic_load(&endpoint->context);
}
