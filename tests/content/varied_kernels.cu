// A kernel for each thing that a cubin can say of one. None is run.
#include <cstdio>

#define KERNEL extern "C" __global__ void

struct Odd {
    char bytes[3];
};
struct alignas(64) Aligned {
    char bytes[128];
};
struct Large {
    char bytes[6000];
};

__constant__ int table[100];

KERNEL empty()
{
}

KERNEL mixed(char a, Odd b, double c, short d, int *out)
{
    *out = a + b.bytes[1] + (int)c + d + table[a];
}

KERNEL aligned(char a, const __grid_constant__ Aligned b, int *out)
{
    *out = b.bytes[a];
}

KERNEL large(int a, Large b, int *out)
{
    *out = b.bytes[a];
}

KERNEL shared(int *out)
{
    __shared__ volatile int words[100];
    words[out[0]] = 1;
    __syncthreads();
    out[1] = words[out[2]];
}

KERNEL stack(int *out)
{
    volatile int words[78];
    words[out[0]] = 1;
    out[1] = words[out[2]];
}

KERNEL registers(float *out)
{
    enum { COUNT = 100 };
    float held[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        held[i] = out[i];
    for (int round = 0; round < out[0]; round++)
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            held[i] *= held[(i + 1) % COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        out[i] = held[i];
}

KERNEL prints(int value)
{
    printf("%d\n", value);
}

KERNEL __launch_bounds__(96) bounded(int *out)
{
    *out = 1;
}

#if __CUDA_ARCH__ >= 900
KERNEL __launch_bounds__(128, 1, 4) small_clusters(int *out)
{
    *out = 1;
}

KERNEL __cluster_dims__(2, 2, 1) fixed_clusters(int *out)
{
    *out = 1;
}
#endif
