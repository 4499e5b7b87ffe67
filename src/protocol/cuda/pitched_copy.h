/* Copies of boxes: rows of bytes, in layers, between pitched memory and arrays. */
#pragma once

#include "protocol/cuda/types.h"

/* Either half of a CUDA_MEMCPY3D or CUDA_MEMCPY3D_PEER, so that nothing has to be written once for each. */
typedef struct ob_box_end {
    size_t x, y, z, level;
    CUmemorytype type;
    uint64_t host;
    CUdeviceptr device;
    CUarray array;
    CUcontext context; /* only in a peer copy */
    size_t pitch, height;
} ob_box_end;

typedef union ob_box {
    struct {
        ob_box_end from, to;
        size_t width, height, depth; /* bytes, rows, layers */
    };
    CUDA_MEMCPY3D plain;
    CUDA_MEMCPY3D_PEER peer;
} ob_box;
