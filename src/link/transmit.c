/* A lane's queue of frames, written to its wire and kept until the peer has them. */
#include <string.h>

#include "base/doorbell.h"
#include "link/state.h"

/* A bulk lane's thread also has to read. */
enum { PIECES_A_TURN = 4 };

enum { BACKED_UP_FROM = 128 << 10, BACKED_UP_FRAMES = 64 };

static bool is_piece(const ob_frame *frame)
{
    return frame->header.kind == OB_FRAME_PIECE;
}

static size_t cost_in_queue(const ob_frame *frame)
{
    return frame->header.kind == OB_FRAME_MESSAGE ? ob_message_cost(frame->header.size) : 0;
}

bool ob_lane_is_backed_up(const ob_lane *lane)
{
    size_t size = 0, count = 0;
    for (const ob_frame *each = lane->out.unwritten; each != NULL && count < BACKED_UP_FRAMES; each = each->next) {
        size += each->header.size;
        count++;
    }
    return size >= BACKED_UP_FROM || count == BACKED_UP_FRAMES || atomic_load(&lane->backlog) > 0;
}

/* The frame that a new one follows. The first unwritten frame may have been begun, and so keeps its place. */
static ob_frame *predecessor(ob_lane *lane, const ob_frame *frame)
{
    if (ob_likely(lane->out.unwritten == NULL))
        return lane->out.oldest != NULL ? lane->out.newest : NULL;
    /* Messages and pieces take turns by size, so that neither starves. */
    if (is_piece(frame) || !is_piece(lane->out.newest) || lane->out.overtaking > OB_PIECE_SIZE)
        return lane->out.newest;
    lane->out.overtaking += sizeof frame->header + frame->header.size;
    return lane->out.last_numbered != NULL ? lane->out.last_numbered : lane->out.unwritten;
}

void ob_lane_enqueue(ob_lane *lane, ob_frame *frame)
{
    ob_frame *before = predecessor(lane, frame);
    ob_frame **place = before != NULL ? &before->next : &lane->out.oldest;
    frame->next = *place;
    *place = frame;
    if (frame->next == NULL)
        lane->out.newest = frame;
    if (!is_piece(frame))
        lane->out.last_numbered = frame;
    if (lane->out.unwritten == NULL)
        lane->out.unwritten = frame;
    lane->out.retained += cost_in_queue(frame);
}

void ob_lane_hand(ob_lane *lane, ob_frame *piece)
{
    atomic_fetch_add(&lane->link->retained, piece->header.size);
    atomic_fetch_add(&lane->backlog, 1);
    if (piece->is_recallable)
        atomic_fetch_add(&lane->recallable, 1);
    if (lane->index == 0) {
        pthread_mutex_lock(&lane->out.lock);
        ob_lane_enqueue(lane, piece);
        ob_lane_transmit(lane);
        pthread_mutex_unlock(&lane->out.lock);
        return;
    }
    atomic_fetch_add(&lane->link->striped, piece->header.size);
    piece->next = atomic_load(&lane->handed);
    while (!atomic_compare_exchange_weak(&lane->handed, &piece->next, piece)) {
    }
    ob_lane_wake_if_dozing(lane); /* pairs with the look at `handed` after the thread says that it dozes */
}

bool ob_lane_enqueue_handed(ob_lane *lane)
{
    if (atomic_load(&lane->handed) == NULL)
        return false;
    ob_frame *oldest = NULL, *next;
    for (ob_frame *each = atomic_exchange(&lane->handed, NULL); each != NULL; each = next) {
        next = each->next;
        each->next = oldest;
        oldest = each;
    }
    for (; oldest != NULL; oldest = next) {
        next = oldest->next;
        ob_lane_enqueue(lane, oldest);
    }
    return true;
}

static void release_oldest(ob_lane *lane)
{
    ob_frame *frame = lane->out.oldest;
    lane->out.oldest = frame->next;
    lane->out.released++;
    lane->out.retained -= cost_in_queue(frame);
    if (is_piece(frame))
        atomic_fetch_sub(&lane->link->retained, frame->header.size);
    if (frame->is_recallable)
        atomic_fetch_sub(&lane->recallable, 1);
    ob_frame_free(&lane->link->pool, frame);
}

void ob_lane_release_acknowledged(ob_lane *lane)
{
    uint64_t acknowledged = atomic_load(&lane->link->acknowledged);
    /* Not while a hello is awaited: it may have been written before these frames arrived on the old wire. */
    while (!lane->out.awaits_hello && lane->out.oldest != lane->out.unwritten &&
           lane->out.oldest->header.number <= acknowledged)
        release_oldest(lane);
}

void ob_lane_restart_output(ob_lane *lane, ob_hello hello)
{
    lane->out.own.header = (ob_frame_header){.size = sizeof hello, .kind = OB_FRAME_HELLO};
    lane->out.own.hello = hello;
    lane->out.parts[0] = (struct iovec){&lane->out.own, sizeof lane->out.own};
    lane->out.parts[1] = (struct iovec){0};
    lane->out.done = 0;
    lane->out.awaits_hello = lane->out.written > 0;
    lane->out.is_blocked = false;
    lane->out.reported = (ob_frame_header){0};
    atomic_store(&lane->report_is_due, ob_lane_has_news(lane));
}

