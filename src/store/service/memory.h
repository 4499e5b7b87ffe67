/* The store's memory, counted against its limit. */
#pragma once

#include <stdatomic.h>

#include "store/tensor.h"

typedef struct ob_budget {
    uint64_t limit;
    _Atomic uint64_t used;
    _Atomic uint64_t returned; /* to malloc, which may not pass it on to the system unless asked */
} ob_budget;

/* One key's part of it. */
typedef struct ob_key_budget {
    _Atomic uint64_t limit, used;
    atomic_bool is_listed; /* the server still has the key */
} ob_key_budget;

/* One space's part of that, or one guest's. */
typedef struct ob_purse {
    ob_budget *budget;
    ob_key_budget *key;
    _Atomic uint64_t used;
    /* What was saved opens whatever its key's limit is now. And since a snapshot may hold tensors that later changes
     * remove, it may pass the store's limit by half, until `ob_budget_check`. */
    bool is_loading;
} ob_purse;

/* `failure` null: it may go over the limit, so that a full store can still delete. */
bool ob_purse_spend(ob_purse *purse, size_t size, ob_failure *failure);
void ob_purse_refund(ob_purse *purse, size_t size);

/* Whether its key has less room left than the store. */
bool ob_purse_is_bound_by_key(const ob_purse *purse);

/* Fails if it is over its limit. */
bool ob_budget_check(const ob_budget *budget, ob_failure *failure);

/* All zeroes is none. */
typedef struct ob_block {
    uint8_t *bytes;
    size_t size;
} ob_block;

bool ob_block_make(ob_purse *purse, size_t size, bool zeroed, ob_block *block, ob_failure *failure);
void ob_block_free(ob_purse *purse, ob_block *block);
