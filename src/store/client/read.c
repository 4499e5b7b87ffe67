/* Get and prefetch. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "store/client/handle.h"

enum { HUGE_PAGE = 2 << 20, ALIGNMENT = 64, LONG_READ = 8 << 20 };

/* Of one tensor of a get. */
typedef struct destination {
    bool is_ours;  /* we allocate its data */
    bool is_known; /* from some server's reply */
    ob_spec stored;
    uint64_t put_id;
} destination;

typedef struct reading {
    pthread_mutex_t lock; /* guards the destinations and the tensors' descriptions */
    destination *destinations;
    bool servers_differ;
    const char *torn; /* a tensor on which they do */
} reading;

void *ob_allocate_tensor(size_t size)
{
    void *memory;
    bool is_huge = size >= 2 * (size_t)HUGE_PAGE;
    if (posix_memalign(&memory, is_huge ? HUGE_PAGE : ALIGNMENT, ob_max(size, 1)) != 0)
        return NULL;
    if (is_huge)
        madvise(memory, size & ~(size_t)(HUGE_PAGE - 1), MADV_HUGEPAGE); /* faults would cost more than the network */
    return memory;
}

/* The caller holds the reading's lock. */
static bool make_place(ob_exchange *exchange, size_t index, const ob_item *item)
{
    reading *state = exchange->context;
    destination *place = &state->destinations[index];
    ob_tensor *tensor = &exchange->operation->tensors[index];
    if (place->is_known) {
        if (!ob_spec_equal(&place->stored, &item->spec) || place->put_id != item->put_id) {
            state->servers_differ = true;
            state->torn = tensor->name;
        }
        return !state->servers_differ;
    }
    ob_spec spec = item->spec, given = ob_spec_of(tensor);
    if (!ob_spec_check(tensor->name, &spec, place->is_ours ? NULL : &given, tensor->rows != NULL, &exchange->failure))
        return false;
    if (place->is_ours) {
        spec.shape[0] = tensor->rows != NULL ? tensor->shape[0] : spec.shape[0];
        size_t size = ob_spec_size(&spec);
        if (size == SIZE_MAX || (tensor->data = ob_allocate_tensor(size)) == NULL)
            return ob_fail_exhausted(&exchange->failure);
        ob_spec_export(&spec, tensor);
        tensor->device = (ob_device){OB_DEVICE_CPU, 0};
        exchange->operation->total += size;
    }
    tensor->version = item->version;
    place->stored = item->spec;
    place->put_id = item->put_id;
    return place->is_known = true;
}

static bool read_part(ob_exchange *exchange, ob_store_connection *connection, const ob_tensor *tensor,
                      const ob_spec *stored)
{
    _Atomic uint64_t *progress = &exchange->operation->done;
    ob_shard shard = exchange->server->shard;
    if (shard.count == 1)
        return ob_connection_read(connection, tensor->data, ob_tensor_size(tensor), progress);
    ob_part part = ob_part_of(tensor->name, stored, shard);
    if (tensor->rows == NULL)
        return ob_connection_read(connection, (uint8_t *)tensor->data + part.offset, part.size, progress);
    size_t row_size = ob_spec_row_size(stored);
    for (size_t i = 0; i < (size_t)tensor->shape[0]; i++) {
        if (ob_part_has_row(&part, tensor->rows[i]) &&
            !ob_connection_read(connection, (uint8_t *)tensor->data + i * row_size, row_size, progress))
            return false;
    }
    return true;
}

static void take_values(ob_exchange *exchange, ob_store_connection *connection)
{
    ob_operation *operation = exchange->operation;
    reading *state = exchange->context;
    bool goes_on = (connection->header.count == operation->count && ob_header_has_specs(&connection->header)) ||
                   ob_connection_refuse(connection);
    pthread_mutex_lock(&state->lock);
    for (size_t i = 0; goes_on && i < operation->count; i++)
        goes_on = make_place(exchange, i, &connection->header.items[i]);
    pthread_mutex_unlock(&state->lock);
    for (size_t i = 0; goes_on && operation->opcode == OB_OPCODE_GET && i < operation->count; i++) {
        const ob_tensor *tensor = &operation->tensors[i];
        ob_part part = ob_part_of(tensor->name, &connection->header.items[i].spec, exchange->server->shard);
        if (!ob_operation_uses_side_channel_for(operation, tensor))
            ob_byte_stream_expect(connection->stream, (uint8_t *)tensor->data + part.offset, part.size);
    }
    for (size_t i = 0; goes_on && i < operation->count; i++) {
        if (!ob_operation_uses_side_channel_for(operation, &operation->tensors[i]))
            goes_on = read_part(exchange, connection, &operation->tensors[i], &connection->header.items[i].spec);
    }
}

static bool is_involved(const ob_operation *operation, const reading *state, ob_shard shard)
{
    for (size_t i = 0; i < operation->count; i++) {
        const ob_tensor *tensor = &operation->tensors[i];
        if (shard.count == 1 || state->destinations[i].is_ours || tensor->rows != NULL)
            return true;
        ob_spec spec = ob_spec_of(tensor);
        if (ob_part_of(tensor->name, &spec, shard).size > 0 || ob_spec_size(&spec) == 0)
            return true;
    }
    return operation->count == 0;
}

