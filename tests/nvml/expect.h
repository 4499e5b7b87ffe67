/* Checks for the NVML test programs, which also hold in threads and forked children. */
#pragma once

#include <nvml.h>
#include <stdio.h>
#include <unistd.h>

static inline void expect_equal(long long actual, long long expected, const char *text, int line)
{
    if (actual != expected) {
        fprintf(stderr, "line %d: %s is %lld, not %lld\n", line, text, actual, expected);
        _exit(1);
    }
}

#define EQUAL(actual, expected) expect_equal((long long)(actual), (long long)(expected), #actual, __LINE__)
#define OK(call) EQUAL(call, NVML_SUCCESS)
#define FAILS(call, error) EQUAL(call, NVML_ERROR_##error)
