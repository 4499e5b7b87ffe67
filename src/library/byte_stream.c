/* An endpoint as a stream of bytes. The bytes travel in ordinary messages, and each message has its position in the
 * stream as its `reply_to`. That is how the placer finds the buffer for a large one, in whatever order they come. */
#include <stdlib.h>

#include "library/library.h"
#include "library/prefault.h"
#include "link/state.h"

enum { MAX_PARTS = 512, COPIED_MESSAGE = 2 << 20, LENT_MESSAGE = 8 << 20 };

/* A buffer that the program expects to read into, and the position of its first byte. */
typedef struct place {
    uint64_t start, size;
    uint8_t *bytes;
} place;

struct ob_byte_stream {
    ob_endpoint *endpoint;

    /* The reader's. */
    _Atomic uint64_t read; /* this and the next are positions */
    uint64_t expected;
    bool is_placed; /* the current message lies in an expected buffer */
    bool has_spun;  /* since the last message */
    ob_prefault prefault;

    pthread_mutex_t place_lock; /* guards the next two, which the lanes' threads use */
    ob_buffer places;           /* in the order of the stream */
    size_t placed;              /* messages that were given a place, and not yet taken */

    /* The writer's. */
    uint64_t written;
    _Atomic uint64_t last_loan; /* a message's id */
    struct iovec parts[MAX_PARTS];
    size_t part_count, queued;
    bool has_failed;
};

static void *find_place(void *context, const ob_arrival *arrival)
{
    ob_byte_stream *stream = context;
    /* Only the low bits of the position have come, but it cannot be that far ahead of the reader. */
    uint64_t read = atomic_load_explicit(&stream->read, memory_order_relaxed);
    uint64_t start = read + ((arrival->reply_to - read) & OB_PLACING_MAX_REPLY_TO);
    size_t size = arrival->payload_size, low = 0;
    pthread_mutex_lock(&stream->place_lock);
    const place *places = (const place *)stream->places.bytes;
    for (size_t high = stream->places.size / sizeof *places; low < high;) {
        size_t middle = (low + high) / 2;
        if (places[middle].start <= start)
            low = middle + 1;
        else
            high = middle;
    }
    const place *last = low > 0 ? &places[low - 1] : NULL;
    bool fits = last != NULL && size <= last->size && start - last->start <= last->size - size;
    uint8_t *found = fits ? last->bytes + (start - last->start) : NULL;
    stream->placed += fits;
    pthread_mutex_unlock(&stream->place_lock);
    return found;
}

ob_result ob_byte_stream_open(ob_endpoint *endpoint, ob_byte_stream **stream)
{
    if (endpoint == NULL || stream == NULL)
        return ob_result_missing(__func__);
    ob_byte_stream *made = calloc(1, sizeof *made);
    if (made == NULL)
        return ob_result_exhausted();
    made->endpoint = endpoint;
    ob_result result = ob_endpoint_set_placer(endpoint, find_place, made);
    if (result == OB_RESULT_OK)
        *stream = endpoint->stream = made;
    else
        free(made);
    return result;
}

void ob_byte_stream_free(ob_byte_stream *stream)
{
    if (stream == NULL)
        return;
    ob_prefault_stop(&stream->prefault);
    ob_buffer_free(&stream->places);
    free(stream);
}

/* ---- Reading ---- */

ob_result ob_byte_stream_expect(ob_byte_stream *stream, void *to, size_t size)
{
    if (stream == NULL || (to == NULL && size > 0))
        return ob_result_missing(__func__);
    uint64_t start = ob_max(stream->expected, stream->read);
    stream->expected = start + size;
    if (size < OB_MIN_LOAN)
        return OB_RESULT_OK;
    ob_prefault_add(&stream->prefault, to, size);
    pthread_mutex_lock(&stream->place_lock);
    place *added = (place *)ob_buffer_extend(&stream->places, sizeof *added);
    if (added != NULL) /* else those bytes are copied */
        *added = (place){start, size, to};
    pthread_mutex_unlock(&stream->place_lock);
    return OB_RESULT_OK;
}

/* Gives the expected buffers back to the program. */
static void end_places(ob_byte_stream *stream)
{
    ob_prefault_stop(&stream->prefault);
    pthread_mutex_lock(&stream->place_lock);
    stream->places.size = 0;
    /* A message that was cut off, or that named a position which is not its own. */
    bool is_in_use = stream->placed > 0 || (stream->is_placed && stream->endpoint->unread > 0);
    pthread_mutex_unlock(&stream->place_lock);
    if (is_in_use)
        ob_endpoint_abort(stream->endpoint);
}

/* Takes messages until the current one has bytes to read. */
static ob_result fill(ob_byte_stream *stream, ob_patience patience)
{
    while (stream->endpoint->unread == 0) {
        ob_incoming message;
        ob_result result = ob_endpoint_take(stream->endpoint, patience, &message);
        stream->has_spun = result != OB_RESULT_OK && (stream->has_spun || patience.timeout_ms != OB_NO_WAIT);
        if (result != OB_RESULT_OK)
            return result;
        stream->is_placed = message.payload != NULL;
        if (stream->is_placed) {
            pthread_mutex_lock(&stream->place_lock);
            stream->placed--;
            pthread_mutex_unlock(&stream->place_lock);
        }
        if (message.reply_to != (stream->read & OB_PLACING_MAX_REPLY_TO) || message.payload_size == 0) {
            stream->endpoint->unread = 0;
            ob_link_end(stream->endpoint->link, "the peer sent a message that is no part of the byte stream");
            return ob_endpoint_explain_closed(stream->endpoint);
        }
    }
    return OB_RESULT_OK;
}