static void ask_for_values(ob_exchange *exchange, const ob_store_pin *pin)
{
    const ob_operation *operation = exchange->operation;
    const reading *state = exchange->context;
    ob_server *server = exchange->server;
    ob_params params = operation->params;
    params.pin = pin != NULL ? pin->ids[server->shard.index] : 0;
    bool encoded = ob_header_begin(&server->request, &params, NULL);
    uint64_t payload = 0;
    for (size_t i = 0; encoded && i < operation->count; i++) {
        const ob_tensor *tensor = &operation->tensors[i];
        ob_item item = {.name = tensor->name};
        if (!state->destinations[i].is_ours) {
            item.flags = OB_ITEM_SPEC | (ob_operation_uses_side_channel_for(operation, tensor) ? OB_ITEM_DEVICE : 0);
            item.spec = ob_spec_of(tensor);
        }
        if (tensor->rows != NULL) {
            item.flags |= OB_ITEM_ROWS;
            item.row_count = (uint64_t)tensor->shape[0];
        }
        payload += item.row_count * sizeof(int64_t);
        encoded = ob_header_add(&server->request, &item);
    }
    if (!ob_exchange_open(exchange, encoded, operation->opcode,
                          payload + (operation->uses_side_channel ? OB_SIDE_CHANNEL_TRAILER : 0)))
        return;
    for (const ob_tensor *each = operation->tensors; payload > 0 && each < operation->tensors + operation->count;
         each++)
        ob_byte_stream_write(server->connection.stream, each->rows, (size_t)each->shape[0] * sizeof(int64_t), 0);
    ob_byte_stream_flush(server->connection.stream);
}

static void forget_values(ob_operation *operation, reading *state)
{
    for (size_t i = 0; i < operation->count; i++) {
        ob_tensor *tensor = &operation->tensors[i];
        if (state->destinations[i].is_ours && tensor->data != NULL) {
            operation->total -= ob_tensor_size(tensor);
            free(tensor->data);
            tensor->data = NULL;
        }
        state->destinations[i].is_known = false;
    }
}

static void read_values_once(ob_operation *operation, reading *state, const ob_store_pin *pin)
{
    uint32_t count = operation->store->server_count;
    ob_exchange one, *exchanges = ob_exchanges_make(operation, &one), *first = NULL;
    if (exchanges == NULL)
        return;
    state->servers_differ = false;
    bool is_long = operation->total == 0 || operation->total >= LONG_READ;
    for (ob_exchange *each = exchanges; each < exchanges + count; each++) {
        each->take = take_values;
        each->context = state;
        if (is_involved(operation, state, each->server->shard))
            ask_for_values(each, pin);
    }
    if (operation->uses_side_channel && exchanges->id != 0)
        ob_device_copy_through_side_channel(operation);
    if (count == 1 || pin != NULL) /* else it may have to ask again, before any later call does */
        ob_operation_pass_turn(operation);
    ob_exchanges_each(exchanges, ob_exchange_await, is_long);
    ob_exchanges_settle(exchanges);
    for (ob_exchange *each = exchanges; each < exchanges + count; each++) {
        first = first == NULL && each->id != 0 ? each : first;
        state->servers_differ |= each->id != 0 && each->reply.put_id != first->reply.put_id;
    }
    ob_exchanges_free(exchanges, &one);
}

static void read_values(ob_operation *operation)
{
    reading state = {.destinations = calloc(operation->count + 1, sizeof(destination))};
    if (state.destinations == NULL) {
        ob_fail_exhausted(&operation->failure);
        return;
    }
    for (size_t i = 0; i < operation->count; i++)
        state.destinations[i].is_ours = operation->tensors[i].data == NULL;
    read_values_once(operation, &state, operation->pin);
    if (state.servers_differ && operation->has_turn && operation->failure.result != OB_STORE_CLOSED) {
        ob_store_pin pin; /* a put was on its way, and had reached only some servers */
        forget_values(operation, &state);
        operation->failure.result = OB_STORE_OK;
        if (ob_pin_take(operation, false, &pin)) {
            read_values_once(operation, &state, &pin);
            ob_operation_take_turn(operation);
            ob_pin_drop(&pin);
        }
    }
    if (state.servers_differ && state.torn == NULL)
        ob_fail(&operation->failure, OB_STORE_CONFLICT, "the servers do not hold the same puts; put the tensors again");
    else if (state.servers_differ)
        ob_fail(&operation->failure, OB_STORE_CONFLICT, "the servers hold different puts of \"%.200s\"; put it again",
                state.torn);
    if (operation->failure.result != OB_STORE_OK)
        forget_values(operation, &state);
    free(state.destinations);
}

static ob_store_result read_tensors(ob_store *store, ob_opcode opcode, ob_tensor *tensors, size_t count,
                                    ob_store_call *call)
{
    ob_operation operation = {.store = store, .run = read_values, .opcode = opcode, .tensors = tensors, .count = count};
    if (ob_operation_prepare(&operation, call, OB_CALL_ASYNCHRONOUS))
        ob_operation_check_tensors(&operation, false);
    return ob_operation_perform(&operation);
}

ob_store_result ob_store_get(ob_store *store, ob_tensor *tensors, size_t count, ob_store_call *call)
{
    return read_tensors(store, OB_OPCODE_GET, tensors, count, call);
}

ob_store_result ob_store_prefetch(ob_store *store, ob_tensor *tensors, size_t count, ob_store_call *call)
{
    return read_tensors(store, OB_OPCODE_PREFETCH, tensors, count, call);
}
