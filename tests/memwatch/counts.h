#pragma once

#include <outboard/memory_events.h>

static inline ob_memory_cache_counts counts_of(ob_memory_cache *cache)
{
    ob_memory_cache_counts counts = {.struct_size = sizeof counts};
    ob_memory_cache_count(cache, &counts);
    return counts;
}
