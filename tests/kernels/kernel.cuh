// Every header here is compiled twice: by nvcc, and for the CPU into the test driver, which finds a kernel by the name
// given to TEST_KERNEL. So names are unique across the folder.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "pattern.h"

#ifdef __CUDACC__
#define TEST_KERNEL_BOUNDED(name, max_threads)
#define TEST_VARIABLE(name)
#define TEST_MANAGED_VARIABLE(name)

__device__ inline uint64_t nanoseconds()
{
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}
#endif

#define TEST_KERNEL(name) TEST_KERNEL_BOUNDED(name, 1024)
#define KERNEL extern "C" __global__ void
#define FOR_EACH(i, n)                                                                                                 \
    for (size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x; (i) < (n); (i) += gridDim.x * (size_t)blockDim.x)
