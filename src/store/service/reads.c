/* Get and prefetch. A small reply is copied under the space's lock. A large one pins its version, so that writers never
 * wait for a reader's network. */
#include <stdlib.h>
#include <string.h>

#include "store/service/guest.h"

enum { SMALL_REPLY = 256 << 10, COPIED_PIECE = 512 << 10, LOOK_AHEAD = 16, CACHE_LINE = 64, LINES_AHEAD = 8 };

/* Where one tensor of the reply comes from. */
typedef struct source {
    const ob_item *item;
    ob_named *named;
    ob_block answer; /* a handler's, in place of `named` */
    ob_form form;
    int64_t *rows; /* those that this server has, counted from its first */
    size_t row_size, size;
} source;

typedef struct reading {
    ob_guest *guest;
    source *sources;
    size_t count;
    uint64_t version, link_size, door_size;
} reading;

static void ask_handler(ob_guest *guest, source *from)
{
    const ob_store_service_options *options = &guest->service->options;
    const ob_item *item = from->item;
    ob_store_get_handler *handler = from->rows != NULL ? options->on_prefetch : options->on_get;
    if (handler == NULL)
        return;
    ob_store_request request = {.guest = guest, .may_answer = true};
    ob_tensor wanted = {.name = item->name, .rows = from->rows, .shape = {(int64_t)item->row_count}};
    ob_store_result result = handler(options->context, &request, &wanted);
    if (ob_guest_heed_handler(guest, result) || guest->failure.result != OB_STORE_OK) {
        ob_block_free(&guest->space->purse, &request.answer);
        return;
    }
    from->answer = request.answer;
    from->form = request.form;
    if (from->answer.bytes == NULL || (from->rows != NULL && from->form.shape[0] != wanted.shape[0]))
        ob_fail(&guest->failure, OB_STORE_MISMATCH,
                "the service's handler did not answer for \"%.200s\", or with another number of rows", item->name);
}

static bool measure_stored(ob_guest *guest, source *from)
{
    const ob_item *item = from->item;
    ob_part part = ob_part_of(item->name, &from->form, guest->shard);
    from->size = part.size;
    if (from->rows == NULL)
        return true;
    if (!ob_rows_check(item->name, &from->form, from->rows, item->row_count, &guest->failure))
        return false;
    size_t kept = guest->shard.count == 1 ? item->row_count : 0;
    for (size_t i = 0; guest->shard.count > 1 && i < item->row_count; i++) {
        if (ob_part_has_row(&part, from->rows[i]))
            from->rows[kept++] = from->rows[i] - part.first_row;
    }
    from->row_size = ob_form_row_size(&from->form);
    return (!__builtin_mul_overflow(kept, from->row_size, &from->size) && from->size <= OB_MAX_TENSOR_BYTES) ||
           ob_fail(&guest->failure, OB_STORE_INVALID, "those rows of \"%.200s\" are over 64 TiB", item->name);
}

/* The caller holds the space's lock, here and in the next two. */
static bool resolve(reading *state, source *from)
{
    ob_guest *guest = state->guest;
    const ob_item *item = from->item;
    ob_item described = {.name = item->name, .flags = OB_ITEM_FORM};
    if (from->answer.bytes == NULL) {
        const ob_layer *layer =
            ob_space_find_at(guest->space, item->name, state->version, &from->named, &guest->failure);
        if (layer == NULL)
            return false;
        from->form = layer->form;
        described.version = layer->version;
        described.mark = layer->mark;
        described.flags |= layer->mark != 0 ? OB_ITEM_MARK : 0;
    }
    described.form = from->form;
    from->size = from->answer.size;
    if (!ob_form_check(item->name, &from->form, item->flags & OB_ITEM_FORM ? &item->form : NULL, from->rows != NULL,
                       &guest->failure) ||
        (from->named != NULL && !measure_stored(guest, from)))
        return false;
    *(item->flags & OB_ITEM_DEVICE ? &state->door_size : &state->link_size) += from->size;
    return ob_head_add(&guest->reply, &described) || ob_fail_exhausted(&guest->failure);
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
    const ob_layer *layer = from->named != NULL ? ob_layer_at(from->named->value, state->version) : NULL;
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
    if (from->named == NULL || from->rows != NULL)
        return from->answer.bytes;
    pthread_rwlock_rdlock(&state->guest->space->lock);
    const ob_layer *layer = ob_layer_at(from->named->value, state->version);
    const uint8_t *bytes = layer->kind == OB_LAYER_WHOLE ? layer->block.bytes : NULL;
    pthread_rwlock_unlock(&state->guest->space->lock);
    return bytes;
}

