// An inference server spills pages to a large registered pool: by a batch of copies, and by a kernel that finds the
// pool's layers in a table on the device.
#include <sys/mman.h>

#include "check.h"
#include "kernels/offload_pool_through_pointer_table.cuh"

const size_t LAYERS = 8, LAYER = 32 << 20, PAGE = 32 << 10; // in words: 1 GiB in all

int main()
{
    uint32_t *pool =
        (uint32_t *)mmap(NULL, LAYERS * LAYER * 4, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    uint32_t *dev, **table, *layers[LAYERS];
    void *sources[LAYERS];
    size_t sizes[LAYERS], first = 0;
    cudaStream_t stream;
    OK(cudaStreamCreate(&stream));
    OK(cudaMalloc(&dev, LAYERS * PAGE * 4));
    OK(cudaMalloc(&table, sizeof layers));
    OK(cudaHostRegister(pool, LAYERS * LAYER * 4, 0));
    for (size_t l = 0; l < LAYERS; l++) {
        layers[l] = pool + l * LAYER, sources[l] = dev + l * PAGE, sizes[l] = PAGE * 4;
        fill<<<8, 256, 0, stream>>>(dev + l * PAGE, PAGE, l);
    }
    cudaMemcpyAttributes order = {};
    order.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
    OK(cudaMemcpyBatchAsync((void **)layers, (const void **)sources, sizes, LAYERS, &order, &first, 1, stream));
    OK(cudaMemcpyAsync(table, layers, sizeof layers, cudaMemcpyHostToDevice, stream));
    spill<<<32, 256, 0, stream>>>(table, LAYERS, 7 * PAGE, dev, PAGE);
    OK(cudaStreamSynchronize(stream));
    for (size_t l = 0; l < LAYERS; l++) {
        EXPECT_PATTERN(layers[l], PAGE, l, 0, "batch of copies");
        EXPECT_PATTERN(layers[l] + 7 * PAGE, PAGE, l, 0, "kernel");
    }
    return pass();
}
