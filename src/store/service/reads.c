/* Get and prefetch. A small reply is copied under the space's lock. A large one pins its version, so that writers never
 * wait for a reader's network. */
#include <stdlib.h>
#include <string.h>

#include "store/service/client.h"

enum { SMALL_REPLY = 256 << 10, COPIED_PIECE = 512 << 10, LOOK_AHEAD = 16, CACHE_LINE = 64, LINES_AHEAD = 8 };

/* Where one tensor of the reply comes from. */
typedef struct source {
    const ob_item *item;
    ob_stored_tensor *stored;
    ob_block answer; /* a handler's, in place of `stored` */
    ob_spec spec;
    int64_t *rows; /* those that this server has, counted from its first */
    size_t row_size, size;
} source;

typedef struct reading {
    ob_client *client;
    source *sources;
    size_t count;
    uint64_t version, link_size, side_channel_size;
} reading;

static void ask_handler(ob_client *client, source *from)
{
    const ob_store_service_options *options = &client->service->options;
    const ob_item *item = from->item;
    ob_store_get_handler *handler = from->rows != NULL ? options->on_prefetch : options->on_get;
    if (handler == NULL)
        return;
    ob_store_request request = {.client = client, .may_answer = true};
    ob_tensor wanted = {.name = item->name, .rows = from->rows, .shape = {(int64_t)item->row_count}};
    ob_store_result result = handler(options->context, &request, &wanted);
    if (ob_client_take_handler_result(client, result) || client->failure.result != OB_STORE_OK) {
        ob_block_free(&client->space->account, &request.answer);
        return;
    }
    from->answer = request.answer;
    from->spec = request.spec;
    if (from->answer.bytes == NULL || (from->rows != NULL && from->spec.shape[0] != wanted.shape[0]))
        ob_fail(&client->failure, OB_STORE_MISMATCH,
                "the service's handler did not answer for \"%.200s\", or with another number of rows", item->name);
}

static bool measure_stored(ob_client *client, source *from)
{
    const ob_item *item = from->item;
    ob_part part = ob_part_of(item->name, &from->spec, client->shard);
    from->size = part.size;
    if (from->rows == NULL)
        return true;
    if (!ob_rows_check(item->name, &from->spec, from->rows, item->row_count, &client->failure))
        return false;
    size_t kept = client->shard.count == 1 ? item->row_count : 0;
    for (size_t i = 0; client->shard.count > 1 && i < item->row_count; i++) {
        if (ob_part_has_row(&part, from->rows[i]))
            from->rows[kept++] = from->rows[i] - part.first_row;
    }
    from->row_size = ob_spec_row_size(&from->spec);
    return (!__builtin_mul_overflow(kept, from->row_size, &from->size) && from->size <= OB_MAX_TENSOR_BYTES) ||
           ob_fail(&client->failure, OB_STORE_INVALID, "those rows of \"%.200s\" are over 64 TiB", item->name);
}

/* The caller holds the space's lock, here and in the next two. */
static bool resolve(reading *state, source *from)
{
    ob_client *client = state->client;
    const ob_item *item = from->item;
    ob_item described = {.name = item->name, .flags = OB_ITEM_SPEC};
    if (from->answer.bytes == NULL) {
        const ob_layer *layer =
            ob_space_find_at(client->space, item->name, state->version, &from->stored, &client->failure);
        if (layer == NULL)
            return false;
        from->spec = layer->spec;
        described.version = layer->version;
        described.put_id = layer->put_id;
        described.flags |= layer->put_id != 0 ? OB_ITEM_PUT_ID : 0;
    }
    described.spec = from->spec;
    from->size = from->answer.size;
    if (!ob_spec_check(item->name, &from->spec, item->flags & OB_ITEM_SPEC ? &item->spec : NULL, from->rows != NULL,
                       &client->failure) ||
        (from->stored != NULL && !measure_stored(client, from)))
        return false;
    *(item->flags & OB_ITEM_DEVICE ? &state->side_channel_size : &state->link_size) += from->size;
    return ob_header_add(&client->reply, &described) || ob_fail_exhausted(&client->failure);
}

static void gather(const source *from, const ob_layer *layer, size_t offset, size_t size, uint8_t *to)
{
    size_t row_size = from->row_size, count = from->size / row_size, within = offset % row_size;
    size_t ahead = layer->kind == OB_LAYER_WHOLE ? ob_min(row_size, LINES_AHEAD * CACHE_LINE) : 0;
    for (size_t i = offset / row_size, done = 0, run; done < size; i++, done += run, within = 0) {
        for (size_t line = 0; line < ahead && i + LOOK_AHEAD < count; line += CACHE_LINE)
            __builtin_prefetch(layer->block.bytes + (size_t)from->rows[i + LOOK_AHEAD] * row_size + line);
        run = ob_min(size - done, row_size - within);
        memcpy(to + done, ob_layer_row(layer, from->rows[i], row_size) + within, run);
    }
}

