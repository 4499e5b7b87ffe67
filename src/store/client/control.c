/* Calls that move no tensors: pins, waits, snapshots, rounds, sharing and usage. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/sized.h"
#include "store/client/handle.h"

/* Sends the operation's own request to each server. The caller settles and frees them. */
static ob_exchange *ask_all(ob_operation *operation, ob_opcode opcode, const ob_store_pin *pin, ob_exchange *one)
{
    ob_exchange *exchanges = ob_exchanges_make(operation, one);
    for (uint32_t i = 0; exchanges != NULL && i < operation->store->server_count; i++) {
        ob_params params = operation->params;
        params.pin = pin != NULL ? pin->ids[i] : 0;
        ob_exchange_ask(&exchanges[i], opcode, &params, true);
    }
    return exchanges;
}

static void ask_and_settle(ob_operation *operation)
{
    ob_exchange one, *exchanges = ask_all(operation, operation->opcode, NULL, &one);
    ob_operation_pass_turn(operation);
    if (exchanges != NULL)
        ob_exchanges_settle(exchanges);
    ob_exchanges_free(exchanges, &one);
}

void ob_pin_drop(const ob_store_pin *pin)
{
    for (uint32_t i = 0; i < pin->store->server_count; i++) {
        if (pin->ids[i] != 0)
            ob_server_tell(&pin->store->servers[i], OB_OPCODE_UNPIN, &(ob_params){.pin = pin->ids[i]});
    }
}

bool ob_pin_take(ob_operation *operation, bool for_snapshot, ob_store_pin *pin)
{
    ob_store *store = operation->store;
    bool locks = store->server_count > 1;
    *pin = (ob_store_pin){.store = store};
    ob_exchange one, *exchanges = ob_exchanges_make(operation, &one);
    if (exchanges != NULL && (!locks || ob_operation_ask_first(operation, OB_OPCODE_LOCK, &(ob_params){0}, NULL))) {
        for (uint32_t i = 0; i < store->server_count; i++)
            ob_exchange_ask(&exchanges[i], OB_OPCODE_PIN, &(ob_params){.number = for_snapshot}, false);
        ob_exchanges_settle(exchanges);
        if (locks)
            ob_server_tell(&store->servers[0], OB_OPCODE_UNLOCK, &(ob_params){0});
        for (uint32_t i = 0; i < store->server_count; i++) {
            pin->ids[i] = exchanges[i].reply.pin;
            if (exchanges[i].reply.put_id != exchanges[0].reply.put_id)
                ob_fail(&operation->failure, OB_STORE_CONFLICT,
                        "%.150s and %.150s do not hold the same puts: a writer died while it committed, or a server "
                        "was restarted; put the tensors again",
                        store->servers[0].address.text, store->servers[i].address.text);
        }
        pin->version = operation->version;
    }
    ob_exchanges_free(exchanges, &one);
    if (operation->failure.result != OB_STORE_OK)
        ob_pin_drop(pin);
    return operation->failure.result == OB_STORE_OK;
}

static void take_pin(ob_operation *operation)
{
    ob_pin_take(operation, false, operation->subject);
}

ob_store_result ob_store_pin_newest(ob_store *store, ob_store_pin **pin)
{
    if (pin == NULL)
        return ob_failure_report(&(ob_failure){OB_STORE_INVALID, "ob_store_pin_newest was given a null pointer"});
    ob_store_pin *made = malloc(sizeof *made);
    ob_operation operation = {store, take_pin, OB_OPCODE_PIN, .subject = made};
    if (ob_operation_prepare(&operation, NULL, 0) && made == NULL)
        ob_fail_exhausted(&operation.failure);
    ob_store_result result = ob_operation_perform(&operation);
    if (result != OB_STORE_OK || made == NULL) {
        free(made);
        return result;
    }
    pthread_mutex_lock(&store->lock);
    LIST_INSERT_HEAD(&store->pins, made, entry);
    pthread_mutex_unlock(&store->lock);
    *pin = made;
    return OB_STORE_OK;
}

