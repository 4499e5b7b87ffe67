#include "server/placement/placement.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/reserve.h"
#include "base/sorted.h"
#include "server/core/outbox.h"
#include "server/placement/stoppers.h"

enum { YARDS = 16, MOST_MISSES = 4096 };

typedef enum heap { SLOTS, BLOCKS, VARIABLES } heap;

static const uint64_t granules[] = {[SLOTS] = OB_SLOT, [BLOCKS] = 512, [VARIABLES] = 256};

/* Something of the session's, or a plug of ours that keeps the driver from picking its addresses. */
typedef struct occupant {
    uint64_t start, end;
    heap heap;
    ob_handle context;
    bool is_plug;
    CUmodule module; /* of a plug among variables */
} occupant;

typedef struct span {
    uint64_t start, end;
} span;

/* A stretch of the worker zone that has neither the yard nor managed memory. */
typedef struct side {
    uint64_t start, end;
    bool is_drivers; /* else a mapping of ours keeps it free */
} side;

static ob_sorted sides; /* by their ends */
static ob_window own_window;
static uint64_t own_yard;
static bool holds_variables[YARDS]; /* or may come to */
static ob_sorted by_end, by_start_downwards;

/* ---- The yard ---- */

static uint64_t yard_size(ob_window window)
{
    return (ob_window_end(window) - ob_window_worker_zone(window)) / YARDS;
}

static void note_use(ob_window window, uint64_t address, uint64_t length, bool is_used[YARDS])
{
    uint64_t offset = address - ob_window_worker_zone(window), size = yard_size(window);
    for (uint64_t yard = offset / size; yard < YARDS && yard <= (offset + length - 1) / size; yard++)
        is_used[yard] = true;
}

/* This worker goes on allocating beside what it has, in its own yard, and from both ends of the zone. */
uint64_t ob_placement_choose_yard(ob_window window, const ob_region *regions, size_t count)
{
    uint64_t zone = ob_window_worker_zone(window), size = yard_size(window);
    bool is_used[YARDS];
    memcpy(is_used, holds_variables, sizeof is_used);
    is_used[0] = is_used[YARDS - 1] = true;
    if (own_yard != 0)
        note_use(window, own_yard, 1, is_used);
    for (size_t i = 0; i < count; i++)
        if (regions[i].kind != OB_REGION_ALLOCATION)
            note_use(window, regions[i].address, regions[i].size, is_used);
    int best = 0, farthest = 0;
    for (int yard = 0; yard < YARDS; yard++) {
        int distance = YARDS;
        for (int other = 0; other < YARDS; other++)
            if (is_used[other] && abs(other - yard) < distance)
                distance = abs(other - yard);
        if (distance > farthest) {
            best = yard;
            farthest = distance;
        }
    }
    return zone + (uint64_t)best * size;
}

static void add_side(uint64_t start, uint64_t end)
{
    if (start == end)
        return;
    side *added = ob_arrival_allocate(1, sizeof *added);
    *added = (side){start, end, false};
    if (!ob_sorted_add(&sides, end, added))
        ob_outbox_give_up("the server is out of memory");
    note_use(own_window, start, 1, holds_variables); /* a range is shared out from its start */
}

static void remove_side(side *gone)
{
    ob_sorted_remove(&sides, gone->end);
    free(gone);
}

void ob_placement_begin(ob_window window, uint64_t yard)
{
    uint64_t zone = ob_window_worker_zone(window), size = yard_size(window);
    if (yard - zone >= YARDS * size || (yard - zone) % size != 0)
        ob_arrival_refuse();
    own_window = window;
    own_yard = yard;
    add_side(zone, yard);
    add_side(yard + size, ob_window_end(window));
    for (const side *each = ob_sorted_above(&sides, 0); each != NULL; each = ob_sorted_above(&sides, each->end))
        if (!ob_reserve_addresses(each->start, each->end - each->start, MAP_FIXED_NOREPLACE))
            ob_outbox_give_up("its address space is limited; start it with `ulimit -v unlimited`");
}

