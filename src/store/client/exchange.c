/* Requests and replies. No thread exists to read: one of those that wait does it for all. */
#include <semaphore.h>
#include <stdlib.h>

#include "base/thread.h"
#include "store/client/handle.h"

ob_exchange *ob_exchanges_make(ob_operation *operation, ob_exchange *one)
{
    ob_store *store = operation->store;
    ob_exchange *exchanges = store->server_count == 1 ? one : malloc(store->server_count * sizeof *exchanges);
    if (exchanges == NULL)
        ob_fail_exhausted(&operation->failure);
    for (uint32_t i = 0; exchanges != NULL && i < store->server_count; i++)
        exchanges[i] = (ob_exchange){.operation = operation, .server = &store->servers[i]};
    return exchanges;
}

void ob_exchanges_free(ob_exchange *exchanges, const ob_exchange *one)
{
    if (exchanges != one)
        free(exchanges);
}

bool ob_exchange_open(ob_exchange *exchange, bool encoded, ob_opcode opcode, uint64_t payload_size)
{
    ob_server *server = exchange->server;
    exchange->failure.result = OB_STORE_OK;
    if (!encoded)
        return ob_fail_exhausted(&exchange->failure);
    if (server->request.size > OB_STORE_MAX_HEADER)
        return ob_fail(&exchange->failure, OB_STORE_INVALID,
                       "the names and shapes of one call are over the limit of %d MiB; make several calls",
                       OB_STORE_MAX_HEADER >> 20);
    pthread_mutex_lock(&server->lock);
    exchange->id = ++server->last_id;
    exchange->is_open = true;
    TAILQ_INSERT_TAIL(&server->exchanges, exchange, entry);
    pthread_mutex_unlock(&server->lock);
    ob_header_seal(&server->request, opcode, exchange->id, payload_size);
    ob_byte_stream_write(server->connection.stream, server->request.bytes, server->request.size, 0);
    return true;
}

void ob_exchange_ask(ob_exchange *exchange, ob_opcode opcode, const ob_params *params, bool names)
{
    const ob_operation *operation = exchange->operation;
    ob_buffer *request = &exchange->server->request;
    bool encoded = ob_header_begin(request, params, NULL);
    for (size_t i = 0; names && encoded && i < operation->count; i++)
        encoded = ob_header_add(request, &(ob_item){.name = operation->tensors[i].name});
    if (ob_exchange_open(exchange, encoded, opcode, 0))
        ob_byte_stream_flush(exchange->server->connection.stream);
}

void ob_server_tell(ob_server *server, ob_opcode opcode, const ob_params *params)
{
    if (!ob_header_begin(&server->request, params, NULL)) {
        ob_endpoint_shutdown(server->connection.endpoint); /* that too lets go of what the server holds for us */
        return;
    }
    ob_header_seal(&server->request, opcode, 0, 0);
    ob_connection_send(&server->connection, server->request.bytes, server->request.size);
}

/* The caller holds the server's lock, here and below. */
static void conclude(ob_exchange *exchange)
{
    TAILQ_REMOVE(&exchange->server->exchanges, exchange, entry);
    exchange->is_open = false;
    pthread_cond_signal(&exchange->changed);
}

static void explain_end(ob_exchange *exchange)
{
    const ob_server *server = exchange->server;
    exchange->failure.result = OB_STORE_OK;
    if (atomic_load(&exchange->operation->store->is_shut_down))
        ob_fail(&exchange->failure, OB_STORE_CLOSED, "the store's handle was shut down");
    else
        ob_fail(&exchange->failure, OB_STORE_CLOSED, "the connection to the store at %s has ended (%s); open it again",
                server->address.text, ob_endpoint_get_failure(server->connection.endpoint));
}

