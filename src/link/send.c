/* Messages into frames. A small one leaves on the main lane at once, from the caller's thread. A large one is announced
 * there, and its pieces are dealt to the bulk lanes. */
#include <string.h>

#include "base/clock.h"
#include "base/fd.h"
#include "link/state.h"

/* Enough to keep a lane busy, and few enough that a piece is still in the cache when its turn comes. */
enum { BULK_BACKLOG = 4, MAIN_BACKLOG = 1 };

/* On a distant path, a small message of more than this travels as a large one while the main lane is backed up. */
enum { MAY_STAND_ASIDE_FROM = 16 << 10 };

/* From this size, a message that cannot be lent leaves sooner if the lanes copy it than if its sender does. */
enum { RECALLED_FROM = 4 << 20 };

typedef struct source {
    const struct iovec *part;
    size_t offset;
} source;

/* Takes the next run of bytes that lie together, up to `most`. */
static struct iovec next_run(source *from, size_t most)
{
    while (from->offset == from->part->iov_len) {
        from->part++;
        from->offset = 0;
    }
    struct iovec run = {(uint8_t *)from->part->iov_base + from->offset,
                        ob_min(most, from->part->iov_len - from->offset)};
    from->offset += run.iov_len;
    return run;
}

/* Copies the first `size` bytes of the body. */
static ob_frame *copy_into_frame(ob_link *link, ob_frame_header header, size_t size, source *from)
{
    ob_frame *frame = ob_frame_new(&link->pool, header, size);
    for (size_t done = 0; frame != NULL && done < size;) {
        struct iovec run = next_run(from, size - done);
        memcpy(frame->body + done, run.iov_base, run.iov_len);
        done += run.iov_len;
    }
    return frame;
}

/* How many of the next `size` bytes, at their end, may be lent. Parts of up to `always_copied` bytes may not. */
static size_t lendable_tail(source from, size_t size, size_t always_copied)
{
    struct iovec run = {0};
    for (size_t done = 0; done < size; done += run.iov_len)
        run = next_run(&from, size - done);
    return from.part->iov_len > always_copied ? run.iov_len : 0;
}

static ob_frame *make_piece(ob_link *link, ob_frame_header header, source *from, size_t lent, ob_link_terms terms)
{
    ob_frame *frame = copy_into_frame(link, header, header.size - lent, from);
    atomic_fetch_add(&link->copied, header.size - lent);
    if (frame != NULL && lent > 0) {
        frame->outside = next_run(from, lent).iov_base;
        frame->outside_size = (uint32_t)lent;
        frame->preview = terms.preview;
        frame->is_recallable = terms.loan == OB_LINK_RECALLABLE;
    }
    return frame;
}

/* The caller holds the main lane's `out.lock`. */
static bool has_room(ob_link *link, ob_size_class size_class)
{
    ob_lane *lane = ob_link_main_lane(link);
    /* Small messages that overtake a large one are taken at once, but acknowledged only with it. */
    size_t most_retained = 2 * (size_t)ob_window(OB_SMALL);
    if (ob_unlikely(lane->out.retained > most_retained))
        ob_lane_release_acknowledged(lane);
    return link->spent[size_class] - atomic_load(&link->credited[size_class]) <= ob_window(size_class) &&
           lane->out.retained <= most_retained;
}

/* Holds the main lane's `out.lock` if it returns OB_OK. */
static ob_status lock_with_room(ob_link *link, ob_size_class size_class, int64_t deadline)
{
    pthread_mutex_t *lock = &ob_link_main_lane(link)->out.lock;
    for (bool gives_up = false;;) {
        unsigned seen = atomic_load(&link->changes);
        pthread_mutex_lock(lock);
        bool has_failed = atomic_load(&link->failure) != NULL;
        if (ob_likely(!has_failed && has_room(link, size_class)))
            return OB_OK;
        pthread_mutex_unlock(lock);
        if (has_failed || gives_up)
            return has_failed ? OB_CLOSED : OB_AGAIN;
        gives_up = deadline == 0 || !ob_link_await_peer(link, seen, deadline);
        if (gives_up) {
            atomic_store(&link->wants_room, true); /* before a last look, so that room made after it is signalled */
            ob_link_try_ingest(link, false);
        }
    }
}

