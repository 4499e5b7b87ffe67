// Checks common to the cases.
#pragma once
#include <cuda.h>
#include <cuda_runtime.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "kernels/basic.cuh"

#define REQUIRE(cond, ...)                                                                                             \
    do {                                                                                                               \
        if (!(cond)) {                                                                                                 \
            fprintf(stderr, "FAIL line %d: ", __LINE__);                                                               \
            fprintf(stderr, __VA_ARGS__);                                                                              \
            fputc('\n', stderr);                                                                                       \
            _exit(1);                                                                                                  \
        }                                                                                                              \
    } while (0)
#define RETURNS(call, want)                                                                                            \
    do {                                                                                                               \
        int got_ = (int)(call);                                                                                        \
        REQUIRE(got_ == (int)(want), "%s returned %d, expected %d", #call, got_, (int)(want));                         \
    } while (0)
// Success is zero in the runtime API, the driver API and NVRTC alike.
#define OK(call) RETURNS(call, 0)
// Words 0..n-1 at p must equal pattern(seed, i) + plus.
#define EXPECT_PATTERN(p, n, seed, plus, what)                                                                         \
    do {                                                                                                               \
        for (size_t i_ = 0; i_ < (size_t)(n); i_++)                                                                    \
            REQUIRE((p)[i_] == pattern(seed, i_) + (uint32_t)(plus), "%s: word %zu is %08x, expected %08x", what, i_,  \
                    (p)[i_], pattern(seed, i_) + (uint32_t)(plus));                                                    \
    } while (0)

// Turns a hang into a failure with a message.
inline void fail_after(unsigned seconds)
{
    signal(SIGALRM, [](int) {
        (void)!write(2, "FAIL: hung\n", 11);
        _exit(1);
    });
    alarm(seconds);
}
inline int pass()
{
    puts("ok");
    return 0;
}
