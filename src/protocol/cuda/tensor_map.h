/* Tensor maps: one command stands for the three encoders and for cuTensorMapReplaceAddress. */
#pragma once

#include "protocol/cuda/types.h"

enum { OB_TENSOR_MAX_RANK = 5, OB_TENSOR_MAP_WORDS = 16, OB_TENSOR_MAP_ALIGNMENT = 64 };

typedef enum ob_tensor_call { OB_TENSOR_TILED, OB_TENSOR_IM2COL, OB_TENSOR_WIDE, OB_TENSOR_REPLACE } ob_tensor_call;

/* The pointer arguments that were null. */
enum {
    OB_TENSOR_NO_ADDRESS = 1 << 0,
    OB_TENSOR_NO_SIZES = 1 << 1,
    OB_TENSOR_NO_STRIDES = 1 << 2,
    OB_TENSOR_NO_BOX = 1 << 3,
    OB_TENSOR_NO_STEPS = 1 << 4,
    OB_TENSOR_NO_LOWER = 1 << 5,
    OB_TENSOR_NO_UPPER = 1 << 6,
};

/* All of a call but its address. It has no padding, and what a call does not use is zero, so it can be a key. */
typedef struct ob_tensor_shape {
    uint16_t call, nulls;
    uint32_t misalignment; /* of the program's CUtensorMap */
    union {
        struct {
            uint64_t sizes[OB_TENSOR_MAX_RANK], strides[OB_TENSOR_MAX_RANK - 1];
            uint32_t box[OB_TENSOR_MAX_RANK], steps[OB_TENSOR_MAX_RANK];
            int lower[OB_TENSOR_MAX_RANK - 2], upper[OB_TENSOR_MAX_RANK - 2];
            uint32_t type, rank, channels, pixels, interleave, mode, swizzle, promotion, fill, unused;
        };
        uint64_t earlier[OB_TENSOR_MAP_WORDS]; /* the map to change, with zero for its first word */
    };
} ob_tensor_shape;

typedef struct ob_tensor_encoding {
    uint64_t words[OB_TENSOR_MAP_WORDS];
    /* Address bits that the driver was seen to copy into the first word, with no effect on any other. */
    uint64_t free_bits;
} ob_tensor_encoding;

/* `earlier` is the first word of the map to change. */
CUresult obTensorMapEncode(ob_tensor_encoding *encoding, const ob_tensor_shape *shape, uint64_t address,
                           uint64_t earlier);
