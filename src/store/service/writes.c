/* Put, send and remove. A put's bytes land in the very memory that then holds the tensor. */
#include <stdlib.h>

#include "store/service/client.h"

static size_t data_size(const ob_client *client, const ob_item *item)
{
    if (!(item->flags & OB_ITEM_SPEC))
        return 0;
    return item->flags & OB_ITEM_ROWS ? ob_spec_size(&item->spec)
                                      : ob_part_of(item->name, &item->spec, client->shard).size;
}

static bool is_well_formed(const ob_client *client, uint64_t *side_channel_size)
{
    const ob_store_connection *connection = &client->connection;
    uint32_t flags = connection->header.params.flags;
    uint64_t link_size = flags & OB_PARAM_DEVICE ? OB_SIDE_CHANNEL_TRAILER : 0;
    *side_channel_size = 0;
    for (size_t i = 0; i < connection->header.count; i++) {
        const ob_item *item = &connection->header.items[i];
        uint64_t *size = item->flags & OB_ITEM_DEVICE ? side_channel_size : &link_size;
        if ((connection->frame.kind == OB_OPCODE_REMOVE ? item->flags != 0 : !(item->flags & OB_ITEM_SPEC)) ||
            ((item->flags & OB_ITEM_DEVICE) && !(flags & OB_PARAM_DEVICE)) ||
            __builtin_add_overflow(link_size, item->row_count * sizeof(int64_t), &link_size) ||
            __builtin_add_overflow(*size, data_size(client, item), size))
            return false;
    }
    return link_size == connection->payload_left &&
           (!(flags & OB_PARAM_IN_ROUND) || connection->frame.kind == OB_OPCODE_SEND);
}

static bool make_room(ob_client *client, ob_batch *batch, const ob_item *item)
{
    ob_memory_account *account = &client->space->account;
    uint32_t opcode = client->connection.frame.kind;
    bool has_rows = (item->flags & OB_ITEM_ROWS) != 0;
    ob_write_kind kind = opcode == OB_OPCODE_REMOVE             ? OB_WRITE_REMOVE
                         : opcode == OB_OPCODE_PUT && !has_rows ? OB_WRITE_REPLACE
                                                                : OB_WRITE_UPDATE;
    ob_write *write = ob_batch_add(account, batch, item->name, kind, &client->failure);
    if (write == NULL)
        return false;
    write->has_rows = has_rows;
    write->rule =
        opcode == OB_OPCODE_SEND ? client->connection.header.params.rule : (ob_rule){.kind = OB_UPDATE_ASSIGN};
    write->spec = item->spec;
    if (write->kind == OB_WRITE_REMOVE)
        return true;
    return (!write->has_rows ||
            ob_block_make(account, item->row_count * sizeof(int64_t), false, &write->ids, &client->failure)) &&
           ob_block_make(account, data_size(client, item), false, &write->data, &client->failure);
}

static void make_room_for_all(ob_client *client, ob_batch *batch)
{
    const ob_header *header = &client->connection.header;
    ob_batch_clear(&client->space->account, batch);
    *batch = (ob_batch){.put_id = header->params.number, .least_version = header->params.version};
    for (size_t i = 0; client->failure.result == OB_STORE_OK && i < header->count; i++)
        make_room(client, batch, &header->items[i]);
}

static void receive_from_link(ob_client *client, const ob_batch *batch)
{
    ob_store_connection *connection = &client->connection;
    const ob_item *item = connection->header.items;
    for (const ob_write *each = batch->first; each != NULL; each = each->next, item++) {
        ob_byte_stream_expect(connection->stream, each->ids.bytes, each->ids.size);
        if (!(item->flags & OB_ITEM_DEVICE))
            ob_byte_stream_expect(connection->stream, each->data.bytes, each->data.size);
    }
    item = connection->header.items;
    bool is_whole = true;
    for (const ob_write *each = batch->first; is_whole && each != NULL; each = each->next, item++)
        is_whole =
            ob_connection_read(connection, each->ids.bytes, each->ids.size, NULL) &&
            ((item->flags & OB_ITEM_DEVICE) || ob_connection_read(connection, each->data.bytes, each->data.size, NULL));
    if (!is_whole)
        ob_fail(&client->failure, OB_STORE_CLOSED, "the request was cut off");
}

