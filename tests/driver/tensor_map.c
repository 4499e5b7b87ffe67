/* Tensor maps in a format of our own. It is awkward on purpose, to catch whoever assumes that an address fills only the
 * first word: a bit tells whether it is aligned to 128, and with 256-byte promotion another word holds its hash. */
#include "base/table.h"
#include "driver.h"

enum { ADDRESS, SHAPE, ALIGNMENT, PROMOTION, WELL_ALIGNED, HASH };

CUresult cuTensorMapReplaceAddress(CUtensorMap *map, void *address)
{
    TD_ENTER_CONTEXT(context);
    TD_VALID(map != NULL && (uintptr_t)address % ob_max(map->opaque[ALIGNMENT], 16) == 0);
    map->opaque[ADDRESS] = (uintptr_t)address;
    map->opaque[WELL_ALIGNED] =
        map->opaque[PROMOTION] == CU_TENSOR_MAP_L2_PROMOTION_L2_128B && (uintptr_t)address % 128 == 0;
    map->opaque[HASH] =
        map->opaque[PROMOTION] == CU_TENSOR_MAP_L2_PROMOTION_L2_256B ? ob_hash(0, &address, sizeof address) : 0;
    return CUDA_SUCCESS;
}

static CUresult encode(CUtensorMap *map, uint64_t shape, cuuint32_t rank, void *address, const cuuint64_t *sizes,
                       const cuuint64_t *strides, const cuuint32_t *steps, CUtensorMapInterleave interleave,
                       CUtensorMapL2promotion promotion)
{
    TD_VALID(map != NULL && sizes != NULL && strides != NULL && steps != NULL);
    shape = ob_hash(ob_hash(shape, sizes, rank * sizeof *sizes), strides, (rank - 1) * sizeof *strides);
    *map = (CUtensorMap){.opaque = {[SHAPE] = ob_hash(shape, steps, rank * sizeof *steps),
                                    [ALIGNMENT] = interleave == CU_TENSOR_MAP_INTERLEAVE_32B ? 32 : 16,
                                    [PROMOTION] = promotion}};
    return cuTensorMapReplaceAddress(map, address);
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill)
{
    TD_VALID(rank >= 1 && rank <= 5 && box != NULL);
    unsigned rest[] = {type, swizzle, fill};
    uint64_t shape = ob_hash(ob_hash(0, rest, sizeof rest), box, rank * sizeof *box);
    return encode(map, shape, rank, address, sizes, strides, steps, interleave, promotion);
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                 const cuuint64_t *sizes, const cuuint64_t *strides, const int *lower, const int *upper,
                                 cuuint32_t channels, cuuint32_t pixels, const cuuint32_t *steps,
                                 CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                 CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill)
{
    TD_VALID(rank >= 3 && rank <= 5 && lower != NULL && upper != NULL);
    unsigned rest[] = {type, swizzle, fill, channels, pixels};
    size_t corner = (rank - 2) * sizeof *lower;
    uint64_t shape = ob_hash(ob_hash(ob_hash(1, rest, sizeof rest), lower, corner), upper, corner);
    return encode(map, shape, rank, address, sizes, strides, steps, interleave, promotion);
}