static void copy(const reading *state, const source *from, size_t offset, size_t size, uint8_t *to)
{
    const ob_layer *layer = from->stored != NULL ? ob_layer_at(from->stored->value, state->version) : NULL;
    if (size == 0)
        return;
    if (from->answer.bytes != NULL)
        memcpy(to, from->answer.bytes + offset, size);
    else if (layer != NULL && from->rows != NULL)
        gather(from, layer, offset, size, to);
    else
        ob_layer_copy(layer, offset, size, to);
}

/* Its bytes as they lie, which the pin keeps from changing; or null. */
static const uint8_t *find_in_place(const reading *state, const source *from)
{
    if (from->stored == NULL || from->rows != NULL)
        return from->answer.bytes;
    pthread_rwlock_rdlock(&state->client->space->lock);
    const ob_layer *layer = ob_layer_at(from->stored->value, state->version);
    const uint8_t *bytes = layer->kind == OB_LAYER_WHOLE ? layer->block.bytes : NULL;
    pthread_rwlock_unlock(&state->client->space->lock);
    return bytes;
}

/* To the link, or else through `transfer`. */
static void stream(const reading *state, const source *from, ob_shm_transfer *transfer)
{
    ob_client *client = state->client;
    const uint8_t *bytes = find_in_place(state, from);
    if (bytes != NULL && transfer != NULL)
        ob_shm_transfer_write(transfer, bytes, from->size);
    else if (bytes != NULL)
        ob_byte_stream_write(client->connection.stream, bytes, from->size, OB_SEND_LEND);
    for (size_t done = 0, run; bytes == NULL && done < from->size; done += run) {
        if (transfer != NULL && transfer->is_broken)
            return;
        run = ob_min(from->size - done, client->scratch.size);
        pthread_rwlock_rdlock(&client->space->lock);
        copy(state, from, done, run, client->scratch.bytes);
        pthread_rwlock_unlock(&client->space->lock);
        if (transfer != NULL)
            ob_shm_transfer_write(transfer, client->scratch.bytes, run);
        else if (!ob_connection_send(&client->connection, client->scratch.bytes, run))
            return;
    }
}

static void stream_all(const reading *state, ob_shm_transfer *transfer)
{
    for (const source *each = state->sources; each < state->sources + state->count; each++) {
        if (((each->item->flags & OB_ITEM_DEVICE) != 0) == (transfer != NULL))
            stream(state, each, transfer);
    }
}

/* Writes the reply's header, and copies a small reply's payload to the scratch. Otherwise it takes `*own_pin`. */
static bool look(reading *state, bool *is_small, ob_pin *own_pin)
{
    ob_client *client = state->client;
    ob_space *space = client->space;
    const ob_pin *pin = ob_client_find_pin(client);
    pthread_rwlock_rdlock(&space->lock);
    state->version = pin != NULL ? pin->version : space->version;
    ob_params params = {.version = state->version, .put_id = pin != NULL ? pin->put_id : space->put_id};
    bool succeeds = client->failure.result == OB_STORE_OK &&
                    ob_space_check_shard(space, client->shard, &client->failure) &&
                    (ob_header_begin(&client->reply, &params, NULL) || ob_fail_exhausted(&client->failure));
    for (size_t i = 0; succeeds && i < state->count; i++)
        succeeds = resolve(state, &state->sources[i]);
    *is_small = state->link_size <= SMALL_REPLY && state->side_channel_size == 0;
    ob_buffer_reset(&client->scratch);
    uint8_t *to = succeeds ? ob_buffer_extend(&client->scratch, *is_small ? state->link_size : COPIED_PIECE) : NULL;
    for (size_t i = 0; to != NULL && *is_small && i < state->count; to += state->sources[i++].size)
        copy(state, &state->sources[i], 0, state->sources[i].size, to);
    if (to != NULL && !*is_small && pin == NULL)
        ob_space_pin(space, own_pin, OB_PIN_READ);
    pthread_rwlock_unlock(&space->lock);
    client->answer = params; /* a failure has its put id too, since another server may not have failed */
    return to != NULL || ob_fail_exhausted(&client->failure);
}

/* Recalling copies what the client does not have yet. A fast link gets about as long as that copy would take, 1 ns a
 * byte, unless another request is waiting. */
