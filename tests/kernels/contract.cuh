// Kernels that show how a launch arrived.
#pragma once

#include "kernel.cuh"

KERNEL report_shape(uint32_t *out)
{
    const uint32_t sizes[] = {gridDim.x, gridDim.y, gridDim.z, blockDim.x, blockDim.y, blockDim.z};
    if (blockIdx.x + blockIdx.y + blockIdx.z + threadIdx.x + threadIdx.y + threadIdx.z == 0)
        for (int i = 0; i < 6; i++)
            out[i] = sizes[i];
    atomicAdd(out + 6, 1);
}
TEST_KERNEL(report_shape)

// Each thread reads what another wrote before the barrier.
KERNEL mirror_block(uint32_t *out, uint32_t *scratch)
{
    scratch[threadIdx.x] = pattern(1, blockDim.x - 1 - threadIdx.x);
    __syncthreads();
    out[threadIdx.x] = scratch[blockDim.x - 1 - threadIdx.x];
}
TEST_KERNEL(mirror_block)

__device__ uint32_t tally[4];
TEST_VARIABLE(tally)

KERNEL sum_tally()
{
    tally[3] = tally[0] + tally[1] + tally[2];
}
TEST_KERNEL(sum_tally)