static side *side_of(uint64_t address)
{
    side *found = ob_sorted_above(&sides, address);
    return found != NULL && found->start <= address ? found : NULL;
}

bool ob_placement_set_aside(uint64_t start, uint64_t end, uint64_t margin)
{
    side *holder = side_of(start);
    if (holder == NULL || holder->is_drivers || start - holder->start < margin || end > holder->end)
        return false;
    side whole = *holder;
    remove_side(holder);
    add_side(whole.start, start);
    add_side(end, whole.end);
    return true;
}

/* ---- Occupants ---- */

static uint64_t slot_of(uint64_t address)
{
    return address & ~(OB_SLOT - 1);
}

/* The first that ends above the address, and the last that starts below it. */
static occupant *from(uint64_t address)
{
    return ob_sorted_above(&by_end, address);
}

static occupant *before(uint64_t address)
{
    return ob_sorted_above(&by_start_downwards, ~address);
}

static _Noreturn void fail(const char *why, uint64_t address)
{
    ob_outbox_give_up("its driver does not put memory at the session's addresses (%s at %#" PRIx64 ")", why, address);
}

static occupant *enter(occupant fresh)
{
    const occupant *next = from(fresh.start);
    if (next != NULL && next->start < fresh.end)
        fail("an overlap", fresh.start);
    occupant *added = ob_arrival_allocate(1, sizeof *added);
    *added = fresh;
    if (!ob_sorted_add(&by_end, added->end, added) || !ob_sorted_add(&by_start_downwards, ~added->start, added))
        ob_outbox_give_up("the server is out of memory");
    return added;
}

static void strike(occupant *gone)
{
    ob_sorted_remove(&by_end, gone->end);
    ob_sorted_remove(&by_start_downwards, ~gone->start);
    free(gone);
}

/* The free stretch around a free address, within which one allocation of that heap could lie. */
static span gap_at(heap kind, uint64_t address)
{
    span gap = kind == SLOTS ? (span){side_of(address)->start, side_of(address)->end}
                             : (span){slot_of(address), slot_of(address) + OB_SLOT};
    const occupant *below = before(address), *above = from(address);
    if (below != NULL)
        gap.start = ob_max(gap.start, ob_align_up(below->end, granules[kind]));
    if (above != NULL)
        gap.end = ob_min(gap.end, above->start & ~(granules[kind] - 1));
    return gap;
}

static bool is_vacant(uint64_t start, uint64_t end)
{
    const occupant *next = from(start);
    return next == NULL || next->start >= end;
}

/* ---- Plugs. Those of blocks and variables are made in the current context. ---- */

static CUresult load_filler(size_t size, occupant *made)
{
    char text[160];
    snprintf(text, sizeof text,
             ".version 6.0\n.target sm_50\n.address_size 64\n.visible .global .align 1 .b8 plug[%zu];\n", size);
    CUdeviceptr address = 0;
    CUresult result = ob_driver.cuModuleLoadData(&made->module, text);
    if (result == CUDA_SUCCESS)
        result = ob_driver.cuModuleGetGlobal_v2(&address, NULL, made->module, "plug");
    made->start = address;
    return result;
}

/* With a hint that it cannot honour, the driver picks a reservation's addresses as it would a block's. Without any, it
 * prefers low ones. */
static uint64_t nowhere(void)
{
    return own_window.start;
}

static occupant *plug(heap kind, ob_handle context, size_t size, uint64_t hint)
{
    occupant made = {.heap = kind, .context = kind != SLOTS ? context : 0, .is_plug = true};
    CUdeviceptr address = 0;
    if (kind == SLOTS)
        ob_arrival_must(ob_driver.cuMemAddressReserve(&address, size, OB_SLOT, hint, 0), "its addresses");
    else if (kind == BLOCKS)
        ob_arrival_must(ob_driver.cuMemAlloc_v2(&address, size), "its memory");
    made.start = address;
    if (kind == VARIABLES)
        ob_arrival_must(load_filler(size, &made), "its variables");
    made.end = made.start + ob_align_up(size, granules[kind]);
    return enter(made);
}

