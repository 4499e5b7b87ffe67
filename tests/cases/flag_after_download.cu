// A host that polls a pinned flag, set later in the stream than a download, finds the download's bytes in place.
// The flag is set by a small copy, then by cuStreamWriteValue32, then by a memset.
#include "check.h"

int main()
{
    fail_after(120);
    const size_t N = 16 << 20;
    uint32_t *dev, *one, *data, *flags[3];
    cudaStream_t stream;
    OK(cudaStreamCreate(&stream));
    OK(cudaMalloc(&dev, N * 4));
    OK(cudaMalloc(&one, 4));
    OK(cudaMemset(one, 1, 4));
    OK(cudaMemset(dev, 7, N * 4));
    OK(cudaHostAlloc(&data, N * 4, 0));
    int late[3] = {0};
    for (int way = 0; way < 3; way++) {
        OK(cudaHostAlloc(&flags[way], 4, cudaHostAllocMapped));
        uint32_t *flag = flags[way];
        for (int round = 0; round < 10; round++) {
            OK(cudaDeviceSynchronize());
            memset(data, 0, N * 4);
            *flag = 0;
            OK(cudaMemcpyAsync(data, dev, N * 4, cudaMemcpyDeviceToHost, stream));
            if (way == 0)
                OK(cudaMemcpyAsync(flag, one, 4, cudaMemcpyDeviceToHost, stream));
            if (way == 1)
                OK(cuStreamWriteValue32(stream, (CUdeviceptr)flag, 1, 0));
            if (way == 2)
                OK(cudaMemsetAsync(flag, 1, 4, stream));
            while (__atomic_load_n(flag, __ATOMIC_ACQUIRE) == 0) {
            }
            size_t missing = 0;
            for (size_t i = N; i > 0; i -= 1024)
                missing += ((volatile uint32_t *)data)[i - 1] != 0x07070707;
            late[way] += missing > 0;
        }
    }
    REQUIRE(late[0] + late[1] + late[2] == 0,
            "the flag came before the data in %d (copy), %d (write value), %d (memset) of 10 rounds", late[0], late[1],
            late[2]);
    return pass();
}
