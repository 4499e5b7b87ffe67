/* Put, send and remove. With several servers each first prepares its part, and commits only if all could. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "store/client/handle.h"

enum { LONG_WRITE = 8 << 20, PROGRESS_STEP = 8 << 20 };

/* What this server is sent of tensor `index`. A part with rows is a part of the table. */
static ob_part find_part(const ob_exchange *exchange, size_t index, ob_item *item)
{
    const ob_operation *operation = exchange->operation;
    const ob_tensor *tensor = &operation->tensors[index], *tables = exchange->context;
    ob_shard shard = exchange->server->shard;
    *item = (ob_item){.name = tensor->name};
    if (operation->opcode == OB_OPCODE_REMOVE)
        return (ob_part){0};
    item->spec = ob_spec_of(tensor);
    item->flags = OB_ITEM_SPEC | (tensor->rows != NULL ? OB_ITEM_ROWS : 0) |
                  (ob_operation_uses_side_channel_for(operation, tensor) ? OB_ITEM_DEVICE : 0);
    if (tensor->rows == NULL || shard.count == 1) {
        item->row_count = tensor->rows != NULL ? (uint64_t)tensor->shape[0] : 0;
        return ob_part_of(tensor->name, &item->spec, shard);
    }
    ob_spec table = ob_spec_of(&tables[index]);
    ob_part part = ob_part_of(tensor->name, &table, shard);
    for (int64_t i = 0; i < tensor->shape[0]; i++)
        item->row_count += ob_part_has_row(&part, tensor->rows[i]);
    item->spec.shape[0] = (int64_t)item->row_count;
    part.size = ob_spec_size(&item->spec);
    return part;
}

/* Adds to `progress`, unless that is null, as the bytes leave. */
static void write_counted(ob_byte_stream *stream, const uint8_t *bytes, size_t size, uint32_t flags,
                          _Atomic uint64_t *progress)
{
    for (size_t done = 0, run; done < size; done += run) {
        run = ob_min(size - done, PROGRESS_STEP);
        if (ob_byte_stream_write(stream, bytes + done, run, flags) != OB_RESULT_OK)
            return;
        if (progress != NULL)
            atomic_fetch_add_explicit(progress, run, memory_order_relaxed);
    }
}

/* Of `array`, which has `size` bytes for each row of the tensor. */
static void write_rows_in_part(ob_byte_stream *stream, const ob_tensor *tensor, const ob_part *part, const void *array,
                               size_t size, _Atomic uint64_t *progress)
{
    enum { SHORT_ROW = 512, GATHERED = 256 << 10 }; /* a write for each short row would make many small messages */
    uint8_t *gathered = size < SHORT_ROW ? malloc(GATHERED) : NULL;
    size_t filled = 0;
    for (size_t i = 0; i < (size_t)tensor->shape[0] && size > 0; i++) {
        const uint8_t *row = (const uint8_t *)array + i * size;
        if (!ob_part_has_row(part, tensor->rows[i]))
            continue;
        if (gathered == NULL) {
            write_counted(stream, row, size, 0, progress);
            continue;
        }
        if (filled + size > GATHERED) {
            write_counted(stream, gathered, filled, 0, progress);
            ob_byte_stream_flush(stream);
            filled = 0;
        }
        memcpy(gathered + filled, row, size);
        filled += size;
    }
    write_counted(stream, gathered, filled, 0, progress);
    ob_byte_stream_flush(stream);
    free(gathered);
}

