// The device side of cases/large_kernel_parameters.cu.
#pragma once

#include "kernel.cuh"

struct Big {
    uint8_t bytes[30001];
};
struct Odd {
    uint8_t bytes[3];
};
struct alignas(64) Wide {
    uint32_t words[5];
};

__host__ __device__ inline uint64_t digest(char a, const Big &big, short b, const Wide &wide, Odd odd, double square)
{
    uint64_t h = (uint8_t)a;
    for (uint8_t v : big.bytes)
        h = h * 131 + v;
    h = h * 131 + b;
    for (uint32_t v : wide.words)
        h = h * 131 + v;
    for (uint8_t v : odd.bytes)
        h = h * 131 + v;
    return h * 131 + (uint64_t)sqrt(square);
}
KERNEL many(char a, const __grid_constant__ Big big, short b, const __grid_constant__ Wide wide, Odd odd, double square,
            uint64_t *out)
{
    *out = digest(a, big, b, wide, odd, square);
}
TEST_KERNEL(many)

KERNEL few(char a, double b, short c, uint64_t *out)
{
    *out = a * 1000000 + (uint64_t)b * 1000 + c;
}
TEST_KERNEL(few)