/* False once the link has ended. */
static bool read_reply(ob_server *server)
{
    ob_store_connection *connection = &server->connection;
    pthread_mutex_unlock(&server->lock);
    bool arrived = ob_connection_next(connection);
    pthread_mutex_lock(&server->lock);
    ob_exchange *exchange = TAILQ_FIRST(&server->exchanges);
    while (exchange != NULL && exchange->id != connection->frame.id)
        exchange = TAILQ_NEXT(exchange, entry);
    if (!arrived || exchange == NULL)
        return ob_connection_refuse(connection);

    pthread_mutex_unlock(&server->lock);
    exchange->reply = connection->header.params;
    if (connection->frame.kind != OB_STORE_OK)
        ob_fail(&exchange->failure, (ob_store_result)connection->frame.kind, "%s", connection->header.text);
    else if (exchange->take != NULL)
        exchange->take(exchange, connection);
    bool is_whole = ob_connection_read(connection, NULL, connection->payload_left, NULL);
    pthread_mutex_lock(&server->lock);
    if (is_whole && !(exchange->reply.flags & OB_PARAM_MORE))
        conclude(exchange);
    return is_whole;
}

void ob_exchange_await(ob_exchange *exchange)
{
    ob_server *server = exchange->server;
    pthread_mutex_lock(&server->lock);
    exchange->is_awaited = true;
    while (exchange->is_open && server->has_reader)
        pthread_cond_wait(&exchange->changed, &server->lock);
    if (exchange->is_open) {
        server->has_reader = true;
        while (exchange->is_open && read_reply(server))
            continue;
        server->has_reader = false;
        if (exchange->is_open) {
            explain_end(exchange);
            conclude(exchange);
        }
    }
    /* Even if this one did not read: it may have been woken to do so, and then answered by another. */
    ob_exchange *next = server->has_reader ? NULL : TAILQ_FIRST(&server->exchanges);
    while (next != NULL && !next->is_awaited)
        next = TAILQ_NEXT(next, entry);
    if (next != NULL)
        pthread_cond_signal(&next->changed);
    exchange->is_awaited = false;
    pthread_mutex_unlock(&server->lock);
}

bool ob_exchanges_settle(ob_exchange *exchanges)
{
    ob_operation *operation = exchanges->operation;
    uint32_t count = operation->store->server_count;
    uint64_t lowest = UINT64_MAX;
    for (ob_exchange *each = exchanges; each < exchanges + count; each++) {
        ob_exchange_await(each);
        if (each->failure.result != OB_STORE_OK && operation->failure.result == OB_STORE_OK)
            operation->failure = each->failure;
        if (each->id != 0 && each->reply.version < lowest)
            lowest = each->reply.version;
    }
    operation->version = lowest;
    return operation->failure.result == OB_STORE_OK;
}

typedef struct task {
    void (*job)(ob_exchange *exchange);
    ob_exchange *exchange;
    sem_t *ended;
} task;

static void *run_task(void *argument)
{
    const task *own = argument;
    own->job(own->exchange);
    sem_post(own->ended);
    return NULL;
}

void ob_exchanges_each(ob_exchange *exchanges, void (*job)(ob_exchange *exchange), bool is_long)
{
    uint32_t own_count = exchanges->operation->store->server_count, running = 0;
    task tasks[OB_STORE_MAX_SERVERS];
    sem_t ended;
    sem_init(&ended, 0, 0);
    for (; is_long && own_count > 1; own_count--, running++) {
        tasks[running] = (task){job, &exchanges[own_count - 1], &ended};
        if (!ob_thread_start("ob-store-part", run_task, &tasks[running]))
            break;
    }
    for (uint32_t i = 0; i < own_count; i++)
        job(&exchanges[i]);
    while (running > 0)
        running -= sem_wait(&ended) == 0;
}

bool ob_operation_ask_first(ob_operation *operation, ob_opcode opcode, const ob_params *params, ob_params *reply)
{
    ob_exchange exchange = {.operation = operation, .server = &operation->store->servers[0]};
    ob_exchange_ask(&exchange, opcode, params, false);
    ob_exchange_await(&exchange);
    if (reply != NULL)
        *reply = exchange.reply;
    return exchange.failure.result == OB_STORE_OK ||
           ob_fail(&operation->failure, exchange.failure.result, "%s", exchange.failure.message);
}
