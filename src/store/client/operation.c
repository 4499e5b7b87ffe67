/* Calls take turns to send, in the order in which they were made. An asynchronous one gets a thread when its turn
 * comes, and keeps it until its replies are in, so many can be on their way at once. */
#include <stdlib.h>

#include "base/thread.h"
#include "store/client/handle.h"

enum { MAX_THREADS = 2 * OB_STORE_MAX_WAITS }; /* more than can be held by waits, so that the turn always moves on */
#define IDLE_THREAD_LIFE (5 * OB_SECOND)

static void *run_operations(void *argument);

/* The caller holds the store's lock, here and in the next three. */
static void give_turn(ob_operation *operation)
{
    ob_store *store = operation->store;
    store->turn_is_taken = operation->has_turn = true;
    if (!operation->is_asynchronous) {
        pthread_cond_broadcast(&operation->changed);
        return;
    }
    store->startable = operation;
    if (store->idle_threads > 0)
        pthread_cond_signal(&store->work);
    else if (store->threads < MAX_THREADS)
        store->threads += ob_thread_start("ob-store-call", run_operations, store);
}

static void queue(ob_operation *operation)
{
    if (operation->store->turn_is_taken)
        TAILQ_INSERT_TAIL(&operation->store->waiting, operation, entry);
    else
        give_turn(operation);
}

static bool await_work(ob_store *store)
{
    int64_t deadline = ob_now() + IDLE_THREAD_LIFE;
    store->idle_threads++;
    /* The last thread stays, so that a queued operation never depends on starting another. */
    while (store->startable == NULL && !store->is_closing &&
           ob_cond_wait_until(&store->work, &store->lock, store->threads > 1 ? deadline : OB_NO_DEADLINE))
        continue;
    store->idle_threads--;
    return store->startable != NULL || (!store->is_closing && store->threads == 1);
}

static void run(ob_operation *operation)
{
    if (operation->has_device_tensors)
        ob_device_run_operation(operation);
    else
        operation->run(operation);
    ob_operation_pass_turn(operation);
    if (operation->call != NULL && operation->failure.result == OB_STORE_OK)
        operation->call->version = operation->version;
}

static void *run_operations(void *argument)
{
    ob_store *store = argument;
    pthread_mutex_lock(&store->lock);
    while (await_work(store)) {
        ob_operation *operation = store->startable;
        if (operation == NULL)
            continue;
        store->startable = NULL;
        operation->is_asynchronous = false; /* should it want the turn again, it has a thread */
        pthread_mutex_unlock(&store->lock);
        run(operation);
        pthread_mutex_lock(&store->lock);
        operation->has_ended = true;
        pthread_cond_broadcast(&operation->changed);
    }
    store->threads--;
    pthread_cond_signal(&store->thread_left);
    pthread_mutex_unlock(&store->lock);
    return NULL;
}

void ob_operations_stop(ob_store *store)
{
    pthread_mutex_lock(&store->lock);
    store->is_closing = true;
    pthread_cond_broadcast(&store->work);
    while (store->threads > 0)
        pthread_cond_wait(&store->thread_left, &store->lock);
    pthread_mutex_unlock(&store->lock);
}

void ob_operation_take_turn(ob_operation *operation)
{
    ob_store *store = operation->store;
    pthread_mutex_lock(&store->lock);
    if (!operation->has_turn)
        queue(operation);
    while (!operation->has_turn)
        pthread_cond_wait(&operation->changed, &store->lock);
    pthread_mutex_unlock(&store->lock);
}

void ob_operation_pass_turn(ob_operation *operation)
{
    ob_store *store = operation->store;
    if (!operation->has_turn)
        return;
    pthread_mutex_lock(&store->lock);
    store->turn_is_taken = operation->has_turn = false;
    ob_operation *next = TAILQ_FIRST(&store->waiting);
    if (next != NULL) {
        TAILQ_REMOVE(&store->waiting, next, entry);
        give_turn(next);
    }
    pthread_mutex_unlock(&store->lock);
}

