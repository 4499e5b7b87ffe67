// The device side of cases/host_register_unaligned.cu.
#pragma once

#include "kernel.cuh"

KERNEL bump(uint8_t *p, size_t n)
{
    FOR_EACH (i, n)
        p[i] += 3;
}
TEST_KERNEL(bump)
