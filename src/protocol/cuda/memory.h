/* Commands about device memory. */
#pragma once

#include "protocol/cuda/runway.h"

/* Allocates `size` bytes and, while there is plenty of room, a spare block of each of `sizes`; the address of one that
 * is not made is zero. The client has `held` bytes of spares already. If it has `wanted` headroom, it has given up
 * its runway, and gets both if the block could be steered. */
enum { OB_MAX_SPARES = 1024 };
CUresult obAllocate(CUdeviceptr *address, size_t size, size_t held, const size_t *sizes, unsigned count,
                    CUdeviceptr *spares, uint64_t wanted, ob_block_grant *grant);

/* The client has `held` bytes of spares left, on all devices. */
CUresult obFreeSpares(const CUdeviceptr *spares, unsigned count, size_t held);

/* The bytes that the driver writes for a pointer attribute, or zero for one that we do not know. */
static inline size_t ob_pointer_attribute_size(CUpointer_attribute attribute)
{
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
    case CU_POINTER_ATTRIBUTE_MAPPED:
    case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE:
    case CU_POINTER_ATTRIBUTE_ACCESS_FLAGS:
    case CU_POINTER_ATTRIBUTE_IS_HW_DECOMPRESS_CAPABLE:
        return sizeof(unsigned);
    case CU_POINTER_ATTRIBUTE_P2P_TOKENS:
        return sizeof(CUDA_POINTER_ATTRIBUTE_P2P_TOKENS);
    default:
        return attribute >= 1 && attribute <= CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID ? sizeof(uint64_t) : 0;
    }
}

/* Which of the bytes the driver wrote is known only to it, so the worker finds out and says. */
typedef struct ob_pointer_answer {
    uint64_t value[2];
    uint64_t size;
} ob_pointer_answer;

/* `lenient` asks as cuPointerGetAttributes does, which does not fail on an unknown pointer. */
CUresult obPointerAttributes(CUdeviceptr pointer, const CUpointer_attribute *attributes, unsigned count, int lenient,
                             ob_pointer_answer *answers);