static void write_payload(ob_exchange *exchange, size_t index)
{
    ob_operation *operation = exchange->operation;
    const ob_tensor *tensor = &operation->tensors[index];
    ob_byte_stream *stream = exchange->server->connection.stream;
    ob_item item;
    ob_part part = find_part(exchange, index, &item);
    if (tensor->rows != NULL && exchange->server->shard.count > 1) {
        write_rows_in_part(stream, tensor, &part, tensor->rows, sizeof(int64_t), NULL);
        write_rows_in_part(stream, tensor, &part, tensor->data, ob_spec_row_size(&item.spec), &operation->done);
        return;
    }
    ob_byte_stream_write(stream, tensor->rows, item.row_count * sizeof(int64_t), 0);
    if (!(item.flags & OB_ITEM_DEVICE) && part.size > 0)
        write_counted(stream, (const uint8_t *)tensor->data + part.offset, part.size, OB_SEND_LEND, &operation->done);
}

static void send_batch(ob_exchange *exchange)
{
    const ob_operation *operation = exchange->operation;
    ob_server *server = exchange->server;
    bool encoded = ob_header_begin(&server->request, &operation->params, NULL);
    uint64_t payload = 0;
    for (size_t i = 0; encoded && i < operation->count; i++) {
        ob_item item;
        ob_part part = find_part(exchange, i, &item);
        payload += item.row_count * sizeof(int64_t) + (item.flags & OB_ITEM_DEVICE ? 0 : part.size);
        encoded = ob_header_add(&server->request, &item);
    }
    if (!ob_exchange_open(exchange, encoded, operation->opcode,
                          payload + (operation->uses_side_channel ? OB_SIDE_CHANNEL_TRAILER : 0)))
        return;
    for (size_t i = 0; payload > 0 && i < operation->count; i++)
        write_payload(exchange, i);
    ob_byte_stream_flush(server->connection.stream);
}

/* The stored specs, which say where each row belongs. Null if no tensor has rows, or on failure. */
static ob_tensor *find_tables(ob_operation *operation)
{
    size_t sparse = 0;
    for (size_t i = 0; i < operation->count; i++)
        sparse += operation->tensors[i].rows != NULL;
    ob_tensor *tables = sparse > 0 ? calloc(operation->count, sizeof *tables) : NULL;
    if (sparse > 0 && tables == NULL)
        ob_fail_exhausted(&operation->failure);
    if (tables == NULL)
        return NULL;
    for (size_t i = 0, next = 0; i < operation->count; i++) {
        if (operation->tensors[i].rows != NULL)
            tables[next++].name = operation->tensors[i].name;
    }
    bool is_valid = ob_read_specs(operation, tables, sparse);
    for (size_t i = operation->count; is_valid && i-- > 0;) {
        const ob_tensor *tensor = &operation->tensors[i];
        if (tensor->rows == NULL)
            continue;
        tables[i] = tables[--sparse];
        ob_spec stored = ob_spec_of(&tables[i]), given = ob_spec_of(tensor);
        is_valid = ob_spec_check(tensor->name, &stored, &given, true, &operation->failure) &&
                   ob_rows_check(tensor->name, &stored, tensor->rows, (size_t)tensor->shape[0], &operation->failure);
    }
    return tables;
}

static void commit_everywhere(ob_operation *operation, ob_exchange *exchanges)
{
    ob_store *store = operation->store;
    bool locks = operation->opcode != OB_OPCODE_SEND;
    if (!ob_exchanges_settle(exchanges) ||
        (locks && !ob_operation_ask_first(operation, OB_OPCODE_LOCK, &(ob_params){0}, NULL))) {
        for (uint32_t i = 0; i < store->server_count; i++)
            ob_server_tell(&store->servers[i], OB_OPCODE_COMMIT, &(ob_params){.number = false});
        return;
    }
    uint32_t committed = 0;
    for (uint32_t i = 0; i < store->server_count; i++)
        ob_exchange_ask(&exchanges[i], OB_OPCODE_COMMIT, &(ob_params){.number = true}, false);
    ob_exchanges_settle(exchanges);
    for (uint32_t i = 0; i < store->server_count; i++) {
        const ob_failure *failure = &exchanges[i].failure;
        if (failure->result == OB_STORE_OK || failure->result == OB_STORE_UNSAVED)
            committed++;
        else if (operation->failure.result == OB_STORE_UNSAVED) /* this server's failure is the worse */
            operation->failure = *failure;
    }
    if (committed > 0)
        ob_operation_note_partial(operation);
    if (locks)
        ob_server_tell(&store->servers[0], OB_OPCODE_UNLOCK, &(ob_params){0});
}

