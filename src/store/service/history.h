/* A history is the versions of one tensor that can still be read, as a list of layers from the newest down. A layer
 * has all of the tensor's bytes, or is a patch of the rows that changed, or says that the tensor was removed. The
 * caller holds the space's lock.
 *
 * A layer is written in place only while no pin sees it, so a reader with a pin may use a whole layer's bytes
 * without the lock. An update of some rows of a pinned tensor lays a patch over it, which is merged once the pin has
 * gone. */
#pragma once

#include "store/service/memory.h"
#include "store/service/row_set.h"

typedef enum ob_layer_kind { OB_LAYER_ABSENT, OB_LAYER_WHOLE, OB_LAYER_PATCH } ob_layer_kind;

/* Row numbers and offsets count from the start of this server's part. */
typedef struct ob_layer {
    struct ob_layer *older;
    uint64_t version; /* the first that sees it */
    uint64_t put_id;  /* the same on all servers that hold the same puts of the tensor */
    ob_layer_kind kind;
    ob_block block;    /* the part, or a patch's rows */
    ob_row_set *patch; /* which rows */
    ob_spec spec;
} ob_layer;

/* Whether a pin sees some version from `first` up to but not including `end`. */
typedef bool ob_is_pinned(const void *context, uint64_t first, uint64_t end);

/* Not yet in any history. A whole one still needs its block. */
ob_layer *ob_layer_new(ob_memory_account *account, ob_layer_kind kind, const ob_spec *spec, ob_failure *failure);

/* With all that are older. */
void ob_layer_free(ob_memory_account *account, ob_layer *layer);

/* What `version` sees; null if the tensor is absent. */
ob_layer *ob_layer_at(ob_layer *newest, uint64_t version);

const uint8_t *ob_layer_row(const ob_layer *layer, int64_t row, size_t row_size);
void ob_layer_copy(const ob_layer *layer, size_t offset, size_t size, uint8_t *to);

/* Makes room in a patch for those of `rows` that it lacks. */
bool ob_layer_reserve(ob_memory_account *account, ob_layer *patch, const ob_row_set *rows, ob_failure *failure);

/* A patch first takes the row from the layers below, into the room that was reserved. */
uint8_t *ob_layer_writable_row(ob_layer *layer, int64_t row, size_t row_size);

/* Frees or merges the layers that no pin sees. */
void ob_history_collect(ob_memory_account *account, ob_layer **newest, ob_is_pinned *is_pinned, const void *context);
