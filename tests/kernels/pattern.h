/* Test data in which a word that is out of place, or from another round, shows. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __CUDACC__
__host__ __device__
#endif
    static inline uint32_t
    pattern(uint32_t seed, size_t index)
{
    uint32_t mixed = ((uint32_t)index + 1U) * 2654435761U + seed * 40503U;
    return mixed ^ (mixed >> 15);
}

static inline void host_fill(uint32_t *words, size_t count, uint32_t seed)
{
    for (size_t i = 0; i < count; i++)
        words[i] = pattern(seed, i);
}
