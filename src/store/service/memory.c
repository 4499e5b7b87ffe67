#include "store/service/memory.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { HUGE_PAGE = 2 << 20 };

static bool add_within(_Atomic uint64_t *used, size_t size, uint64_t limit)
{
    uint64_t before = atomic_load(used);
    do {
        if (size > limit || before > limit - size)
            return false;
    } while (!atomic_compare_exchange_weak(used, &before, before + size));
    return true;
}

static bool fail_full(const ob_store_quota *quota, size_t size, ob_failure *failure)
{
    return ob_fail(failure, OB_STORE_FULL,
                   "the store is full: it holds %" PRIu64 " bytes, needs %zu more, and its limit is %" PRIu64
                   "; remove tensors, release pins, or raise --store-limit",
                   (uint64_t)quota->used, size, quota->limit);
}

bool ob_memory_charge(ob_memory_account *account, size_t size, ob_failure *failure)
{
    ob_store_quota *quota = account->quota;
    uint64_t limit = quota->limit, key_limit = account->key->limit;
    if (failure == NULL || account->is_loading || key_limit >= limit)
        key_limit = UINT64_MAX;
    if (failure == NULL || (account->is_loading && __builtin_add_overflow(limit, limit / 2, &limit)))
        limit = UINT64_MAX;
    if (!add_within(&account->key->used, size, key_limit))
        return ob_fail(failure, OB_STORE_FULL,
                       "the key's part of the store is full: its spaces hold %" PRIu64 " bytes, need %zu more, and its "
                       "limit is %" PRIu64 "; remove tensors, release pins, or " OB_RAISE_KEY_LIMIT,
                       (uint64_t)account->key->used, size, key_limit);
    if (!add_within(&quota->used, size, limit)) {
        account->key->used -= size;
        return fail_full(quota, size, failure);
    }
    account->used += size;
    return true;
}

bool ob_memory_is_bound_by_key(const ob_memory_account *account)
{
    return (double)account->key->limit - (double)account->key->used <
           (double)account->quota->limit - (double)account->quota->used;
}

bool ob_store_quota_check(const ob_store_quota *quota, ob_failure *failure)
{
    uint64_t used = quota->used;
    return used <= quota->limit ||
           ob_fail(failure, OB_STORE_FULL,
                   "with it the store would hold %" PRIu64 " bytes, and its limit is %" PRIu64 "; raise --store-limit",
                   used, quota->limit);
}

void ob_memory_uncharge(ob_memory_account *account, size_t size)
{
    account->used -= size;
    account->key->used -= size;
    account->quota->used -= size;
    if (size < HUGE_PAGE)
        account->quota->returned += size;
}

/* Huge pages make a put's faults, and a prefetch's misses, far cheaper. The tail has small ones, so none is wasted. */
static uint8_t *map_aligned(size_t size)
{
    size = ob_align_up(size, (size_t)getpagesize());
    uint8_t *start = mmap(NULL, size + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED)
        return NULL;
    size_t before = ob_align_up((size_t)start, HUGE_PAGE) - (size_t)start;
    if (before > 0)
        munmap(start, before);
    munmap(start + before + size, HUGE_PAGE - before);
    madvise(start + before, size, MADV_HUGEPAGE);
    return start + before;
}

bool ob_block_make(ob_memory_account *account, size_t size, bool zeroed, ob_block *block, ob_failure *failure)
{
    if (!ob_memory_charge(account, size, failure))
        return false;
    uint8_t *bytes = size >= HUGE_PAGE ? map_aligned(size) : zeroed ? calloc(1, size + !size) : malloc(size + !size);
    if (bytes == NULL) {
        ob_memory_uncharge(account, size);
        return ob_fail(failure, OB_STORE_FULL, "the server has no memory for %zu more bytes; remove tensors", size);
    }
    *block = (ob_block){bytes, size};
    return true;
}

void ob_block_free(ob_memory_account *account, ob_block *block)
{
    if (block->bytes == NULL)
        return;
    if (block->size >= HUGE_PAGE)
        munmap(block->bytes, block->size);
    else
        free(block->bytes);
    ob_memory_uncharge(account, block->size);
    *block = (ob_block){0};
}
