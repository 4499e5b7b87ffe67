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

static bool fail_full(const ob_budget *budget, size_t size, ob_failure *failure)
{
    return ob_fail(failure, OB_STORE_FULL,
                   "the store is full: it holds %" PRIu64 " bytes, needs %zu more, and its limit is %" PRIu64
                   "; remove tensors, release pins, or raise --store-limit",
                   (uint64_t)budget->used, size, budget->limit);
}

bool ob_purse_spend(ob_purse *purse, size_t size, ob_failure *failure)
{
    ob_budget *budget = purse->budget;
    uint64_t limit = budget->limit, key_limit = purse->key->limit;
    if (failure == NULL || purse->is_loading || key_limit >= limit)
        key_limit = UINT64_MAX;
    if (failure == NULL || (purse->is_loading && __builtin_add_overflow(limit, limit / 2, &limit)))
        limit = UINT64_MAX;
    if (!add_within(&purse->key->used, size, key_limit))
        return ob_fail(failure, OB_STORE_FULL,
                       "the key's part of the store is full: its spaces hold %" PRIu64 " bytes, need %zu more, and its "
                       "limit is %" PRIu64 "; remove tensors, release pins, or " OB_RAISE_KEY_LIMIT,
                       (uint64_t)purse->key->used, size, key_limit);
    if (!add_within(&budget->used, size, limit)) {
        purse->key->used -= size;
        return fail_full(budget, size, failure);
    }
    purse->used += size;
    return true;
}

bool ob_purse_is_bound_by_key(const ob_purse *purse)
{
    return (double)purse->key->limit - (double)purse->key->used <
           (double)purse->budget->limit - (double)purse->budget->used;
}

bool ob_budget_check(const ob_budget *budget, ob_failure *failure)
{
    uint64_t used = budget->used;
    return used <= budget->limit ||
           ob_fail(failure, OB_STORE_FULL,
                   "with it the store would hold %" PRIu64 " bytes, and its limit is %" PRIu64 "; raise --store-limit",
                   used, budget->limit);
}

void ob_purse_refund(ob_purse *purse, size_t size)
{
    purse->used -= size;
    purse->key->used -= size;
    purse->budget->used -= size;
    if (size < HUGE_PAGE)
        purse->budget->returned += size;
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

bool ob_block_make(ob_purse *purse, size_t size, bool zeroed, ob_block *block, ob_failure *failure)
{
    if (!ob_purse_spend(purse, size, failure))
        return false;
    uint8_t *bytes = size >= HUGE_PAGE ? map_aligned(size) : zeroed ? calloc(1, size + !size) : malloc(size + !size);
    if (bytes == NULL) {
        ob_purse_refund(purse, size);
        return ob_fail(failure, OB_STORE_FULL, "the server has no memory for %zu more bytes; remove tensors", size);
    }
    *block = (ob_block){bytes, size};
    return true;
}

void ob_block_free(ob_purse *purse, ob_block *block)
{
    if (block->bytes == NULL)
        return;
    if (block->size >= HUGE_PAGE)
        munmap(block->bytes, block->size);
    else
        free(block->bytes);
    ob_purse_refund(purse, block->size);
    *block = (ob_block){0};
}
