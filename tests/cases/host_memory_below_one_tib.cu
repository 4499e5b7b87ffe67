// Ordinary memory is a valid end of a copy wherever it lies: Go's heap is at 0xc000000000, a JVM's just below 32 GiB,
// and the heap of a program that is not PIE (Debian's python3) grows up from a few MiB.
#include "check.h"
#include <sys/mman.h>

int main()
{
    const size_t N = 1024;
    const uintptr_t places[] = {0xc000000000, 0x700000000};
    uint32_t *host[2], *dev, back[N];
    for (int i = 0; i < 2; i++) {
        host[i] = (uint32_t *)mmap((void *)places[i], 4 << 20, PROT_READ | PROT_WRITE,
                                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
        REQUIRE(host[i] == (void *)places[i], "cannot map %p", (void *)places[i]);
    }
    OK(cudaMalloc(&dev, N * 4));
    for (int i = 0; i < 2; i++) {
        host_fill(host[i], N, i);
        OK(cudaMemcpy(dev, host[i], N * 4, cudaMemcpyHostToDevice));
        OK(cudaMemcpy(back, dev, N * 4, cudaMemcpyDeviceToHost));
        EXPECT_PATTERN(back, N, i, 0, "upload");
        memset(host[i], 0, N * 4);
        OK(cudaMemcpy(host[i], dev, N * 4, cudaMemcpyDeviceToHost));
        EXPECT_PATTERN(host[i], N, i, 0, "download");
    }
    return pass();
}
