#include "store/channel.h"

#include <string.h>

#include "base/clock.h"
#include "base/doorbell.h"
#include "base/fd.h"

enum { LENT_CHUNK = 8 << 20 };

typedef struct place {
    uint64_t start, size;
    uint8_t *bytes;
} place;

/* A lent message's tag is its position in the stream, plus one. */
static ob_link_place find_place(void *context, uint64_t tag, size_t size)
{
    ob_channel *channel = context;
    ob_link_place found = {0};
    pthread_mutex_lock(&channel->place_lock);
    const place *places = (const place *)channel->places.bytes;
    size_t low = 0;
    for (size_t high = channel->places.size / sizeof *places; low < high;) {
        size_t middle = (low + high) / 2;
        if (places[middle].start < tag)
            low = middle + 1;
        else
            high = middle;
    }
    const place *last = low > 0 ? &places[low - 1] : NULL;
    if (last != NULL && size <= last->size && tag - 1 - last->start <= last->size - size) {
        found.bytes = last->bytes + (tag - 1 - last->start);
        channel->placed++;
    }
    pthread_mutex_unlock(&channel->place_lock);
    return found;
}

void ob_channel_attach(ob_channel *channel, ob_link *link)
{
    channel->link = link;
    ob_link_set_placer(link, find_place, channel);
}

void ob_channel_expect(ob_channel *channel, void *to, size_t size)
{
    uint64_t start = channel->expected > channel->read ? channel->expected : channel->read;
    channel->expected = start + size;
    if (size < OB_CHANNEL_LEAST_LOAN)
        return;
    ob_prefault_add(&channel->prefault, to, size);
    pthread_mutex_lock(&channel->place_lock);
    place *added = (place *)ob_buffer_extend(&channel->places, sizeof *added);
    if (added != NULL)
        *added = (place){start, size, to};
    pthread_mutex_unlock(&channel->place_lock);
}

bool ob_channel_end_places(ob_channel *channel)
{
    channel->expected = 0;
    ob_prefault_stop(&channel->prefault);
    if (channel->places.size == 0)
        return !channel->input_failed;
    pthread_mutex_lock(&channel->place_lock);
    channel->places.size = 0;
    /* A message that was cut off, or that named a place which is not its own. */
    bool is_in_use = channel->placed > 0 || (channel->is_placed && channel->unread > 0);
    pthread_mutex_unlock(&channel->place_lock);
    if (is_in_use) {
        ob_channel_refuse(channel);
        ob_link_reclaim(channel->link);
    }
    return !channel->input_failed;
}

static void note_message(ob_channel *channel)
{
    channel->is_placed = channel->places.size > 0 && ob_link_current_place(channel->link).bytes != NULL;
    if (!channel->is_placed)
        return;
    pthread_mutex_lock(&channel->place_lock);
    channel->placed--;
    pthread_mutex_unlock(&channel->place_lock);
}

static bool has_news(void *argument)
{
    ob_channel *channel = argument;
    if (channel->unread > 0 || channel->input_failed)
        return true;
    ob_status status = channel->link != NULL ? ob_link_poll(channel->link, &channel->unread) : OB_CLOSED;
    channel->input_failed = status != OB_OK && status != OB_AGAIN;
    if (channel->unread > 0)
        note_message(channel);
    return channel->unread > 0 || channel->input_failed;
}

bool ob_channel_is_ready(ob_channel *channel, bool spins)
{
    if (has_news(channel))
        return true;
    if (!spins)
        return false;
    ob_link_spin(channel->link, true);
    bool is_ready = ob_spin_until(has_news, channel);
    ob_link_spin(channel->link, false);
    return is_ready;
}

static bool take(ob_channel *channel, void *to, size_t size)
{
    channel->unread -= size;
    channel->read += size;
    if (channel->link != NULL)
        return ob_link_read(channel->link, to, size) == OB_OK;
    memcpy(to, channel->fed, size);
    channel->fed += size;
    return true;
}

static bool read_bytes(ob_channel *channel, uint8_t *to, size_t size, _Atomic uint64_t *progress)
{
    uint8_t dropped[16 << 10];
    for (size_t done = 0, run; done < size && !channel->input_failed; done += run) {
        for (bool spins = true; !ob_channel_is_ready(channel, spins); spins = false)
            ob_link_wait(channel->link, -1);
        run = ob_min(ob_min(size - done, channel->unread), to != NULL ? SIZE_MAX : sizeof dropped);
        if (!channel->input_failed && !take(channel, to != NULL ? to + done : dropped, run))
            channel->input_failed = true;
        if (progress != NULL)
            atomic_fetch_add_explicit(progress, run, memory_order_relaxed);
    }
    return !channel->input_failed;
}