uint64_t ob_store_pin_version(const ob_store_pin *pin)
{
    return pin != NULL ? pin->version : 0;
}

void ob_store_pin_release(ob_store_pin *pin)
{
    if (pin == NULL || ob_store_is_inherited(pin->store))
        return;
    ob_operation operation = {.store = pin->store};
    ob_operation_take_turn(&operation);
    ob_pin_drop(pin);
    ob_operation_pass_turn(&operation);
    pthread_mutex_lock(&pin->store->lock);
    LIST_REMOVE(pin, entry);
    pthread_mutex_unlock(&pin->store->lock);
    free(pin);
}

ob_store_result ob_store_wait(ob_store *store, uint64_t after, int timeout_ms, ob_store_call *call)
{
    ob_operation operation = {store, ask_and_settle, OB_OPCODE_WAIT,
                              .params = {.number = after, .timeout_ms = timeout_ms}};
    ob_operation_prepare(&operation, call, OB_CALL_ASYNCHRONOUS);
    return ob_operation_perform(&operation);
}

static void snapshot(ob_operation *operation)
{
    ob_store_pin pin;
    if (!ob_pin_take(operation, true, &pin))
        return;
    ob_exchange one, *exchanges = ask_all(operation, OB_OPCODE_SNAPSHOT, &pin, &one);
    ob_pin_drop(&pin); /* unless the snapshot has taken it over */
    ob_operation_pass_turn(operation);
    if (exchanges != NULL)
        ob_exchanges_settle(exchanges);
    ob_exchanges_free(exchanges, &one);
}

ob_store_result ob_store_snapshot(ob_store *store, ob_store_call *call)
{
    ob_operation operation = {store, snapshot, .opcode = OB_OPCODE_SNAPSHOT};
    ob_operation_prepare(&operation, call, OB_CALL_ASYNCHRONOUS);
    return ob_operation_perform(&operation);
}

ob_store_result ob_store_sync(ob_store *store, ob_store_call *call)
{
    ob_operation operation = {store, ask_and_settle, .opcode = OB_OPCODE_SYNC};
    ob_operation_prepare(&operation, call, OB_CALL_ASYNCHRONOUS);
    return ob_operation_perform(&operation);
}

ob_store_result ob_store_join(ob_store *store, const char *const *trainers, size_t count, size_t own)
{
    ob_operation operation = {store, ask_and_settle, OB_OPCODE_JOIN, .params.number = own, .count = count};
    if (count > OB_STORE_MAX_TRAINERS || own >= count)
        ob_fail(&operation.failure, OB_STORE_INVALID, "a group has 1 to %d trainers, and this one must be among them",
                OB_STORE_MAX_TRAINERS);
    else if (ob_operation_prepare(&operation, NULL, 0) && ob_operation_take_names(&operation, trainers))
        for (size_t i = 0; i < count; i++)
            ob_name_check(trainers[i], OB_STORE_MAX_LABEL, "trainer", &operation.failure);
    ob_store_result result = ob_operation_perform(&operation);
    free(operation.tensors);
    return result;
}

/* The first server alone decides the round, so that no two can differ on who was late. */
static void meet_at_barrier(ob_operation *operation)
{
    ob_exchange one, *exchanges = ob_exchanges_make(operation, &one);
    if (exchanges == NULL)
        return;
    operation->params.version = operation->store->least_version;
    ob_exchange_ask(exchanges, OB_OPCODE_BARRIER, &operation->params, false);
    ob_operation_pass_turn(operation);
    bool is_closed = ob_exchanges_settle(exchanges) || operation->failure.result == OB_STORE_UNSAVED;
    if (operation->store->server_count > 1 && operation->failure.result != OB_STORE_INVALID) {
        ob_operation_take_turn(operation);
        for (uint32_t i = 1; i < operation->store->server_count; i++)
            ob_exchange_ask(&exchanges[i], OB_OPCODE_SETTLE, &(ob_params){.number = is_closed ? operation->version : 0},
                            false);
        ob_operation_pass_turn(operation);
        if (!ob_exchanges_settle(exchanges) && is_closed)
            ob_operation_note_partial(operation);
    }
    ob_exchanges_free(exchanges, &one);
}

