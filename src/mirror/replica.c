#include "mirror/replica.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/compiler.h"
#include "memwatch/mappings.h"
#include "mirror/diff.h"

enum {
    MOST_PASSES = 4,              /* before the writer is taken to be still at work */
    ACKNOWLEDGE_AFTER = 64 << 10, /* bytes of diffs; the host keeps them until the device says that it has them */
};
#define LONGEST_HOLD (50 * OB_MILLISECOND)

typedef struct range {
    uint32_t id;
    ob_replica_memory memory;
    bool unmapped;
    uintptr_t changed_start, changed_end; /* by the update that is being stored */
    ob_twin twin;
} range;

struct ob_replica {
    ob_replica_side side;
    ob_curtain *curtain;
    ob_replica_send *send;
    void *send_context;

    pthread_mutex_t send_lock; /* keeps diffs in order, and alive while they are sent; taken before `lock` */
    pthread_mutex_t lock;      /* guards the rest; never held across a send */
    range *ranges;             /* sorted by id */
    size_t count;
    int64_t held_since; /* when changes were first kept back, or 0 */
    uint64_t sent, applied, acknowledged;
    size_t bytes_to_acknowledge;
    ob_diff *kept, **kept_end; /* the host's diffs that the device may not have yet */

    /* The other party's update, while the rest of it is on its way. */
    ob_diff *update, **update_end;
    uint64_t received;
    size_t update_size, lines, most_lines;
};

/* ---- Ranges ---- */

ob_replica *ob_replica_create(ob_replica_side side, ob_curtain *curtain, ob_replica_send *send, void *context)
{
    ob_replica *replica = malloc(sizeof *replica);
    if (replica == NULL)
        return NULL;
    *replica = (ob_replica){.side = side, .curtain = curtain, .send = send, .send_context = context};
    replica->kept_end = &replica->kept;
    replica->update_end = &replica->update;
    pthread_mutex_init(&replica->send_lock, NULL);
    pthread_mutex_init(&replica->lock, NULL);
    return replica;
}

void ob_replica_destroy(ob_replica *replica)
{
    while (replica->count > 0)
        ob_replica_remove(replica, replica->ranges[replica->count - 1].id);
    ob_diff_free_list(replica->kept);
    ob_diff_free_list(replica->update);
    free(replica->ranges);
    free(replica);
}

