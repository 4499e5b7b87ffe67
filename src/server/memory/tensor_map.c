/* Encodes a tensor map, and finds out by trial which other addresses the client may put into it by itself. */
#include "base/table.h"
#include "server/core/call.h"
#include "server/core/driver.h"

enum { ADDRESS_BITS = 48, MAX_ALIGNMENT_BITS = 21, MIXED_TRIALS = 32 };

#define UNLESS_NULL(name, array) ((shape->nulls & OB_TENSOR_NO_##name) ? NULL : shape->array)

static CUresult call_driver(CUtensorMap *map, const ob_tensor_shape *shape, void *address)
{
    const cuuint64_t *sizes = UNLESS_NULL(SIZES, sizes), *strides = UNLESS_NULL(STRIDES, strides);
    const cuuint32_t *steps = UNLESS_NULL(STEPS, steps);
    switch (shape->call) {
    case OB_TENSOR_TILED:
        return ob_driver.cuTensorMapEncodeTiled(map, shape->type, shape->rank, address, sizes, strides,
                                                UNLESS_NULL(BOX, box), steps, shape->interleave, shape->swizzle,
                                                shape->promotion, shape->fill);
    case OB_TENSOR_IM2COL:
        return ob_driver.cuTensorMapEncodeIm2col(map, shape->type, shape->rank, address, sizes, strides,
                                                 UNLESS_NULL(LOWER, lower), UNLESS_NULL(UPPER, upper), shape->channels,
                                                 shape->pixels, steps, shape->interleave, shape->swizzle,
                                                 shape->promotion, shape->fill);
    case OB_TENSOR_WIDE:
        return ob_driver.cuTensorMapEncodeIm2colWide(
            map, shape->type, shape->rank, address, sizes, strides, shape->lower[0], shape->upper[0], shape->channels,
            shape->pixels, steps, shape->interleave, shape->mode, shape->swizzle, shape->promotion, shape->fill);
    case OB_TENSOR_REPLACE:
        return ob_driver.cuTensorMapReplaceAddress(map, address);
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
}

static CUresult encode(uint64_t *words, const ob_tensor_shape *shape, uint64_t address, uint64_t earlier)
{
    CUtensorMap room[2] = {0};
    uint8_t *map = (uint8_t *)room + shape->misalignment % OB_TENSOR_MAP_ALIGNMENT;
    if (shape->call == OB_TENSOR_REPLACE) {
        memcpy(map, shape->earlier, sizeof shape->earlier);
        memcpy(map, &earlier, sizeof earlier);
    }
    CUresult result = call_driver((CUtensorMap *)map, shape, ob_pointer_to(address));
    memcpy(words, map, sizeof *room);
    return result;
}

typedef struct study {
    const ob_tensor_shape *shape;
    const uint64_t *words;
    uint64_t address, earlier;
} study;

/* Whether the driver gives the same map, but for its first word, when these bits of the addresses are flipped. */
static bool only_moves(const study *known, uint64_t flips)
{
    uint64_t words[OB_TENSOR_MAP_WORDS], address = known->address ^ flips;
    if (address == 0)
        return true; /* null is a shape of its own */
    return encode(words, known->shape, address, known->earlier ^ flips) == CUDA_SUCCESS && words[0] == address &&
           memcmp(words + 1, known->words + 1, sizeof words - sizeof *words) == 0;
}

/* Bits that are harmless alone may matter together: try every alignment, every distance below a boundary, and mixes. */
static bool are_free_together(const study *known, uint64_t bits)
{
    for (unsigned count = 1; count <= ADDRESS_BITS; count++) {
        uint64_t low = bits & ((UINT64_C(1) << count) - 1);
        if (!only_moves(known, known->address & low) || !only_moves(known, ~known->address & low))
            return false;
    }
    for (uint64_t trial = 1; trial <= MIXED_TRIALS; trial++)
        if (!only_moves(known, ob_hash(known->address, &trial, sizeof trial) & bits))
            return false;
    return true;
}

static uint64_t find_free_bits(const study *known)
{
    if (known->address == 0 || known->words[0] != known->address)
        return 0;
    uint64_t bits = 0;
    for (unsigned bit = 0; bit < ADDRESS_BITS; bit++)
        if (only_moves(known, UINT64_C(1) << bit))
            bits |= UINT64_C(1) << bit;
    for (; bits != 0 && __builtin_ctzll(bits) <= MAX_ALIGNMENT_BITS; bits &= bits - 1)
        if (are_free_together(known, bits))
            return bits;
    return 0;
}

CUresult ob_serve_obTensorMapEncode(ob_tensor_encoding *encoding, const ob_tensor_shape *shape, uint64_t address,
                                    uint64_t earlier)
{
    if (encoding == NULL || shape == NULL || (shape->call != OB_TENSOR_REPLACE && shape->rank > OB_TENSOR_MAX_RANK))
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result = encode(encoding->words, shape, address, earlier);
    if (result == CUDA_SUCCESS)
        encoding->free_bits = find_free_bits(&(study){shape, encoding->words, address, earlier});
    return result;
}