/* Gives `frame` its place in the order, and takes it over. */
static ob_status send_numbered(ob_link *link, ob_frame *frame, size_t size, int64_t deadline, uint64_t *number)
{
    ob_size_class size_class = frame->header.kind == OB_FRAME_MESSAGE ? OB_SMALL : OB_LARGE;
    ob_status status = lock_with_room(link, size_class, deadline);
    if (ob_unlikely(status != OB_OK)) {
        ob_frame_free(&link->pool, frame);
        return status;
    }
    ob_lane *lane = ob_link_main_lane(link);
    link->spent[size_class] += ob_message_cost(size);
    *number = frame->header.number = ++link->last_number;
    ob_lane_enqueue(lane, frame);
    ob_lane_transmit(lane);
    pthread_mutex_unlock(&lane->out.lock);
    return OB_OK;
}

/* A lane that is at work on its last piece comes before an idle one, whose waking would cost the sender a system call.
 */
static unsigned rank(const ob_lane *lane)
{
    unsigned backlog = atomic_load(&lane->backlog);
    return backlog < 2 && !(backlog == 1 && atomic_load(&lane->is_dozing)) ? 1 - backlog : backlog + 1;
}

static ob_lane *least_busy_lane(ob_link *link)
{
    ob_lane *best = ob_link_main_lane(link);
    unsigned count = atomic_load(&link->lane_count), least = UINT32_MAX;
    /* Equals take turns, so that every lane's congestion window stays open. */
    unsigned first = (unsigned)(atomic_load(&link->striped) / OB_PIECE_SIZE);
    for (unsigned i = 0; i + 1 < count; i++) {
        ob_lane *lane = &link->lanes[1 + (first + i) % (count - 1)];
        unsigned its_rank = rank(lane);
        if (its_rank < least && atomic_load(&lane->is_usable)) {
            best = lane;
            least = its_rank;
        }
    }
    return best;
}

/* Whether the oldest lane between the same addresses is another one, which fills that path alone. */
static bool is_spare(const ob_link *link, const ob_lane *lane)
{
    const ob_lane *oldest = lane;
    for (const ob_lane *each = link->lanes + 1; each < link->lanes + atomic_load(&link->lane_count); each++) {
        if (atomic_load(&each->is_usable) && atomic_load(&each->hosts) == atomic_load(&lane->hosts) &&
            atomic_load(&each->usable_since) < atomic_load(&oldest->usable_since))
            oldest = each;
    }
    return oldest != lane && atomic_load(&oldest->fills_path);
}

/* A distant connection starts slowly after a rest, and learns only its own share of the path. So as few as possible
 * are used, and always the same ones. They also queue what the spare lanes would have. */
static ob_lane *choose_distant_lane(ob_link *link, unsigned *most_backlog)
{
    ob_lane *best = ob_link_main_lane(link);
    unsigned usable = 0, used = 0, least = UINT32_MAX;
    for (ob_lane *lane = link->lanes + 1; lane < link->lanes + atomic_load(&link->lane_count); lane++) {
        if (!atomic_load(&lane->is_usable))
            continue;
        usable++;
        if (is_spare(link, lane))
            continue;
        used++;
        unsigned backlog = atomic_load(&lane->backlog);
        if (backlog < least) {
            best = lane;
            least = backlog;
        }
    }
    *most_backlog = used > 0 ? BULK_BACKLOG * usable / used : MAIN_BACKLOG;
    return best;
}

static ob_lane *choose_lane(ob_link *link, unsigned *most_backlog)
{
    if (atomic_load(&link->is_distant))
        return choose_distant_lane(link, most_backlog);
    ob_lane *lane = least_busy_lane(link);
    *most_backlog = lane->index == 0 ? MAIN_BACKLOG : BULK_BACKLOG;
    return lane;
}

