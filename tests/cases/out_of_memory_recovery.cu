// An allocation that does not fit fails at that call with the out-of-memory code and harms nothing;
// freed memory can be had again. Takes most of the GPU's memory for a moment.
#include "check.h"

int main()
{
    const size_t N = 100000;
    static uint32_t back[N];
    size_t available, total;
    uint32_t *kept, *piece[9];
    void *p;
    CUdeviceptr d;
    OK(cudaMalloc(&kept, N * 4));
    fill<<<32, 256>>>(kept, N, 1);
    OK(cudaMemGetInfo(&available, &total));
    RETURNS(cuMemAlloc(&d, total * 4), CUDA_ERROR_OUT_OF_MEMORY);
    RETURNS(cudaMallocAsync(&p, total * 4, 0), cudaErrorMemoryAllocation);
    RETURNS(cudaGetLastError(), cudaErrorMemoryAllocation);
    OK(cudaGetLastError());
    const size_t PIECE = total / 8;
    for (int round = 0; round < 2; round++) {
        int held = 0;
        cudaError_t e = cudaSuccess;
        while (held < 9 && (e = cudaMalloc(&piece[held], PIECE)) == cudaSuccess)
            held++;
        REQUIRE(e == cudaErrorMemoryAllocation && held > 0, "round %d: code %d after %d pieces", round, (int)e, held);
        RETURNS(cudaGetLastError(), cudaErrorMemoryAllocation);
        OK(cudaMemGetInfo(&available, &total));
        REQUIRE(available <= total - held * PIECE, "%zu of %zu bytes free while %zu are held", available, total,
                held * PIECE);
        add<<<32, 256>>>(piece[held - 1], kept, N, round);
        OK(cudaMemcpy(back, piece[held - 1], N * 4, cudaMemcpyDeviceToHost));
        EXPECT_PATTERN(back, N, 1, round, "work after a failed allocation");
        while (held > 0)
            OK(cudaFree(piece[--held]));
    }
    OK(cudaDeviceSynchronize());
    return pass();
}
