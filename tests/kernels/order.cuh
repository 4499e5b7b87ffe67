// Kernels that wait for the host, or signal it, through a word of its memory.
#pragma once

#include "kernel.cuh"

// Gives up after ten seconds.
KERNEL await_word(const volatile uint32_t *word, uint32_t value)
{
    uint64_t start = nanoseconds();
    while (*word != value && nanoseconds() - start < 10000000000ULL) {
    }
}
TEST_KERNEL(await_word)

// Run it as one block. The word in the middle is the flag for all the others.
KERNEL fill_then_flag_the_middle(uint32_t *words, size_t n, uint32_t round)
{
    FOR_EACH (i, n)
        if (i != n / 2)
            words[i] = pattern(round, i);
    __threadfence_system();
    __syncthreads();
    if (threadIdx.x == 0)
        ((volatile uint32_t *)words)[n / 2] = round;
}
TEST_KERNEL(fill_then_flag_the_middle)

// Finds its array's address in memory, at any alignment.
KERNEL fill_through(const unsigned char *slot, size_t n, uint32_t seed)
{
    uint64_t address = 0;
    for (int byte = 7; byte >= 0; byte--)
        address = address << 8 | slot[byte];
    FOR_EACH (i, n)
        ((uint32_t *)address)[i] = pattern(seed, i); // NOLINT(performance-no-int-to-ptr)
}
TEST_KERNEL(fill_through)
