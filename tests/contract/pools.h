/* What the contracts on pools have in common. */
#pragma once

#include "allocations.h"

/* NVIDIA's pools grow by this much. */
#define POOL_STEP ((size_t)32 << 20)

static inline uint64_t pool_attribute(CUmemoryPool pool, CUmemPool_attribute attribute)
{
    uint64_t value = 0;
    OK(cuMemPoolGetAttribute(pool, attribute, &value));
    return value;
}

static inline CUmemoryPool new_limited_pool(size_t most)
{
    CUmemoryPool pool;
    MUST(cuMemPoolCreate(&pool,
                         &(CUmemPoolProps){CU_MEM_ALLOCATION_TYPE_PINNED, .location = on_device(0), .maxSize = most}));
    return pool;
}
