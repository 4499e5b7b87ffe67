/* Put, send and remove. A put's bytes land in the very memory that then holds the tensor. */
#include <stdlib.h>

#include "store/service/guest.h"

static size_t data_size(const ob_guest *guest, const ob_item *item)
{
    if (!(item->flags & OB_ITEM_FORM))
        return 0;
    return item->flags & OB_ITEM_ROWS ? ob_form_size(&item->form)
                                      : ob_part_of(item->name, &item->form, guest->shard).size;
}

static bool is_well_formed(const ob_guest *guest, uint64_t *door_size)
{
    const ob_store_connection *connection = &guest->connection;
    uint32_t flags = connection->head.terms.flags;
    uint64_t link_size = flags & OB_TERM_DEVICE ? OB_DOOR_TRAILER : 0;
    *door_size = 0;
    for (size_t i = 0; i < connection->head.count; i++) {
        const ob_item *item = &connection->head.items[i];
        uint64_t *size = item->flags & OB_ITEM_DEVICE ? door_size : &link_size;
        if ((connection->frame.kind == OB_VERB_REMOVE ? item->flags != 0 : !(item->flags & OB_ITEM_FORM)) ||
            ((item->flags & OB_ITEM_DEVICE) && !(flags & OB_TERM_DEVICE)) ||
            __builtin_add_overflow(link_size, item->row_count * sizeof(int64_t), &link_size) ||
            __builtin_add_overflow(*size, data_size(guest, item), size))
            return false;
    }
    return link_size == connection->payload_left &&
           (!(flags & OB_TERM_IN_ROUND) || connection->frame.kind == OB_VERB_SEND);
}

static bool make_room(ob_guest *guest, ob_batch *batch, const ob_item *item)
{
    ob_purse *purse = &guest->space->purse;
    uint32_t verb = guest->connection.frame.kind;
    bool has_rows = (item->flags & OB_ITEM_ROWS) != 0;
    ob_write_kind kind = verb == OB_VERB_REMOVE             ? OB_WRITE_REMOVE
                         : verb == OB_VERB_PUT && !has_rows ? OB_WRITE_REPLACE
                                                            : OB_WRITE_UPDATE;
    ob_write *write = ob_batch_add(purse, batch, item->name, kind, &guest->failure);
    if (write == NULL)
        return false;
    write->has_rows = has_rows;
    write->rule = verb == OB_VERB_SEND ? guest->connection.head.terms.rule : (ob_rule){.kind = OB_UPDATE_ASSIGN};
    write->form = item->form;
    if (write->kind == OB_WRITE_REMOVE)
        return true;
    return (!write->has_rows ||
            ob_block_make(purse, item->row_count * sizeof(int64_t), false, &write->ids, &guest->failure)) &&
           ob_block_make(purse, data_size(guest, item), false, &write->data, &guest->failure);
}

static void make_room_for_all(ob_guest *guest, ob_batch *batch)
{
    const ob_head *head = &guest->connection.head;
    ob_batch_clear(&guest->space->purse, batch);
    *batch = (ob_batch){.mark = head->terms.number, .least_version = head->terms.version};
    for (size_t i = 0; guest->failure.result == OB_STORE_OK && i < head->count; i++)
        make_room(guest, batch, &head->items[i]);
}

static void receive_from_link(ob_guest *guest, const ob_batch *batch)
{
    ob_store_connection *connection = &guest->connection;
    const ob_item *item = connection->head.items;
    for (const ob_write *each = batch->first; each != NULL; each = each->next, item++) {
        ob_byte_stream_expect(connection->stream, each->ids.bytes, each->ids.size);
        if (!(item->flags & OB_ITEM_DEVICE))
            ob_byte_stream_expect(connection->stream, each->data.bytes, each->data.size);
    }
    item = connection->head.items;
    bool is_whole = true;
    for (const ob_write *each = batch->first; is_whole && each != NULL; each = each->next, item++)
        is_whole =
            ob_connection_read(connection, each->ids.bytes, each->ids.size, NULL) &&
            ((item->flags & OB_ITEM_DEVICE) || ob_connection_read(connection, each->data.bytes, each->data.size, NULL));
    if (!is_whole)
        ob_fail(&guest->failure, OB_STORE_CLOSED, "the request was cut off");
}

