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

uint64_t ob_stored_tensor_file_size(const ob_stored_tensor *stored)
{
    if (ob_layer_at(stored->value, UINT64_MAX) == NULL)
        return 0;
    return DESCRIPTION + strlen(stored->name) + part_size(stored->value) + part_size(stored->state);
}

static void make_whole(ob_unsaved *change, const ob_stored_tensor *stored)
{
    free(change->rows);
    *change = (ob_unsaved){.bytes = ob_max(ob_stored_tensor_file_size(stored), DESCRIPTION)};
}

static bool is_whole(const ob_unsaved *change)
{
    return change->bytes > 0 && change->rows == NULL;
}

/* False if the whole tensor is to be saved instead: that is cheaper, or there is no memory. */
static bool add_rows(ob_unsaved *change, const ob_stored_tensor *stored, const ob_row_set *rows, size_t part_rows)
{
    size_t size = part_size(stored->value) + part_size(stored->state);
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

void ob_unsaved_note(ob_space *space, ob_stored_tensor *stored, const ob_row_set *rows, size_t part_rows)
{
    if (!ob_stored_tensor_is_unsaved(stored))
        LIST_INSERT_HEAD(&space->unsaved, stored, unsaved_entry);
    uint64_t before = stored->unsaved.bytes;
    if (rows == NULL || !add_rows(&stored->unsaved, stored, rows, part_rows))
        make_whole(&stored->unsaved, stored);
    space->unsaved_bytes += stored->unsaved.bytes - before;
}

static void take(ob_stored_tensor *stored)
{
    ob_unsaved *later = &stored->unsaved, *earlier = &stored->being_saved;
    if (earlier->bytes == 0) {
        *earlier = *later;
        later->rows = NULL;
    } else if (is_whole(earlier) || is_whole(later)) {
        make_whole(earlier, stored);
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

ob_stored_tensor **ob_unsaved_take(ob_space *space, size_t *count, uint64_t *bytes)
{
    size_t all = 0;
    for (ob_stored_tensor *each = LIST_FIRST(&space->unsaved); each != NULL; each = LIST_NEXT(each, unsaved_entry))
        all++;
    ob_stored_tensor **taken = malloc((all + 1) * sizeof(ob_stored_tensor *));
    *count = *bytes = 0;
    if (taken == NULL)
        return NULL;
    for (ob_stored_tensor *each = LIST_FIRST(&space->unsaved); each != NULL; each = LIST_NEXT(each, unsaved_entry)) {
        take(each);
        *bytes += each->being_saved.bytes;
        taken[(*count)++] = each;
    }
    space->being_saved_bytes = *bytes; /* first, so that who reads both without the lock finds them in one */
    space->unsaved_bytes = 0;
    return taken;
}

void ob_unsaved_drop(ob_space *space, ob_stored_tensor *const *taken, size_t count)
{
    space->being_saved_bytes = 0;
    for (size_t i = 0; i < count; i++) {
        free(taken[i]->being_saved.rows);
        taken[i]->being_saved = (ob_unsaved){0};
        if (!ob_stored_tensor_is_unsaved(taken[i])) {
            LIST_REMOVE(taken[i], unsaved_entry);
            ob_space_prune(space, taken[i]);
        }
    }
}
