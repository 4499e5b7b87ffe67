/* Programs for test_move.py to move. Each says "ready" when it has something to lose, and waits for a line. */
#pragma once

#include "contract/contract.h"

/* False at the end of the input. */
bool await_the_test(void);

/* A module or a library with two arrays of bytes, `first` and `second`. */
CUmodule load_variables(size_t first, size_t second);
CUlibrary load_library_of_variables(size_t first, size_t second);

void expect_on_device(CUdeviceptr words, size_t count, uint32_t seed, uint32_t plus);
