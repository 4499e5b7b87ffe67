// By-value kernel parameters arrive intact and as they were at launch: a 30 KB struct, odd sizes and
// alignments around it, and a packed parameter buffer given to cuLaunchKernel.
#include "check.h"
#include "kernels/large_kernel_parameters.cuh"

int main()
{
    const int ROUNDS = 6;
    static Big big;
    Wide wide;
    uint64_t *out, want[ROUNDS + 1], got[ROUNDS + 1];
    OK(cudaMalloc(&out, sizeof got));
    OK(cudaMemset(out, 0, sizeof got));
    stall<<<1, 1>>>(50);
    for (int r = 0; r < ROUNDS; r++) {
        for (size_t i = 0; i < sizeof big.bytes; i++)
            big.bytes[i] = (uint8_t)pattern(r, i);
        host_fill(wide.words, 5, r);
        Odd odd = {{(uint8_t)r, 200, 17}};
        double square = (r + 11) * (r + 11);
        want[r] = digest('a' + r, big, 3000 + r, wide, odd, square);
        many<<<1, 1>>>('a' + r, big, 3000 + r, wide, odd, square, out + r);
        OK(cudaGetLastError());
    }
    struct {
        char a;
        double b;
        short c;
        uint64_t *out;
    } packed = {7, 42.0, 311, out + ROUNDS};
    size_t size = sizeof packed;
    void *extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, &packed, CU_LAUNCH_PARAM_BUFFER_SIZE, &size, CU_LAUNCH_PARAM_END};
    cudaFunction_t f;
    OK(cudaGetFuncBySymbol(&f, (const void *)few));
    OK(cuLaunchKernel(f, 1, 1, 1, 1, 1, 1, 0, nullptr, nullptr, extra));
    memset(&packed, 0, sizeof packed);
    want[ROUNDS] = 7042311;
    OK(cudaMemcpy(got, out, sizeof got, cudaMemcpyDeviceToHost));
    for (int r = 0; r <= ROUNDS; r++)
        REQUIRE(got[r] == want[r], "launch %d: %lx, expected %lx", r, got[r], want[r]);
    return pass();
}
