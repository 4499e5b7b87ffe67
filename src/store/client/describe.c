/* Describe and list. Every server knows every tensor's spec, so they ask the first alone. */
#include <stdlib.h>
#include <string.h>

#include "store/client/handle.h"

typedef struct described {
    ob_tensor *tensors;
    size_t count;
} described;

static bool finish(ob_exchange *exchange, bool encoded, ob_opcode opcode)
{
    if (ob_exchange_open(exchange, encoded, opcode, 0))
        ob_byte_stream_flush(exchange->server->connection.stream);
    ob_exchange_await(exchange);
    exchange->operation->version = exchange->reply.version;
    return exchange->failure.result == OB_STORE_OK ||
           ob_fail(&exchange->operation->failure, exchange->failure.result, "%s", exchange->failure.message);
}

static void take_specs(ob_exchange *exchange, ob_store_connection *connection)
{
    const described *wanted = exchange->context;
    if (connection->header.count != wanted->count || !ob_header_has_specs(&connection->header)) {
        ob_connection_refuse(connection);
        return;
    }
    for (size_t i = 0; i < wanted->count; i++) {
        ob_spec_export(&connection->header.items[i].spec, &wanted->tensors[i]);
        wanted->tensors[i].version = connection->header.items[i].version;
    }
}

bool ob_read_specs(ob_operation *operation, ob_tensor *tensors, size_t count)
{
    ob_server *server = &operation->store->servers[0];
    ob_exchange exchange = {operation, server, .take = take_specs, .context = &(described){tensors, count}};
    bool encoded = ob_header_begin(&server->request,
                                   &(ob_params){.pin = operation->pin != NULL ? operation->pin->ids[0] : 0}, NULL);
    for (size_t i = 0; encoded && i < count; i++)
        encoded = ob_header_add(&server->request, &(ob_item){.name = tensors[i].name});
    return finish(&exchange, encoded, OB_OPCODE_DESCRIBE);
}

static void describe(ob_operation *operation)
{
    ob_read_specs(operation, operation->tensors, operation->count);
}

ob_store_result ob_store_describe(ob_store *store, ob_tensor *tensors, size_t count, ob_store_call *call)
{
    ob_operation operation = {store, describe, OB_OPCODE_DESCRIBE, .tensors = tensors, .count = count};
    if (ob_operation_prepare(&operation, call, 0))
        ob_operation_check_tensors(&operation, false);
    return ob_operation_perform(&operation);
}

/* Until it is whole, each tensor's name is an offset into `names`. */
typedef struct listing {
    const char *prefix;
    ob_buffer tensors, names;
} listing;

static void take_page(ob_exchange *exchange, ob_store_connection *connection)
{
    listing *list = exchange->context;
    if (!ob_header_has_specs(&connection->header))
        ob_connection_refuse(connection);
    for (size_t i = 0; i < connection->header.count; i++) {
        const ob_item *item = &connection->header.items[i];
        size_t offset = list->names.size, size = strlen(item->name) + 1;
        ob_tensor *tensor = (ob_tensor *)ob_buffer_extend(&list->tensors, sizeof *tensor);
        if (tensor == NULL || ob_buffer_extend(&list->names, size) == NULL) {
            ob_fail_exhausted(&exchange->failure);
            return;
        }
        memcpy(list->names.bytes + offset, item->name, size);
        *tensor = (ob_tensor){.name = (const char *)offset, .version = item->version};
        ob_spec_export(&item->spec, tensor);
    }
}

static void list_tensors(ob_operation *operation)
{
    listing *list = operation->subject;
    ob_server *server = &operation->store->servers[0];
    ob_exchange exchange = {operation, server, .take = take_page, .context = list};
    ob_params params = {.pin = operation->pin != NULL ? operation->pin->ids[0] : 0};
    finish(&exchange, ob_header_begin(&server->request, &params, list->prefix), OB_OPCODE_LIST);
}

static ob_tensor *pack(const listing *list)
{
    ob_tensor *tensors = malloc(list->tensors.size + list->names.size + 1);
    if (tensors == NULL || list->tensors.size == 0)
        return tensors;
    char *names = mempcpy(tensors, list->tensors.bytes, list->tensors.size);
    memcpy(names, list->names.bytes, list->names.size);
    for (ob_tensor *each = tensors; (char *)each < names; each++)
        each->name = names + (size_t)each->name;
    return tensors;
}

ob_store_result ob_store_list(ob_store *store, const char *prefix, ob_tensor **tensors, size_t *count,
                              ob_store_call *call)
{
    if (tensors == NULL || count == NULL)
        return ob_failure_report(&(ob_failure){OB_STORE_INVALID, "ob_store_list was given a null pointer"});
    listing list = {.prefix = prefix};
    ob_operation operation = {store, list_tensors, OB_OPCODE_LIST, .subject = &list};
    ob_operation_prepare(&operation, call, 0);
    ob_tensor *packed = ob_operation_perform(&operation) == OB_STORE_OK ? pack(&list) : NULL;
    if (packed == NULL) {
        ob_fail_exhausted(&operation.failure);
    } else {
        *tensors = packed;
        *count = list.tensors.size / sizeof *packed;
    }
    ob_buffer_free(&list.tensors);
    ob_buffer_free(&list.names);
    return ob_failure_report(&operation.failure);
}
