/* A *runway* is a stretch of addresses that the worker keeps free for large blocks. The client picks a block's address
 * there, and the worker steers the driver to it. docs/internals/memory.md has the method. */
#pragma once

#include "base/compiler.h"
#include "protocol/cuda/headroom.h"

/* The sizes that it serves: above the first, up to the second. */
#define OB_RUNWAY_SMALLEST ((size_t)32 << 20)
#define OB_RUNWAY_LARGEST ((size_t)4 << 30)

/* Zeroes for none. */
typedef struct ob_runway {
    uint64_t next, end;
} ob_runway;

/* Where a block of this size goes, or zero. `*rest` is then what is left. The driver asks Linux for a block's size and
 * its alignment together, so there is room for any alignment up to the size. */
static inline uint64_t ob_runway_place(ob_runway runway, size_t size, ob_runway *rest)
{
    if (size <= OB_RUNWAY_SMALLEST || size > OB_RUNWAY_LARGEST)
        return 0;
    uint64_t alignment = UINT64_C(1) << (64 - __builtin_clzll(size - 1));
    uint64_t address = ob_align_up(runway.next, alignment);
    *rest = (ob_runway){address + 2 * alignment, runway.end};
    return rest->next <= runway.end ? address : 0;
}

typedef struct ob_block_grant {
    ob_headroom_grant headroom;
    ob_runway runway;
} ob_block_grant;

/* Allocates the next block of the runway, which lies at `address`, and draws on headroom. */
CUresult obAllocateAt(CUdeviceptr address, size_t size);
