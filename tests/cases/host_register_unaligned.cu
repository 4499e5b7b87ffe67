// cudaHostRegister takes exact byte ranges (unaligned heap, two on one page, a stack variable);
// kernels and copies reach them, and the bytes around them remain ordinary memory.
#include "check.h"
#include "kernels/host_register_unaligned.cuh"

// ASan puts small blocks at the same addresses in every process, the worker included; a large one gets its own mapping.
extern "C" void __asan_init() __attribute__((weak));
const size_t SLACK = __asan_init ? 1 << 20 : 4096;

static void bump_in_place(void *host, size_t n)
{
    uint8_t *alias;
    OK(cudaHostGetDevicePointer(&alias, host, 0));
    bump<<<8, 128>>>(alias, n);
}

int main()
{
    const size_t SIZE = 10 * 4096, start[] = {13, 5 * 4096 + 100, 5 * 4096 + 201}, len[] = {3 * 4096 + 77, 90, 33};
    uint8_t *block = (uint8_t *)malloc(SIZE + SLACK), *want = (uint8_t *)malloc(SIZE), *dev;
    uint8_t *page = block + (-(uintptr_t)block & 4095);
    OK(cudaMalloc(&dev, SIZE));
    for (int r = 0; r < 3; r++)
        OK(cudaHostRegister(page + start[r], len[r], cudaHostRegisterMapped));
    RETURNS(cudaHostRegister(page + 4096, 4096, cudaHostRegisterMapped), cudaErrorHostMemoryAlreadyRegistered);
    for (size_t i = 0; i < SIZE; i++)
        page[i] = want[i] = (uint8_t)pattern(1, i);
    for (int r = 0; r < 3; r++) {
        size_t end = start[r] + len[r];
        bump_in_place(page + start[r], len[r]);
        page[start[r] - 1] = want[start[r] - 1] = 0xa0 + r;
        page[end] = want[end] = 0xb0 + r;
        for (size_t i = start[r]; i < end; i++)
            want[i] += 3;
    }
    OK(cudaMemcpyAsync(dev, page + start[0], len[0], cudaMemcpyHostToDevice));
    bump<<<8, 128>>>(dev, len[0]);
    OK(cudaMemcpyAsync(page + start[0], dev, len[0], cudaMemcpyDeviceToHost));
    for (size_t i = 0; i < len[0]; i++)
        want[start[0] + i] += 3;
    OK(cudaDeviceSynchronize());
    for (size_t i = 0; i < SIZE; i++)
        REQUIRE(page[i] == want[i], "byte %zu is %02x, expected %02x", i, page[i], want[i]);
    for (int r = 0; r < 3; r++)
        OK(cudaHostUnregister(page + start[r]));
    free(block);
    free(want);

    uint32_t local = 0x01020304;
    OK(cudaHostRegister(&local, sizeof local, cudaHostRegisterMapped));
    bump_in_place(&local, sizeof local);
    OK(cudaDeviceSynchronize());
    REQUIRE(local == 0x04050607, "stack variable is %08x", local);
    OK(cudaHostUnregister(&local));
    return pass();
}
