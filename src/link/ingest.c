/* Frames out of a lane's wire. */
#include <string.h>

#include "base/doorbell.h"
#include "link/state.h"

/* So that a busy wire does not keep its reader for ever. */
enum { READS_A_TURN = 8 };

static const char *take_hello(ob_lane *lane, const ob_frame *frame)
{
    if (frame->header.kind != OB_FRAME_HELLO || frame->header.size != sizeof lane->in.hello)
        return OB_BROKEN_RULES;
    memcpy(&lane->in.hello, frame->body, sizeof lane->in.hello);
    lane->in.is_greeted = true;
    lane->in.is_direct = ob_socket_ends_agree(atomic_load(&lane->wire)->ends, lane->in.hello.ends);
    pthread_mutex_lock(&lane->out.lock);
    bool is_possible = ob_lane_rewind(lane, lane->in.hello.received);
    pthread_mutex_unlock(&lane->out.lock);
    ob_lane_wake(lane);
    return is_possible ? NULL : OB_BROKEN_RULES;
}

static const char *take_news(ob_link *link, const ob_frame_header *header)
{
    if (ob_unlikely(header->acknowledged > atomic_load(&link->last_number)))
        return OB_BROKEN_RULES;
    bool is_new = header->acknowledged > atomic_load(&link->acknowledged);
    if (is_new)
        atomic_store_explicit(&link->acknowledged, header->acknowledged, memory_order_release);
    for (int size_class = 0; size_class < OB_SIZE_CLASSES; size_class++) {
        is_new |= header->taken[size_class] != atomic_load(&link->credited[size_class]);
        atomic_store_explicit(&link->credited[size_class], header->taken[size_class], memory_order_release);
    }
    if (!is_new)
        return NULL;
    ob_link_note_change(link);
    if (ob_unlikely(atomic_load(&link->wants_room)) && atomic_exchange(&link->wants_room, false))
        ob_link_signal(link);
    return NULL;
}

/* Takes over `frame`. */
static const char *take_counted(ob_lane *lane, ob_frame *frame)
{
    ob_link *link = lane->link;
    bool is_goodbye = frame->header.kind == OB_FRAME_GOODBYE, completes_large = false;
    bool is_urgent = (frame->header.flags & OB_FRAME_URGENT) != 0;
    const char *problem = ob_inbox_add(link, frame, &completes_large);
    if (ob_unlikely(problem != NULL))
        return problem;
    lane->in.received++;
    if (ob_unlikely(is_goodbye)) {
        ob_link_fail(link, ob_wire_explain(OB_WIRE_CLOSED));
        atomic_store(&link->peer_has_left, true);
    }
    if (is_urgent || completes_large)
        ob_link_report(link);
    if (ob_unlikely(atomic_load(&link->peer_has_left)))
        ob_lane_wake(ob_link_main_lane(link));
    else if (lane->index == 0)
        ob_lane_wake_if_dozing(lane); /* it acknowledges later, unless a message of ours has by then */
    return NULL;
}

/* Takes over `frame`. Returns why the link must stop, or null. */
static const char *take_frame(ob_lane *lane, ob_frame *frame)
{
    uint8_t kind = frame->header.kind;
    const char *problem = OB_BROKEN_RULES;
    if (ob_unlikely(!lane->in.is_greeted)) {
        problem = take_hello(lane, frame);
    } else if (kind == OB_FRAME_PIECE) {
        atomic_fetch_add(&lane->link->pieces_received, 1);
        ob_spin_note_bulk();
        return take_counted(lane, frame);
    } else if (lane->index != 0) {
        problem = kind == OB_FRAME_REPORT ? NULL : OB_BROKEN_RULES;
    } else if (kind == OB_FRAME_EXITING) {
        atomic_store(&lane->link->peer_is_exiting, true);
        problem = take_news(lane->link, &frame->header);
    } else if (kind <= OB_FRAME_GOODBYE || kind == OB_FRAME_REPORT) {
        problem = take_news(lane->link, &frame->header);
        if (problem == NULL && kind != OB_FRAME_REPORT)
            return take_counted(lane, frame);
    }
    ob_frame_free(&lane->link->pool, frame);
    return problem;
}

/* Reads the bytes from `start` to `end` of a header or body, of which `in.done` have come. */
static ob_status read_part(ob_lane *lane, ob_wire *wire, void *to, size_t start, size_t end)
{
    size_t before = lane->in.done - start, done = before;
    ob_status status = ob_wire_read(wire, to, end - start, &done);
    lane->in.heard += done - before;
    lane->in.done = start + done;
    return status;
}

static const char *make_frame(ob_lane *lane)
{
    const ob_frame_header *header = &lane->in.header;
    if (ob_unlikely(header->size > OB_PIECE_SIZE))
        return OB_BROKEN_RULES;
    if (header->kind == OB_FRAME_PIECE)
        return lane->in.is_greeted ? ob_inbox_expect(lane->link, header, &lane->in.frame) : OB_BROKEN_RULES;
    lane->in.frame = ob_frame_new(&lane->link->pool, *header, header->size);
    return ob_likely(lane->in.frame != NULL) ? NULL : OB_NO_MEMORY_FOR_MESSAGE;
}

static ob_status read_frame(ob_lane *lane, ob_wire *wire)
{
    ob_link *link = lane->link;
    ob_status status;
    if (lane->in.frame == NULL) {
        if ((status = read_part(lane, wire, &lane->in.header, 0, sizeof lane->in.header)) != OB_OK)
            return status;
        lane->in.done = 0;
        const char *problem = make_frame(lane);
        if (ob_unlikely(problem != NULL))
            return ob_link_stop(link, problem);
    }
    ob_frame *frame = lane->in.frame;
    size_t own = ob_frame_own_size(frame);
    if ((status = read_part(lane, wire, frame->body, 0, own)) != OB_OK ||
        (own < frame->header.size &&
         (status = read_part(lane, wire, frame->outside, own, frame->header.size)) != OB_OK))
        return status;
    lane->in.done = 0;
    lane->in.frame = NULL;
    const char *problem = take_frame(lane, frame);
    return ob_likely(problem == NULL) ? OB_OK : ob_link_stop(link, problem);
}

void ob_lane_ingest(ob_lane *lane, bool is_receiver)
{
    ob_link *link = lane->link;
    ob_wire *wire = atomic_load(&lane->wire);
    if (ob_unlikely(wire == NULL || atomic_load(&link->is_stopped) || atomic_load(&wire->trouble) == OB_WIRE_DAMAGED))
        return;
    wire->reads_left = READS_A_TURN;
    ob_status status;
    bool has_ready;
    do {
        status = read_frame(lane, wire);
        has_ready = atomic_load(&link->inbox.has_ready);
        if (has_ready && !is_receiver)
            ob_link_signal(link);
    } while (status == OB_OK && !(has_ready && is_receiver));
    atomic_store_explicit(&lane->in.has_buffered, status == OB_OK && ob_wire_has_buffered_input(wire),
                          memory_order_relaxed);
    if (ob_unlikely(status == OB_CLOSED))
        ob_lane_wake(lane);
}

void ob_link_try_ingest(ob_link *link, bool is_receiver)
{
    ob_lane *lane = ob_link_main_lane(link);
    if (pthread_mutex_trylock(&lane->in.lock) == 0) {
        ob_lane_ingest(lane, is_receiver);
        pthread_mutex_unlock(&lane->in.lock);
    }
}
