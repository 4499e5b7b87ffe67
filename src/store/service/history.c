#include "store/service/history.h"

#include <stdlib.h>
#include <string.h>

ob_layer *ob_layer_new(ob_memory_account *account, ob_layer_kind kind, const ob_spec *spec, ob_failure *failure)
{
    if (!ob_memory_charge(account, sizeof(ob_layer), kind != OB_LAYER_ABSENT ? failure : NULL))
        return NULL;
    ob_layer *layer = calloc(1, sizeof *layer);
    if (layer == NULL || (kind == OB_LAYER_PATCH && (layer->patch = calloc(1, sizeof *layer->patch)) == NULL)) {
        free(layer);
        ob_memory_uncharge(account, sizeof *layer);
        ob_fail_exhausted(failure);
        return NULL;
    }
    layer->kind = kind;
    layer->spec = *spec;
    return layer;
}

static size_t index_cost(size_t rows)
{
    return rows * (sizeof(int64_t) + 2 * sizeof(uint32_t));
}

void ob_layer_free(ob_memory_account *account, ob_layer *layer)
{
    for (ob_layer *older; layer != NULL; layer = older) {
        older = layer->older;
        if (layer->patch != NULL) {
            ob_memory_uncharge(account, index_cost(layer->patch->capacity));
            ob_row_set_free(layer->patch);
            free(layer->patch);
        }
        ob_block_free(account, &layer->block);
        ob_memory_uncharge(account, sizeof *layer);
        free(layer);
    }
}

ob_layer *ob_layer_at(ob_layer *layer, uint64_t version)
{
    while (layer != NULL && layer->version > version)
        layer = layer->older;
    return layer != NULL && layer->kind != OB_LAYER_ABSENT ? layer : NULL;
}

const uint8_t *ob_layer_row(const ob_layer *layer, int64_t row, size_t row_size)
{
    for (; layer->kind == OB_LAYER_PATCH; layer = layer->older) {
        size_t number = ob_row_set_find(layer->patch, row);
        if (number != OB_NO_ROW)
            return layer->block.bytes + number * row_size;
    }
    return layer->block.bytes + (size_t)row * row_size;
}

void ob_layer_copy(const ob_layer *layer, size_t offset, size_t size, uint8_t *to)
{
    size_t row_size = layer->kind == OB_LAYER_PATCH ? ob_spec_row_size(&layer->spec) : 0;
    if (size > 0 && row_size == 0)
        memcpy(to, layer->block.bytes + offset, size);
    for (size_t done = 0, run; row_size > 0 && done < size; done += run) {
        size_t within = (offset + done) % row_size;
        run = ob_min(size - done, row_size - within);
        memcpy(to + done, ob_layer_row(layer, (int64_t)((offset + done) / row_size), row_size) + within, run);
    }
}

bool ob_layer_reserve(ob_memory_account *account, ob_layer *layer, const ob_row_set *rows, ob_failure *failure)
{
    ob_row_set *patch = layer->patch;
    size_t needed = patch->count, before = patch->capacity, row_size = ob_spec_row_size(&layer->spec);
    for (size_t i = 0; i < rows->count; i++)
        needed += ob_row_set_find(patch, rows->ids[i]) == OB_NO_ROW;
    if (needed <= before)
        return true;
    size_t capacity = ob_min(ob_max(needed, before + before / 4), (size_t)layer->spec.shape[0]);
    ob_block larger;
    if (!ob_block_make(account, capacity * row_size, false, &larger, failure))
        return false;
    bool is_counted = ob_memory_charge(account, index_cost(capacity - before), failure);
    if (!is_counted || !ob_row_set_reserve(patch, capacity)) {
        ob_memory_uncharge(account, is_counted ? index_cost(capacity - before) : 0);
        ob_block_free(account, &larger);
        return ob_fail_exhausted(failure);
    }
    if (patch->count > 0)
        memcpy(larger.bytes, layer->block.bytes, patch->count * row_size);
    ob_block_free(account, &layer->block);
    layer->block = larger;
    return true;
}

uint8_t *ob_layer_writable_row(ob_layer *layer, int64_t row, size_t row_size)
{
    if (layer->kind != OB_LAYER_PATCH)
        return layer->block.bytes + (size_t)row * row_size;
    size_t before = layer->patch->count;
    uint8_t *bytes = layer->block.bytes + ob_row_set_add(layer->patch, row) * row_size;
    if (layer->patch->count > before)
        memcpy(bytes, ob_layer_row(layer->older, row, row_size), row_size);
    return bytes;
}

/* Into the layer below, which takes its place. Without room it stays, which is only slower. */
static bool sink(ob_memory_account *account, ob_layer *patch)
{
    ob_layer *below = patch->older;
    if (below->kind == OB_LAYER_PATCH && !ob_layer_reserve(account, below, patch->patch, &(ob_failure){0}))
        return false;
    size_t row_size = ob_spec_row_size(&patch->spec);
    for (size_t i = 0; i < patch->patch->count; i++)
        memcpy(ob_layer_writable_row(below, patch->patch->ids[i], row_size), patch->block.bytes + i * row_size,
               row_size);
    below->version = patch->version;
    below->put_id = patch->put_id;
    return true;
}

void ob_history_collect(ob_memory_account *account, ob_layer **place, ob_is_pinned *is_pinned, const void *context)
{
    for (ob_layer *layer; (layer = *place) != NULL;) {
        ob_layer *below = layer->older, *gone = NULL;
        if (below == NULL && layer->kind == OB_LAYER_ABSENT) {
            *place = NULL;
            gone = layer;
        } else if (below == NULL || is_pinned(context, below->version, layer->version)) {
            place = &layer->older;
        } else if (layer->kind != OB_LAYER_PATCH) {
            layer->older = below->older;
            gone = below;
        } else if (sink(account, layer)) {
            *place = below;
            gone = layer;
        } else {
            return; /* the layers below are still the patch's base */
        }
        if (gone != NULL) {
            gone->older = NULL;
            ob_layer_free(account, gone);
        }
    }
}
