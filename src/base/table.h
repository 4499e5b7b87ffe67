/* A hash table from non-zero 64-bit keys to pointers. All zeroes is an empty table. The caller locks. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct ob_table_slot {
    uint64_t key;
    void *value;
} ob_table_slot;

typedef struct ob_table {
    ob_table_slot *slots;
    size_t capacity; /* a power of two, at least twice `count` */
    size_t count;
} ob_table;

static inline size_t ob_table_home(const ob_table *table, uint64_t key)
{
    return (size_t)((key * UINT64_C(0x9e3779b97f4a7c15)) >> 32) & (table->capacity - 1);
}

static inline void *ob_table_get(const ob_table *table, uint64_t key)
{
    if (table->count == 0)
        return NULL;
    for (size_t i = ob_table_home(table, key); table->slots[i].key != 0; i = (i + 1) & (table->capacity - 1))
        if (table->slots[i].key == key)
            return table->slots[i].value;
    return NULL;
}

/* Adds or replaces. False when out of memory. */
bool ob_table_put(ob_table *table, uint64_t key, void *value);

void ob_table_remove(ob_table *table, uint64_t key);

/* Removes each entry for which `takes` returns true, and which is then its to release. It may see a value that it
 * leaves more than once, and must not use the table. */
void ob_table_sweep(ob_table *table, bool (*takes)(void *value, const void *argument), const void *argument);

/* Empties the table, passing each value to `release` unless that is null. */
void ob_table_clear(ob_table *table, void (*release)(void *));

/* A quick, unkeyed hash for table keys; never zero. */
uint64_t ob_hash(uint64_t seed, const void *bytes, size_t size);
