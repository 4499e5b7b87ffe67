// Each replay of a captured graph reads its pinned input afresh, runs its host nodes in order with its
// copies, and delivers its output exactly once, whichever call waits for it.
#include "check.h"

const size_t N = 50000;
static uint32_t *in, *out, seed, started, finished;

// The first half of the input comes from main(), the second half from this host node.
static void CUDART_CB before(void *)
{
    host_fill(in + N, N, 1000 + ++started);
}
static void CUDART_CB after(void *)
{
    REQUIRE(++finished == started, "host nodes ran out of order");
    EXPECT_PATTERN(out, N, seed, 7, "input written before the launch");
    EXPECT_PATTERN(out + N, N, 1000 + started, 7, "input written by a host node");
}

int main()
{
    fail_after(60);
    uint32_t *dev, launches = 0;
    cudaStream_t s;
    cudaEvent_t done;
    cudaGraph_t graph;
    cudaGraphExec_t exec;
    OK(cudaMallocHost(&in, 2 * N * 4));
    OK(cudaMallocHost(&out, 2 * N * 4));
    OK(cudaMalloc(&dev, 2 * N * 4));
    OK(cudaStreamCreateWithFlags(&s, cudaStreamNonBlocking));
    OK(cudaEventCreate(&done));
    OK(cudaStreamBeginCapture(s, cudaStreamCaptureModeGlobal));
    OK(cudaLaunchHostFunc(s, before, nullptr));
    OK(cudaMemcpyAsync(dev, in, 2 * N * 4, cudaMemcpyHostToDevice, s));
    add<<<32, 256, 0, s>>>(dev, dev, 2 * N, 7);
    OK(cudaMemcpyAsync(out, dev, 2 * N * 4, cudaMemcpyDeviceToHost, s));
    OK(cudaLaunchHostFunc(s, after, nullptr));
    OK(cudaStreamEndCapture(s, &graph));
    OK(cudaGraphInstantiate(&exec, graph, 0));
    OK(cudaGraphDestroy(graph));
    REQUIRE(started == 0, "a host node ran during capture");
    for (seed = 0; seed < 6; seed++) {
        host_fill(in, N, seed);
        for (uint32_t k = 0; k <= seed / 3; k++, launches++)
            OK(cudaGraphLaunch(exec, s));
        OK(cudaEventRecord(done, s));
        OK(seed % 3 == 0   ? cudaStreamSynchronize(s)
           : seed % 3 == 1 ? cudaDeviceSynchronize()
                           : cudaEventSynchronize(done));
        REQUIRE(finished == launches, "%u of %u replays finished", finished, launches);
        EXPECT_PATTERN(out, N, seed, 7, "output after the wait");
        host_fill(out, N, 99);
        OK(cudaStreamSynchronize(s));
        EXPECT_PATTERN(out, N, 99, 0, "host data after a second wait");
    }
    return pass();
}
