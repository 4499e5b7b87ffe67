#include "base/table.h"

#include <stdlib.h>
#include <string.h>

enum { FIRST_CAPACITY = 64 };

static ob_table_slot *slot_for(const ob_table *table, uint64_t key)
{
    size_t i = ob_table_home(table, key);
    while (table->slots[i].key != 0 && table->slots[i].key != key)
        i = (i + 1) & (table->capacity - 1);
    return &table->slots[i];
}

static bool grow(ob_table *table)
{
    ob_table grown = {.capacity = table->capacity ? table->capacity * 2 : FIRST_CAPACITY, .count = table->count};
    grown.slots = calloc(grown.capacity, sizeof *grown.slots);
    if (grown.slots == NULL)
        return false;
    for (size_t i = 0; i < table->capacity; i++)
        if (table->slots[i].key != 0)
            *slot_for(&grown, table->slots[i].key) = table->slots[i];
    free(table->slots);
    *table = grown;
    return true;
}

bool ob_table_put(ob_table *table, uint64_t key, void *value)
{
    if ((table->count + 1) * 2 > table->capacity && !grow(table))
        return false;
    ob_table_slot *slot = slot_for(table, key);
    table->count += slot->key == 0;
    *slot = (ob_table_slot){key, value};
    return true;
}

void ob_table_remove(ob_table *table, uint64_t key)
{
    if (table->count == 0)
        return;
    ob_table_slot *slots = table->slots;
    size_t mask = table->capacity - 1;
    size_t hole = (size_t)(slot_for(table, key) - slots);
    if (slots[hole].key == 0)
        return;
    /* Pull back each later entry that the hole would cut off from its home, so that no tombstone is needed. */
    for (size_t i = (hole + 1) & mask; slots[i].key != 0; i = (i + 1) & mask) {
        if (((i - ob_table_home(table, slots[i].key)) & mask) >= ((i - hole) & mask)) {
            slots[hole] = slots[i];
            hole = i;
        }
    }
    slots[hole] = (ob_table_slot){0};
    table->count--;
}

/* Removing an entry may move another into its slot. */
void ob_table_sweep(ob_table *table, bool (*takes)(void *value, const void *argument), const void *argument)
{
    for (size_t i = 0; i < table->capacity; i++)
        while (table->slots[i].key != 0 && takes(table->slots[i].value, argument))
            ob_table_remove(table, table->slots[i].key);
}

void ob_table_clear(ob_table *table, void (*release)(void *))
{
    for (size_t i = 0; release != NULL && i < table->capacity; i++)
        if (table->slots[i].key != 0)
            release(table->slots[i].value);
    free(table->slots);
    *table = (ob_table){0};
}

static uint64_t mix(uint64_t hash, uint64_t word)
{
    hash = (hash ^ word) * UINT64_C(0x9fb21c651e98df25);
    return hash ^ (hash >> 29);
}

uint64_t ob_hash(uint64_t seed, const void *bytes, size_t size)
{
    const uint8_t *at = bytes;
    uint64_t hash = mix(mix(1, seed), size), word;
    for (; size >= sizeof word; at += sizeof word, size -= sizeof word) {
        memcpy(&word, at, sizeof word);
        hash = mix(hash, word);
    }
    word = 0;
    if (size > 0)
        memcpy(&word, at, size);
    return mix(hash, word) | 1;
}