/* To the link, or else through `passage`. */
static void stream(const reading *state, const source *from, ob_passage *passage)
{
    ob_guest *guest = state->guest;
    const uint8_t *bytes = find_in_place(state, from);
    if (bytes != NULL && passage != NULL)
        ob_passage_give(passage, bytes, from->size);
    else if (bytes != NULL)
        ob_byte_stream_write(guest->connection.stream, bytes, from->size, OB_SEND_LEND);
    for (size_t done = 0, run; bytes == NULL && done < from->size; done += run) {
        if (passage != NULL && passage->is_broken)
            return;
        run = ob_min(from->size - done, guest->scratch.size);
        pthread_rwlock_rdlock(&guest->space->lock);
        copy(state, from, done, run, guest->scratch.bytes);
        pthread_rwlock_unlock(&guest->space->lock);
        if (passage != NULL)
            ob_passage_give(passage, guest->scratch.bytes, run);
        else if (!ob_connection_send(&guest->connection, guest->scratch.bytes, run))
            return;
    }
}

static void stream_all(const reading *state, ob_passage *passage)
{
    for (const source *each = state->sources; each < state->sources + state->count; each++) {
        if (((each->item->flags & OB_ITEM_DEVICE) != 0) == (passage != NULL))
            stream(state, each, passage);
    }
}

/* Writes the reply's head, and copies a small reply's payload to the scratch. Otherwise it takes `*own_pin`. */
static bool look(reading *state, bool *is_small, ob_pin *own_pin)
{
    ob_guest *guest = state->guest;
    ob_space *space = guest->space;
    const ob_pin *pin = ob_guest_find_pin(guest);
    pthread_rwlock_rdlock(&space->lock);
    state->version = pin != NULL ? pin->version : space->version;
    ob_terms terms = {.version = state->version, .mark = pin != NULL ? pin->mark : space->mark};
    bool succeeds = guest->failure.result == OB_STORE_OK &&
                    ob_space_check_shard(space, guest->shard, &guest->failure) &&
                    (ob_head_begin(&guest->reply, &terms, NULL) || ob_fail_exhausted(&guest->failure));
    for (size_t i = 0; succeeds && i < state->count; i++)
        succeeds = resolve(state, &state->sources[i]);
    *is_small = state->link_size <= SMALL_REPLY && state->door_size == 0;
    ob_buffer_reset(&guest->scratch);
    uint8_t *to = succeeds ? ob_buffer_extend(&guest->scratch, *is_small ? state->link_size : COPIED_PIECE) : NULL;
    for (size_t i = 0; to != NULL && *is_small && i < state->count; to += state->sources[i++].size)
        copy(state, &state->sources[i], 0, state->sources[i].size, to);
    if (to != NULL && !*is_small && pin == NULL)
        ob_space_pin(space, own_pin, OB_PIN_READ);
    pthread_rwlock_unlock(&space->lock);
    guest->answer = terms; /* a failure has its mark too, since another server may not have failed */
    return to != NULL || ob_fail_exhausted(&guest->failure);
}

/* Recalling copies what the client does not have yet. A fast link gets about as long as that copy would take, 1 ns a
 * byte, unless another request is waiting. */
static void recall_reply(ob_byte_stream *stream, uint64_t size)
{
    enum { LONGEST_MS = 64 };
    bool is_idle = ob_byte_stream_wait(stream, OB_NO_WAIT) == OB_RESULT_AGAIN;
    ob_byte_stream_recall(stream, is_idle ? (int)ob_min(size / OB_MILLISECOND + 1, LONGEST_MS) : OB_NO_WAIT);
}