static void write_to_several(ob_operation *operation)
{
    ob_params *params = &operation->params;
    ob_tensor *tables = find_tables(operation);
    if (operation->opcode != OB_OPCODE_SEND && getentropy(&params->number, sizeof params->number) != 0)
        ob_fail_exhausted(&operation->failure);
    ob_exchange *exchanges = operation->failure.result == OB_STORE_OK ? ob_exchanges_make(operation, NULL) : NULL;
    if (exchanges != NULL) {
        params->flags |= OB_PARAM_PREPARE;
        for (uint32_t i = 0; i < operation->store->server_count; i++)
            exchanges[i].context = tables;
        ob_exchanges_each(exchanges, send_batch, operation->total >= LONG_WRITE);
        commit_everywhere(operation, exchanges);
    }
    free(exchanges);
    free(tables);
}

static void write_to_one(ob_operation *operation)
{
    ob_exchange exchange = {.operation = operation, .server = operation->store->servers};
    send_batch(&exchange);
    if (operation->uses_side_channel && exchange.id != 0)
        ob_device_copy_through_side_channel(operation);
    ob_operation_pass_turn(operation);
    ob_exchanges_settle(&exchange);
}

static void write_batch(ob_operation *operation)
{
    ob_store *store = operation->store;
    operation->params.version = store->least_version;
    if (!ob_operation_check_limit(operation))
        return;
    if (store->server_count > 1)
        write_to_several(operation);
    else
        write_to_one(operation);
    for (uint32_t i = 0; operation->total >= OB_MIN_LOAN && i < store->server_count; i++)
        ob_byte_stream_recall(store->servers[i].connection.stream, OB_NO_WAIT);
}

ob_store_result ob_store_put(ob_store *store, const ob_tensor *tensors, size_t count, ob_store_call *call)
{
    ob_operation operation = {store, write_batch, OB_OPCODE_PUT, .tensors = (ob_tensor *)tensors, .count = count};
    if (ob_operation_prepare(&operation, call, OB_CALL_ASYNCHRONOUS))
        ob_operation_check_tensors(&operation, true);
    return ob_operation_perform(&operation);
}

ob_store_result ob_store_send(ob_store *store, const ob_tensor *tensors, size_t count, const ob_store_update *update,
                              ob_store_call *call)
{
    ob_operation operation = {store, write_batch, OB_OPCODE_SEND, .tensors = (ob_tensor *)tensors, .count = count};
    ob_store_update own;
    if (ob_struct_import(&own, sizeof own, sizeof own, update, "ob_store_update", &operation.failure) &&
        ob_operation_prepare(&operation, call, OB_CALL_ASYNCHRONOUS | OB_CALL_IN_ROUND)) {
        operation.params.rule = (ob_rule){own.rule, own.learning_rate, own.epsilon != 0 ? own.epsilon : 1e-10,
                                          own.scale != 0 ? own.scale : 1};
        if (ob_rule_check(&operation.params.rule, &operation.failure))
            ob_operation_check_tensors(&operation, true);
    }
    return ob_operation_perform(&operation);
}

ob_store_result ob_store_remove(ob_store *store, const char *const *names, size_t count, ob_store_call *call)
{
    ob_operation operation = {store, write_batch, OB_OPCODE_REMOVE, .count = count};
    if (ob_operation_prepare(&operation, call, 0) && ob_operation_take_names(&operation, names))
        ob_operation_check_tensors(&operation, false);
    ob_store_result result = ob_operation_perform(&operation);
    free(operation.tensors);
    return result;
}
