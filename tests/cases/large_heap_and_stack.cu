// The driver needs addresses of its own for the heap of device-side malloc and for threads' stacks.
#include "check.h"

constexpr size_t HEAP = size_t(10) << 30, BLOCK = size_t(6) << 30;

__global__ void use_the_heap(uint32_t *sum)
{
    volatile uint32_t *block = (uint32_t *)malloc(BLOCK);
    if (block == nullptr)
        return;
    block[0] = 1;
    block[BLOCK / 4 - 1] = 2;
    *sum = block[0] + block[BLOCK / 4 - 1];
    free((void *)block);
}

template <uint32_t STACK_WORDS> __global__ void use_the_stack(uint32_t *word)
{
    volatile uint32_t words[STACK_WORDS];
    for (uint32_t i = 0; i < STACK_WORDS; i++)
        words[i] = i * 5;
    *word = words[*word];
}

int main()
{
    uint32_t *word, got = 0;
    OK(cudaMalloc(&word, 4));
    OK(cudaMemcpy(word, &(got = 1), 4, cudaMemcpyHostToDevice));
    cudaGraph_t graph;
    cudaGraphExec_t instance;
    OK(cudaStreamBeginCapture(cudaStreamPerThread, cudaStreamCaptureModeGlobal));
    use_the_stack<8192><<<1, 1, 0, cudaStreamPerThread>>>(word);
    OK(cudaStreamEndCapture(cudaStreamPerThread, &graph));
    OK(cudaGraphInstantiate(&instance, graph));
    OK(cudaGraphLaunch(instance, cudaStreamPerThread));
    OK(cudaDeviceSynchronize());
    use_the_stack<12288><<<1, 1>>>(word);
    OK(cudaMemcpy(&got, word, 4, cudaMemcpyDeviceToHost));
    REQUIRE(got == 25, "the stacks gave %u", got);

    OK(cudaDeviceSetLimit(cudaLimitMallocHeapSize, HEAP));
    use_the_heap<<<1, 1>>>(word);
    OK(cudaMemcpy(&got, word, 4, cudaMemcpyDeviceToHost));
    REQUIRE(got == 3, "the heap gave %u", got);
    return pass();
}