/* The message is already promised, so past the deadline its pieces queue, however busy the lanes are. */
static ob_lane *await_lane(ob_link *link, int64_t deadline)
{
    for (;;) {
        unsigned seen = atomic_load(&link->changes), most_backlog;
        ob_lane *lane = choose_lane(link, &most_backlog);
        if (atomic_load(&lane->backlog) < most_backlog || atomic_load(&link->failure) != NULL ||
            !ob_link_await_change(link, seen, deadline))
            return lane;
    }
}

static ob_frame_header first_header(ob_frame_kind kind, size_t size, ob_link_terms terms)
{
    return (ob_frame_header){.size = (uint32_t)size,
                             .kind = kind,
                             .sequence = terms.sequence,
                             .flags = (terms.urgent ? OB_FRAME_URGENT : 0) | (terms.express ? OB_FRAME_EXPRESS : 0)};
}

static ob_status send_pieces(ob_link *link, source from, size_t size, ob_link_terms terms, size_t always_copied,
                             uint64_t *number)
{
    uint32_t message_size = (uint32_t)size;
    terms.urgent = false; /* a large message is acknowledged at once anyway */
    ob_frame_header header = first_header(OB_FRAME_ANNOUNCEMENT, sizeof message_size, terms);
    ob_frame *frame =
        copy_into_frame(link, header, header.size, &(source){.part = &(struct iovec){&message_size, header.size}});
    if (frame == NULL)
        return ob_link_stop(link, OB_NO_MEMORY_FOR_MESSAGE);
    ob_link_try_ingest(link, false); /* acknowledgements free the frames that this message can use */
    ob_status status = send_numbered(link, frame, size, terms.deadline, number);
    if (status != OB_OK)
        return status;
    /* The main lane has the one window that is not shared among lanes, and that the commands keep open. */
    bool is_alone = atomic_exchange(&link->last_large_number, *number) <= ob_link_acknowledged(link);
    bool is_distant = atomic_load(&link->is_distant), stays = is_distant && is_alone && size <= OB_LONG_TRANSFER;
    if (!stays)
        ob_link_note_large(link, is_distant ? OB_BULK_BEFORE_LANES : size);
    int64_t deadline = size > OB_PIECE_SIZE ? terms.deadline : 0; /* a small message waits only for its window */
    for (uint32_t i = 0; i < ob_piece_count(size) && !atomic_load(&link->is_stopped); i++) {
        header = (ob_frame_header){.size = (uint32_t)ob_min(size - i * OB_PIECE_SIZE, OB_PIECE_SIZE),
                                   .kind = OB_FRAME_PIECE,
                                   .number = *number,
                                   .tag = terms.tag,
                                   .piece = {message_size, i}};
        size_t lent = terms.loan != OB_LINK_COPIED ? lendable_tail(from, header.size, always_copied) : 0;
        if ((frame = make_piece(link, header, &from, lent, terms)) == NULL)
            ob_link_stop(link, OB_NO_MEMORY_FOR_MESSAGE);
        else
            ob_lane_hand(stays ? ob_link_main_lane(link) : await_lane(link, deadline), frame);
    }
    if (!atomic_load(&link->is_stopped) || ob_link_acknowledged(link) >= *number)
        return OB_OK;
    ob_link_reclaim(link);
    return OB_CLOSED;
}

/* For a device that reads memory after `send` has returned, which no recall could stop. */
static ob_status send_in_place(ob_link *link, source from, size_t size, ob_link_terms terms, uint64_t *number)
{
    terms.loan = OB_LINK_LENT;
    ob_status status = send_pieces(link, from, size, terms, OB_STABLE_PART, number);
    if (status == OB_OK && (status = ob_link_await_acknowledgement(link, *number, OB_NO_DEADLINE)) != OB_OK)
        ob_link_reclaim(link);
    return status;
}

