// Kernels that meet the host in its own memory.
#pragma once

#include "kernel.cuh"

// Answers each question with the sum of the data that came before it. Gives up after ten seconds.
KERNEL answer_questions(const volatile uint32_t *question, const volatile uint32_t *data, size_t n,
                        volatile uint32_t *sum, volatile uint32_t *answered, uint32_t rounds)
{
    for (uint32_t round = 1; round <= rounds; round++) {
        uint64_t start = nanoseconds();
        while (*question != round)
            if (nanoseconds() - start > 10000000000ULL)
                return;
        __threadfence_system();
        uint32_t total = 0;
        for (size_t i = 0; i < n; i++)
            total += data[i];
        *sum = total;
        __threadfence_system();
        *answered = round;
    }
}
TEST_KERNEL(answer_questions)

KERNEL add_through(uint32_t *to, const uint32_t *const *slot, size_t n, uint32_t plus)
{
    FOR_EACH (i, n)
        to[i] = (*slot)[i] + plus;
}
TEST_KERNEL(add_through)

// Counts until the host says stop, or for ten seconds.
KERNEL count_until_stopped(uint32_t *counter, const volatile uint32_t *stop)
{
    for (uint64_t start = nanoseconds(); *stop == 0 && nanoseconds() - start < 10000000000ULL;)
        atomicAdd(counter, 1);
}
TEST_KERNEL(count_until_stopped)

// No byte that crosses the link holds the address.
KERNEL write_through_disguise(uint64_t inverted_address, uint32_t value)
{
    *(uint32_t *)~inverted_address = value; // NOLINT(performance-no-int-to-ptr)
}
TEST_KERNEL(write_through_disguise)

__managed__ uint32_t managed_total = 40;
TEST_MANAGED_VARIABLE(managed_total)
__managed__ uint32_t managed_step = 2;
TEST_MANAGED_VARIABLE(managed_step)

KERNEL step_managed_total()
{
    managed_total += managed_step;
}
TEST_KERNEL(step_managed_total)
