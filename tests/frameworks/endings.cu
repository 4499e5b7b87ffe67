// What kernels print, and the ways that a program ends with work in flight. The argument picks one.
#include <assert.h>
#include <string>

#include "cases/check.h"
#include "kernels/printing.cuh"

__global__ void insist_on_zero(int value)
{
    assert(value == 0);
}

static void queue_work()
{
    const size_t N = 1 << 20;
    uint32_t *device, *host;
    OK(cudaMalloc(&device, N * 4));
    OK(cudaMallocHost(&host, N * 4));
    fill<<<32, 256>>>(device, N, 1);
    stall<<<1, 1>>>(100);
    OK(cudaMemcpyAsync(host, device, N * 4, cudaMemcpyDeviceToHost));
    OK(cudaLaunchHostFunc(
        nullptr, [](void *) {}, nullptr));
    puts("queued");
    fflush(stdout);
}

int main(int count, char **arguments)
{
    fail_after(60);
    const std::string mode = count == 2 ? arguments[1] : "";
    if (mode == "printf") {
        int *word, copy;
        OK(cudaMalloc(&word, sizeof *word));
        puts("before");
        say<<<1, 1>>>(1);
        OK(cudaDeviceSynchronize());
        puts("between");
        say<<<1, 1>>>(2);
        OK(cudaMemcpy(&copy, word, sizeof copy, cudaMemcpyDeviceToHost));
        puts("then");
        say<<<1, 1>>>(3);
        OK(cudaDeviceReset());
        puts("after");
    } else if (mode == "assert") {
        insist_on_zero<<<1, 1>>>(1);
        puts(cudaGetErrorName(cudaDeviceSynchronize()));
    } else if (mode == "printf_then_return") {
        say<<<1, 1>>>(1);
        say<<<1, 1>>>(2);
        usleep(200000);
    } else if (mode == "exit") {
        queue_work();
        exit(3);
    } else if (mode == "_exit") {
        queue_work();
        _exit(3);
    } else if (mode == "exec") {
        queue_work();
        alarm(0);
        execl("/proc/self/exe", arguments[0], "exit", nullptr);
        REQUIRE(false, "exec: %m");
    } else {
        REQUIRE(false, "unknown mode '%s'", mode.c_str());
    }
}
