// Calls on one stream from two host threads that take turns under a mutex run in the order issued,
// even when a bulky call is followed by a tiny one and neither thread waits for the GPU.
#include "check.h"
#include "kernels/two_threads_one_stream.cuh"
#include <mutex>
#include <thread>

const uint32_t STEPS = 500;
static std::mutex mutex;
static uint32_t turn, *state, *history, got[STEPS];
static cudaStream_t s;

static void take_turns(uint32_t me)
{
    OK(cudaSetDevice(0));
    Bulk bulk = {};
    for (uint32_t step = 0; step < STEPS; std::this_thread::yield()) {
        std::lock_guard<std::mutex> hold(mutex);
        if (turn % 2 != me)
            continue;
        if (me == 0) {
            bulk.words[899] = pattern(3, step);
            advance<<<1, 1, 0, s>>>(state, bulk);
        } else {
            OK(cudaMemcpyAsync(history + step, state, 4, cudaMemcpyDeviceToDevice, s));
            if (step % 10 == 9)
                OK(cudaMemsetAsync(state, 0, 4, s));
        }
        turn++;
        step++;
    }
}

int main()
{
    fail_after(120);
    OK(cudaStreamCreateWithFlags(&s, cudaStreamNonBlocking));
    OK(cudaMalloc(&state, 4));
    OK(cudaMalloc(&history, sizeof got));
    OK(cudaMemsetAsync(state, 0, 4, s));
    std::thread a(take_turns, 0), b(take_turns, 1);
    a.join();
    b.join();
    OK(cudaMemcpyAsync(got, history, sizeof got, cudaMemcpyDeviceToHost, s));
    OK(cudaStreamSynchronize(s));
    for (uint32_t step = 0, want = 0; step < STEPS; step++) {
        want = want * 31 + pattern(3, step);
        REQUIRE(got[step] == want, "step %u: %08x, expected %08x", step, got[step], want);
        if (step % 10 == 9)
            want = 0;
    }
    return pass();
}
