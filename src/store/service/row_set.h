/* A hash set of row ids, which numbers them in the order in which they were added. All zeroes is an empty set. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define OB_NO_ROW SIZE_MAX
#define OB_MAX_ROW_SET ((size_t)1 << 31)

typedef struct ob_row_set {
    int64_t *ids;
    uint32_t *slots; /* a number plus one; a power of two of them */
    size_t count, capacity, slot_count;
} ob_row_set;

bool ob_row_set_reserve(ob_row_set *set, size_t capacity);
void ob_row_set_free(ob_row_set *set);

size_t ob_row_set_find(const ob_row_set *set, int64_t id);

/* Gives its number, old or new. There must be room. */
size_t ob_row_set_add(ob_row_set *set, int64_t id);
