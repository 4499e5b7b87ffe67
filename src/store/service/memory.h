/* Counting the store's memory against two quotas: the whole store's, and that of the key which owns the tensors. Any
 * thread may call these. */
#pragma once

#include <stdatomic.h>

#include "store/tensor.h"

typedef struct ob_store_quota {
    uint64_t limit;
    _Atomic uint64_t used;
    _Atomic uint64_t returned; /* to malloc, which may not pass it on to the system unless asked */
} ob_store_quota;

/* One key's part of the store's. */
typedef struct ob_key_quota {
    _Atomic uint64_t limit, used;
    atomic_bool is_listed; /* the server still has the key */
} ob_key_quota;

/* What one space or one client uses. A charge to it counts against both quotas. */
typedef struct ob_memory_account {
    ob_store_quota *quota;
    ob_key_quota *key;
    _Atomic uint64_t used;
    /* What was saved opens whatever its key's limit is now. And since a snapshot may hold tensors that later changes
     * remove, it may pass the store's limit by half, until `ob_store_quota_check`. */
    bool is_loading;
} ob_memory_account;

/* `failure` null: it may go over the limit, so that a full store can still delete. */
bool ob_memory_charge(ob_memory_account *account, size_t size, ob_failure *failure);
void ob_memory_uncharge(ob_memory_account *account, size_t size);

/* Whether its key has less room left than the store. */
bool ob_memory_is_bound_by_key(const ob_memory_account *account);

/* Fails if it is over its limit. */
bool ob_store_quota_check(const ob_store_quota *quota, ob_failure *failure);

/* All zeroes is none. */
typedef struct ob_block {
    uint8_t *bytes;
    size_t size;
} ob_block;

bool ob_block_make(ob_memory_account *account, size_t size, bool zeroed, ob_block *block, ob_failure *failure);
void ob_block_free(ob_memory_account *account, ob_block *block);
