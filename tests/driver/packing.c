#include "packing.h"

#include <sys/mman.h>

#include "allocation.h"
#include "base/compiler.h"

enum { SLOT = 2 << 20, RANGE_STEP = 32 << 20, BLOCK_STEP = 512, VARIABLE_STEP = 256 };

__attribute__((weak)) bool td_packs;

typedef struct part {
    struct part *next;
    uintptr_t start, end;
    uint64_t gap_since; /* when the gap before it last changed */
} part;

/* A range that is shared out in slots, or a slot that is shared out in smaller parts. It goes with its last part. */
typedef struct area {
    struct area *next;
    uintptr_t start, end;
    part *parts; /* in order */
    CUcontext context;
    td_packing kind;
    uint64_t gap_since; /* of the gap at its end */
} area;

static area *ranges[2], *shared_slots; /* newest first. Managed memory has ranges of its own */

typedef struct gap {
    part **link;
    uintptr_t start, size;
    uint64_t *since;
} gap;

static uint64_t changes;

static uint64_t *age_of_gap(area *within, part *before)
{
    return before != NULL ? &before->gap_since : &within->gap_since;
}

/* The first gap that is large enough, or the oldest of the smallest. That last is known only of variables. */
static void find_gap(area *within, size_t size, bool wants_best, gap *found)
{
    uintptr_t start = within->start;
    for (part **link = &within->parts;; start = (*link)->end, link = &(*link)->next) {
        uintptr_t room = (*link != NULL ? (*link)->start : within->end) - start;
        uint64_t *since = age_of_gap(within, *link);
        if (room >= size && (found->link == NULL ||
                             (wants_best && (room < found->size || (room == found->size && *since < *found->since)))))
            *found = (gap){link, start, room, since};
        if (*link == NULL)
            return;
    }
}

static uintptr_t occupy(gap found, size_t size)
{
    part *added = malloc(sizeof *added);
    *added = (part){*found.link, found.start, found.start + size, 0};
    *found.since = ++changes;
    *found.link = added;
    return found.start;
}

static gap add_area(area **list, area fresh)
{
    area *added = malloc(sizeof *added);
    *added = fresh;
    added->next = *list;
    *list = added;
    return (gap){&added->parts, added->start, added->end - added->start, &added->gap_since};
}

/* Returns the part, and in `*emptied` its area if that has gone. Both are empty if there is none. */
static part vacate(area **list, uintptr_t start, area *emptied)
{
    *emptied = (area){0};
    while (*list != NULL && (start < (*list)->start || start >= (*list)->end))
        list = &(*list)->next;
    area *holder = *list;
    if (holder == NULL)
        return (part){0};
    part **link = &holder->parts;
    while ((*link)->start != start)
        link = &(*link)->next;
    part gone = **link;
    free(*link);
    *link = gone.next;
    *age_of_gap(holder, gone.next) = ++changes;
    if (holder->parts == NULL) {
        *emptied = *holder;
        *list = holder->next;
        free(holder);
    }
    return gone;
}

static uintptr_t map(uintptr_t start, size_t size, int access, int placement)
{
    void *got = mmap((void *)start, size, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | placement, -1, 0);
    return got != MAP_FAILED ? (uintptr_t)got : 0;
}

CUdeviceptr td_range_map(size_t size, CUdeviceptr hint)
{
    if (hint != 0 && getenv("OUTBOARD_TEST_INTRUDER") != NULL)
        map(hint + size / 2, TD_PAGE, PROT_NONE, MAP_FIXED_NOREPLACE);
    if (hint != 0 && hint % RANGE_STEP == 0 && map(hint, size, PROT_NONE, MAP_FIXED_NOREPLACE) != 0)
        return hint;
    const size_t margin = RANGE_STEP - TD_PAGE;
    uintptr_t room = map(0, size + margin, PROT_NONE, 0), start = ob_align_up(room, RANGE_STEP);
    if (room != 0) {
        munmap((void *)room, start - room);
        munmap((void *)(start + size), room + margin - start);
    }
    return start;
}

static uintptr_t take_slots(area **list, size_t size, uintptr_t hint)
{
    size = ob_align_up(size, SLOT);
    gap found = {0};
    for (area *each = *list; each != NULL; each = each->next)
        find_gap(each, size, false, &found);
    uintptr_t start = found.link == NULL ? td_range_map(ob_align_up(size, RANGE_STEP), hint) : 0;
    if (start != 0)
        found = add_area(list, (area){.start = start, .end = start + ob_align_up(size, RANGE_STEP)});
    return found.link != NULL ? occupy(found, size) : 0;
}

CUdeviceptr td_slots_take(size_t size, CUdeviceptr hint)
{
    return take_slots(&ranges[false], size, hint);
}

void td_slots_give_back(CUdeviceptr start)
{
    area emptied;
    part gone = vacate(&ranges[false], start, &emptied);
    if (gone.start == 0)
        gone = vacate(&ranges[true], start, &emptied);
    if (emptied.start != 0)
        munmap((void *)emptied.start, emptied.end - emptied.start);
    else
        map(gone.start, gone.end - gone.start, PROT_NONE, MAP_FIXED);
}

static uintptr_t take_memory(td_packing kind, size_t size)
{
    uintptr_t start = take_slots(&ranges[kind >= TD_PACKS_MANAGED], size, 0);
    return start != 0 ? map(start, ob_align_up(size, SLOT), PROT_READ | PROT_WRITE, MAP_FIXED) : 0;
}

CUdeviceptr td_packed_take(CUcontext context, td_packing kind, size_t size)
{
    if (size >= SLOT)
        return take_memory(kind, size);
    size = ob_align_up(size, kind == TD_PACKS_VARIABLES ? VARIABLE_STEP : BLOCK_STEP);
    gap found = {0};
    for (area *each = shared_slots; each != NULL; each = each->next)
        if (each->context == context && each->kind == kind)
            find_gap(each, size, true, &found);
    uintptr_t start = found.link == NULL ? take_memory(kind, SLOT) : 0;
    if (start != 0)
        found = add_area(&shared_slots, (area){NULL, start, start + SLOT, NULL, context, kind, 0});
    return found.link != NULL ? occupy(found, size) : 0;
}

void td_packed_give_back(CUdeviceptr start)
{
    area emptied;
    if (vacate(&shared_slots, start, &emptied).start == 0)
        td_slots_give_back(start);
    else if (emptied.start != 0)
        td_slots_give_back(emptied.start);
}
