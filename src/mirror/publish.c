/* Finding and sending this party's changes. */
#include "base/clock.h"
#include "base/compiler.h"
#include "mirror/replica_state.h"

enum {
    MOST_PASSES = 4,              /* before the writer is taken to be still at work */
    ACKNOWLEDGE_AFTER = 64 << 10, /* bytes of diffs; the host keeps them until the device says that it has them */
};
#define LONGEST_HOLD (50 * OB_MILLISECOND)

static bool has_watched_lines(const ob_replica_range *range)
{
    const ob_page_set *watched = &range->watched;
    return range->twin.lines > watched->pages * OB_PAGE_LINES || ob_page_set_next(watched, 0) < watched->pages;
}

static void compare_watched(ob_replica_range *range, bool leave_lone_words, ob_twin_changes *changes)
{
    const ob_page_set *watched = &range->watched;
    size_t tail = ob_page_line(range, watched->pages);
    ob_twin_compare(&range->twin, 0, range->first_page_line, leave_lone_words, changes);
    for (size_t page = 0; (page = ob_page_set_next(watched, page)) < watched->pages; page++)
        ob_twin_compare(&range->twin, ob_page_line(range, page), OB_PAGE_LINES, leave_lone_words, changes);
    ob_twin_compare(&range->twin, tail, range->twin.lines - tail, leave_lone_words, changes);
}

/* Page tables would not do: they show no write by a GPU, and none through a page that Linux has pinned, as for
 * io_uring, O_DIRECT and RDMA. */
static ob_twin_changes compare_all(ob_replica *replica, bool leave_lone_words)
{
    ob_twin_changes changes = {0};
    for (ob_replica_range *r = replica->ranges; r < replica->ranges + replica->count; r++)
        if (has_watched_lines(r) && ob_replica_can_reach(r))
            compare_watched(r, leave_lone_words, &changes);
    return changes;
}

/* A pass may read data just before it is written and its flag just after. A pass that finds nothing proves that no such
 * data is missing. Returns whether there is something to send now. */
static bool gather(ob_replica *replica, ob_replica_urgency urgency)
{
    ob_twin_changes changes = compare_all(replica, false);
    if (changes.lines == 0)
        return replica->held_since != 0;
    if (replica->held_since == 0)
        replica->held_since = ob_now();
    for (int pass = 1; pass < MOST_PASSES; pass++) {
        changes = compare_all(replica, false);
        if (changes.lines == 0)
            return true;
    }
    if (urgency == OB_REPLICA_WHEN_SETTLED && changes.fresh_lines > 0 && ob_now() - replica->held_since < LONGEST_HOLD)
        return false;
    /* The writer does not pause. Fetch the data of the flags seen so far, and no new flag. */
    compare_all(replica, true);
    return true;
}

/* The order of writes is lost, so lines are stored in the order of how much they look like a flag. */
typedef enum likeness { INSIDE_DATA, EDGE_OF_DATA, LONE_WORD, LONE_WORD_IN_TINY_RANGE, LIKENESSES } likeness;

static bool changes_adjoin(uint64_t mask, uint64_t next_mask)
{
    return ob_mask_of_word(mask, OB_LINE_WORDS - 1) != 0 && ob_mask_of_word(next_mask, 0) != 0;
}

static likeness likeness_of(const ob_twin *twin, size_t line)
{
    uint64_t mask = twin->unsent[line];
    uint64_t before = line > 0 ? twin->unsent[line - 1] : 0,
             after = line + 1 < twin->lines ? twin->unsent[line + 1] : 0;
    if (before != 0 && after != 0)
        return INSIDE_DATA;
    if (ob_mask_words(mask) > 1 || changes_adjoin(before, mask) || changes_adjoin(mask, after))
        return EDGE_OF_DATA;
    return twin->end - twin->start > OB_LINE_BYTES ? LONE_WORD : LONE_WORD_IN_TINY_RANGE;
}