bool ob_operation_prepare(ob_operation *operation, ob_store_call *call, uint32_t flags)
{
    ob_failure *failure = &operation->failure;
    ob_store_call own;
    if (operation->store == NULL)
        return ob_fail(failure, OB_STORE_INVALID, "the store's handle is null");
    if (ob_store_is_inherited(operation->store))
        return ob_fail(failure, OB_STORE_CLOSED, "the store's handle was opened before a fork; open another here");
    if (!ob_struct_import(&own, sizeof own, sizeof own, call, "ob_store_call", failure))
        return false;
    if ((own.flags & ~flags) != 0)
        return ob_fail(failure, OB_STORE_INVALID, "the call has a flag that this function does not take");
    bool reads = operation->opcode >= OB_OPCODE_GET && operation->opcode <= OB_OPCODE_LIST;
    if (own.pin != NULL && (!reads || own.pin->store != operation->store))
        return ob_fail(failure, OB_STORE_INVALID, "a pin is only for reads, on the handle that took it");
    operation->call = call;
    operation->pin = own.pin;
    operation->stream = own.stream;
    operation->is_asynchronous = (own.flags & OB_CALL_ASYNCHRONOUS) != 0;
    operation->params.flags |= own.flags & OB_CALL_IN_ROUND ? OB_PARAM_IN_ROUND : 0;
    return true;
}

static bool start(const ob_operation *given)
{
    ob_store *store = given->store;
    ob_operation *operation = malloc(sizeof *operation);
    if (operation == NULL)
        return false;
    *operation = *given;
    ob_cond_init(&operation->changed);
    if (operation->has_device_tensors) {
        operation->is_asynchronous = false;
        ob_operation_take_turn(operation);
        run(operation);
        operation->has_ended = true;
        operation->call->operation = operation;
        return true;
    }
    pthread_mutex_lock(&store->lock);
    if (store->threads == 0)
        store->threads += ob_thread_start("ob-store-call", run_operations, store);
    bool has_thread = store->threads > 0;
    if (has_thread) {
        operation->call->operation = operation;
        queue(operation);
    }
    pthread_mutex_unlock(&store->lock);
    if (!has_thread)
        free(operation);
    return has_thread;
}

ob_store_result ob_operation_perform(ob_operation *operation)
{
    if (operation->failure.result == OB_STORE_OK && !operation->is_asynchronous) {
        ob_operation_take_turn(operation);
        run(operation);
    } else if (operation->failure.result == OB_STORE_OK && !start(operation)) {
        ob_fail_exhausted(&operation->failure);
    }
    return ob_failure_report(&operation->failure);
}

ob_store_result ob_store_operation_wait(ob_store_operation *operation, int timeout_ms)
{
    if (operation == NULL)
        return ob_failure_report(&(ob_failure){OB_STORE_INVALID, "the operation is null"});
    ob_store *store = operation->store;
    if (ob_store_is_inherited(store))
        return OB_STORE_OK;
    int64_t deadline = ob_deadline_after(timeout_ms);
    pthread_mutex_lock(&store->lock);
    while (!operation->has_ended && ob_cond_wait_until(&operation->changed, &store->lock, deadline))
        continue;
    bool has_ended = operation->has_ended;
    pthread_mutex_unlock(&store->lock);
    return has_ended ? OB_STORE_OK : timeout_ms == OB_NO_WAIT ? OB_STORE_AGAIN : OB_STORE_TIMED_OUT;
}

void ob_store_operation_progress(const ob_store_operation *operation, uint64_t *done, uint64_t *total)
{
    uint64_t moved = operation != NULL ? operation->done : 0, all = operation != NULL ? operation->total : 0;
    if (done != NULL)
        *done = ob_min(moved, all); /* a read that is repeated moves its bytes twice */
    if (total != NULL)
        *total = all;
}

ob_store_result ob_store_operation_finish(ob_store_operation *operation)
{
    ob_store_result result = ob_store_operation_wait(operation, OB_FOREVER);
    if (result != OB_STORE_OK)
        return result;
    if (!operation->has_ended)
        ob_fail(&operation->failure, OB_STORE_CLOSED, "the operation was started before a fork, by the parent");
    result = ob_failure_report(&operation->failure);
    free(operation);
    return result;
}

