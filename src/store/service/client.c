/* One client's thread: it reads each request, checks the key's access, and calls the function for its opcode. */
#include "store/service/client.h"

#include <stdlib.h>
#include <string.h>

void ob_client_reply(ob_client *client, uint64_t id, const ob_params *params, const ob_failure *failure)
{
    if (id == 0)
        return;
    if (!ob_header_begin(&client->reply, params, failure->result != OB_STORE_OK ? failure->message : NULL)) {
        ob_connection_refuse(&client->connection);
        return;
    }
    ob_header_seal(&client->reply, failure->result, id, 0);
    ob_connection_send(&client->connection, client->reply.bytes, client->reply.size);
}

bool ob_client_take_handler_result(ob_client *client, ob_store_result result)
{
    if (result != OB_STORE_OK && result != OB_STORE_PASS)
        ob_fail(&client->failure, result, "the service's handler refused the request");
    return result == OB_STORE_PASS && client->failure.result == OB_STORE_OK;
}

ob_pin *ob_client_find_pin(ob_client *client)
{
    uint64_t id = client->connection.header.params.pin;
    ob_pin *pin = id != 0 ? ob_table_get(&client->pins, id) : NULL;
    if (id != 0 && pin == NULL)
        ob_fail(&client->failure, OB_STORE_INVALID, "the pin has been released");
    return pin;
}

static void serve_pin(ob_client *client)
{
    if (client->pins.count >= OB_STORE_MAX_PINS) {
        ob_fail(&client->failure, OB_STORE_INVALID, "this handle is at the limit of %d pins; release some",
                OB_STORE_MAX_PINS);
        return;
    }
    ob_pin *pin = malloc(sizeof *pin);
    if (pin == NULL || !ob_table_put(&client->pins, ++client->last_pin, pin)) {
        free(pin);
        ob_fail_exhausted(&client->failure);
        return;
    }
    pthread_rwlock_rdlock(&client->space->lock);
    ob_space_pin(client->space, pin, client->connection.header.params.number != 0 ? OB_PIN_SNAPSHOT : OB_PIN_READ);
    pthread_rwlock_unlock(&client->space->lock);
    client->answer = (ob_params){.pin = client->last_pin, .version = pin->version, .put_id = pin->put_id};
}

static void serve_unpin(ob_client *client)
{
    ob_pin *pin = ob_client_find_pin(client);
    if (pin == NULL)
        return;
    ob_table_remove(&client->pins, client->connection.header.params.pin);
    ob_space_unpin(client->space, pin);
    free(pin);
}

void ob_client_answer_limit(ob_client *client)
{
    const ob_memory_account *account = &client->space->account;
    client->answer.usage.limit = ob_min(account->key->limit, account->quota->limit);
    client->answer.flags |= client->answer.usage.limit < account->quota->limit ? OB_PARAM_KEY_LIMIT : 0;
}

static void serve_measure(ob_client *client)
{
    ob_space *space = client->space;
    pthread_rwlock_rdlock(&space->lock);
    client->answer =
        (ob_params){.version = space->version, .usage = {.tensors = space->tensor_count, .bytes = space->account.used}};
    pthread_rwlock_unlock(&space->lock);
    ob_client_answer_limit(client);
}

