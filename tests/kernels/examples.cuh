// Lets the examples run on the test driver.
#pragma once

#include "../../examples/saxpy.cuh"
#include "kernel.cuh"

TEST_KERNEL(saxpy)