static bool receive(ob_client *client, ob_batch *batch, uint64_t side_channel_size)
{
    const ob_header *header = &client->connection.header;
    make_room_for_all(client, batch);
    if (client->failure.result == OB_STORE_FULL)
        ob_batch_clear(&client->space->account, batch);
    if (ob_writeback_pause(client->service, client->space, &client->failure)) {
        make_room_for_all(client, batch);
        ob_writeback_resume(client->service, client->space);
    }
    if (client->failure.result == OB_STORE_OK)
        receive_from_link(client, batch);
    if (header->params.flags & OB_PARAM_DEVICE) {
        ob_shm_transfer transfer;
        ob_shm_transfer_open(client, side_channel_size, &transfer);
        const ob_item *item = header->items;
        for (const ob_write *each = batch->first; each != NULL; each = each->next, item++) {
            if (item->flags & OB_ITEM_DEVICE)
                ob_shm_transfer_read(&transfer, each->data.bytes, each->data.size);
        }
        ob_shm_transfer_close(&transfer);
    }
    return client->failure.result == OB_STORE_OK;
}

/* Whether the store is to take the batch. */
static bool ask_handler(ob_client *client, const ob_batch *batch)
{
    const ob_store_service_options *options = &client->service->options;
    uint32_t opcode = client->connection.frame.kind;
    if (options->on_send == NULL || opcode == OB_OPCODE_REMOVE)
        return true;
    ob_tensor *tensors = calloc(batch->count + 1, sizeof *tensors), *next = tensors;
    if (tensors == NULL)
        return ob_fail_exhausted(&client->failure);
    for (const ob_write *each = batch->first; each != NULL; each = each->next, next++) {
        *next =
            (ob_tensor){each->name, each->data.bytes, (const int64_t *)each->ids.bytes, .device.type = OB_DEVICE_CPU};
        ob_spec_export(&each->spec, next);
    }
    const ob_rule *rule = &client->connection.header.params.rule;
    ob_store_update update = {sizeof update, (uint32_t)rule->kind, 0, rule->learning_rate, rule->epsilon, rule->scale};
    ob_store_result result = options->on_send(options->context, &(ob_store_request){.client = client}, tensors,
                                              batch->count, opcode == OB_OPCODE_SEND ? &update : NULL);
    free(tensors);
    return ob_client_take_handler_result(client, result);
}

static void carry_out(ob_client *client, ob_batch *batch, uint32_t flags)
{
    if (flags & OB_PARAM_IN_ROUND) {
        if (ob_batch_check(client->space, batch, client->shard, &client->failure))
            ob_round_hold(client, batch);
    } else if (ob_writeback_commit(client->service, client->space, batch, client->shard, &client->answer.version,
                                   &client->failure)) {
        /* A crash must not take an acknowledged put from only some of several servers. */
        bool is_strict = batch->put_id != 0;
        ob_space_wake(client->space);
        ob_batch_clear(&client->space->account, batch);
        ob_writeback_await(client->service, client->space, client->answer.version, is_strict, &client->failure);
    }
}

static void prepare(ob_client *client, ob_batch *batch, uint32_t flags)
{
    if (!ob_batch_check(client->space, batch, client->shard, &client->failure) ||
        ((flags & OB_PARAM_IN_ROUND) && !ob_round_hold(client, NULL)))
        return;
    client->prepared = *batch;
    client->prepared_flags = flags;
    client->is_prepared = true;
    *batch = (ob_batch){0};
}

void ob_serve_write(ob_client *client)
{
    const ob_params *params = &client->connection.header.params;
    uint64_t side_channel_size;
    if (client->is_prepared || !is_well_formed(client, &side_channel_size)) {
        ob_connection_refuse(&client->connection);
        return;
    }
    if (client->connection.frame.kind == OB_OPCODE_SEND)
        ob_rule_check(&params->rule, &client->failure);
    ob_batch batch = {0};
    if (receive(client, &batch, side_channel_size)) {
        ob_service_acquire_slot(client->service, OB_CLASS_SEND);
        client->answer.version = client->space->version;
        if (ask_handler(client, &batch))
            (params->flags & OB_PARAM_PREPARE ? prepare : carry_out)(client, &batch, params->flags);
        ob_service_release_slot(client->service, OB_CLASS_SEND);
    }
    ob_batch_clear(&client->space->account, &batch);
}

void ob_serve_commit(ob_client *client)
{
    client->answer.version = client->space->version;
    if (client->connection.header.params.number != 0 && !client->is_prepared) {
        ob_connection_refuse(&client->connection);
    } else if (client->connection.header.params.number != 0) {
        ob_service_acquire_slot(client->service, OB_CLASS_SEND);
        carry_out(client, &client->prepared, client->prepared_flags);
        ob_service_release_slot(client->service, OB_CLASS_SEND);
    }
    ob_batch_clear(&client->space->account, &client->prepared);
    client->is_prepared = false;
}