static bool receive(ob_guest *guest, ob_batch *batch, uint64_t door_size)
{
    const ob_head *head = &guest->connection.head;
    make_room_for_all(guest, batch);
    if (guest->failure.result == OB_STORE_FULL)
        ob_batch_clear(&guest->space->purse, batch);
    if (ob_saver_pause(guest->service, guest->space, &guest->failure)) {
        make_room_for_all(guest, batch);
        ob_saver_resume(guest->service, guest->space);
    }
    if (guest->failure.result == OB_STORE_OK)
        receive_from_link(guest, batch);
    if (head->terms.flags & OB_TERM_DEVICE) {
        ob_passage passage;
        ob_passage_open(guest, door_size, &passage);
        const ob_item *item = head->items;
        for (const ob_write *each = batch->first; each != NULL; each = each->next, item++) {
            if (item->flags & OB_ITEM_DEVICE)
                ob_passage_take(&passage, each->data.bytes, each->data.size);
        }
        ob_passage_close(&passage);
    }
    return guest->failure.result == OB_STORE_OK;
}

/* Whether the store is to take the batch. */
static bool ask_handler(ob_guest *guest, const ob_batch *batch)
{
    const ob_store_service_options *options = &guest->service->options;
    uint32_t verb = guest->connection.frame.kind;
    if (options->on_send == NULL || verb == OB_VERB_REMOVE)
        return true;
    ob_tensor *tensors = calloc(batch->count + 1, sizeof *tensors), *next = tensors;
    if (tensors == NULL)
        return ob_fail_exhausted(&guest->failure);
    for (const ob_write *each = batch->first; each != NULL; each = each->next, next++) {
        *next =
            (ob_tensor){each->name, each->data.bytes, (const int64_t *)each->ids.bytes, .device.type = OB_DEVICE_CPU};
        ob_form_export(&each->form, next);
    }
    const ob_rule *rule = &guest->connection.head.terms.rule;
    ob_store_update update = {sizeof update, (uint32_t)rule->kind, 0, rule->learning_rate, rule->epsilon, rule->scale};
    ob_store_result result = options->on_send(options->context, &(ob_store_request){.guest = guest}, tensors,
                                              batch->count, verb == OB_VERB_SEND ? &update : NULL);
    free(tensors);
    return ob_guest_heed_handler(guest, result);
}

static void carry_out(ob_guest *guest, ob_batch *batch, uint32_t flags)
{
    if (flags & OB_TERM_IN_ROUND) {
        if (ob_batch_check(guest->space, batch, guest->shard, &guest->failure))
            ob_round_hold(guest, batch);
    } else if (ob_saver_commit(guest->service, guest->space, batch, guest->shard, &guest->answer.version,
                               &guest->failure)) {
        /* A crash must not take an acknowledged put from only some of several servers. */
        bool is_strict = batch->mark != 0;
        ob_space_wake(guest->space);
        ob_batch_clear(&guest->space->purse, batch);
        ob_saver_await(guest->service, guest->space, guest->answer.version, is_strict, &guest->failure);
    }
}

static void prepare(ob_guest *guest, ob_batch *batch, uint32_t flags)
{
    if (!ob_batch_check(guest->space, batch, guest->shard, &guest->failure) ||
        ((flags & OB_TERM_IN_ROUND) && !ob_round_hold(guest, NULL)))
        return;
    guest->prepared = *batch;
    guest->prepared_flags = flags;
    guest->is_prepared = true;
    *batch = (ob_batch){0};
}

void ob_serve_write(ob_guest *guest)
{
    const ob_terms *terms = &guest->connection.head.terms;
    uint64_t door_size;
    if (guest->is_prepared || !is_well_formed(guest, &door_size)) {
        ob_connection_refuse(&guest->connection);
        return;
    }
    if (guest->connection.frame.kind == OB_VERB_SEND)
        ob_rule_check(&terms->rule, &guest->failure);
    ob_batch batch = {0};
    if (receive(guest, &batch, door_size)) {
        ob_service_begin_duty(guest->service, OB_DUTY_SEND);
        guest->answer.version = guest->space->version;
        if (ask_handler(guest, &batch))
            (terms->flags & OB_TERM_PREPARE ? prepare : carry_out)(guest, &batch, terms->flags);
        ob_service_end_duty(guest->service, OB_DUTY_SEND);
    }
    ob_batch_clear(&guest->space->purse, &batch);
}

void ob_serve_commit(ob_guest *guest)
{
    guest->answer.version = guest->space->version;
    if (guest->connection.head.terms.number != 0 && !guest->is_prepared) {
        ob_connection_refuse(&guest->connection);
    } else if (guest->connection.head.terms.number != 0) {
        ob_service_begin_duty(guest->service, OB_DUTY_SEND);
        carry_out(guest, &guest->prepared, guest->prepared_flags);
        ob_service_end_duty(guest->service, OB_DUTY_SEND);
    }
    ob_batch_clear(&guest->space->purse, &guest->prepared);
    guest->is_prepared = false;
}
