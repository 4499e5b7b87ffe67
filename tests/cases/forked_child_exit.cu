// A child forked after CUDA has started gets an error from CUDA, and neither its calls nor its
// normal exit (library destructors included) disturb the parent's memory or queued work.
#include "check.h"
#include <sys/wait.h>

int main()
{
    fail_after(60);
    const size_t N = 100000;
    uint32_t *dev, *host;
    OK(cudaMalloc(&dev, N * 4));
    OK(cudaMallocHost(&host, N * 4));
    fill<<<32, 256>>>(dev, N, 1);
    for (int round = 1; round <= 2; round++) {
        stall<<<1, 1>>>(50);
        add<<<32, 256>>>(dev, dev, N, 1);
        pid_t child = fork();
        REQUIRE(child >= 0, "fork: %m");
        if (child == 0) {
            fail_after(30);
            if (round == 2)
                REQUIRE(cudaFree(dev) != cudaSuccess, "the child freed the parent's memory");
            exit(0);
        }
        int status = 0;
        REQUIRE(waitpid(child, &status, 0) == child && status == 0, "child ended with status %#x", status);
        OK(cudaMemcpyAsync(host, dev, N * 4, cudaMemcpyDeviceToHost));
        OK(cudaDeviceSynchronize());
        EXPECT_PATTERN(host, N, 1, round, "parent's data after the child left");
    }
    OK(cudaFree(dev));
    return pass();
}
