/* Storing the other party's changes. */
#include "base/compiler.h"
#include "memwatch/mappings.h"
#include "mirror/replica_state.h"

/* The device will store the host's unacknowledged bytes over its own, so the host must not take the device's. */
static void shield_crossing_bytes(ob_replica *replica, bool shield)
{
    for (const ob_diff *diff = replica->kept; diff != NULL; diff = diff->next) {
        ob_diff_reader reader;
        ob_diff_header header;
        if (!ob_diff_open(&reader, diff->bytes, diff->size, &header) || header.number <= replica->acknowledged)
            continue;
        for (ob_diff_line line; ob_diff_next(&reader, &line);) {
            ob_replica_range *r = ob_replica_find(replica, line.range);
            if (r != NULL)
                r->twin.shielded[line.index] = shield ? r->twin.shielded[line.index] | line.mask : 0;
        }
    }
}

/* Reads an update's lines in order. */
typedef struct update_reader {
    const ob_diff *next;
    ob_diff_reader diff;
    bool has_crossed; /* the last line had bytes that may not be stored */
} update_reader;

/* Reads the next line that has a range, and narrows its mask to the bytes that may be stored. */
static ob_replica_range *next_line(const ob_replica *replica, update_reader *reader, ob_diff_line *line)
{
    while (!reader->diff.malformed) {
        if (!ob_diff_next(&reader->diff, line)) {
            if (reader->diff.malformed || reader->next == NULL)
                break;
            ob_diff_open(&reader->diff, reader->next->bytes, reader->next->size, &(ob_diff_header){0});
            reader->next = reader->next->next;
            continue;
        }
        ob_replica_range *r = ob_replica_find(replica, line->range);
        if (r != NULL && r->reached_at != replica->applied) { /* a system call, so once an update */
            r->reached_at = replica->applied;
            ob_replica_can_reach(r);
        }
        if (r == NULL || r->unmapped)
            continue;
        reader->diff.malformed =
            line->index >= r->twin.lines || (line->mask & ~ob_twin_line_bounds(&r->twin, line->index)) != 0;
        if (reader->diff.malformed)
            break;
        reader->has_crossed = (line->mask & r->twin.shielded[line->index]) != 0;
        line->mask &= ~r->twin.shielded[line->index];
        return r;
    }
    return NULL;
}

/* The host's record of the page that holds this line, if it is paging that. */
static ob_page *page_of(const ob_replica_range *r, size_t line)
{
    size_t page = (line - r->first_page_line) / OB_PAGE_LINES;
    return r->pages != NULL && page < r->watched.pages ? &r->pages[page] : NULL;
}

/* A change may have crossed its page's eviction. Then only the twin takes it. */
static bool is_absent(const ob_replica_range *r, size_t line)
{
    const ob_page *page = page_of(r, line);
    return page != NULL && page->residence != OB_PAGE_RESIDENT;
}

static uintptr_t page_start(uintptr_t address)
{
    return address & ~(ob_page_size() - 1);
}

static uintptr_t page_end(uintptr_t address)
{
    return ob_align_up(address, ob_page_size());
}

static void cover_changes(const ob_replica *replica, ob_replica_range *r)
{
    bool hides_gaps = ob_curtain_holds_system_calls(replica->curtain);
    uintptr_t start = hides_gaps ? page_start(r->changed_start) : page_end(r->changed_start);
    uintptr_t end = hides_gaps ? page_end(r->changed_end) : page_start(r->changed_end);
    if (r->traits & OB_REPLICA_BORROWED) {
        start = ob_max(start, page_end(r->twin.start));
        end = ob_min(end, page_start(r->twin.end));
    }
    if (!(r->traits & OB_REPLICA_FOREIGN))
        ob_curtain_cover(replica->curtain, start, end, r->pages != NULL ? replica->paging_faults : -1);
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
    for (ob_replica_range *r; (r = next_line(replica, &reader, &line)) != NULL; words += ob_mask_words(line.mask)) {
        uintptr_t address = ob_twin_line_address(&r->twin, line.index);
        if (is_absent(r, line.index))
            continue;
        bool is_apart =
            page_end(address + 1) < page_start(r->changed_start) || page_start(address) > page_end(r->changed_end);
        if (hides_gaps ? r->pages != NULL && is_apart : address != r->changed_end) /* a gap may have absent pages */
            cover_changes(replica, r);
        /* A mapping that was never written would not join its neighbours again, and a page that the program has dropped
         * could not be filled while it is hidden. */
        if (r->changed_end == 0 || (r->pages != NULL && page_start(address) != page_start(r->changed_end - 1)))
            ob_line_warm(address, line.mask);
        r->changed_start = r->changed_end != 0 ? ob_min(r->changed_start, address) : address;
        r->changed_end = ob_max(r->changed_end, address + OB_LINE_BYTES);
    }
    for (ob_replica_range *r = replica->ranges; r < replica->ranges + replica->count; r++) {
        if (words > 1)
            cover_changes(replica, r);
        r->changed_start = r->changed_end = 0;
    }
    ob_curtain_draw(replica->curtain);
}

