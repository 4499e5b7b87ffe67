/* One client of the service. All of it belongs to the guest's thread, except where it says otherwise. */
#pragma once

#include "store/connection.h"
#include "store/service/batch.h"
#include "store/service/service.h"

/* A request whose reply comes later. */
typedef struct ob_wait {
    uint64_t id;
    ob_verb verb;
    uint64_t after;
    int timeout_ms;
    int64_t deadline;
    struct ob_saving *saving;
} ob_wait;

struct ob_guest {
    ob_store_service *service;
    ob_tenant tenant;
    ob_key_book *book;
    ob_purse purse; /* for what its reads take, which the owner of a shared space does not pay for */
    ob_store_connection connection;
    ob_space *space; /* null before its hello */
    char space_name[OB_STORE_MAX_LABEL + 1];
    ob_shard shard;

    /* Of the request that is being served. */
    ob_failure failure;
    ob_terms answer;
    bool is_answered; /* or will be later */

    ob_buffer reply, scratch;
    ob_table pins;
    uint64_t last_pin;
    ob_batch prepared;
    uint32_t prepared_flags;
    bool is_prepared;
    size_t wait_count;
    ob_wait waits[OB_STORE_MAX_WAITS + 1];
    size_t seat;
    bool wants_commit_lock;
    int door, notice;
    ob_door_name door_name;

    /* Other threads use these, and the connection's endpoint. */
    atomic_bool is_waiting, is_sent_away;
    atomic_bool holds_memory;         /* it has pins, or a request under way */
    LIST_ENTRY(ob_guest) entry;       /* under the service's lock */
    LIST_ENTRY(ob_guest) space_entry; /* under the space's `meeting`, as is the next */
    TAILQ_ENTRY(ob_guest) commit_entry;
};

struct ob_store_request {
    ob_guest *guest;
    bool may_answer;
    ob_form form;
    ob_block answer;
};

/* A function that serves a request finds it in the guest's connection. Unless it sets `is_answered`, the reply is then
 * `failure`, or else `answer`. */

/* ---- guest.c ---- */

void ob_guest_serve(ob_guest *guest);
void ob_guest_reply(ob_guest *guest, uint64_t id, const ob_terms *terms, const ob_failure *failure);

/* Puts the limit of the guest's space in its answer. */
void ob_guest_answer_limit(ob_guest *guest);

/* The pin that the request names; null if it names none, or on failure. */
ob_pin *ob_guest_find_pin(ob_guest *guest);

/* Whether the store is to serve what a handler returned this for. */
bool ob_guest_heed_handler(ob_guest *guest, ob_store_result result);

/* ---- service.c ---- */

void ob_serve_hello(ob_guest *guest);

/* ---- reads.c, listing.c, writes.c and sharing.c ---- */

void ob_serve_read(ob_guest *guest);
void ob_serve_describe(ob_guest *guest);
void ob_serve_list(ob_guest *guest);
void ob_serve_write(ob_guest *guest);
void ob_serve_commit(ob_guest *guest);
void ob_serve_share(ob_guest *guest);

/* ---- waits.c ---- */

void ob_serve_wait(ob_guest *guest);
void ob_serve_lock(ob_guest *guest);
void ob_serve_unlock(ob_guest *guest);
void ob_serve_snapshot(ob_guest *guest);
void ob_serve_sync(ob_guest *guest);

/* Makes the current request one that waits. Null on failure. */
ob_wait *ob_waits_add(ob_guest *guest);

/* Answers those that are over. Returns when to call again, if the guest is not woken before. */
int64_t ob_waits_attend(ob_guest *guest);
void ob_waits_end(ob_guest *guest);

/* For the first, the caller holds the space's `meeting`. */
void ob_space_wake_locked(ob_space *space);
void ob_space_wake(ob_space *space);

/* ---- rounds.c ---- */

void ob_serve_join(ob_guest *guest);
void ob_serve_barrier(ob_guest *guest);
void ob_serve_settle(ob_guest *guest);

/* Takes the batch's writes, on success. With a null `batch` it only checks that it could. */
bool ob_round_hold(ob_guest *guest, ob_batch *batch);

/* Whether the guest's barrier is over, and how. */
bool ob_round_attend(ob_guest *guest, const ob_wait *wait, ob_terms *answer, ob_failure *failure);
void ob_round_leave(ob_guest *guest);

/* ---- door.c ---- */

/* The bytes of one request's CUDA tensors, on their way to or from a worker. */
typedef struct ob_passage {
    ob_guest *guest;
    int socket;
    uint8_t *slots;
    uint64_t total, done;
    bool is_broken;
} ob_passage;

void ob_serve_door(ob_guest *guest);

/* For a request with OB_TERM_DEVICE, whose payload has been read up to its trailer or is not wanted. If the guest has
 * failed, the worker is turned away. */
void ob_passage_open(ob_guest *guest, uint64_t total, ob_passage *passage);
void ob_passage_give(ob_passage *passage, const uint8_t *bytes, size_t size);
void ob_passage_take(ob_passage *passage, uint8_t *bytes, size_t size);
void ob_passage_close(ob_passage *passage);
