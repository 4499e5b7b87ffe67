/* A link's frames, from the bytes on two lanes to the messages that its receiver reads. No thread runs, and the bytes
 * are plain, as they are once TLS has opened them. */
#include <stdlib.h>
#include <string.h>

#include "fuzz.h"
#include "link/state.h"

/* An input is a row of steps. Each starts with a byte: one of these, times LANES, plus a lane. */
enum {
    ARRIVE,  /* a byte of length, and that many bytes */
    FILL,    /* a 32-bit count of zeroes that arrive, which spares the input the bodies of large frames */
    RECEIVE, /* every message that is ready */
    SEND,    /* a small message, which the peer may then acknowledge */
    CUT,     /* the lane gets a new wire */
    STEPS
};
enum { LANES = 2, MOST_PLACES = 4, LARGEST_PLACE = 1 << 20, PLACE_OFFSET = 8 };

typedef struct connection {
    ob_connection base;
    fuzz_input arrived; /* null bytes: zeroes */
} connection;

typedef struct rig {
    ob_link *link;
    void *places[MOST_PLACES];
    size_t place_count, received;
    uint64_t last_of_sequence[UINT8_MAX + 1];
} rig;

static const ob_transport transport;

static ob_status establish(const ob_establishment *from, ob_connection **made, ob_error *error)
{
    (void)from, (void)error;
    connection *own = calloc(1, sizeof *own);
    own->base.transport = &transport;
    *made = &own->base;
    return OB_OK;
}

static ob_flow drop(ob_connection *to, const struct iovec *parts, size_t count, size_t *moved)
{
    (void)to;
    *moved = 0;
    for (size_t i = 0; i < count; *moved += parts[i++].iov_len)
        fuzz_touch(parts[i].iov_base, parts[i].iov_len);
    return OB_FLOW_MOVED;
}

static ob_flow receive(ob_connection *from, void *to, size_t capacity, size_t *moved)
{
    fuzz_input *arrived = &((connection *)from)->arrived;
    *moved = ob_min(capacity, arrived->size);
    if (arrived->bytes != NULL) {
        fuzz_take(arrived, to, *moved);
    } else {
        memset(to, 0, *moved);
        arrived->size -= *moved;
    }
    return *moved > 0 ? OB_FLOW_MOVED : OB_FLOW_BLOCKED;
}

static bool watch(ob_connection *watched, short direction, struct pollfd *wait)
{
    (void)watched;
    *wait = (struct pollfd){.fd = -1, .events = direction};
    return true;
}

static void close_connection(ob_connection *closed, bool orderly)
{
    (void)orderly;
    free(closed);
}

static const ob_transport transport = {
    .establish = establish, .send = drop, .receive = receive, .watch = watch, .close = close_connection};

static ob_link_place place(void *context, uint64_t tag, size_t size)
{
    (void)tag;
    rig *self = context;
    if (self->place_count == MOST_PLACES || size <= PLACE_OFFSET || size > LARGEST_PLACE)
        return (ob_link_place){0};
    self->places[self->place_count] = malloc(size - PLACE_OFFSET);
    return (ob_link_place){self->places[self->place_count++], PLACE_OFFSET};
}

static void connect_lane(ob_lane *lane)
{
    ob_wire *wire;
    CHECK(ob_wire_open(&transport, &(ob_establishment){-1, .settings = &lane->link->settings}, &wire, NULL) == OB_OK);
    ob_lane_install(lane, wire);
}

static void arrive(ob_lane *lane, fuzz_input bytes)
{
    if (atomic_load(&lane->wire) == NULL)
        connect_lane(lane);
    connection *to = (connection *)atomic_load(&lane->wire)->connection;
    to->arrived = bytes;
    pthread_mutex_lock(&lane->in.lock);
    while (to->arrived.size > 0 && !atomic_load(&lane->link->is_stopped))
        ob_lane_ingest(lane, false);
    pthread_mutex_unlock(&lane->in.lock);
}

static void receive_all(rig *self)
{
    for (size_t size; ob_link_poll(self->link, &size) == OB_OK; self->received++) {
        const ob_message *message = self->link->current; /* null if it is empty */
        if (message != NULL && !message->is_express) {
            CHECK(message->number > self->last_of_sequence[message->sequence]);
            self->last_of_sequence[message->sequence] = message->number;
        }
        uint8_t *bytes = malloc(size + 1);
        CHECK(ob_link_read(self->link, bytes, size) == OB_OK);
        free(bytes);
    }
}