static bool check_value(ob_operation *operation, const ob_tensor *tensor)
{
    ob_failure *failure = &operation->failure;
    ob_spec spec = ob_spec_of(tensor);
    size_t size = ob_spec_size(&spec);
    if (size == SIZE_MAX)
        return ob_fail(failure, OB_STORE_INVALID,
                       "\"%.200s\" is given as %s: an unknown type, a negative size, over %d dimensions or over 64 TiB",
                       tensor->name, ob_spec_format(&spec).text, OB_TENSOR_MAX_RANK);
    if (tensor->data == NULL && size > 0)
        return ob_fail(failure, OB_STORE_INVALID, "\"%.200s\" has no data", tensor->name);
    if (tensor->rows != NULL && ob_spec_row_size(&spec) == SIZE_MAX)
        return ob_fail(failure, OB_STORE_MISMATCH, "\"%.200s\" is given as %s, which has no rows of whole bytes",
                       tensor->name, ob_spec_format(&spec).text);
    int device = tensor->device.type;
    if (!ob_tensor_is_on_device(tensor) && device != 0 && device != OB_DEVICE_CPU && device != OB_DEVICE_CUDA_HOST)
        return ob_fail(failure, OB_STORE_UNSUPPORTED,
                       "\"%.200s\" is on a device of DLPack type %d; move it to the CPU or to CUDA", tensor->name,
                       device);
    operation->has_device_tensors |= ob_tensor_is_on_device(tensor) && size > 0;
    operation->total += size;
    return true;
}

bool ob_operation_check_tensors(ob_operation *operation, bool are_values)
{
    ob_failure *failure = &operation->failure;
    if (operation->count > OB_STORE_MAX_BATCH)
        return ob_fail(failure, OB_STORE_INVALID, "%zu tensors are over the limit of %d in one call; make several",
                       operation->count, OB_STORE_MAX_BATCH);
    if (operation->tensors == NULL && operation->count > 0)
        return ob_fail(failure, OB_STORE_INVALID, "the array of tensors is null");
    bool moves_data = operation->opcode != OB_OPCODE_DESCRIBE && operation->opcode != OB_OPCODE_REMOVE;
    for (size_t i = 0; i < operation->count; i++) {
        const ob_tensor *tensor = &operation->tensors[i];
        if (!ob_name_check(tensor->name, OB_STORE_MAX_NAME, "tensor", failure))
            return false;
        if (!moves_data)
            continue;
        if (!are_values && (tensor->rows != NULL) != (operation->opcode == OB_OPCODE_PREFETCH))
            return ob_fail(failure, OB_STORE_INVALID, "\"%.200s\": a prefetch takes row ids, and a get takes none",
                           tensor->name);
        if (tensor->rows != NULL && (uint64_t)tensor->shape[0] > OB_STORE_MAX_ROWS)
            return ob_fail(failure, OB_STORE_INVALID,
                           "the number of rows of \"%.200s\" is not from 0 to the limit of %d", tensor->name,
                           OB_STORE_MAX_ROWS);
        if ((are_values || tensor->data != NULL) && !check_value(operation, tensor))
            return false;
    }
    return true;
}

bool ob_operation_take_names(ob_operation *operation, const char *const *names)
{
    if (operation->count == 0 || operation->count > OB_STORE_MAX_BATCH)
        return true; /* the check that follows judges the count */
    if (names == NULL)
        return ob_fail(&operation->failure, OB_STORE_INVALID, "the array of names is null");
    if ((operation->tensors = calloc(operation->count, sizeof *operation->tensors)) == NULL)
        return ob_fail_exhausted(&operation->failure);
    for (size_t i = 0; i < operation->count; i++)
        operation->tensors[i].name = names[i];
    return true;
}

void ob_operation_note_partial(ob_operation *operation)
{
    ob_failure cause = operation->failure;
    if (cause.result == OB_STORE_OK || cause.result == OB_STORE_CLOSED || cause.result == OB_STORE_UNSAVED)
        return;
    operation->failure.result = OB_STORE_OK;
    ob_fail(&operation->failure, OB_STORE_CONFLICT, "only some of the servers took the write: %s", cause.message);
}
