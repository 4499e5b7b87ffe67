// The device side of cases/offload_pool_through_pointer_table.cu.
#pragma once

#include "kernel.cuh"

KERNEL spill(uint32_t **layers, size_t count, size_t at, const uint32_t *pages, size_t page)
{
    FOR_EACH (i, count * page)
        layers[i / page][at + i % page] = pages[i];
}
TEST_KERNEL(spill)