static void pull(occupant *gone)
{
    CUcontext current = NULL;
    ob_driver.cuCtxGetCurrent(&current);
    if (gone->heap != SLOTS)
        ob_move_enter(gone->context);
    ob_arrival_must(gone->heap == SLOTS    ? ob_driver.cuMemAddressFree(gone->start, gone->end - gone->start)
                    : gone->heap == BLOCKS ? ob_driver.cuMemFree_v2(gone->start)
                                           : ob_driver.cuModuleUnload(gone->module),
                    "its addresses");
    ob_driver.cuCtxSetCurrent(current);
    strike(gone);
}

/* Each size of variable must be compiled, so there are few. */
static size_t first_piece(heap kind, uint64_t length)
{
    if (kind == SLOTS)
        return length;
    length = ob_min(length, OB_SLOT / 2);
    return kind == BLOCKS ? length : (size_t)1 << (63 - __builtin_clzll(length));
}

/* `address` starts a gap that is large enough. A plug that falls elsewhere stays, so the driver runs out of other
 * places; a second one speeds that up. Null if it never does. */
static occupant *try_to_hit(heap kind, ob_handle context, uint64_t address, size_t size)
{
    for (int misses = 0; misses < MOST_MISSES; misses++) {
        occupant *made = plug(kind, context, size, nowhere());
        if (made->start == address)
            return made;
        if (!is_vacant(address, address + size))
            return NULL;
        uint64_t rest = kind != SLOTS && made->end % OB_SLOT != 0 ? gap_at(kind, made->end).end - made->end : 0;
        occupant *second = rest > size ? plug(kind, context, first_piece(kind, rest), 0) : NULL;
        if (second != NULL && second->start == address)
            pull(second);
    }
    return NULL;
}

static occupant *hit(heap kind, ob_handle context, uint64_t address, size_t size)
{
    static const char *const names[] = {[SLOTS] = "a reservation", [BLOCKS] = "a block", [VARIABLES] = "a variable"};
    occupant *made = try_to_hit(kind, context, address, size);
    if (made == NULL)
        fail(names[kind], address);
    return made;
}

static void fill(heap kind, ob_handle context, span stretch)
{
    while (stretch.start < stretch.end)
        stretch.start = hit(kind, context, stretch.start, first_piece(kind, stretch.end - stretch.start))->end;
}

/* ---- Opening a place ---- */

/* The driver rounds a new range of addresses up, and shares it out among all kinds of memory for as long as any of it
 * is in use. So a reservation that is one slot short makes the range, and a plug in that slot keeps it. */
static void give_to_driver(side *given)
{
    enum { MOST_SMALL_MISSES = 256, SMALL = 1 << 30 }; /* such a one may fit into a range that the driver has */
    size_t size = given->end - given->start;
    given->is_drivers = true;
    ob_stoppers_add(size); /* or the driver may prefer the yard to the hint */
    munmap(ob_pointer_to(given->start), size);
    CUdeviceptr got = 0;
    for (int misses = 0; got != given->start; misses++) {
        /* Another thread may just have mapped something there. The driver then goes elsewhere, or finds no room. */
        if (misses > (size > SMALL ? 0 : MOST_SMALL_MISSES) ||
            ob_driver.cuMemAddressReserve(&got, size - OB_SLOT, OB_SLOT, given->start, 0) != CUDA_SUCCESS)
            ob_arrival_start_over("its driver does not reserve the session's addresses");
        enter((occupant){.start = got, .end = got + size - OB_SLOT, .heap = SLOTS, .is_plug = true});
    }
    ob_stoppers_remove();
    hit(SLOTS, 0, given->end - OB_SLOT, OB_SLOT);
}

static void pull_plugs(span within)
{
    for (occupant *each; (each = from(within.start)) != NULL && each->start < within.end; pull(each))
        if (!each->is_plug)
            fail("a clash", each->start);
}

