// The device side of cases/two_threads_one_stream.cu.
#pragma once

#include "kernel.cuh"

struct Bulk {
    uint32_t words[900];
};

KERNEL advance(uint32_t *x, const __grid_constant__ Bulk bulk)
{
    *x = *x * 31 + bulk.words[899];
}
TEST_KERNEL(advance)