static void recall_reply(ob_byte_stream *stream, uint64_t size)
{
    enum { LONGEST_MS = 64 };
    bool is_idle = ob_byte_stream_wait(stream, OB_NO_WAIT) == OB_RESULT_AGAIN;
    ob_byte_stream_recall(stream, is_idle ? (int)ob_min(size / OB_MILLISECOND + 1, LONGEST_MS) : OB_NO_WAIT);
}

static void answer(reading *state, ob_request_class request_class)
{
    ob_client *client = state->client;
    ob_store_connection *connection = &client->connection;
    ob_pin own_pin;
    bool is_small;
    ob_service_acquire_slot(client->service, request_class);
    for (size_t i = 0; client->failure.result == OB_STORE_OK && i < state->count; i++)
        ask_handler(client, &state->sources[i]);
    bool has_looked = look(state, &is_small, &own_pin);
    ob_service_release_slot(client->service, request_class);
    if (connection->header.params.flags & OB_PARAM_DEVICE) {
        ob_shm_transfer transfer;
        ob_shm_transfer_open(client, state->side_channel_size, &transfer);
        if (has_looked && !is_small)
            stream_all(state, &transfer);
        ob_shm_transfer_close(&transfer);
    }
    if (client->failure.result == OB_STORE_OK) {
        client->is_answered = true;
        ob_header_seal(&client->reply, OB_STORE_OK, connection->frame.id, state->link_size);
        ob_byte_stream_write(connection->stream, client->reply.bytes, client->reply.size, 0);
        if (is_small)
            ob_byte_stream_write(connection->stream, client->scratch.bytes, client->scratch.size, 0);
        else
            stream_all(state, NULL);
        ob_byte_stream_flush(connection->stream);
        if (state->link_size >= OB_MIN_LOAN)
            recall_reply(connection->stream, state->link_size);
    }
    if (has_looked && !is_small && connection->header.params.pin == 0)
        ob_space_unpin(client->space, &own_pin);
}

static bool is_well_formed(const ob_store_connection *connection, size_t *id_count)
{
    bool has_side_channel = (connection->header.params.flags & OB_PARAM_DEVICE) != 0;
    *id_count = 0;
    for (size_t i = 0; i < connection->header.count; i++) {
        const ob_item *item = &connection->header.items[i];
        *id_count += item->row_count;
        if (((item->flags & OB_ITEM_ROWS) != 0) != (connection->frame.kind == OB_OPCODE_PREFETCH) ||
            ((item->flags & OB_ITEM_DEVICE) && !has_side_channel))
            return false;
    }
    return connection->payload_left == *id_count * sizeof(int64_t) + (has_side_channel ? OB_SIDE_CHANNEL_TRAILER : 0);
}

/* A full store can still be read, so only very many ids count against its limit. */
static bool receive_ids(ob_client *client, size_t count, ob_block *ids)
{
    enum { UNCOUNTED = 8 << 20 };
    size_t size = count * sizeof(int64_t);
    if (size > UNCOUNTED ? !ob_block_make(&client->account, size, false, ids, &client->failure)
                         : (ids->bytes = malloc(size + 1)) == NULL)
        return ob_fail_exhausted(&client->failure);
    return ob_connection_read(&client->connection, ids->bytes, size, NULL) ||
           ob_fail(&client->failure, OB_STORE_CLOSED, "the request was cut off");
}

void ob_serve_read(ob_client *client)
{
    ob_store_connection *connection = &client->connection;
    size_t id_count;
    if (!is_well_formed(connection, &id_count)) {
        ob_connection_refuse(connection);
        return;
    }
    bool by_rows = connection->frame.kind == OB_OPCODE_PREFETCH;
    reading state = {.client = client, .sources = calloc(connection->header.count + 1, sizeof(source))};
    ob_block ids = {0};
    if (state.sources == NULL)
        ob_fail_exhausted(&client->failure);
    else if (!by_rows || receive_ids(client, id_count, &ids))
        state.count = connection->header.count;
    for (size_t i = 0, first = 0; i < state.count; first += connection->header.items[i++].row_count)
        state.sources[i] =
            (source){&connection->header.items[i], .rows = by_rows ? (int64_t *)ids.bytes + first : NULL};
    answer(&state, by_rows ? OB_CLASS_PREFETCH : OB_CLASS_GET);
    for (size_t i = 0; i < state.count; i++)
        ob_block_free(&client->space->account, &state.sources[i].answer);
    ob_block_free(&client->account, &ids); /* uncounted ones have no size */
    free(state.sources);
}