/* Returns a plug of just those slots. All other slots of the driver's sides are in use or plugged, before and after. */
static occupant *claim_slots(span slots)
{
    if (side_of(slots.start) == NULL || slots.end > side_of(slots.start)->end || slots.start % OB_SLOT != 0)
        fail("an unusual place", slots.start);
    if (!side_of(slots.start)->is_drivers)
        give_to_driver(side_of(slots.start));
    pull_plugs(slots);
    span gap = gap_at(SLOTS, slots.start);
    fill(SLOTS, 0, (span){gap.start, slots.start});
    occupant *claimed = hit(SLOTS, 0, slots.start, slots.end - slots.start);
    fill(SLOTS, 0, (span){slots.end, gap.end});
    return claimed;
}

/* Makes a gap start at `place`, which lies within one slot. */
static void open_in_slot(heap kind, ob_handle context, span place)
{
    span slot = {slot_of(place.start), slot_of(place.start) + OB_SLOT};
    if (place.end > slot.end || place.start % granules[kind] != 0)
        fail("an unusual place", place.start);
    const occupant *first = from(slot.start);
    if (!is_vacant(slot.start, slot.end) && first->heap == kind && first->context == context)
        pull_plugs(place);
    if (is_vacant(slot.start, slot.end) || from(slot.start)->heap != kind || from(slot.start)->context != context)
        pull(claim_slots(slot));
    fill(kind, context, (span){gap_at(kind, place.start).start, place.start});
}

static span slots_for(uint64_t address, size_t size)
{
    if (size == 0 || size > OB_LARGEST_WINDOW || address > UINT64_MAX / 2)
        ob_arrival_refuse();
    return (span){address, ob_align_up(address + size, OB_SLOT)};
}

void ob_place_reservation(uint64_t address, size_t size)
{
    if (size % OB_SLOT != 0)
        fail("an unusual size", address);
    claim_slots(slots_for(address, size))->is_plug = false;
}

void ob_place_block(ob_handle context, uint64_t address, size_t size)
{
    span slots = slots_for(address, size);
    if (size >= OB_SLOT)
        pull(claim_slots(slots));
    else
        open_in_slot(BLOCKS, context, (span){address, address + size});
    hit(BLOCKS, context, address, size)->is_plug = false;
}

/* Or the driver might put something of its own into the slots that this has freed. */
void ob_placement_note_freed(uint64_t address)
{
    occupant *gone = from(address);
    if (gone == NULL || gone->start != address || gone->is_plug)
        return;
    span slots = {slot_of(gone->start), ob_align_up(gone->end, OB_SLOT)};
    strike(gone);
    if (!is_vacant(slots.end - OB_SLOT, slots.end))
        slots.end -= OB_SLOT;
    if (slots.start < slots.end && is_vacant(slots.start, slots.end))
        try_to_hit(SLOTS, 0, slots.start, slots.end - slots.start);
}

/* ---- Variables. A load allocates them all at once, so a gap starts at each run of them, and no other is left. ---- */

static int compare_addresses(const void *a, const void *b)
{
    uint64_t first = ((const ob_wanted_place *)a)->address, second = ((const ob_wanted_place *)b)->address;
    return (first > second) - (first < second);
}

/* A module's constants lie side by side in one allocation. */
static size_t find_allocations(ob_wanted_place *variables, size_t count)
{
    qsort(variables, count, sizeof *variables, compare_addresses);
    size_t found = 0;
    for (size_t i = 0; i < count; i++) {
        ob_wanted_place next = variables[i], *last = found > 0 ? &variables[found - 1] : NULL;
        uint64_t start = next.address & ~(granules[VARIABLES] - 1), end = slots_for(next.address, next.size).end;
        if (next.size < OB_SLOT)
            end = ob_align_up(next.address + next.size, granules[VARIABLES]);
        note_use(own_window, start, end - start, holds_variables);
        if (last != NULL && start < last->address + last->size)
            *last = (ob_wanted_place){last->address, ob_max(last->size, end - last->address),
                                      ob_min(last->turn, next.turn)};
        else if (side_of(start) != NULL)
            variables[found++] = (ob_wanted_place){start, end - start, next.turn};
    }
    return found;
}