ob_result ob_byte_stream_wait(ob_byte_stream *stream, int timeout_ms)
{
    if (stream == NULL)
        return ob_result_missing(__func__);
    /* Spinning pays only soon after traffic. A program that is woken often for other reasons would waste a core. */
    return fill(stream, (ob_patience){timeout_ms, .skips_spin = stream->has_spun});
}

ob_result ob_byte_stream_read(ob_byte_stream *stream, void *to, size_t size)
{
    if (stream == NULL)
        return ob_result_missing(__func__);
    ob_endpoint *endpoint = stream->endpoint;
    ob_prefault_start(&stream->prefault);
    uint8_t dropped[16 << 10];
    ob_result result = OB_RESULT_OK;
    for (size_t done = 0, run; result == OB_RESULT_OK && done < size; done += run) {
        if ((result = fill(stream, (ob_patience){OB_FOREVER, .ignores_wake = true})) != OB_RESULT_OK)
            break;
        run = ob_min(ob_min(size - done, endpoint->unread), to != NULL ? SIZE_MAX : sizeof dropped);
        if (ob_link_read(endpoint->link, to != NULL ? (uint8_t *)to + done : dropped, run) == OB_OK) {
            endpoint->unread -= run;
            uint64_t read = atomic_load_explicit(&stream->read, memory_order_relaxed);
            atomic_store_explicit(&stream->read, read + run, memory_order_relaxed);
        } else {
            result = ob_endpoint_explain_closed(endpoint);
        }
    }
    bool has_places = stream->places.size > 0 || stream->prefault.steps.size > 0;
    if (has_places && (result != OB_RESULT_OK || stream->read >= stream->expected))
        end_places(stream);
    return result;
}

/* ---- Writing ---- */

static void send_parts(ob_byte_stream *stream, const struct iovec *parts, size_t count, size_t size, ob_link_loan loan)
{
    ob_outgoing message = {.struct_size = sizeof message,
                           .parts = parts,
                           .part_count = count,
                           .reply_to = stream->written & OB_PLACING_MAX_REPLY_TO,
                           .flags = loan != OB_LINK_COPIED ? OB_SEND_URGENT : 0};
    uint64_t id;
    stream->written += size;
    ob_result result = ob_endpoint_post(stream->endpoint, &message, loan, OB_FOREVER, &id);
    stream->has_failed = result != OB_RESULT_OK;
    if (result == OB_RESULT_SYSTEM) /* later bytes must not follow a gap */
        ob_link_stop(stream->endpoint->link, OB_NO_MEMORY_FOR_MESSAGE);
    else if (result == OB_RESULT_OK && loan != OB_LINK_COPIED)
        stream->last_loan = id;
}

ob_result ob_byte_stream_flush(ob_byte_stream *stream)
{
    if (stream == NULL)
        return ob_result_missing(__func__);
    if (stream->part_count > 0 && !stream->has_failed)
        send_parts(stream, stream->parts, stream->part_count, stream->queued, OB_LINK_COPIED);
    stream->part_count = stream->queued = 0;
    return stream->has_failed ? ob_endpoint_explain_closed(stream->endpoint) : OB_RESULT_OK;
}

ob_result ob_byte_stream_write(ob_byte_stream *stream, const void *bytes, size_t size, uint32_t flags)
{
    if (stream == NULL || (bytes == NULL && size > 0))
        return ob_result_missing(__func__);
    if ((flags & ~(uint32_t)OB_SEND_LEND) != 0)
        return ob_result_fail(OB_RESULT_INVALID, "a byte stream takes no flag but OB_SEND_LEND");
    bool lends = flags != 0 && size >= OB_MIN_LOAN;
    if (lends)
        ob_byte_stream_flush(stream);
    for (size_t done = 0, run; done < size && !stream->has_failed; done += run) {
        run = ob_min(size - done, lends ? LENT_MESSAGE : COPIED_MESSAGE - stream->queued);
        struct iovec part = {(uint8_t *)bytes + done, run};
        if (lends) {
            send_parts(stream, &part, 1, run, OB_LINK_RECALLABLE);
            continue;
        }
        stream->parts[stream->part_count++] = part;
        stream->queued += run;
        if (stream->part_count == MAX_PARTS || stream->queued == COPIED_MESSAGE)
            ob_byte_stream_flush(stream);
    }
    return stream->has_failed ? ob_endpoint_explain_closed(stream->endpoint) : OB_RESULT_OK;
}

void ob_byte_stream_recall(ob_byte_stream *stream, int timeout_ms)
{
    uint64_t last = stream != NULL ? atomic_load(&stream->last_loan) : 0;
    if (last == 0)
        return;
    if (timeout_ms != OB_NO_WAIT)
        ob_endpoint_await_acknowledgement(stream->endpoint, last, timeout_ms);
    ob_link_recall(stream->endpoint->link);
}
