#include "stub_link.h"

#include <string.h>

#include "base/fd.h"
#include "link/state.h"

static const ob_transport no_transport = {.is_always_armed = true};
static fuzz_peer peer;
static ob_link *_Atomic recorded[2];
static int recording;
static bool (*gate)(void);

fuzz_input fuzz_tape;

ob_link *fuzz_link_new(fuzz_peer given)
{
    peer = given;
    return ob_link_new(&no_transport, &(ob_link_settings){0});
}

static void add_frame(ob_link *link, ob_frame *frame, const void *body)
{
    size_t own = ob_frame_own_size(frame);
    memcpy(frame->body, body, own);
    if (frame->outside != NULL)
        memcpy(frame->outside, (const uint8_t *)body + own, frame->outside_size);
    CHECK(ob_inbox_add(link, frame, &(bool){false}) == NULL);
}

void fuzz_link_deliver(ob_link *link, fuzz_input message, uint64_t tag)
{
    uint32_t size = (uint32_t)message.size;
    ob_frame_header header = {size, OB_FRAME_MESSAGE, .number = link->inbox.announced + 1};
    if (tag == 0 || size == 0) {
        add_frame(link, ob_frame_new(&link->pool, header, size), message.bytes);
        return;
    }
    ob_frame_header announcement = {sizeof size, OB_FRAME_ANNOUNCEMENT, .number = header.number};
    add_frame(link, ob_frame_new(&link->pool, announcement, sizeof size), &size);
    header = (ob_frame_header){size, OB_FRAME_PIECE, .number = header.number, .tag = tag, .piece = {size}};
    ob_frame *piece;
    CHECK(ob_inbox_expect(link, &header, &piece) == NULL);
    add_frame(link, piece, message.bytes);
}

void fuzz_tape_add(ob_buffer *tape, fuzz_input message)
{
    CHECK(message.size <= UINT16_MAX);
    FUZZ_APPEND(tape, uint16_t, message.size);
    fuzz_append(tape, message.bytes, message.size);
}

fuzz_input fuzz_tape_next(fuzz_input *tape)
{
    uint16_t size;
    fuzz_take(tape, &size, sizeof size);
    return fuzz_take_part(tape, size);
}

void fuzz_link_play(ob_link *link)
{
    fuzz_input message = fuzz_tape_next(&fuzz_tape);
    if (message.size > 0)
        fuzz_link_deliver(link, message, 0);
    else
        ob_link_stop(link, "the tape has ended");
}

void fuzz_link_record(ob_link *link, int fd, bool (*may_read)(void))
{
    gate = may_read;
    recorded[recorded[0] != NULL] = link;
    recording = fd;
}

static bool is_stub(const ob_link *link)
{
    return link != NULL && link->transport == &no_transport;
}

static bool is_recorded(const ob_link *link)
{
    return link == recorded[0] || link == recorded[1];
}

WRAP(ob_link_poll);
ob_status wrapped_ob_link_poll(ob_link *link, size_t *size)
{
    if (is_recorded(link) && gate != NULL && !gate())
        return OB_AGAIN;
    ob_status status = real_ob_link_poll(link, size);
    if (status == OB_AGAIN && is_stub(link)) {
        peer.speak(link);
        status = real_ob_link_poll(link, size);
    }
    if (status == OB_OK && is_recorded(link))
        CHECK(*size <= UINT16_MAX && ob_fd_write(recording, &(uint16_t){*size}, sizeof(uint16_t)));
    return status;
}

WRAP(ob_link_read);
ob_status wrapped_ob_link_read(ob_link *link, void *to, size_t size)
{
    ob_status status = real_ob_link_read(link, to, size);
    if (status == OB_OK && is_recorded(link))
        CHECK(ob_fd_write(recording, to, size));
    return status;
}

static ob_status drop(const ob_link *link, const struct iovec *parts, size_t count)
{
    ob_buffer message = {0};
    for (size_t i = 0; i < count; i++)
        fuzz_append(&message, parts[i].iov_base, parts[i].iov_len);
    if (peer.hear != NULL)
        peer.hear((fuzz_input){message.bytes, message.size});
    ob_buffer_free(&message);
    return atomic_load(&link->failure) == NULL ? OB_OK : OB_CLOSED;
}

WRAP(ob_link_send);
ob_status wrapped_ob_link_send(ob_link *link, const struct iovec *parts, size_t count)
{
    return is_stub(link) ? drop(link, parts, count) : real_ob_link_send(link, parts, count);
}

WRAP(ob_link_submit);
ob_status wrapped_ob_link_submit(ob_link *link, const struct iovec *parts, size_t count, ob_link_terms terms,
                                 uint64_t *number)
{
    return is_stub(link) ? drop(link, parts, count) : real_ob_link_submit(link, parts, count, terms, number);
}

WRAP(ob_link_close);
void wrapped_ob_link_close(ob_link *link)
{
    if (is_stub(link))
        ob_link_stop(link, "closed"); /* or it would wait for its goodbye to be acknowledged */
    for (size_t i = 0; i < OB_COUNT(recorded); i++)
        atomic_compare_exchange_strong(&recorded[i], &(ob_link *){link}, NULL);
    real_ob_link_close(link);
}
