#include "store/message.h"

#include <math.h>
#include <stdlib.h>

#include "protocol/wire.h"

typedef struct wire_item {
    uint32_t flags;
    uint32_t rank;
    ob_type type;
    uint32_t row_count;
    uint64_t version;
} wire_item;

bool ob_header_begin(ob_buffer *out, const ob_params *params, const char *text)
{
    text = text != NULL ? text : "";
    size_t size = strlen(text) + 1;
    ob_buffer_reset(out);
    uint8_t *at = ob_buffer_extend(out, sizeof(ob_store_frame) + sizeof *params + ob_block_wire_size(text, size));
    if (at == NULL)
        return false;
    at += sizeof(ob_store_frame);
    ob_put_value(&at, params, sizeof *params);
    ob_put_block(&at, text, size);
    return true;
}

bool ob_header_add(ob_buffer *out, const ob_item *item)
{
    wire_item fixed = {.flags = item->flags, .row_count = (uint32_t)item->row_count, .version = item->version};
    if (item->flags & OB_ITEM_SPEC) {
        fixed.rank = item->spec.rank;
        fixed.type = item->spec.type;
    }
    size_t name_size = strlen(item->name) + 1, shape_size = fixed.rank * sizeof(int64_t);
    size_t put_id_size = item->flags & OB_ITEM_PUT_ID ? sizeof item->put_id : 0;
    uint8_t *at =
        ob_buffer_extend(out, ob_block_wire_size(item->name, name_size) + sizeof fixed + put_id_size + shape_size);
    if (at == NULL)
        return false;
    ob_put_block(&at, item->name, name_size);
    ob_put_value(&at, &fixed, sizeof fixed);
    ob_put_value(&at, &item->put_id, put_id_size);
    ob_put_value(&at, item->spec.shape, shape_size);
    return true;
}

void ob_header_seal(ob_buffer *out, uint32_t kind, uint64_t id, uint64_t payload_size)
{
    ob_store_frame frame = {kind, (uint32_t)(out->size - sizeof frame), id, payload_size};
    memcpy(out->bytes, &frame, sizeof frame);
}

static bool parse_item(ob_reader *reader, ob_item *item)
{
    const char *name = ob_get_string(reader);
    wire_item fixed;
    ob_get_value(reader, &fixed, sizeof fixed);
    ob_failure unused;
    unused.result = OB_STORE_OK;
    if (fixed.rank > OB_TENSOR_MAX_RANK || fixed.row_count > OB_STORE_MAX_ROWS ||
        fixed.flags > (OB_ITEM_SPEC | OB_ITEM_ROWS | OB_ITEM_DEVICE | OB_ITEM_PUT_ID) ||
        !ob_name_check(name, OB_STORE_MAX_NAME, "tensor", &unused))
        return false;
    *item = (ob_item){name, fixed.flags, fixed.row_count, fixed.version, {.type = fixed.type, .rank = fixed.rank}, 0};
    if (item->flags & OB_ITEM_PUT_ID)
        ob_get_value(reader, &item->put_id, sizeof item->put_id);
    ob_get_value(reader, item->spec.shape, fixed.rank * sizeof(int64_t));
    bool has_spec = (item->flags & OB_ITEM_SPEC) != 0, has_rows = (item->flags & OB_ITEM_ROWS) != 0;
    if (reader->failed || (has_spec && ob_spec_size(&item->spec) == SIZE_MAX))
        return false;
    if (!has_rows)
        return item->row_count == 0;
    return !has_spec || (fixed.rank > 0 && item->spec.shape[0] == fixed.row_count);
}

static bool make_room(ob_header *header)
{
    if (header->count < header->capacity)
        return true;
    size_t capacity = ob_max(4, 2 * header->capacity);
    ob_item *items = header->count < OB_STORE_MAX_BATCH ? realloc(header->items, capacity * sizeof *items) : NULL;
    if (items == NULL)
        return false;
    header->items = items;
    header->capacity = capacity;
    return true;
}

bool ob_header_parse(void *bytes, size_t size, ob_header *header)
{
    enum { KEPT_ITEMS = 1024 };
    if (header->capacity > KEPT_ITEMS)
        ob_header_free(header);
    ob_reader reader = ob_reader_over(bytes, size);
    ob_get_value(&reader, &header->params, sizeof header->params);
    if ((header->text = ob_get_string(&reader)) == NULL)
        return false;
    for (header->count = 0; !ob_reader_finished(&reader); header->count++) {
        if (!make_room(header) || !parse_item(&reader, &header->items[header->count]))
            return false;
    }
    return true;
}

bool ob_header_has_specs(const ob_header *header)
{
    for (size_t i = 0; i < header->count; i++) {
        if (!(header->items[i].flags & OB_ITEM_SPEC))
            return false;
    }
    return true;
}

void ob_header_free(ob_header *header)
{
    free(header->items);
    *header = (ob_header){0};
}

bool ob_rule_check(const ob_rule *rule, ob_failure *failure)
{
    if (rule->kind > OB_UPDATE_ADAGRAD)
        return ob_fail(failure, OB_STORE_INVALID, "the update rule is unknown; use assign, add, SGD or Adagrad");
    if (!isfinite(rule->learning_rate) || !isfinite(rule->scale) || !isfinite(rule->epsilon) || rule->epsilon <= 0)
        return ob_fail(failure, OB_STORE_INVALID,
                       "the learning rate and the scale must be finite numbers, and epsilon a positive one");
    return true;
}
