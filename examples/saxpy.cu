// An ordinary CUDA program that knows nothing of Outboard: `outboard run -- build/examples/saxpy`.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "saxpy.cuh"

static void check(cudaError_t error, const char *step)
{
    if (error != cudaSuccess) {
        fprintf(stderr, "saxpy: %s: %s\n", step, cudaGetErrorString(error));
        exit(EXIT_FAILURE);
    }
}

int main()
{
    const int n = 1 << 14, launches = 100, block = 256;
    const size_t bytes = n * sizeof(float);

    cudaDeviceProp device;
    check(cudaGetDeviceProperties(&device, 0), "finding a device");
    printf("device: %s\n", device.name);

    std::vector<float> host(n);
    for (int i = 0; i < n; i++)
        host[i] = (float)i;
    float *x, *y;
    check(cudaMalloc(&x, bytes), "allocating x");
    check(cudaMalloc(&y, bytes), "allocating y");
    check(cudaMemcpy(x, host.data(), bytes, cudaMemcpyHostToDevice), "uploading x");
    check(cudaMemset(y, 0, bytes), "clearing y");
    for (int launch = 0; launch < launches; launch++)
        saxpy<<<n / block, block>>>(n, 2, x, y);
    check(cudaGetLastError(), "launching");
    check(cudaMemcpy(host.data(), y, bytes, cudaMemcpyDeviceToHost), "downloading y");
    check(cudaFree(x), "freeing x");
    check(cudaFree(y), "freeing y");

    int right = 0;
    for (int i = 0; i < n; i++)
        right += host[i] == (float)(2 * launches * i);
    printf("%d of %d results are right after %d launches\n", right, n, launches);
    return right == n ? EXIT_SUCCESS : EXIT_FAILURE;
}
