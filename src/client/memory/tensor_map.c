/* Tensor maps. Libraries encode them before each launch, with ever new addresses, so the driver's encoding of each
 * shape is remembered, with the address bits that the worker has shown to affect only the map's first word. */
#include <stdlib.h>

#include "client/memory/host_memory.h"
#include "generated/client_calls.h"

/* Forgetting costs only round trips, so a full table starts again. */
enum { MAX_REMEMBERED = 1 << 16 };

typedef struct request {
    ob_tensor_shape shape;
    uint64_t life, address, earlier;
} request;

typedef struct remembered {
    request asked;
    ob_tensor_encoding encoding;
} remembered;

static ob_table encodings;

static bool answers(const remembered *known, const request *asked)
{
    if (known == NULL || known->asked.life != asked->life)
        return false;
    uint64_t moved = (known->asked.address ^ asked->address) | (known->asked.earlier ^ asked->earlier);
    return (moved & ~known->encoding.free_bits) == 0 &&
           memcmp((const uint8_t *)&known->asked.shape, (const uint8_t *)&asked->shape, sizeof asked->shape) == 0;
}

/* A shape's first encoding is under the shape alone, and any more under the address bits that it did not cover. */
static const remembered *recall(const request *asked, uint64_t *key)
{
    *key = ob_hash(asked->life, &asked->shape, sizeof asked->shape);
    const remembered *known = ob_table_get(&encodings, *key);
    if (known == NULL || answers(known, asked))
        return known;
    uint64_t fixed[] = {asked->address & ~known->encoding.free_bits, asked->earlier & ~known->encoding.free_bits};
    *key = ob_hash(*key, fixed, sizeof fixed);
    known = ob_table_get(&encodings, *key);
    return answers(known, asked) ? known : NULL;
}

static void remember(uint64_t key, const remembered *learned)
{
    if (encodings.count >= MAX_REMEMBERED)
        ob_table_clear(&encodings, free);
    remembered *older = ob_table_get(&encodings, key), *kept = older != NULL ? older : malloc(sizeof *kept);
    if (kept == NULL)
        return;
    *kept = *learned;
    if (older == NULL && !ob_table_put(&encodings, key, kept))
        free(kept);
}

static CUresult encode(ob_thread *thread, void *map, request *asked, const void *address)
{
    CUresult result = map != NULL ? ob_host_memory_scan(thread, &address, sizeof address) : CUDA_ERROR_INVALID_VALUE;
    if (result != CUDA_SUCCESS)
        return result;
    asked->address = ob_handle_of(address);
    asked->life = thread->context != NULL ? thread->context->life : 0;
    asked->shape.nulls |= address == NULL ? OB_TENSOR_NO_ADDRESS : 0;
    asked->shape.misalignment = ob_handle_of(map) % OB_TENSOR_MAP_ALIGNMENT;

    uint64_t key;
    remembered learned;
    const remembered *known = recall(asked, &key);
    if (known == NULL) {
        learned.asked = *asked;
        result = ob_call_obTensorMapEncode(thread, &learned.encoding, &asked->shape, asked->address, asked->earlier);
        if (result != CUDA_SUCCESS)
            return result;
        remember(key, &learned);
        known = &learned;
    }
    memcpy(map, known->encoding.words, sizeof known->encoding.words);
    if (known->encoding.free_bits != 0)
        memcpy(map, &asked->address, sizeof asked->address);
    return CUDA_SUCCESS;
}

/* Takes in an array that has `fewer` elements than the tensor has dimensions. The worker refuses too high a rank. */
static void take(ob_tensor_shape *shape, void *to, const void *from, size_t element, unsigned fewer, unsigned if_null)
{
    if (from == NULL)
        shape->nulls |= if_null;
    else if (shape->rank > fewer && shape->rank <= OB_TENSOR_MAX_RANK)
        memcpy(to, from, (shape->rank - fewer) * element);
}

static void take_dimensions(ob_tensor_shape *shape, const cuuint64_t *sizes, const cuuint64_t *strides,
                            const cuuint32_t *steps)
{
    take(shape, shape->sizes, sizes, sizeof *sizes, 0, OB_TENSOR_NO_SIZES);
    take(shape, shape->strides, strides, sizeof *strides, 1, OB_TENSOR_NO_STRIDES);
    take(shape, shape->steps, steps, sizeof *steps, 0, OB_TENSOR_NO_STEPS);
}

/* What the three encoders name alike. */
#define COMMON_ARGUMENTS                                                                                               \
    .type = type, .rank = rank, .interleave = interleave, .swizzle = swizzle, .promotion = promotion, .fill = fill

CUresult ob_cuTensorMapEncodeTiled(ob_thread *thread, CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                   void *address, const cuuint64_t *sizes, const cuuint64_t *strides,
                                   const cuuint32_t *box, const cuuint32_t *steps, CUtensorMapInterleave interleave,
                                   CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                   CUtensorMapFloatOOBfill fill)
{
    request asked = {.shape = {.call = OB_TENSOR_TILED, COMMON_ARGUMENTS}};
    take_dimensions(&asked.shape, sizes, strides, steps);
    take(&asked.shape, asked.shape.box, box, sizeof *box, 0, OB_TENSOR_NO_BOX);
    return encode(thread, map, &asked, address);
}

CUresult ob_cuTensorMapEncodeIm2col(ob_thread *thread, CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                    void *address, const cuuint64_t *sizes, const cuuint64_t *strides, const int *lower,
                                    const int *upper, cuuint32_t channels, cuuint32_t pixels, const cuuint32_t *steps,
                                    CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                    CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill)
{
    request asked = {.shape = {.call = OB_TENSOR_IM2COL, .channels = channels, .pixels = pixels, COMMON_ARGUMENTS}};
    take_dimensions(&asked.shape, sizes, strides, steps);
    take(&asked.shape, asked.shape.lower, lower, sizeof *lower, 2, OB_TENSOR_NO_LOWER);
    take(&asked.shape, asked.shape.upper, upper, sizeof *upper, 2, OB_TENSOR_NO_UPPER);
    return encode(thread, map, &asked, address);
}

CUresult ob_cuTensorMapEncodeIm2colWide(ob_thread *thread, CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                        void *address, const cuuint64_t *sizes, const cuuint64_t *strides, int lower,
                                        int upper, cuuint32_t channels, cuuint32_t pixels, const cuuint32_t *steps,
                                        CUtensorMapInterleave interleave, CUtensorMapIm2ColWideMode mode,
                                        CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                        CUtensorMapFloatOOBfill fill)
{
    request asked = {.shape = {.call = OB_TENSOR_WIDE, .channels = channels, .pixels = pixels, COMMON_ARGUMENTS}};
    take_dimensions(&asked.shape, sizes, strides, steps);
    asked.shape.lower[0] = lower;
    asked.shape.upper[0] = upper;
    asked.shape.mode = mode;
    return encode(thread, map, &asked, address);
}

CUresult ob_cuTensorMapReplaceAddress(ob_thread *thread, CUtensorMap *map, void *address)
{
    request asked = {.shape = {.call = OB_TENSOR_REPLACE}};
    if (map != NULL)
        memcpy(asked.shape.earlier, (const void *)map, sizeof asked.shape.earlier);
    asked.earlier = asked.shape.earlier[0];
    asked.shape.earlier[0] = 0;
    return encode(thread, map, &asked, address);
}