/* A gap must not run into the next, nor reach the end of its slot, which would go if it were empty. */
static uint64_t room_after(uint64_t end, uint64_t next_gap)
{
    uint64_t limit = ob_min(ob_align_up(end, OB_SLOT), next_gap) - granules[VARIABLES];
    const occupant *each = from(end);
    while (each != NULL && each->is_plug && each->start < limit)
        each = from(each->end);
    return ob_max(each != NULL ? ob_min(each->start, limit) : limit, end) - end;
}

/* One for each run of small allocations. */
static size_t find_gaps(const ob_wanted_place *places, size_t count, ob_gap *gaps)
{
    size_t found = 0;
    for (const ob_wanted_place *each = places; each < places + count; each++) {
        if (each->size >= OB_SLOT)
            continue;
        if (found == 0 || gaps[found - 1].start + gaps[found - 1].least != each->address ||
            each->address % OB_SLOT == 0)
            gaps[found++] = (ob_gap){.start = each->address};
        gaps[found - 1].least += each->size;
    }
    for (size_t i = 0; i < found; i++)
        gaps[i].most =
            gaps[i].least + room_after(gaps[i].start + gaps[i].least, i + 1 < found ? gaps[i + 1].start : UINT64_MAX);
    return found;
}

static void plug_other_gaps(ob_handle context)
{
    for (const occupant *each = from(0); each != NULL; each = from(each->end)) {
        if (each->heap != VARIABLES || each->context != context)
            continue;
        const occupant *below = before(each->start);
        if (below == NULL || below->end <= slot_of(each->start))
            fill(VARIABLES, context, (span){slot_of(each->start), each->start});
        if (each->end % OB_SLOT != 0)
            fill(VARIABLES, context, (span){each->end, gap_at(VARIABLES, each->end).end});
    }
}

size_t ob_place_variables_begin(ob_handle context, ob_wanted_place *places, size_t count)
{
    count = find_allocations(places, count);
    ob_gap *gaps = ob_arrival_allocate(count, sizeof *gaps);
    size_t gap_count = find_gaps(places, count, gaps);
    ob_gaps_choose_sizes(gaps, gap_count, places, count, granules[VARIABLES]);
    for (const ob_gap *gap = gaps; gap < gaps + gap_count; gap++) {
        open_in_slot(VARIABLES, context, (span){gap->start, gap->start + gap->size});
        fill(VARIABLES, context, (span){gap->start, gap->start + gap->size});
    }
    if (gap_count > 0)
        plug_other_gaps(context);
    for (size_t i = 0; i < count; i++)
        if (places[i].size >= OB_SLOT)
            claim_slots(slots_for(places[i].address, places[i].size));
    for (size_t i = 0; i < count; i++)
        if (places[i].size >= OB_SLOT)
            pull_plugs(slots_for(places[i].address, places[i].size));
    for (const ob_gap *gap = gaps; gap < gaps + gap_count; gap++)
        pull_plugs((span){gap->start, gap->start + gap->size});
    free(gaps);
    return count;
}

void ob_place_variables_end(ob_handle context, const ob_wanted_place *places, size_t count)
{
    for (size_t i = 0; i < count; i++)
        enter((occupant){places[i].address, places[i].address + places[i].size, VARIABLES, context, false, NULL});
}

void ob_placement_end(void)
{
    for (occupant *each; (each = from(0)) != NULL;) {
        if (each->is_plug)
            pull(each);
        else
            strike(each);
    }
    for (side *each; (each = ob_sorted_above(&sides, 0)) != NULL; remove_side(each))
        if (!each->is_drivers)
            munmap(ob_pointer_to(each->start), each->end - each->start);
}
