/* The service's record of one connected client, and the functions that serve its requests. All of it belongs to the
 * client's own thread, except where it says otherwise. */
#pragma once

#include "store/connection.h"
#include "store/service/batch.h"
#include "store/service/service.h"

/* A request whose reply comes later. */
typedef struct ob_wait {
    uint64_t id;
    ob_opcode opcode;
    uint64_t after;
    int timeout_ms;
    int64_t deadline;
    struct ob_snapshot_job *snapshot_job;
} ob_wait;

struct ob_client {
    ob_store_service *service;
    ob_key_identity identity;
    ob_key_record *key_record;
    ob_memory_account account; /* for what its reads take, which the owner of a shared space does not pay for */
    ob_store_connection connection;
    ob_space *space; /* null before its hello */
    char space_name[OB_STORE_MAX_LABEL + 1];
    ob_shard shard;

    /* Of the request that is being served. */
    ob_failure failure;
    ob_params answer;
    bool is_answered; /* or will be later */

    ob_buffer reply, scratch;
    ob_table pins;
    uint64_t last_pin;
    ob_batch prepared;
    uint32_t prepared_flags;
    bool is_prepared;
    size_t wait_count;
    ob_wait waits[OB_STORE_MAX_WAITS + 1];
    size_t member;
    bool wants_commit_lock;
    int side_channel, exit_socket;
    ob_side_channel_name side_channel_name;

    /* Other threads use these, and the connection's endpoint. */
    atomic_bool is_waiting, is_evicted;
    atomic_bool holds_memory;          /* it has pins, or a request under way */
    LIST_ENTRY(ob_client) entry;       /* under the service's lock */
    LIST_ENTRY(ob_client) space_entry; /* under the space's `clients_lock`, as is the next */
    TAILQ_ENTRY(ob_client) commit_entry;
};

struct ob_store_request {
    ob_client *client;
    bool may_answer;
    ob_spec spec;
    ob_block answer;
};

/* A function that serves a request finds it in the client's connection. Unless it sets `is_answered`, the reply is then
 * `failure`, or else `answer`. */

/* ---- client.c ---- */

void ob_client_serve(ob_client *client);
void ob_client_reply(ob_client *client, uint64_t id, const ob_params *params, const ob_failure *failure);

/* Puts the limit of the client's space in its answer. */
void ob_client_answer_limit(ob_client *client);

/* The pin that the request names; null if it names none, or on failure. */
ob_pin *ob_client_find_pin(ob_client *client);

/* Whether the store is to serve what a handler returned this for. */
bool ob_client_take_handler_result(ob_client *client, ob_store_result result);

/* ---- service.c ---- */

void ob_serve_hello(ob_client *client);

/* ---- reads.c, listing.c, writes.c and sharing.c ---- */

void ob_serve_read(ob_client *client);
void ob_serve_describe(ob_client *client);
void ob_serve_list(ob_client *client);
void ob_serve_write(ob_client *client);
void ob_serve_commit(ob_client *client);
void ob_serve_share(ob_client *client);

/* ---- waits.c ---- */

void ob_serve_wait(ob_client *client);
void ob_serve_lock(ob_client *client);
void ob_serve_unlock(ob_client *client);
void ob_serve_snapshot(ob_client *client);
void ob_serve_sync(ob_client *client);

/* Makes the current request one that waits. Null on failure. */
ob_wait *ob_waits_add(ob_client *client);

/* Answers those that are over. Returns when to call again, if the client is not woken before. */
int64_t ob_waits_poll(ob_client *client);
void ob_waits_end(ob_client *client);

/* For the first, the caller holds the space's `clients_lock`. */
void ob_space_wake_locked(ob_space *space);
void ob_space_wake(ob_space *space);

/* ---- rounds.c ---- */

void ob_serve_join(ob_client *client);
void ob_serve_barrier(ob_client *client);
void ob_serve_settle(ob_client *client);

/* Takes the batch's writes, on success. With a null `batch` it only checks that it could. */
bool ob_round_hold(ob_client *client, ob_batch *batch);

/* Whether the client's barrier is over, and how. */
bool ob_round_poll(ob_client *client, const ob_wait *wait, ob_params *answer, ob_failure *failure);
void ob_round_leave(ob_client *client);

/* ---- side_channel.c ---- */

/* The bytes of one request's CUDA tensors, on their way to or from a worker. */
typedef struct ob_shm_transfer {
    ob_client *client;
    int socket;
    uint8_t *slots;
    uint64_t total, done;
    bool is_broken;
} ob_shm_transfer;

void ob_serve_side_channel(ob_client *client);

/* For a request with OB_PARAM_DEVICE, whose payload has been read up to its trailer or is not wanted. If the client has
 * failed, the worker is refused. */
void ob_shm_transfer_open(ob_client *client, uint64_t total, ob_shm_transfer *transfer);
void ob_shm_transfer_write(ob_shm_transfer *transfer, const uint8_t *bytes, size_t size);
void ob_shm_transfer_read(ob_shm_transfer *transfer, uint8_t *bytes, size_t size);
void ob_shm_transfer_close(ob_shm_transfer *transfer);
