// The device side of cases/host_spins_on_mapped_flag.cu.
#pragma once

#include "kernel.cuh"

KERNEL publish(uint32_t *data, size_t n, volatile uint32_t *flag, uint32_t round)
{
    FOR_EACH (i, n)
        data[i] = pattern(round, i);
    __threadfence_system();
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence_system();
        *flag = round;
    }
}
TEST_KERNEL(publish)