bool ob_lane_rewind(ob_lane *lane, uint64_t received)
{
    if (!lane->out.awaits_hello)
        return received == 0;
    if (received < lane->out.released || received > lane->out.written)
        return false;
    while (lane->out.released < received)
        release_oldest(lane);
    bool has_numbered = lane->out.last_numbered != NULL;
    for (ob_frame *again = lane->out.oldest; again != lane->out.unwritten; again = again->next) {
        atomic_fetch_add(&lane->backlog, is_piece(again));
        if (!has_numbered && !is_piece(again))
            lane->out.last_numbered = again;
    }
    lane->out.unwritten = lane->out.oldest;
    lane->out.written = received;
    lane->out.awaits_hello = false;
    return true;
}

/* Only the main lane carries it, so that news never overtakes newer news. */
static void write_news(const ob_lane *lane, ob_frame_header *header)
{
    if (lane->index != 0)
        return;
    header->acknowledged = atomic_load(&lane->link->inbox.arrived);
    for (int size_class = 0; size_class < OB_SIZE_CLASSES; size_class++)
        header->taken[size_class] = atomic_load(&lane->link->taken[size_class]);
}

bool ob_lane_has_news(const ob_lane *lane)
{
    ob_frame_header news = {0};
    write_news(lane, &news);
    return news.acknowledged != lane->out.reported.acknowledged ||
           memcmp(news.taken, lane->out.reported.taken, sizeof news.taken) != 0;
}

static bool begin_frame(ob_lane *lane)
{
    ob_frame *frame = lane->out.awaits_hello ? NULL : lane->out.unwritten;
    ob_frame_header *header = frame != NULL ? &frame->header : NULL;
    if (atomic_load(&lane->report_is_due) && atomic_exchange(&lane->report_is_due, false) &&
        (frame == NULL || is_piece(frame) || lane->link->is_exiting)) {
        frame = NULL;
        header = &lane->out.own.header;
        *header =
            (ob_frame_header){.kind = lane->index == 0 && lane->link->is_exiting ? OB_FRAME_EXITING : OB_FRAME_REPORT};
    }
    if (header == NULL)
        return false;
    if (header->kind != OB_FRAME_PIECE) {
        write_news(lane, header);
        lane->out.reported = *header;
    }
    size_t lent = frame != NULL ? frame->outside_size : 0;
    lane->out.parts[0] = (struct iovec){header, sizeof *header + header->size - lent};
    lane->out.parts[1] = (struct iovec){lent > 0 ? frame->outside : NULL, lent};
    lane->out.done = 0;
    return true;
}

/* Returns whether it was a piece. */
static bool finish_frame(ob_lane *lane)
{
    lane->out.parts[0].iov_len = 0;
    if (lane->out.parts[0].iov_base == &lane->out.own)
        return false;
    bool was_piece = is_piece(lane->out.unwritten);
    if (lane->out.last_numbered == lane->out.unwritten)
        lane->out.last_numbered = NULL;
    lane->out.unwritten = lane->out.unwritten->next;
    lane->out.written++;
    if (was_piece) {
        ob_spin_note_bulk();
        lane->out.overtaking = 0;
        atomic_fetch_sub(&lane->backlog, 1);
        ob_link_note_change(lane->link);
    }
    return was_piece;
}

static void heed_recall(ob_lane *lane)
{
    if (ob_likely(atomic_load(&lane->recallable) == 0 || atomic_load(&lane->link->recalls) == 0))
        return;
    ob_lane_enqueue_handed(lane);
    ob_lane_copy_recallable(lane);
}

static ob_status write_frame(ob_lane *lane, ob_wire *wire)
{
    heed_recall(lane);
    if (lane->out.parts[1].iov_len > 0) {
        /* Lent memory is its owner's again once the link has stopped, or the peer has claimed to have the message. */
        if (atomic_load(&lane->link->is_stopped) ||
            lane->out.unwritten->header.number <= ob_link_acknowledged(lane->link))
            return ob_link_stop(lane->link, OB_BROKEN_RULES);
        ob_lane_preview(lane, lane->out.unwritten);
    }
    return ob_wire_write(wire, lane->out.parts, &lane->out.done);
}

void ob_lane_transmit(ob_lane *lane)
{
    ob_lane_enqueue_handed(lane);
    heed_recall(lane);
    ob_wire *wire = atomic_load(&lane->wire);
    if (ob_unlikely(wire == NULL || atomic_load(&wire->trouble) != 0 || atomic_load(&lane->link->is_stopped)))
        return;
    ob_status status = OB_OK;
    unsigned pieces = 0;
    while (status == OB_OK && (lane->out.parts[0].iov_len > 0 || begin_frame(lane))) {
        status = pieces < PIECES_A_TURN ? write_frame(lane, wire) : OB_AGAIN;
        if (status == OB_OK)
            pieces += finish_frame(lane);
    }
    if (status == OB_OK)
        status = ob_wire_flush(wire);
    atomic_store_explicit(&lane->fills_path, wire->connection->fills_path, memory_order_relaxed);
    bool was_blocked = lane->out.is_blocked;
    lane->out.is_blocked = status == OB_AGAIN;
    if (ob_unlikely(status != OB_OK) && lane->index == 0 && (status == OB_CLOSED || !was_blocked))
        ob_lane_wake(lane);
    ob_lane_release_acknowledged(lane);
}

void ob_link_report(ob_link *link)
{
    ob_lane *lane = ob_link_main_lane(link);
    atomic_store(&lane->report_is_due, true);
    if (pthread_mutex_trylock(&lane->out.lock) != 0) {
        ob_lane_wake(lane);
        return;
    }
    ob_lane_transmit(lane);
    pthread_mutex_unlock(&lane->out.lock);
}
