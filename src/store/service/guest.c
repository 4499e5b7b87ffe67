#include "store/service/guest.h"

#include <stdlib.h>
#include <string.h>

void ob_guest_reply(ob_guest *guest, uint64_t id, const ob_terms *terms, const ob_failure *failure)
{
    if (id == 0)
        return;
    if (!ob_head_begin(&guest->reply, terms, failure->result != OB_STORE_OK ? failure->message : NULL)) {
        ob_connection_refuse(&guest->connection);
        return;
    }
    ob_head_seal(&guest->reply, failure->result, id, 0);
    ob_connection_send(&guest->connection, guest->reply.bytes, guest->reply.size);
}

bool ob_guest_heed_handler(ob_guest *guest, ob_store_result result)
{
    if (result != OB_STORE_OK && result != OB_STORE_PASS)
        ob_fail(&guest->failure, result, "the service's handler refused the request");
    return result == OB_STORE_PASS && guest->failure.result == OB_STORE_OK;
}

ob_pin *ob_guest_find_pin(ob_guest *guest)
{
    uint64_t id = guest->connection.head.terms.pin;
    ob_pin *pin = id != 0 ? ob_table_get(&guest->pins, id) : NULL;
    if (id != 0 && pin == NULL)
        ob_fail(&guest->failure, OB_STORE_INVALID, "the pin has been released");
    return pin;
}

static void serve_pin(ob_guest *guest)
{
    if (guest->pins.count >= OB_STORE_MAX_PINS) {
        ob_fail(&guest->failure, OB_STORE_INVALID, "this handle is at the limit of %d pins; release some",
                OB_STORE_MAX_PINS);
        return;
    }
    ob_pin *pin = malloc(sizeof *pin);
    if (pin == NULL || !ob_table_put(&guest->pins, ++guest->last_pin, pin)) {
        free(pin);
        ob_fail_exhausted(&guest->failure);
        return;
    }
    pthread_rwlock_rdlock(&guest->space->lock);
    ob_space_pin(guest->space, pin, guest->connection.head.terms.number != 0 ? OB_PIN_SNAPSHOT : OB_PIN_READ);
    pthread_rwlock_unlock(&guest->space->lock);
    guest->answer = (ob_terms){.pin = guest->last_pin, .version = pin->version, .mark = pin->mark};
}

static void serve_unpin(ob_guest *guest)
{
    ob_pin *pin = ob_guest_find_pin(guest);
    if (pin == NULL)
        return;
    ob_table_remove(&guest->pins, guest->connection.head.terms.pin);
    ob_space_unpin(guest->space, pin);
    free(pin);
}

void ob_guest_answer_limit(ob_guest *guest)
{
    const ob_purse *purse = &guest->space->purse;
    guest->answer.usage.limit = ob_min(purse->key->limit, purse->budget->limit);
    guest->answer.flags |= guest->answer.usage.limit < purse->budget->limit ? OB_TERM_KEY_LIMIT : 0;
}

static void serve_measure(ob_guest *guest)
{
    ob_space *space = guest->space;
    pthread_rwlock_rdlock(&space->lock);
    guest->answer =
        (ob_terms){.version = space->version, .usage = {.tensors = space->tensor_count, .bytes = space->purse.used}};
    pthread_rwlock_unlock(&space->lock);
    ob_guest_answer_limit(guest);
}