static size_t position_of(const ob_replica *replica, uint32_t id)
{
    size_t low = 0, high = replica->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (replica->ranges[middle].id < id)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static range *find_range(const ob_replica *replica, uint32_t id)
{
    size_t position = position_of(replica, id);
    return position < replica->count && replica->ranges[position].id == id ? &replica->ranges[position] : NULL;
}

static ob_status insert_range(ob_replica *replica, range *added)
{
    if (find_range(replica, added->id) != NULL)
        return OB_INVALID;
    range *ranges = realloc(replica->ranges, (replica->count + 1) * sizeof *ranges);
    if (ranges == NULL)
        return OB_NO_MEMORY;
    replica->ranges = ranges;
    replica->most_lines = ob_max(replica->most_lines, replica->lines += added->twin.lines);
    size_t position = position_of(replica, added->id);
    memmove(ranges + position + 1, ranges + position, (replica->count++ - position) * sizeof *ranges);
    ranges[position] = *added;
    return OB_OK;
}

ob_status ob_replica_add(ob_replica *replica, uint32_t id, uintptr_t start, size_t size, ob_replica_memory memory)
{
    if (size == 0 || start > INTPTR_MAX / 2 || size > INTPTR_MAX / 2)
        return OB_INVALID;
    range added = {.id = id, .memory = memory};
    if (!ob_twin_init(&added.twin, start, size))
        return OB_NO_MEMORY;
    pthread_mutex_lock(&replica->lock);
    ob_status status = insert_range(replica, &added);
    pthread_mutex_unlock(&replica->lock);
    if (status != OB_OK)
        ob_twin_destroy(&added.twin);
    return status;
}

void ob_replica_remove(ob_replica *replica, uint32_t id)
{
    pthread_mutex_lock(&replica->lock);
    range *r = find_range(replica, id);
    if (r != NULL) {
        replica->lines -= r->twin.lines;
        ob_twin_destroy(&r->twin);
        memmove(r, r + 1, (size_t)(replica->ranges + --replica->count - r) * sizeof *r);
    }
    pthread_mutex_unlock(&replica->lock);
}

/* Freeing registered memory before unregistering it does no harm on a local GPU, so it must do none here. */
static bool is_reachable(range *r)
{
    if (r->memory != OB_REPLICA_OWN && !r->unmapped)
        r->unmapped = !ob_pages_mapped(r->twin.start, r->twin.end);
    return !r->unmapped;
}

/* ---- Publishing ---- */

/* Page tables would not do: they show no write by a GPU, and none through a page that Linux has pinned, as for
 * io_uring, O_DIRECT and RDMA. */
static ob_twin_changes compare_all(ob_replica *replica, bool leave_lone_words)
{
    ob_twin_changes changes = {0};
    for (range *r = replica->ranges; r < replica->ranges + replica->count; r++)
        if (is_reachable(r))
            ob_twin_compare(&r->twin, leave_lone_words, &changes);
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

static likeness likeness_of(const ob_twin *twin, size_t line)
{
    if (line > 0 && line + 1 < twin->lines && twin->unsent[line - 1] != 0 && twin->unsent[line + 1] != 0)
        return INSIDE_DATA;
    if (ob_mask_words(twin->unsent[line]) > 1)
        return EDGE_OF_DATA;
    return twin->end - twin->start > OB_LINE_BYTES ? LONE_WORD : LONE_WORD_IN_TINY_RANGE;
}

/* Writes the lines of one likeness, and notes in `present` which others there are. */
static bool write_lines(ob_diff_writer *writer, const range *r, likeness wanted, bool *present)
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

static ob_status make_diffs(ob_replica *replica, ob_replica_urgency urgency, ob_diff_writer *writer)
{
    if (gather(replica, urgency) && !write_unsent(replica, writer))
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

/* The caller holds both locks. */
static void drop_acknowledged(ob_replica *replica)
{
    while (replica->kept != NULL && replica->kept->header.number <= replica->acknowledged) {
        ob_diff *diff = replica->kept;
        replica->kept = diff->next;
        free(diff);
    }
    if (replica->kept == NULL)
        replica->kept_end = &replica->kept;
}

ob_status ob_replica_publish(ob_replica *replica, ob_replica_urgency urgency)
{
    ob_diff_writer writer = {0};
    pthread_mutex_lock(&replica->send_lock);
    pthread_mutex_lock(&replica->lock);
    drop_acknowledged(replica);
    ob_status status = make_diffs(replica, urgency, &writer);
    bool keep = status == OB_OK && replica->side == OB_REPLICA_HOST;
    if (keep) {
        *replica->kept_end = writer.first;
        replica->kept_end = &writer.last->next;
    }
    pthread_mutex_unlock(&replica->lock);

    for (const ob_diff *diff = writer.first; diff != NULL && status == OB_OK; diff = diff->next)
        status = replica->send(replica->send_context, diff->bytes, diff->size);
    pthread_mutex_unlock(&replica->send_lock);
    if (!keep)
        ob_diff_free_list(writer.first);
    return status;
}

/* ---- Applying ---- */

/* The device will store the host's unacknowledged bytes over its own, so the host must not take the device's. */
static void shield_crossing_bytes(ob_replica *replica, bool shield)
{
    for (const ob_diff *diff = replica->kept; diff != NULL; diff = diff->next) {
        ob_diff_reader reader;
        ob_diff_header header;
        if (!ob_diff_open(&reader, diff->bytes, diff->size, &header) || header.number <= replica->acknowledged)
            continue;
        for (ob_diff_line line; ob_diff_next(&reader, &line);) {
            range *r = find_range(replica, line.range);
            if (r != NULL)
                r->twin.shielded[line.index] = shield ? r->twin.shielded[line.index] | line.mask : 0;
        }
    }
}

/* Reads an update's lines in order. */
typedef struct update_reader {
    const ob_diff *next;
    ob_diff_reader diff;
} update_reader;

/* Reads the next line that has a range, and narrows its mask to the bytes that may be stored. */
static range *next_line(const ob_replica *replica, update_reader *reader, ob_diff_line *line)
{
    while (!reader->diff.malformed) {
        if (!ob_diff_next(&reader->diff, line)) {
            if (reader->diff.malformed || reader->next == NULL)
                break;
            ob_diff_open(&reader->diff, reader->next->bytes, reader->next->size, &(ob_diff_header){0});
            reader->next = reader->next->next;
            continue;
        }
        range *r = find_range(replica, line->range);
        if (r == NULL || r->unmapped)
            continue;
        reader->diff.malformed =
            line->index >= r->twin.lines || (line->mask & ~ob_twin_line_bounds(&r->twin, line->index)) != 0;
        if (reader->diff.malformed)
            break;
        line->mask &= ~r->twin.shielded[line->index];
        return r;
    }
    return NULL;
}

static uintptr_t page_start(uintptr_t address)
{
    return address & ~(ob_page_size() - 1);
}

static uintptr_t page_end(uintptr_t address)
{
    return ob_align_up(address, ob_page_size());
}

static void cover_changes(const ob_replica *replica, range *r)
{
    bool hides_gaps = ob_curtain_holds_system_calls(replica->curtain);
    uintptr_t start = hides_gaps ? page_start(r->changed_start) : page_end(r->changed_start);
    uintptr_t end = hides_gaps ? page_end(r->changed_end) : page_start(r->changed_end);
    if (r->memory == OB_REPLICA_BORROWED) {
        start = ob_max(start, page_end(r->twin.start));
        end = ob_min(end, page_start(r->twin.end));
    }
    if (r->memory != OB_REPLICA_FOREIGN)
        ob_curtain_cover(replica->curtain, start, end);
    r->changed_start = r->changed_end = 0;
}

/* Which word a reader is polling cannot be known, so all the changed pages are hidden. If that would make a system call
 * fail, only those are on which every line has changed: no correct program is using one. */
static void draw_curtain(const ob_replica *replica)
{
    bool hides_gaps = ob_curtain_holds_system_calls(replica->curtain);
    size_t words = 0;
    update_reader reader = {.next = replica->update};
    ob_diff_line line;
    for (range *r; (r = next_line(replica, &reader, &line)) != NULL; words += ob_mask_words(line.mask)) {
        uintptr_t address = ob_twin_line_address(&r->twin, line.index);
        if (!hides_gaps && address != r->changed_end)
            cover_changes(replica, r);
        if (r->changed_end == 0) /* a mapping that was never written would not join its neighbours again */
            ob_line_warm(address, line.mask);
        r->changed_start = r->changed_end != 0 ? ob_min(r->changed_start, address) : address;
        r->changed_end = ob_max(r->changed_end, address + OB_LINE_BYTES);
    }
    for (range *r = replica->ranges; r < replica->ranges + replica->count; r++) {
        if (words > 1)
            cover_changes(replica, r);
        r->changed_start = r->changed_end = 0;
    }
    ob_curtain_draw(replica->curtain);
}

static uintptr_t place_of(const ob_replica *replica, const range *r, const ob_diff_line *line)
{
    uintptr_t address = ob_twin_line_address(&r->twin, line->index);
    return replica->curtain != NULL ? ob_curtain_behind(replica->curtain, address) : address;
}

/* Lines that may hold flags are all made ready first and then stored in one burst, which is over in less time than a
 * reader needs to fetch one of them and then another. */
static bool store_lines(const ob_replica *replica)
{
    update_reader reader = {.next = replica->update}, burst = reader;
    ob_diff_line line;
    for (range *r; (r = next_line(replica, &reader, &line)) != NULL;) {
        ob_twin_adopt(&r->twin, line.index, line.mask, &line.value);
        if (line.may_signal) {
            ob_line_warm(place_of(replica, r, &line), line.mask);
        } else {
            ob_line_store(place_of(replica, r, &line), line.mask, &line.value);
            burst = reader;
        }
    }
    for (const range *r; (r = next_line(replica, &burst, &line)) != NULL;)
        ob_line_store(place_of(replica, r, &line), line.mask, &line.value);
    return !reader.diff.malformed;
}

static ob_status store_update(ob_replica *replica, ob_diff_header last)
{
    replica->applied = last.number;
    replica->acknowledged = last.applied;
    replica->bytes_to_acknowledge += ob_max(replica->update_size, OB_DIFF_FIRST_BYTES);
    for (size_t i = 0; i < replica->count; i++)
        is_reachable(&replica->ranges[i]);
    shield_crossing_bytes(replica, true);
    if (replica->curtain != NULL)
        draw_curtain(replica);
    ob_status status = store_lines(replica) ? OB_OK : OB_INVALID;
    if (replica->curtain != NULL && !ob_curtain_lift(replica->curtain))
        status = OB_NO_MEMORY;
    shield_crossing_bytes(replica, false);

    ob_diff_free_list(replica->update);
    replica->update = NULL;
    replica->update_end = &replica->update;
    replica->update_size = 0;
    return status;
}

static ob_status add_to_update(ob_replica *replica, const void *bytes, size_t size)
{
    if (replica->update_size > replica->most_lines * (OB_DIFF_LONGEST_LINE + 1) + OB_DIFF_MAX_BYTES)
        return OB_INVALID;
    ob_diff *diff = ob_diff_copy(bytes, size);
    if (diff == NULL)
        return OB_NO_MEMORY;
    *replica->update_end = diff;
    replica->update_end = &diff->next;
    replica->update_size += diff->allocated;
    replica->received++;
    return OB_OK;
}

ob_status ob_replica_apply(ob_replica *replica, const void *diff, size_t size)
{
    ob_diff_header header;
    if (!ob_diff_open(&(ob_diff_reader){0}, diff, size, &header))
        return OB_INVALID;

    pthread_mutex_lock(&replica->lock);
    bool is_in_order = header.number == replica->received + 1 && header.applied <= replica->sent;
    ob_status status = is_in_order ? add_to_update(replica, diff, size) : OB_INVALID;
    if (status == OB_OK && !header.follows)
        status = store_update(replica, header);
    if (pthread_mutex_trylock(&replica->send_lock) == 0) { /* else the next publish does it */
        drop_acknowledged(replica);
        pthread_mutex_unlock(&replica->send_lock);
    }
    pthread_mutex_unlock(&replica->lock);
    return status;
}