static void take_step(rig *self, fuzz_input *input)
{
    uint8_t step = fuzz_take_byte(input);
    ob_lane *lane = &self->link->lanes[step % LANES];
    uint32_t count;
    switch (step / LANES % STEPS) {
    case ARRIVE:
        count = fuzz_take_byte(input);
        arrive(lane, fuzz_take_part(input, count));
        break;
    case FILL:
        fuzz_take(input, &count, sizeof count);
        arrive(lane, (fuzz_input){NULL, ob_min(count, OB_PIECE_SIZE)});
        break;
    case RECEIVE:
        receive_all(self);
        break;
    case SEND:
        ob_link_submit(self->link, &(struct iovec){&step, 1}, 1, (ob_link_terms){0}, NULL);
        break;
    default:
        connect_lane(lane);
    }
}

static bool parse_frames(fuzz_input input)
{
    rig self = {ob_link_new(&transport, &(ob_link_settings){0})};
    ob_link_set_placer(self.link, place, &self);
    while (input.size > 0 && !atomic_load(&self.link->is_stopped))
        take_step(&self, &input);
    receive_all(&self);
    bool is_good = self.received > 0 && !atomic_load(&self.link->is_stopped);
    for (size_t i = 0; i < LANES; i++)
        ob_lane_drop(&self.link->lanes[i], false);
    ob_link_release(self.link);
    while (self.place_count > 0)
        free(self.places[--self.place_count]);
    return is_good;
}

fuzz_parser *const fuzz_parsers[] = {parse_frames, NULL};

/* A null body is zeroes. */
static void add_frame(ob_buffer *seed, uint8_t lane, ob_frame_header header, const void *body)
{
    FUZZ_APPEND(seed, uint8_t[2], ARRIVE * LANES + lane, sizeof header + (body != NULL ? header.size : 0));
    fuzz_append(seed, &header, sizeof header);
    if (body != NULL) {
        fuzz_append(seed, body, header.size);
        return;
    }
    FUZZ_APPEND(seed, uint8_t, FILL * LANES + lane);
    FUZZ_APPEND(seed, uint32_t, header.size);
}

static void add_hello(ob_buffer *seed, uint8_t lane, uint64_t received)
{
    add_frame(seed, lane, (ob_frame_header){sizeof(ob_hello), OB_FRAME_HELLO}, &(ob_hello){received});
}

static void seed_small_messages(void)
{
    ob_buffer seed = {0};
    add_hello(&seed, 0, 0);
    FUZZ_APPEND(&seed, uint8_t[2], SEND * LANES, SEND * LANES);
    add_frame(&seed, 0, (ob_frame_header){3, OB_FRAME_MESSAGE, 0, OB_FRAME_URGENT, 1, {1}}, "abc");
    FUZZ_APPEND(&seed, uint8_t[2], RECEIVE * LANES, CUT * LANES);
    add_hello(&seed, 0, 1);
    add_frame(&seed, 0, (ob_frame_header){0, OB_FRAME_REPORT, .acknowledged = 2, .taken = {322}}, "");
    add_frame(&seed, 0, (ob_frame_header){0, OB_FRAME_EXITING}, "");
    add_frame(&seed, 0, (ob_frame_header){0, OB_FRAME_GOODBYE, .number = 2}, "");
    fuzz_seed_buffer(parse_frames, &seed);
}

static void seed_large_message(uint32_t size, uint64_t tag)
{
    ob_buffer seed = {0};
    add_hello(&seed, 0, 0);
    add_hello(&seed, 1, 0);
    add_frame(&seed, 0, (ob_frame_header){sizeof size, OB_FRAME_ANNOUNCEMENT, .number = 1}, &size);
    add_frame(&seed, 0, (ob_frame_header){1, OB_FRAME_MESSAGE, .number = 2}, "a");
    add_frame(&seed, 0, (ob_frame_header){1, OB_FRAME_MESSAGE, 0, OB_FRAME_EXPRESS, 3}, "b");
    for (uint32_t index = ob_piece_count(size); index-- > 0;) {
        uint32_t piece = ob_min(size - index * OB_PIECE_SIZE, OB_PIECE_SIZE);
        add_frame(&seed, 1 - index,
                  (ob_frame_header){piece, OB_FRAME_PIECE, .number = 1, .tag = tag, .piece = {size, index}}, NULL);
    }
    fuzz_seed_buffer(parse_frames, &seed);
}

void fuzz_make_seeds(void)
{
    seed_small_messages();
    for (uint64_t tag = 0; tag < 2; tag++) {
        seed_large_message(40, tag);
        seed_large_message(OB_PIECE_SIZE + 5, tag);
    }
}