static const struct {
    void (*serve)(ob_guest *guest);
    ob_store_access needs;
} verbs[OB_VERB_END] = {
    [OB_VERB_HELLO] = {ob_serve_hello, OB_ACCESS_NONE},
    [OB_VERB_PUT] = {ob_serve_write, OB_ACCESS_WRITE},
    [OB_VERB_SEND] = {ob_serve_write, OB_ACCESS_WRITE},
    [OB_VERB_REMOVE] = {ob_serve_write, OB_ACCESS_WRITE},
    [OB_VERB_GET] = {ob_serve_read, OB_ACCESS_READ},
    [OB_VERB_PREFETCH] = {ob_serve_read, OB_ACCESS_READ},
    [OB_VERB_DESCRIBE] = {ob_serve_describe, OB_ACCESS_READ},
    [OB_VERB_LIST] = {ob_serve_list, OB_ACCESS_READ},
    [OB_VERB_PIN] = {serve_pin, OB_ACCESS_READ},
    [OB_VERB_UNPIN] = {serve_unpin, OB_ACCESS_NONE},
    [OB_VERB_WAIT] = {ob_serve_wait, OB_ACCESS_READ},
    [OB_VERB_SNAPSHOT] = {ob_serve_snapshot, OB_ACCESS_WRITE},
    [OB_VERB_JOIN] = {ob_serve_join, OB_ACCESS_WRITE},
    [OB_VERB_BARRIER] = {ob_serve_barrier, OB_ACCESS_WRITE},
    [OB_VERB_SHARE] = {ob_serve_share, OB_ACCESS_READ},
    [OB_VERB_MEASURE] = {serve_measure, OB_ACCESS_READ},
    [OB_VERB_COMMIT] = {ob_serve_commit, OB_ACCESS_NONE}, /* it was allowed when it was prepared */
    [OB_VERB_SETTLE] = {ob_serve_settle, OB_ACCESS_WRITE},
    [OB_VERB_LOCK] = {ob_serve_lock, OB_ACCESS_READ},
    [OB_VERB_UNLOCK] = {ob_serve_unlock, OB_ACCESS_NONE},
    [OB_VERB_DOOR] = {ob_serve_door, OB_ACCESS_READ},
    [OB_VERB_SYNC] = {ob_serve_sync, OB_ACCESS_READ},
};

/* Also once a share is withdrawn, since they keep memory that the owner pays for. */
static void release_pins(ob_guest *guest)
{
    for (size_t i = 0; i < guest->pins.capacity; i++) {
        if (guest->pins.slots[i].key != 0)
            ob_space_unpin(guest->space, guest->pins.slots[i].value);
    }
    ob_table_clear(&guest->pins, free);
}

static void deny(ob_guest *guest, ob_store_access access)
{
    ob_fail(&guest->failure, OB_STORE_DENIED, "the space \"%s\" is %s with the key \"%s\"", guest->space_name,
            access == OB_ACCESS_NONE ? "no longer shared" : "shared only for reading", guest->tenant.name);
    if (access == OB_ACCESS_NONE)
        release_pins(guest);
    if (guest->connection.head.terms.flags & OB_TERM_DEVICE) {
        ob_passage passage;
        ob_passage_open(guest, 0, &passage);
        ob_passage_close(&passage);
    }
}

static bool serve_request(ob_guest *guest)
{
    ob_store_connection *connection = &guest->connection;
    if (!ob_connection_next(connection) || guest->service->is_shut_down)
        return false;
    uint32_t verb = connection->frame.kind;
    if (verb == 0 || verb >= OB_VERB_END || (verb == OB_VERB_HELLO) != (guest->space == NULL))
        return ob_connection_refuse(connection);
    guest->failure.result = OB_STORE_OK;
    guest->answer = (ob_terms){0};
    guest->is_answered = false;
    guest->holds_memory = true;
    ob_store_access access = guest->space != NULL ? ob_space_access(guest->space, &guest->tenant) : OB_ACCESS_NONE;
    if (access >= verbs[verb].needs)
        verbs[verb].serve(guest);
    else
        deny(guest, access);
    /* The client reads only once it has sent all, and a reply that found no room would keep us from reading. */
    if (!ob_connection_read(connection, NULL, connection->payload_left, NULL))
        return false;
    if (!guest->is_answered)
        ob_guest_reply(guest, connection->frame.id, &guest->answer, &guest->failure);
    guest->holds_memory = guest->pins.count > 0 || guest->is_prepared;
    return ob_byte_stream_flush(connection->stream) == OB_RESULT_OK;
}

/* Other threads wake the endpoint when a wait may be over, or a share has been withdrawn. */
static void await_request(ob_guest *guest)
{
    for (;;) {
        int64_t deadline = guest->wait_count > 0 ? ob_waits_attend(guest) : OB_NO_DEADLINE;
        ob_result result = ob_byte_stream_wait(guest->connection.stream, ob_timeout_until(deadline));
        if (result == OB_RESULT_OK || result == OB_RESULT_CLOSED)
            return;
        if (guest->pins.count > 0 && ob_space_access(guest->space, &guest->tenant) == OB_ACCESS_NONE)
            release_pins(guest);
    }
}

void ob_guest_serve(ob_guest *guest)
{
    do
        await_request(guest);
    while (serve_request(guest));
    if (guest->space == NULL)
        return;
    ob_batch_clear(&guest->space->purse, &guest->prepared);
    release_pins(guest);
    guest->holds_memory = false;
    ob_round_leave(guest);
    ob_waits_end(guest);
}