/* Writes the lines of one likeness, and notes in `present` which others there are. */
static bool write_lines(ob_diff_writer *writer, const ob_replica_range *r, likeness wanted, bool *present)
{
    const ob_twin *twin = &r->twin;
    for (size_t index = 0; (index = ob_twin_next_unsent(twin, index)) < twin->lines; index++) {
        likeness found = likeness_of(twin, index);
        present[found] = true;
        if (found != wanted)
            continue;
        ob_diff_line line = {r->id, wanted != INSIDE_DATA, index, twin->unsent[index], twin->copy[index]};
        if (!ob_diff_append(writer, &line))
            return false;
    }
    return true;
}

static bool write_unsent(ob_replica *replica, ob_diff_writer *writer)
{
    bool present[LIKENESSES] = {[INSIDE_DATA] = true};
    for (likeness wanted = INSIDE_DATA; wanted < LIKENESSES; wanted++)
        for (size_t i = 0; i < replica->count && present[wanted]; i++)
            if (!write_lines(writer, &replica->ranges[i], wanted, present))
                return false;
    for (size_t i = 0; i < replica->count; i++)
        ob_twin_mark_sent(&replica->ranges[i].twin);
    replica->held_since = 0;
    return true;
}

/* A value may begin in the line before a run, or end in the one after it. */
static bool is_allowed(const ob_replica *replica)
{
    bool may = true;
    for (size_t i = 0; replica->observer.may_send != NULL && i < replica->count; i++) {
        const ob_twin *twin = &replica->ranges[i].twin;
        for (size_t first = 0, end; (first = ob_twin_next_unsent(twin, first)) < twin->lines; first = end) {
            for (end = first + 1; end < twin->lines && twin->unsent[end] != 0;)
                end++;
            size_t from = first * OB_LINE_WORDS - (first > 0), to = end * OB_LINE_WORDS + (end < twin->lines);
            may &= replica->observer.may_send(replica->context, (const uint64_t *)twin->copy + from,
                                              (to - from) * sizeof(uint64_t));
        }
    }
    return may;
}

static ob_status make_diffs(ob_replica *replica, ob_replica_urgency urgency, bool is_forced, ob_diff_writer *writer)
{
    if (gather(replica, urgency) && (is_allowed(replica) || is_forced) && !write_unsent(replica, writer))
        return OB_NO_MEMORY;
    if (writer->first == NULL) {
        if (replica->side == OB_REPLICA_HOST || replica->bytes_to_acknowledge < ACKNOWLEDGE_AFTER)
            return OB_AGAIN;
        if (!ob_diff_begin(writer))
            return OB_NO_MEMORY;
    }
    replica->bytes_to_acknowledge = 0;
    for (ob_diff *diff = writer->first; diff != NULL; diff = diff->next)
        diff->header =
            (ob_diff_header){.number = ++replica->sent, .applied = replica->applied, .follows = diff->next != NULL};
    return OB_OK;
}

/* The caller holds `send_lock`. */
static ob_status publish(ob_replica *replica, ob_replica_urgency urgency, bool is_forced)
{
    ob_diff_writer writer = {0};
    ob_replica_lock(replica);
    ob_replica_drop_acknowledged(replica);
    ob_status status = make_diffs(replica, urgency, is_forced, &writer);
    bool keep = status == OB_OK && replica->side == OB_REPLICA_HOST;
    if (keep) {
        *replica->kept_end = writer.first;
        replica->kept_end = &writer.last->next;
    }
    ob_replica_unlock(replica);

    for (const ob_diff *diff = writer.first; diff != NULL && status == OB_OK; diff = diff->next)
        status = replica->send(replica->context, diff->bytes, diff->size);
    if (!keep)
        ob_diff_free_list(writer.first);
    return status;
}

ob_status ob_replica_flush(ob_replica *replica)
{
    return publish(replica, OB_REPLICA_NOW, true);
}

ob_status ob_replica_publish(ob_replica *replica, ob_replica_urgency urgency)
{
    pthread_mutex_lock(&replica->send_lock);
    ob_status status = publish(replica, urgency, false);
    pthread_mutex_unlock(&replica->send_lock);
    return status;
}
