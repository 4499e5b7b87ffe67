// Kernels read and write pinned host memory in place, whether its address arrives as an argument or
// through device memory, and their writes do not undo host writes to other words of the same page.
#include "check.h"
#include "kernels/mapped_memory_kernel_access.cuh"

int main()
{
    const size_t N = 100003;
    uint32_t *mapped, *alias, *plain, *hidden, **where;
    OK(cudaHostAlloc(&mapped, N * 4, cudaHostAllocMapped));
    OK(cudaHostGetDevicePointer(&alias, mapped, 0));
    OK(cudaMallocHost(&plain, N * 4));
    OK(cudaMallocHost(&hidden, N * 4));
    OK(cudaMalloc(&where, sizeof hidden));
    OK(cudaMemcpy(where, &hidden, sizeof hidden, cudaMemcpyHostToDevice));
    for (uint32_t round = 0; round < 3; round++) {
        host_fill(mapped, N, round);
        host_fill(hidden, N, 10 + round);
        add<<<32, 256>>>(plain, alias, N, 1);
        add<<<32, 256>>>(alias, plain, N, 2);
        add_indirect<<<32, 256>>>(where, N);
        OK(cudaDeviceSynchronize());
        EXPECT_PATTERN(plain, N, round, 1, "plain pinned buffer as an argument");
        EXPECT_PATTERN(mapped, N, round, 3, "mapped buffer");
        EXPECT_PATTERN(hidden, N, 10 + round, 5, "pinned buffer reached through device memory");
    }
    write_even<<<32, 256>>>(alias, N);
    for (size_t i = 1; i < N; i += 2)
        mapped[i] = pattern(7, i);
    OK(cudaDeviceSynchronize());
    EXPECT_PATTERN(mapped, N, 7, 0, "even words from the kernel, odd words from the host");
    return pass();
}