ob_store_result ob_store_barrier(ob_store *store, int timeout_ms, ob_store_call *call)
{
    ob_operation operation = {store, meet_at_barrier, OB_OPCODE_BARRIER, .params.timeout_ms = timeout_ms};
    ob_operation_prepare(&operation, call, OB_CALL_ASYNCHRONOUS);
    return ob_operation_perform(&operation);
}

ob_store_result ob_store_share(ob_store *store, const char *key_name, ob_store_access access)
{
    ob_operation operation = {store,           ask_and_settle,
                              OB_OPCODE_SHARE, .params.number = access,
                              .count = 1,      .tensors = &(ob_tensor){.name = key_name}};
    if (ob_operation_prepare(&operation, NULL, 0))
        ob_name_check(key_name, OB_STORE_MAX_LABEL, "key", &operation.failure);
    return ob_operation_perform(&operation);
}

/* The server could say so only after all of the write had been sent. */
bool ob_operation_check_limit(ob_operation *operation)
{
    ob_store *store = operation->store;
    if (operation->total <= store->limit)
        return true;
    ob_exchange one, *exchanges = ob_exchanges_make(operation, &one);
    for (uint32_t i = 0; exchanges != NULL && i < store->server_count; i++)
        ob_exchange_ask(&exchanges[i], OB_OPCODE_MEASURE, &(ob_params){0}, false); /* it may have been raised */
    if (exchanges != NULL && ob_exchanges_settle(exchanges)) {
        bool is_keys = false;
        store->limit = 0;
        for (uint32_t i = 0; i < store->server_count; i++) {
            store->limit += exchanges[i].reply.usage.limit;
            is_keys |= (exchanges[i].reply.flags & OB_PARAM_KEY_LIMIT) != 0;
        }
        if (operation->total > store->limit)
            ob_fail(&operation->failure, OB_STORE_FULL, "the write has %" PRIu64 " bytes, and %s is %" PRIu64 "; %s",
                    (uint64_t)operation->total, is_keys ? "the key's limit in the store" : "the store's limit",
                    store->limit, is_keys ? OB_RAISE_KEY_LIMIT : "raise --store-limit");
    }
    ob_exchanges_free(exchanges, &one);
    return operation->failure.result == OB_STORE_OK;
}

static void measure(ob_operation *operation)
{
    ob_exchange one, *exchanges = ask_all(operation, OB_OPCODE_MEASURE, NULL, &one);
    ob_operation_pass_turn(operation);
    if (exchanges != NULL && ob_exchanges_settle(exchanges)) {
        ob_store_usage usage = {.version = operation->version, .tensors = exchanges->reply.usage.tensors};
        for (uint32_t i = 0; i < operation->store->server_count; i++) {
            usage.bytes += exchanges[i].reply.usage.bytes;
            usage.limit += exchanges[i].reply.usage.limit;
        }
        ob_sized_write(operation->subject, &usage, sizeof usage);
    }
    ob_exchanges_free(exchanges, &one);
}

ob_store_result ob_store_measure(ob_store *store, ob_store_usage *usage)
{
    ob_operation operation = {store, measure, OB_OPCODE_MEASURE, .subject = usage};
    if (usage == NULL || !ob_sized_is_valid(usage, OB_SIZE_THROUGH(ob_store_usage, limit)))
        ob_fail(&operation.failure, OB_STORE_INVALID, "struct_size is wrong; set it to sizeof(ob_store_usage)");
    else
        ob_operation_prepare(&operation, NULL, 0);
    return ob_operation_perform(&operation);
}