bool ob_channel_refuse(ob_channel *channel)
{
    channel->input_failed = true;
    if (channel->link != NULL)
        ob_link_shutdown(channel->link);
    return false;
}

bool ob_channel_read(ob_channel *channel, void *to, size_t size, _Atomic uint64_t *progress)
{
    if (size > channel->payload_left)
        return ob_channel_refuse(channel);
    channel->payload_left -= size;
    ob_prefault_start(&channel->prefault);
    return read_bytes(channel, to, size, progress);
}

bool ob_channel_next(ob_channel *channel)
{
    ob_store_frame *frame = &channel->frame;
    if (!ob_channel_read(channel, NULL, channel->payload_left, NULL) ||
        !read_bytes(channel, (uint8_t *)frame, sizeof *frame, NULL))
        return false;
    ob_buffer_reset(&channel->head_bytes);
    bool is_sane = frame->head_size >= sizeof(ob_terms) && frame->head_size <= OB_STORE_MAX_HEAD;
    uint8_t *bytes = is_sane ? ob_buffer_extend(&channel->head_bytes, frame->head_size) : NULL;
    if (bytes == NULL || !read_bytes(channel, bytes, frame->head_size, NULL) ||
        !ob_head_parse(bytes, frame->head_size, &channel->head))
        return ob_channel_refuse(channel);
    channel->payload_left = frame->payload_size;
    return true;
}

bool ob_channel_flush(ob_channel *channel)
{
    if (channel->part_count > 0 && channel->link != NULL && !channel->output_failed)
        channel->output_failed = ob_link_send(channel->link, channel->parts, channel->part_count) != OB_OK;
    channel->written += channel->queued;
    channel->part_count = channel->queued = 0;
    return !channel->output_failed;
}

void ob_channel_write(ob_channel *channel, const void *bytes, size_t size, _Atomic uint64_t *progress)
{
    for (size_t done = 0, run; done < size && !channel->output_failed; done += run) {
        run = ob_min(size - done, OB_CHANNEL_CHUNK - channel->queued);
        channel->parts[channel->part_count++] = (struct iovec){(uint8_t *)bytes + done, run};
        channel->queued += run;
        if (channel->part_count == OB_CHANNEL_PARTS || channel->queued == OB_CHANNEL_CHUNK)
            ob_channel_flush(channel);
        if (progress != NULL)
            atomic_fetch_add_explicit(progress, run, memory_order_relaxed);
    }
}

void ob_channel_lend(ob_channel *channel, const void *bytes, size_t size, _Atomic uint64_t *progress)
{
    if (size < OB_CHANNEL_LEAST_LOAN || channel->link == NULL) {
        ob_channel_write(channel, bytes, size, progress);
        return;
    }
    ob_channel_flush(channel);
    for (size_t done = 0, run; done < size && !channel->output_failed; done += run) {
        run = ob_min(size - done, LENT_CHUNK);
        ob_link_terms terms = {
            .deadline = OB_NO_DEADLINE, .tag = channel->written + 1, .loan = OB_LINK_RECALLABLE, .urgent = true};
        struct iovec part = {(uint8_t *)bytes + done, run};
        channel->output_failed = ob_link_submit(channel->link, &part, 1, terms, &channel->last_loan) != OB_OK;
        channel->lent += run;
        channel->written += run;
        if (progress != NULL)
            atomic_fetch_add_explicit(progress, run, memory_order_relaxed);
    }
}

void ob_channel_await_loans(ob_channel *channel)
{
    int64_t patience = (int64_t)ob_min(channel->lent, OB_LINK_MAX_MESSAGE); /* 1 ns a byte, about what the copy takes */
    channel->lent = 0;
    if (patience > 0 && !channel->output_failed && !ob_channel_is_ready(channel, false))
        ob_link_await_acknowledgement(channel->link, channel->last_loan, ob_now() + patience);
}

void ob_channel_end_loans(ob_channel *channel)
{
    if (channel->link != NULL)
        ob_link_recall(channel->link);
}

void ob_channel_free(ob_channel *channel)
{
    ob_buffer_free(&channel->places);
    ob_buffer_free(&channel->head_bytes);
    ob_head_free(&channel->head);
}
