// One process downloads into shared pinned memory and records an interprocess event; another waits for it and uploads.
#include "check.h"
#include <sys/mman.h>
#include <sys/wait.h>

int main()
{
    fail_after(60);
    const size_t N = 1 << 18;
    uint32_t *shared = (uint32_t *)mmap(0, N * 4, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0), *dev;
    uint32_t *own = (uint32_t *)malloc(N * 4);
    int up[2], down[2];
    REQUIRE(pipe(up) == 0 && pipe(down) == 0, "pipe");
    pid_t child = fork();
    cudaStream_t stream;
    cudaEvent_t event;
    cudaIpcEventHandle_t handle;
    char byte = 0;
    OK(cudaMalloc(&dev, N * 4));
    OK(cudaHostRegister(shared, N * 4, 0));
    OK(cudaStreamCreate(&stream));
    if (child == 0) {
        fail_after(60);
        close(down[1]);
        host_fill(own, N, 3);
        OK(cudaMemcpy(dev, own, N * 4, cudaMemcpyHostToDevice));
        OK(cudaEventCreate(&event, cudaEventInterprocess | cudaEventDisableTiming));
        OK(cudaIpcGetEventHandle(&handle, event));
        REQUIRE(write(up[1], &handle, sizeof handle) > 0 && read(down[0], &byte, 1) == 1, "pipe");
        stall<<<1, 1, 0, stream>>>(1000);
        OK(cudaMemcpyAsync(shared, dev, N * 4, cudaMemcpyDeviceToHost, stream));
        OK(cudaEventRecord(event, stream));
        REQUIRE(write(up[1], &byte, 1) == 1, "pipe");
        OK(cudaStreamSynchronize(stream));
        (void)!read(down[0], &byte, 1);
        _exit(0);
    }
    REQUIRE(read(up[0], &handle, sizeof handle) == sizeof handle, "pipe");
    OK(cudaIpcOpenEventHandle(&event, handle));
    REQUIRE(write(down[1], &byte, 1) == 1 && read(up[0], &byte, 1) == 1, "pipe");
    OK(cudaStreamWaitEvent(stream, event));
    OK(cudaMemcpyAsync(dev, shared, N * 4, cudaMemcpyHostToDevice, stream));
    OK(cudaStreamSynchronize(stream));
    OK(cudaMemcpy(own, dev, N * 4, cudaMemcpyDeviceToHost));
    close(down[1]);
    waitpid(child, 0, 0);
    EXPECT_PATTERN(own, N, 3, 0, "upload behind the other process's event");
    free(own);
    return pass();
}
