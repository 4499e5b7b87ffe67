/* Pointers in the order of their 64-bit keys. All zeroes is an empty map. The caller locks. */
#pragma once

#include <stdbool.h>

#include "base/buffer.h"

typedef struct ob_sorted {
    ob_buffer index; /* of short sorted pages, so that a change moves few entries and a search follows one pointer */
} ob_sorted;

/* The value with the least key above `key`, or null. */
void *ob_sorted_above(const ob_sorted *map, uint64_t key);

/* `key` is not in the map, and not zero. False when out of memory. */
bool ob_sorted_add(ob_sorted *map, uint64_t key, void *value);

/* `key` is in the map. */
void ob_sorted_remove(ob_sorted *map, uint64_t key);