static const struct {
    void (*serve)(ob_client *client);
    ob_store_access needs;
} opcodes[OB_OPCODE_END] = {
    [OB_OPCODE_HELLO] = {ob_serve_hello, OB_ACCESS_NONE},
    [OB_OPCODE_PUT] = {ob_serve_write, OB_ACCESS_WRITE},
    [OB_OPCODE_SEND] = {ob_serve_write, OB_ACCESS_WRITE},
    [OB_OPCODE_REMOVE] = {ob_serve_write, OB_ACCESS_WRITE},
    [OB_OPCODE_GET] = {ob_serve_read, OB_ACCESS_READ},
    [OB_OPCODE_PREFETCH] = {ob_serve_read, OB_ACCESS_READ},
    [OB_OPCODE_DESCRIBE] = {ob_serve_describe, OB_ACCESS_READ},
    [OB_OPCODE_LIST] = {ob_serve_list, OB_ACCESS_READ},
    [OB_OPCODE_PIN] = {serve_pin, OB_ACCESS_READ},
    [OB_OPCODE_UNPIN] = {serve_unpin, OB_ACCESS_NONE},
    [OB_OPCODE_WAIT] = {ob_serve_wait, OB_ACCESS_READ},
    [OB_OPCODE_SNAPSHOT] = {ob_serve_snapshot, OB_ACCESS_WRITE},
    [OB_OPCODE_JOIN] = {ob_serve_join, OB_ACCESS_WRITE},
    [OB_OPCODE_BARRIER] = {ob_serve_barrier, OB_ACCESS_WRITE},
    [OB_OPCODE_SHARE] = {ob_serve_share, OB_ACCESS_READ},
    [OB_OPCODE_MEASURE] = {serve_measure, OB_ACCESS_READ},
    [OB_OPCODE_COMMIT] = {ob_serve_commit, OB_ACCESS_NONE}, /* it was allowed when it was prepared */
    [OB_OPCODE_SETTLE] = {ob_serve_settle, OB_ACCESS_WRITE},
    [OB_OPCODE_LOCK] = {ob_serve_lock, OB_ACCESS_READ},
    [OB_OPCODE_UNLOCK] = {ob_serve_unlock, OB_ACCESS_NONE},
    [OB_OPCODE_SIDE_CHANNEL] = {ob_serve_side_channel, OB_ACCESS_READ},
    [OB_OPCODE_SYNC] = {ob_serve_sync, OB_ACCESS_READ},
};

/* Also once a share is withdrawn, since they keep memory that the owner pays for. */
static void release_pins(ob_client *client)
{
    for (size_t i = 0; i < client->pins.capacity; i++) {
        if (client->pins.slots[i].key != 0)
            ob_space_unpin(client->space, client->pins.slots[i].value);
    }
    ob_table_clear(&client->pins, free);
}

static void deny(ob_client *client, ob_store_access access)
{
    ob_fail(&client->failure, OB_STORE_DENIED, "the space \"%s\" is %s with the key \"%s\"", client->space_name,
            access == OB_ACCESS_NONE ? "no longer shared" : "shared only for reading", client->identity.name);
    if (access == OB_ACCESS_NONE)
        release_pins(client);
    if (client->connection.header.params.flags & OB_PARAM_DEVICE) {
        ob_shm_transfer transfer;
        ob_shm_transfer_open(client, 0, &transfer);
        ob_shm_transfer_close(&transfer);
    }
}

static bool serve_request(ob_client *client)
{
    ob_store_connection *connection = &client->connection;
    if (!ob_connection_next(connection) || client->service->is_shut_down)
        return false;
    uint32_t opcode = connection->frame.kind;
    if (opcode == 0 || opcode >= OB_OPCODE_END || (opcode == OB_OPCODE_HELLO) != (client->space == NULL))
        return ob_connection_refuse(connection);
    client->failure.result = OB_STORE_OK;
    client->answer = (ob_params){0};
    client->is_answered = false;
    client->holds_memory = true;
    ob_store_access access = client->space != NULL ? ob_space_access(client->space, &client->identity) : OB_ACCESS_NONE;
    if (access >= opcodes[opcode].needs)
        opcodes[opcode].serve(client);
    else
        deny(client, access);
    /* The client reads only once it has sent all, and a reply that found no room would keep us from reading. */
    if (!ob_connection_read(connection, NULL, connection->payload_left, NULL))
        return false;
    if (!client->is_answered)
        ob_client_reply(client, connection->frame.id, &client->answer, &client->failure);
    client->holds_memory = client->pins.count > 0 || client->is_prepared;
    return ob_byte_stream_flush(connection->stream) == OB_RESULT_OK;
}

/* Other threads wake the endpoint when a wait may be over, or a share has been withdrawn. */
static void await_request(ob_client *client)
{
    for (;;) {
        int64_t deadline = client->wait_count > 0 ? ob_waits_poll(client) : OB_NO_DEADLINE;
        ob_result result = ob_byte_stream_wait(client->connection.stream, ob_timeout_until(deadline));
        if (result == OB_RESULT_OK || result == OB_RESULT_CLOSED)
            return;
        if (client->pins.count > 0 && ob_space_access(client->space, &client->identity) == OB_ACCESS_NONE)
            release_pins(client);
    }
}

void ob_client_serve(ob_client *client)
{
    do
        await_request(client);
    while (serve_request(client));
    if (client->space == NULL)
        return;
    ob_batch_clear(&client->space->account, &client->prepared);
    release_pins(client);
    client->holds_memory = false;
    ob_round_leave(client);
    ob_waits_end(client);
}
