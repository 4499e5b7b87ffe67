// A batch job runs under a generous `ulimit -v` (1 TiB, or the GiB in the first argument), and can still use the GPU.
#include "check.h"
#include <sys/resource.h>

int main(int argc, char **argv)
{
    rlim_t bytes = (rlim_t)(argc > 1 ? atoi(argv[1]) : 1024) << 30;
    rlimit limit = {bytes, bytes};
    REQUIRE(setrlimit(RLIMIT_AS, &limit) == 0, "setrlimit");
    uint32_t *dev, back[1024];
    OK(cudaMalloc(&dev, sizeof back));
    fill<<<4, 256>>>(dev, 1024, 1);
    OK(cudaMemcpy(back, dev, sizeof back, cudaMemcpyDeviceToHost));
    EXPECT_PATTERN(back, 1024, 1, 0, "result");
    return pass();
}