/* Zero if the line is absent. */
static uintptr_t place_of(const ob_replica *replica, const ob_replica_range *r, const ob_diff_line *line)
{
    uintptr_t address = ob_twin_line_address(&r->twin, line->index);
    return is_absent(r, line->index)  ? 0
           : replica->curtain != NULL ? ob_curtain_behind(replica->curtain, address)
                                      : address;
}

typedef struct collision {
    uintptr_t address; /* or zero for none */
    bool is_managed;
} collision;

/* Lines that may hold flags are all made ready first and then stored in one burst, which is over in less time than a
 * reader needs to fetch one of them and then another. */
static bool store_lines(const ob_replica *replica, collision *found)
{
    update_reader reader = {.next = replica->update}, burst = reader;
    ob_diff_line line;
    ob_page *last_page = NULL;
    for (ob_replica_range *r; (r = next_line(replica, &reader, &line)) != NULL;) {
        uintptr_t place = place_of(replica, r, &line);
        if (!found->is_managed &&
            (reader.has_crossed || ob_twin_has_own_change(&r->twin, line.index, line.mask, place)))
            *found = (collision){ob_twin_line_address(&r->twin, line.index), (r->traits & OB_REPLICA_MANAGED) != 0};
        ob_twin_adopt(&r->twin, line.index, line.mask, &line.value);
        ob_page *page = page_of(r, line.index);
        if (page != NULL && page != last_page)
            page->updates_left -= page->updates_left > 0;
        last_page = page;
        if (place != 0 && line.may_signal)
            ob_line_warm(place, line.mask);
        else if (place != 0)
            ob_line_store(place, line.mask, &line.value);
        if (!line.may_signal)
            burst = reader;
    }
    for (const ob_replica_range *r; (r = next_line(replica, &burst, &line)) != NULL;)
        if (!is_absent(r, line.index))
            ob_line_store(place_of(replica, r, &line), line.mask, &line.value);
    return !reader.diff.malformed;
}

static ob_status store_update(ob_replica *replica, ob_diff_header last)
{
    replica->applied = last.number;
    replica->acknowledged = last.applied;
    replica->bytes_to_acknowledge += ob_max(replica->update_size, OB_DIFF_FIRST_BYTES);
    shield_crossing_bytes(replica, true);
    if (replica->curtain != NULL)
        draw_curtain(replica);
    collision found = {0};
    ob_status status = store_lines(replica, &found) ? OB_OK : OB_INVALID;
    if (replica->curtain != NULL && !ob_curtain_lift(replica->curtain))
        status = OB_NO_MEMORY;
    shield_crossing_bytes(replica, false);
    if (found.address != 0 && replica->observer.note_collision != NULL)
        replica->observer.note_collision(replica->context, found.address, found.is_managed);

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

    ob_replica_lock(replica);
    bool is_in_order = header.number == replica->received + 1 && header.applied <= replica->sent;
    ob_status status = is_in_order ? add_to_update(replica, diff, size) : OB_INVALID;
    if (status == OB_OK && !header.follows)
        status = store_update(replica, header);
    if (pthread_mutex_trylock(&replica->send_lock) == 0) { /* else the next publish does it */
        ob_replica_drop_acknowledged(replica);
        pthread_mutex_unlock(&replica->send_lock);
    }
    ob_replica_unlock(replica);
    return status;
}
