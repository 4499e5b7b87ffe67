/* The records of pools. The caller holds the client's lock. */
#pragma once

#include "client/model/arena.h"
#include "client/model/ranges.h"

typedef struct ob_pool {
    ob_node node;
    ob_range_kind kind; /* of its memory */
    bool is_shareable;  /* and on the host */
    ob_arena *arena;    /* null unless its memory is a device's, and for this process alone */
} ob_pool;

/* Null for an imported pool. */
static inline ob_pool *ob_pool_find(CUmemoryPool handle)
{
    return ob_record_find(OB_HANDLE_CUmemoryPool, handle);
}

static inline ob_arena *ob_pool_arena(CUmemoryPool handle)
{
    const ob_pool *pool = ob_pool_find(handle);
    return pool != NULL ? pool->arena : NULL;
}
