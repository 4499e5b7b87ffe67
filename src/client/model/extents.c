#include "client/model/extents.h"

#include <stdlib.h>

static bool ensure_room(ob_extents *list, size_t count)
{
    if (count <= list->capacity)
        return true;
    ob_extent *all = reallocarray(list->all, 2 * count, sizeof *all);
    if (all == NULL)
        return false;
    list->all = all;
    list->capacity = 2 * count;
    return true;
}

bool ob_extents_open(ob_extents *list, uint64_t size)
{
    if (!ensure_room(list, 1))
        return false;
    list->all[0] = (ob_extent){.end = size};
    list->count = 1;
    return true;
}

void ob_extents_close(ob_extents *list)
{
    for (size_t i = 0; i < list->count; i++)
        ob_trail_drop(list->all[i].freed_at.trail);
    free(list->all);
    *list = (ob_extents){0};
}

ob_extent *ob_extents_from(const ob_extents *list, uint64_t offset)
{
    size_t low = 0;
    for (size_t high = list->count; low < high;) {
        size_t middle = (low + high) / 2;
        if (list->all[middle].end > offset)
            high = middle;
        else
            low = middle + 1;
    }
    return list->all + low;
}

/* Puts `added` in the place of the `removed` extents at `at`. */
static void splice(ob_extents *list, ob_extent *at, size_t removed, const ob_extent *added, size_t count)
{
    for (size_t i = 0; i < count; i++)
        ob_trail_hold(added[i].freed_at.trail);
    for (size_t i = 0; i < removed; i++)
        ob_trail_drop(at[i].freed_at.trail);
    if (count != removed)
        memmove(at + count, at + removed, (list->count - (size_t)(at - list->all) - removed) * sizeof *at);
    memcpy(at, added, count * sizeof *at);
    list->count += count - removed;
}

bool ob_extents_take(ob_extents *list, uint64_t start, uint64_t end)
{
    if (!ensure_room(list, list->count + list->taken + 2))
        return false;
    ob_extent *first = ob_extents_from(list, start), *last = ob_extents_from(list, end - 1), rest[2];
    size_t count = 0;
    if (first->start < start)
        rest[count++] = (ob_extent){first->start, start, first->freed_at};
    if (last->end > end)
        rest[count++] = (ob_extent){end, last->end, last->freed_at};
    splice(list, first, (size_t)(last - first) + 1, rest, count);
    list->taken++;
    return true;
}

/* Joining an extent that is clear to one that is not would keep it from other streams. */
static bool absorb(ob_extent *into, const ob_extent *other)
{
    if (into->end != other->start && other->end != into->start)
        return false;
    if ((ob_point_is_passed(other->freed_at) ? NULL : other->freed_at.trail) != into->freed_at.trail)
        return false;
    into->start = ob_min(into->start, other->start);
    into->end = ob_max(into->end, other->end);
    into->freed_at.work = ob_max(into->freed_at.work, other->freed_at.work);
    return true;
}

void ob_extents_give(ob_extents *list, uint64_t start, uint64_t end, ob_point freed_at)
{
    ob_extent given = {start, end, freed_at}, *at = ob_extents_from(list, start);
    size_t joined = at < list->all + list->count && absorb(&given, at);
    if (at > list->all && absorb(&given, at - 1)) {
        at--;
        joined++;
    }
    splice(list, at, joined, &given, 1);
    list->taken--;
    if (list->count > 2 * list->settled_count + 16)
        ob_extents_settle(list);
}

bool ob_extents_settle(ob_extents *list)
{
    size_t kept = 0;
    bool is_clear = true;
    for (size_t i = 0; i < list->count; i++) {
        ob_extent each = list->all[i];
        if (ob_point_is_passed(each.freed_at)) {
            ob_trail_drop(each.freed_at.trail);
            each.freed_at = (ob_point){0};
        }
        is_clear &= each.freed_at.trail == NULL;
        if (kept > 0 && absorb(&list->all[kept - 1], &each))
            ob_trail_drop(each.freed_at.trail);
        else
            list->all[kept++] = each;
    }
    list->settled_count = list->count = kept;
    return is_clear;
}
