// An upload delivers the bytes its source held: a pinned source may be rewritten once an event behind
// the copy has completed, and a pageable source as soon as cudaMemcpyAsync returns.
#include "check.h"

int main()
{
    const size_t N = 1 << 18, CHUNKS = 16;
    uint32_t *dev, *slot[2], *back = (uint32_t *)malloc(CHUNKS * N * 4);
    cudaStream_t s;
    cudaEvent_t sent[2];
    OK(cudaMalloc(&dev, CHUNKS * N * 4));
    OK(cudaStreamCreateWithFlags(&s, cudaStreamNonBlocking));
    for (int k = 0; k < 2; k++) {
        OK(cudaMallocHost(&slot[k], N * 4));
        OK(cudaEventCreateWithFlags(&sent[k], cudaEventDisableTiming));
    }
    for (size_t c = 0; c < CHUNKS; c++) {
        if (c >= 2)
            OK(cudaEventSynchronize(sent[c % 2]));
        host_fill(slot[c % 2], N, c);
        stall<<<1, 1, 0, s>>>(5);
        OK(cudaMemcpyAsync(dev + c * N, slot[c % 2], N * 4, cudaMemcpyHostToDevice, s));
        OK(cudaEventRecord(sent[c % 2], s));
    }
    OK(cudaStreamSynchronize(s));
    OK(cudaMemcpy(back, dev, CHUNKS * N * 4, cudaMemcpyDeviceToHost));
    for (size_t c = 0; c < CHUNKS; c++)
        EXPECT_PATTERN(back + c * N, N, c, 0, "pinned source");

    const size_t sizes[] = {1, 1000, 16385, CHUNKS * N};
    for (size_t n : sizes) {
        uint32_t *src = (uint32_t *)malloc(n * 4);
        host_fill(src, n, 100 + n);
        stall<<<1, 1, 0, s>>>(30);
        OK(cudaMemcpyAsync(dev, src, n * 4, cudaMemcpyHostToDevice, s));
        memset(src, 0xdd, n * 4);
        OK(cudaStreamSynchronize(s));
        free(src);
        OK(cudaMemcpy(back, dev, n * 4, cudaMemcpyDeviceToHost));
        EXPECT_PATTERN(back, n, 100 + n, 0, "pageable source");
    }
    return pass();
}
