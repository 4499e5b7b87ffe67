#include "store/service/unsaved.h"

#include <stdlib.h>
#include <string.h>

#include "store/service/space.h"

enum { DESCRIPTION = 256, SAVED_WHOLE_UP_TO = 4096 };

static size_t part_size(ob_layer *newest)
{
    const ob_layer *layer = ob_layer_at(newest, UINT64_MAX);
    while (layer != NULL && layer->kind == OB_LAYER_PATCH)
        layer = layer->older;
    return layer != NULL ? layer->block.size : 0;
}

uint64_t ob_named_weigh(const ob_named *named)
{
    if (ob_layer_at(named->value, UINT64_MAX) == NULL)
        return 0;
    return DESCRIPTION + strlen(named->name) + part_size(named->value) + part_size(named->state);
}

static void make_whole(ob_unsaved *change, const ob_named *named)
{
    free(change->rows);
    *change = (ob_unsaved){.bytes = ob_max(ob_named_weigh(named), DESCRIPTION)};
}

static bool is_whole(const ob_unsaved *change)
{
    return change->bytes > 0 && change->rows == NULL;
}

/* False if the whole tensor is to be saved instead: that is cheaper, or there is no memory. */
static bool add_rows(ob_unsaved *change, const ob_named *named, const ob_row_set *rows, size_t part_rows)
{
    size_t size = part_size(named->value) + part_size(named->state);
    if (is_whole(change) || size <= SAVED_WHOLE_UP_TO)
        return false;
    change->word_count = (part_rows + 63) / 64;
    if (change->rows == NULL && (change->rows = calloc(change->word_count, sizeof *change->rows)) == NULL)
        return false;
    for (size_t i = 0; i < rows->count; i++) {
        uint64_t *word = &change->rows[rows->ids[i] / 64], bit = UINT64_C(1) << rows->ids[i] % 64;
        change->row_count += (*word & bit) == 0;
        *word |= bit;
    }
    change->bytes = DESCRIPTION + change->row_count * (sizeof(int64_t) + size / part_rows);
    return change->bytes < size;
}

void ob_unsaved_note(ob_space *space, ob_named *named, const ob_row_set *rows, size_t part_rows)
{
    if (!ob_named_is_unsaved(named))
        LIST_INSERT_HEAD(&space->unsaved, named, unsaved_entry);
    uint64_t before = named->unsaved.bytes;
    if (rows == NULL || !add_rows(&named->unsaved, named, rows, part_rows))
        make_whole(&named->unsaved, named);
    space->unsaved_bytes += named->unsaved.bytes - before;
}

static void take(ob_named *named)
{
    ob_unsaved *later = &named->unsaved, *earlier = &named->being_saved;
    if (earlier->bytes == 0) {
        *earlier = *later;
        later->rows = NULL;
    } else if (is_whole(earlier) || is_whole(later)) {
        make_whole(earlier, named);
    } else {
        for (size_t i = 0; i < later->word_count; i++) {
            earlier->row_count += (size_t)__builtin_popcountll(later->rows[i] & ~earlier->rows[i]);
            earlier->rows[i] |= later->rows[i];
        }
        earlier->bytes += later->bytes;
    }
    free(later->rows);
    *later = (ob_unsaved){0};
}

ob_named **ob_unsaved_take(ob_space *space, size_t *count, uint64_t *bytes)
{
    size_t all = 0;
    for (ob_named *each = LIST_FIRST(&space->unsaved); each != NULL; each = LIST_NEXT(each, unsaved_entry))
        all++;
    ob_named **taken = malloc((all + 1) * sizeof(ob_named *));
    *count = *bytes = 0;
    if (taken == NULL)
        return NULL;
    for (ob_named *each = LIST_FIRST(&space->unsaved); each != NULL; each = LIST_NEXT(each, unsaved_entry)) {
        take(each);
        *bytes += each->being_saved.bytes;
        taken[(*count)++] = each;
    }
    space->being_saved_bytes = *bytes; /* first, so that who reads both without the lock finds them in one */
    space->unsaved_bytes = 0;
    return taken;
}

void ob_unsaved_drop(ob_space *space, ob_named *const *taken, size_t count)
{
    space->being_saved_bytes = 0;
    for (size_t i = 0; i < count; i++) {
        free(taken[i]->being_saved.rows);
        taken[i]->being_saved = (ob_unsaved){0};
        if (!ob_named_is_unsaved(taken[i])) {
            LIST_REMOVE(taken[i], unsaved_entry);
            ob_space_tidy(space, taken[i]);
        }
    }
}
