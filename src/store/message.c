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

bool ob_head_begin(ob_buffer *out, const ob_terms *terms, const char *text)
{
    text = text != NULL ? text : "";
    size_t size = strlen(text) + 1;
    ob_buffer_reset(out);
    uint8_t *at = ob_buffer_extend(out, sizeof(ob_store_frame) + sizeof *terms + ob_block_wire_size(text, size));
    if (at == NULL)
        return false;
    at += sizeof(ob_store_frame);
    ob_put_value(&at, terms, sizeof *terms);
    ob_put_block(&at, text, size);
    return true;
}

bool ob_head_add(ob_buffer *out, const ob_item *item)
{
    wire_item fixed = {.flags = item->flags, .row_count = (uint32_t)item->row_count, .version = item->version};
    if (item->flags & OB_ITEM_FORM) {
        fixed.rank = item->form.rank;
        fixed.type = item->form.type;
    }
    size_t name_size = strlen(item->name) + 1, shape_size = fixed.rank * sizeof(int64_t);
    size_t mark_size = item->flags & OB_ITEM_MARK ? sizeof item->mark : 0;
    uint8_t *at =
        ob_buffer_extend(out, ob_block_wire_size(item->name, name_size) + sizeof fixed + mark_size + shape_size);
    if (at == NULL)
        return false;
    ob_put_block(&at, item->name, name_size);
    ob_put_value(&at, &fixed, sizeof fixed);
    ob_put_value(&at, &item->mark, mark_size);
    ob_put_value(&at, item->form.shape, shape_size);
    return true;
}

void ob_head_seal(ob_buffer *out, uint32_t kind, uint64_t id, uint64_t payload_size)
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
        fixed.flags > (OB_ITEM_FORM | OB_ITEM_ROWS | OB_ITEM_DEVICE | OB_ITEM_MARK) ||
        !ob_name_check(name, OB_STORE_MAX_NAME, "tensor", &unused))
        return false;
    *item = (ob_item){name, fixed.flags, fixed.row_count, fixed.version, {.type = fixed.type, .rank = fixed.rank}, 0};
    if (item->flags & OB_ITEM_MARK)
        ob_get_value(reader, &item->mark, sizeof item->mark);
    ob_get_value(reader, item->form.shape, fixed.rank * sizeof(int64_t));
    bool has_form = (item->flags & OB_ITEM_FORM) != 0, has_rows = (item->flags & OB_ITEM_ROWS) != 0;
    if (reader->failed || (has_form && ob_form_size(&item->form) == SIZE_MAX))
        return false;
    if (!has_rows)
        return item->row_count == 0;
    return !has_form || (fixed.rank > 0 && item->form.shape[0] == fixed.row_count);
}

static bool make_room(ob_head *head)
{
    if (head->count < head->capacity)
        return true;
    size_t capacity = ob_max(4, 2 * head->capacity);
    ob_item *items = head->count < OB_STORE_MAX_BATCH ? realloc(head->items, capacity * sizeof *items) : NULL;
    if (items == NULL)
        return false;
    head->items = items;
    head->capacity = capacity;
    return true;
}

bool ob_head_parse(void *bytes, size_t size, ob_head *head)
{
    enum { KEPT_ITEMS = 1024 };
    if (head->capacity > KEPT_ITEMS)
        ob_head_free(head);
    ob_reader reader = ob_reader_over(bytes, size);
    ob_get_value(&reader, &head->terms, sizeof head->terms);
    if ((head->text = ob_get_string(&reader)) == NULL)
        return false;
    for (head->count = 0; !ob_reader_finished(&reader); head->count++) {
        if (!make_room(head) || !parse_item(&reader, &head->items[head->count]))
            return false;
    }
    return true;
}

bool ob_head_has_forms(const ob_head *head)
{
    for (size_t i = 0; i < head->count; i++) {
        if (!(head->items[i].flags & OB_ITEM_FORM))
            return false;
    }
    return true;
}

void ob_head_free(ob_head *head)
{
    free(head->items);
    *head = (ob_head){0};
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
