// Kernels that most tests use.
#pragma once

#include "kernel.cuh"

KERNEL fill(uint32_t *words, size_t n, uint32_t seed)
{
    FOR_EACH (i, n)
        words[i] = pattern(seed, i);
}
TEST_KERNEL(fill)

KERNEL add(uint32_t *to, const uint32_t *from, size_t n, uint32_t plus)
{
    FOR_EACH (i, n)
        to[i] = from[i] + plus;
}
TEST_KERNEL(add)

// Keeps a stream busy, so that work queued behind it is still pending when the host moves on.
KERNEL stall(unsigned milliseconds)
{
    uint64_t start = nanoseconds();
    while (nanoseconds() - start < milliseconds * 1000000ULL) {
    }
}
TEST_KERNEL(stall)

KERNEL __launch_bounds__(128) count(uint32_t *counter)
{
    atomicAdd(counter, 1);
}
TEST_KERNEL_BOUNDED(count, 128)

// The result depends on the order of the launches.
KERNEL fold(uint32_t *state, uint32_t value)
{
    *state = *state * 31 + value;
}
TEST_KERNEL(fold)

KERNEL nothing()
{
}
TEST_KERNEL(nothing)
