// Optimizer state lives in managed memory and is prefetched to the GPU at each step. The host reads it only at the end.
#include "check.h"

int main()
{
    const size_t TENSORS = 8, N = 128 << 10, STEPS = 4;
    const cudaMemLocation gpu = {cudaMemLocationTypeDevice, 0};
    uint32_t *state[TENSORS];
    for (size_t t = 0; t < TENSORS; t++) {
        OK(cudaMallocManaged(&state[t], N * 4));
        fill<<<16, 256>>>(state[t], N, t);
    }
    OK(cudaDeviceSynchronize());
    for (size_t step = 0; step < STEPS; step++)
        for (size_t t = 0; t < TENSORS; t++) {
            OK(cudaMemPrefetchAsync(state[t], N * 4, gpu, 0, 0));
            add<<<16, 256>>>(state[t], state[t], N, 0x01010101);
            OK(cudaDeviceSynchronize());
        }
    for (size_t t = 0; t < TENSORS; t++)
        EXPECT_PATTERN(state[t], N, t, STEPS * 0x01010101, "state");
    return pass();
}
