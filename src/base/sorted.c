#include "base/sorted.h"

#include <stdlib.h>
#include <string.h>

enum { PAGE_ENTRIES = 128 };

/* In the index, a page and its last key. */
typedef struct entry {
    uint64_t key;
    void *value;
} entry;

typedef struct page {
    size_t count; /* never zero */
    entry entries[PAGE_ENTRIES];
} page;

static entry *index_of(const ob_sorted *map)
{
    return (entry *)map->index.bytes;
}

static size_t count_pages(const ob_sorted *map)
{
    return map->index.size / sizeof(entry);
}

static size_t first_above(const entry *entries, size_t count, uint64_t key)
{
    size_t low = 0, high = count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (entries[middle].key <= key)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void insert_at(entry *entries, size_t count, size_t at, entry added)
{
    memmove(entries + at + 1, entries + at, (count - at) * sizeof *entries);
    entries[at] = added;
}

static void remove_at(entry *entries, size_t count, size_t at)
{
    memmove(entries + at, entries + at + 1, (count - at - 1) * sizeof *entries);
}

static entry index_entry(page *of)
{
    return (entry){of->entries[of->count - 1].key, of};
}

void *ob_sorted_above(const ob_sorted *map, uint64_t key)
{
    size_t number = first_above(index_of(map), count_pages(map), key);
    if (number == count_pages(map))
        return NULL;
    const page *found = index_of(map)[number].value;
    return found->entries[first_above(found->entries, found->count, key)].value;
}

static bool add_page(ob_sorted *map, size_t number, const entry *entries, size_t count)
{
    page *added = malloc(sizeof *added);
    if (added == NULL || ob_buffer_extend(&map->index, sizeof(entry)) == NULL) {
        free(added);
        return false;
    }
    added->count = count;
    memcpy(added->entries, entries, count * sizeof *entries);
    insert_at(index_of(map), count_pages(map) - 1, number, index_entry(added));
    return true;
}

bool ob_sorted_add(ob_sorted *map, uint64_t key, void *value)
{
    if (count_pages(map) == 0)
        return add_page(map, 0, &(entry){key, value}, 1);
    size_t number = first_above(index_of(map), count_pages(map) - 1, key); /* the last page takes the highest keys */
    page *to = index_of(map)[number].value;
    if (to->count == PAGE_ENTRIES) {
        if (!add_page(map, number + 1, to->entries + PAGE_ENTRIES / 2, PAGE_ENTRIES / 2))
            return false;
        to->count = PAGE_ENTRIES / 2;
        index_of(map)[number] = index_entry(to);
        if (key > index_of(map)[number].key)
            to = index_of(map)[++number].value;
    }
    insert_at(to->entries, to->count, first_above(to->entries, to->count, key), (entry){key, value});
    to->count++;
    index_of(map)[number] = index_entry(to);
    return true;
}

void ob_sorted_remove(ob_sorted *map, uint64_t key)
{
    size_t number = first_above(index_of(map), count_pages(map), key - 1);
    page *from = index_of(map)[number].value;
    remove_at(from->entries, from->count, first_above(from->entries, from->count, key - 1));
    if (--from->count > 0) {
        index_of(map)[number] = index_entry(from);
        return;
    }
    free(from);
    remove_at(index_of(map), count_pages(map), number);
    map->index.size -= sizeof(entry);
}
