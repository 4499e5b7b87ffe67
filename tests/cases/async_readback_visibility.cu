// An async download into pinned memory is in place as soon as any form of completion is observed,
// and a later wait does not deliver it again over newer host data.
#include "check.h"

const size_t N = 300001;
static uint32_t *host;
static int callback_ran;

static void CUDART_CB look(void *seed)
{
    EXPECT_PATTERN(host, N, (uintptr_t)seed, 0, "inside host callback");
    __atomic_store_n(&callback_ran, 1, __ATOMIC_RELEASE);
}

int main()
{
    fail_after(60);
    const char *way[] = {"event query",
                         "event sync",
                         "stream query",
                         "stream sync",
                         "device sync",
                         "sync of a dependent stream",
                         "blocking copy on the default stream",
                         "host callback"};
    uint32_t *dev, word;
    cudaStream_t s, other;
    cudaEvent_t done;
    OK(cudaMalloc(&dev, N * 4));
    OK(cudaMallocHost(&host, N * 4));
    OK(cudaStreamCreate(&s));
    OK(cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking));
    OK(cudaEventCreate(&done));
    for (uintptr_t w = 0; w < 8; w++) {
        stall<<<1, 1, 0, s>>>(20);
        fill<<<64, 256, 0, s>>>(dev, N, w);
        OK(cudaMemcpyAsync(host, dev, N * 4, cudaMemcpyDeviceToHost, s));
        OK(cudaEventRecord(done, s));
        cudaError_t e = cudaSuccess;
        switch (w) {
        case 0:
            while ((e = cudaEventQuery(done)) == cudaErrorNotReady)
                usleep(200);
            break;
        case 1:
            e = cudaEventSynchronize(done);
            break;
        case 2:
            while ((e = cudaStreamQuery(s)) == cudaErrorNotReady)
                usleep(200);
            break;
        case 3:
            e = cudaStreamSynchronize(s);
            break;
        case 4:
            e = cudaDeviceSynchronize();
            break;
        case 5:
            OK(cudaStreamWaitEvent(other, done));
            e = cudaStreamSynchronize(other);
            break;
        case 6:
            e = cudaMemcpy(&word, dev, 4, cudaMemcpyDeviceToHost);
            break;
        case 7:
            OK(cudaLaunchHostFunc(s, look, (void *)w));
            while (!__atomic_load_n(&callback_ran, __ATOMIC_ACQUIRE))
                usleep(200);
        }
        REQUIRE(e == cudaSuccess, "%s returned %d", way[w], (int)e);
        EXPECT_PATTERN(host, N, w, 0, way[w]);
        host_fill(host, N, 99);
        OK(cudaStreamSynchronize(s));
        OK(cudaDeviceSynchronize());
        EXPECT_PATTERN(host, N, 99, 0, "host data after a second wait");
    }
    return pass();
}
