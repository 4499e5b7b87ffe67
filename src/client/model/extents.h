/* The free stretches of an arena, in the order of their offsets. The caller holds the client's lock. */
#pragma once

#include "client/model/trail.h"

typedef struct ob_extent {
    uint64_t start, end;
    ob_point freed_at; /* work before this may still use it. The extent holds the trail */
} ob_extent;

/* All zeroes is an empty list. */
typedef struct ob_extents {
    ob_extent *all;
    size_t count, capacity;
    size_t taken;         /* stretches that are out. There is room for all to come back */
    size_t settled_count; /* `count` after the last settling */
} ob_extents;

/* Of one extent, from zero to `size`. False when out of memory. */
bool ob_extents_open(ob_extents *list, uint64_t size);
void ob_extents_close(ob_extents *list);

/* The first extent that ends after `offset`, or the list's end. */
ob_extent *ob_extents_from(const ob_extents *list, uint64_t offset);

/* Removes a stretch that is all free. False when out of memory. */
bool ob_extents_take(ob_extents *list, uint64_t start, uint64_t end);

/* Puts back a stretch that was taken. */
void ob_extents_give(ob_extents *list, uint64_t start, uint64_t end, ob_point freed_at);

/* Forgets the points that have been passed, and joins what they kept apart. False if any point remains. */
bool ob_extents_settle(ob_extents *list);