static void answer(reading *state, ob_duty duty)
{
    ob_guest *guest = state->guest;
    ob_store_connection *connection = &guest->connection;
    ob_pin own_pin;
    bool is_small;
    ob_service_begin_duty(guest->service, duty);
    for (size_t i = 0; guest->failure.result == OB_STORE_OK && i < state->count; i++)
        ask_handler(guest, &state->sources[i]);
    bool has_looked = look(state, &is_small, &own_pin);
    ob_service_end_duty(guest->service, duty);
    if (connection->head.terms.flags & OB_TERM_DEVICE) {
        ob_passage passage;
        ob_passage_open(guest, state->door_size, &passage);
        if (has_looked && !is_small)
            stream_all(state, &passage);
        ob_passage_close(&passage);
    }
    if (guest->failure.result == OB_STORE_OK) {
        guest->is_answered = true;
        ob_head_seal(&guest->reply, OB_STORE_OK, connection->frame.id, state->link_size);
        ob_byte_stream_write(connection->stream, guest->reply.bytes, guest->reply.size, 0);
        if (is_small)
            ob_byte_stream_write(connection->stream, guest->scratch.bytes, guest->scratch.size, 0);
        else
            stream_all(state, NULL);
        ob_byte_stream_flush(connection->stream);
        if (state->link_size >= OB_MIN_LOAN)
            recall_reply(connection->stream, state->link_size);
    }
    if (has_looked && !is_small && connection->head.terms.pin == 0)
        ob_space_unpin(guest->space, &own_pin);
}

static bool is_well_formed(const ob_store_connection *connection, size_t *id_count)
{
    bool has_door = (connection->head.terms.flags & OB_TERM_DEVICE) != 0;
    *id_count = 0;
    for (size_t i = 0; i < connection->head.count; i++) {
        const ob_item *item = &connection->head.items[i];
        *id_count += item->row_count;
        if (((item->flags & OB_ITEM_ROWS) != 0) != (connection->frame.kind == OB_VERB_PREFETCH) ||
            ((item->flags & OB_ITEM_DEVICE) && !has_door))
            return false;
    }
    return connection->payload_left == *id_count * sizeof(int64_t) + (has_door ? OB_DOOR_TRAILER : 0);
}

/* A full store can still be read, so only very many ids count against its limit. */
static bool receive_ids(ob_guest *guest, size_t count, ob_block *ids)
{
    enum { UNCOUNTED = 8 << 20 };
    size_t size = count * sizeof(int64_t);
    if (size > UNCOUNTED ? !ob_block_make(&guest->purse, size, false, ids, &guest->failure)
                         : (ids->bytes = malloc(size + 1)) == NULL)
        return ob_fail_exhausted(&guest->failure);
    return ob_connection_read(&guest->connection, ids->bytes, size, NULL) ||
           ob_fail(&guest->failure, OB_STORE_CLOSED, "the request was cut off");
}

void ob_serve_read(ob_guest *guest)
{
    ob_store_connection *connection = &guest->connection;
    size_t id_count;
    if (!is_well_formed(connection, &id_count)) {
        ob_connection_refuse(connection);
        return;
    }
    bool by_rows = connection->frame.kind == OB_VERB_PREFETCH;
    reading state = {.guest = guest, .sources = calloc(connection->head.count + 1, sizeof(source))};
    ob_block ids = {0};
    if (state.sources == NULL)
        ob_fail_exhausted(&guest->failure);
    else if (!by_rows || receive_ids(guest, id_count, &ids))
        state.count = connection->head.count;
    for (size_t i = 0, first = 0; i < state.count; first += connection->head.items[i++].row_count)
        state.sources[i] = (source){&connection->head.items[i], .rows = by_rows ? (int64_t *)ids.bytes + first : NULL};
    answer(&state, by_rows ? OB_DUTY_PREFETCH : OB_DUTY_GET);
    for (size_t i = 0; i < state.count; i++)
        ob_block_free(&guest->space->purse, &state.sources[i].answer);
    ob_block_free(&guest->purse, &ids); /* uncounted ones have no size */
    free(state.sources);
}
