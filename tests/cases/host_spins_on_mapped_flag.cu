// A host that makes no CUDA call and only polls a mapped flag sees the kernel set it,
// and then sees the data the kernel fenced before the flag.
#include "check.h"
#include "kernels/host_spins_on_mapped_flag.cuh"

int main()
{
    fail_after(60);
    const size_t N = 20000;
    uint32_t *data, *flag, *dev_data, *dev_flag;
    OK(cudaHostAlloc(&data, N * 4, cudaHostAllocMapped));
    OK(cudaHostAlloc(&flag, 4, cudaHostAllocMapped));
    OK(cudaHostGetDevicePointer(&dev_data, data, 0));
    OK(cudaHostGetDevicePointer(&dev_flag, flag, 0));
    *flag = 0;
    for (uint32_t round = 1; round <= 5; round++) {
        stall<<<1, 1>>>(20);
        publish<<<1, 256>>>(dev_data, N, dev_flag, round);
        OK(cudaGetLastError());
        for (int polls = 0; __atomic_load_n(flag, __ATOMIC_ACQUIRE) != round; polls++) {
            REQUIRE(polls < 10000, "round %u: flag still %u after 10 s", round, *flag);
            usleep(1000);
        }
        EXPECT_PATTERN(data, N, round, 0, "data published before the flag");
    }
    OK(cudaDeviceSynchronize());
    return pass();
}
