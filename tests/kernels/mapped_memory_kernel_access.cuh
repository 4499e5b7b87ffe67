// The device side of cases/mapped_memory_kernel_access.cu.
#pragma once

#include "kernel.cuh"

KERNEL add_indirect(uint32_t **where, size_t n)
{
    FOR_EACH (i, n)
        (*where)[i] += 5;
}
TEST_KERNEL(add_indirect)

KERNEL write_even(uint32_t *p, size_t n)
{
    FOR_EACH (i, n)
        if (i % 2 == 0)
            p[i] = pattern(7, i);
}
TEST_KERNEL(write_even)
