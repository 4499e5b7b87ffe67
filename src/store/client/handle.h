/* The store's client: the types behind `ob_store` in include/outboard/store.h, and what its files call in each
 * other.
 *
 * Each public call is an operation. Operations take turns to send, so that they take effect in the order in which
 * they were made. An exchange is one request of an operation to one server, and its reply.
 *
 *     handle.c     opening, closing, forks        read.c      get, prefetch
 *     exchange.c   requests and their replies     describe.c  describe, list
 *     operation.c  turns, and threads for calls   write.c     put, send, remove
 *     device.c     CUDA tensors                   control.c   pins, waits, rounds, snapshots, sharing */
#pragma once

#include <pthread.h>
#include <sys/queue.h>

#include "base/deadline.h"
#include "job/environment.h"
#include "store/connection.h"

typedef struct ob_exchange ob_exchange;
typedef ob_store_operation ob_operation;

typedef struct ob_server {
    ob_shard shard;
    ob_address_text address;
    ob_store_connection
        connection; /* written by the operation that has the turn, and read by one waiting thread for all */
    ob_buffer request;

    pthread_mutex_t lock; /* guards the rest, and the exchanges that are listed */
    TAILQ_HEAD(, ob_exchange) exchanges;
    uint64_t last_id;
    bool has_reader;
} ob_server;

struct ob_store {
    uint64_t least_version; /* the highest next version among the servers, when it was opened */
    ob_failure loss;        /* only its message is used */
    unsigned fork_depth;    /* of the process that opened it */
    atomic_bool is_shut_down;

    /* These belong to the operation that has the turn. */
    uint64_t limit; /* of all the servers, as last heard */
    enum { OB_SIDE_CHANNEL_UNTRIED, OB_SIDE_CHANNEL_LOCAL, OB_SIDE_CHANNEL_REMOTE } side_channel_state;
    ob_side_channel_name side_channel;
    void *side_channel_context; /* for which that was found */

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t work, thread_left;
    bool turn_is_taken, is_closing;
    TAILQ_HEAD(, ob_store_operation) waiting;
    ob_operation *startable; /* has the turn, and wants a thread */
    unsigned threads, idle_threads;
    LIST_HEAD(, ob_store_pin) pins;

    uint32_t server_count;
    ob_server servers[];
};

struct ob_store_pin {
    LIST_ENTRY(ob_store_pin) entry;
    ob_store *store;
    uint64_t version;
    uint64_t ids[OB_STORE_MAX_SERVERS];
};

/* One call. Only the operation that has the turn may send. */
struct ob_store_operation {
    ob_store *store;
    void (*run)(ob_operation *operation); /* starts with the turn */
    ob_opcode opcode;
    ob_params params;
    ob_tensor *tensors;
    size_t count;
    void *subject; /* whatever else `run` needs */
    const ob_store_pin *pin;
    void *stream;
    bool has_device_tensors, uses_side_channel;

    ob_store_call *call;
    uint64_t version;
    ob_failure failure;
    _Atomic uint64_t done, total;

    /* Guarded by the store's lock. */
    TAILQ_ENTRY(ob_store_operation) entry;
    pthread_cond_t changed;
    bool is_asynchronous, has_turn, has_ended;
};

/* One request to one server. */
struct ob_exchange {
    ob_operation *operation;
    ob_server *server;
    /* Takes the items and payload of a reply that is no failure, on whichever thread is reading. May be null. */
    void (*take)(ob_exchange *exchange, ob_store_connection *connection);
    void *context;

    ob_params reply;
    ob_failure failure;

    TAILQ_ENTRY(ob_exchange) entry;
    uint64_t id;
    pthread_cond_t changed;
    bool is_open, is_awaited;
};

/* ---- handle.c ---- */

/* Whether it came through a fork. Its locks may then be held by threads that no longer exist. */
bool ob_store_is_inherited(const ob_store *store);

/* ---- exchange.c ---- */

/* An exchange for each server, none of them sent. Null, and the operation has failed, without memory. `one` is used if
 * that is enough. */
ob_exchange *ob_exchanges_make(ob_operation *operation, ob_exchange *one);
void ob_exchanges_free(ob_exchange *exchanges, const ob_exchange *one);

/* Queues the server's `request`. The caller then writes the payload and flushes. False if it is not `encoded`. */
bool ob_exchange_open(ob_exchange *exchange, bool encoded, ob_opcode opcode, uint64_t payload_size);

/* A whole request, with the operation's names as items if `names` is set. */
void ob_exchange_ask(ob_exchange *exchange, ob_opcode opcode, const ob_params *params, bool names);

/* A request that has no reply. */
void ob_server_tell(ob_server *server, ob_opcode opcode, const ob_params *params);

/* Returns at once if it was not sent. */
void ob_exchange_await(ob_exchange *exchange);

/* Awaits all, and gives the operation their first failure, and their lowest version. False if it has failed. */
bool ob_exchanges_settle(ob_exchange *exchanges);

/* Runs `job` for each server, on a thread each if `is_long`. */
void ob_exchanges_each(ob_exchange *exchanges, void (*job)(ob_exchange *exchange), bool is_long);

/* Asks the first server alone, and waits. */
bool ob_operation_ask_first(ob_operation *operation, ob_opcode opcode, const ob_params *params, ob_params *reply);

/* ---- operation.c ---- */

/* Checks `call` and takes its params. `flags` are those that this function takes. */
bool ob_operation_prepare(ob_operation *operation, ob_store_call *call, uint32_t flags);

/* Runs it, here or on a thread, unless it has failed already. */
ob_store_result ob_operation_perform(ob_operation *operation);

void ob_operation_pass_turn(ob_operation *operation);
void ob_operation_take_turn(ob_operation *operation);
void ob_operations_stop(ob_store *store);

/* Checks the names, and the specs of those with data or of all if `are_values`. Adds up `total`. */
bool ob_operation_check_tensors(ob_operation *operation, bool are_values);

/* Makes `count` tensors with these names, for the caller to free. */
bool ob_operation_take_names(ob_operation *operation, const char *const *names);

/* Some server has applied the write, so a failure no longer means that nothing changed. */
void ob_operation_note_partial(ob_operation *operation);

/* ---- read.c and describe.c ---- */

void *ob_allocate_tensor(size_t size);

/* Sets the specs of `tensors`, from the first server. Keeps the turn. */
bool ob_read_specs(ob_operation *operation, ob_tensor *tensors, size_t count);

/* ---- control.c ---- */

/* Pins one version on all servers. Keeps the turn. */
bool ob_pin_take(ob_operation *operation, bool for_snapshot, ob_store_pin *pin);
void ob_pin_drop(const ob_store_pin *pin);

/* Fails if the write is larger than the space's limit. Keeps the turn. */
bool ob_operation_check_limit(ob_operation *operation);

/* ---- device.c ---- */

static inline bool ob_tensor_is_on_device(const ob_tensor *tensor)
{
    return tensor->device.type == OB_DEVICE_CUDA || tensor->device.type == OB_DEVICE_CUDA_MANAGED;
}

static inline bool ob_operation_uses_side_channel_for(const ob_operation *operation, const ob_tensor *tensor)
{
    return operation->uses_side_channel && ob_tensor_is_on_device(tensor);
}

/* Runs `run` with the side channel, or else on copies of the CUDA tensors in host memory. */
void ob_device_run_operation(ob_operation *operation);

/* For an operation that uses the side channel, once its request has left. */
void ob_device_copy_through_side_channel(ob_operation *operation);