static ob_status send_large(ob_link *link, source from, size_t size, ob_link_terms terms, uint64_t *number)
{
    bool can_recall = link->transport->in_place_from == 0;
    bool recalls = can_recall && terms.loan == OB_LINK_COPIED && size >= RECALLED_FROM;
    if (recalls)
        terms.loan = OB_LINK_RECALLABLE;
    else if (!can_recall && terms.loan == OB_LINK_RECALLABLE)
        terms.loan = OB_LINK_COPIED;
    ob_status status = send_pieces(link, from, size, terms, OB_LINK_ALWAYS_COPIED, number);
    if (recalls && status == OB_OK)
        ob_link_recall(link);
    return status;
}

/* As a piece, it can be overtaken. */
static bool should_stand_aside(ob_link *link, size_t size, ob_link_terms terms)
{
    if (ob_likely(size <= MAY_STAND_ASIDE_FROM) || terms.express || !atomic_load(&link->is_distant))
        return false;
    ob_lane *lane = ob_link_main_lane(link);
    pthread_mutex_lock(&lane->out.lock);
    bool is_backed_up = ob_lane_is_backed_up(lane);
    pthread_mutex_unlock(&lane->out.lock);
    return is_backed_up;
}

ob_status ob_link_submit(ob_link *link, const struct iovec *parts, size_t count, ob_link_terms terms, uint64_t *number)
{
    size_t size = 0;
    for (size_t i = 0; i < count; i++) {
        if (ob_unlikely(parts[i].iov_len > OB_LINK_MAX_MESSAGE - size))
            return OB_INVALID;
        size += parts[i].iov_len;
    }
    /* Before any lock: in the child of a fork one may be held by a thread that no longer exists. */
    if (ob_unlikely(atomic_load(&link->failure) != NULL))
        return OB_CLOSED;
    uint64_t unwanted = 0;
    number = number != NULL ? number : &unwanted;
    source from = {.part = parts};
    size_t in_place_from = link->transport->in_place_from;
    if (in_place_from > 0 && size >= in_place_from && terms.deadline == OB_NO_DEADLINE && terms.loan != OB_LINK_LENT)
        return send_in_place(link, from, size, terms, number);
    if (size > OB_PIECE_SIZE)
        return send_large(link, from, size, terms, number);
    if (should_stand_aside(link, size, terms))
        return send_large(link, from, size, (ob_link_terms){terms.deadline, .sequence = terms.sequence}, number);
    ob_frame *frame = copy_into_frame(link, first_header(OB_FRAME_MESSAGE, size, terms), size, &from);
    if (ob_unlikely(frame == NULL))
        return ob_link_stop(link, OB_NO_MEMORY_FOR_MESSAGE);
    return send_numbered(link, frame, size, terms.deadline, number);
}

ob_status ob_link_send(ob_link *link, const struct iovec *parts, size_t count)
{
    return ob_link_submit(link, parts, count, (ob_link_terms){.deadline = OB_NO_DEADLINE}, NULL);
}

uint8_t ob_link_thread_sequence(void)
{
    static atomic_uint threads;
    static _Thread_local uint8_t sequence;
    if (sequence == 0)
        sequence = (uint8_t)(1 + atomic_fetch_add(&threads, 1) % UINT8_MAX);
    return sequence;
}

uint64_t ob_link_acknowledged(const ob_link *link)
{
    return atomic_load(&link->acknowledged);
}

ob_status ob_link_await_acknowledgement(ob_link *link, uint64_t number, int64_t deadline)
{
    for (;;) {
        unsigned seen = atomic_load(&link->changes);
        bool is_over = atomic_load(&link->is_stopped) || atomic_load(&link->is_ended);
        if (ob_link_acknowledged(link) >= number)
            return OB_OK;
        if (is_over)
            return OB_CLOSED;
        if (!ob_link_await_peer(link, seen, deadline))
            return OB_TIMED_OUT;
    }
}
