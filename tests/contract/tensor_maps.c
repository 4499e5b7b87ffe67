/* Tensor maps are opaque, so these print them, for test_arrays.py to compare with the driver's own. */
#include "contract.h"

/* The driver does not look at the memory, so fixed numbers make two runs comparable. */
#define SOMEWHERE UINT64_C(0x7f1234000000)

typedef struct tensor {
    unsigned rank;
    cuuint64_t width;
    CUtensorMapL2promotion promotion;
    bool interleaved, im2col;
} tensor;

static CUresult encode(CUtensorMap *map, tensor t, uint64_t address)
{
    cuuint64_t row = t.width * 2, sizes[] = {t.width, 32, 8, 2, 2, 2};
    cuuint64_t strides[] = {row, row * 32, row * 256, row * 512, row * 1024};
    cuuint32_t box[] = {16, 8, 2, 1, 1, 1}, steps[] = {1, 1, 1, 1, 1, 1};
    int lower[] = {0, -1, 0}, upper[] = {-1, 0, 0};
    CUtensorMapInterleave interleave = t.interleaved ? CU_TENSOR_MAP_INTERLEAVE_32B : CU_TENSOR_MAP_INTERLEAVE_NONE;
    CUtensorMapSwizzle swizzle = t.interleaved ? CU_TENSOR_MAP_SWIZZLE_32B : CU_TENSOR_MAP_SWIZZLE_NONE;
    memset(map, 0, sizeof *map);
    if (t.im2col)
        return cuTensorMapEncodeIm2col(map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, t.rank, (void *)address, sizes, strides,
                                       lower, upper, 16, 32, steps, interleave, swizzle, t.promotion, 0);
    return cuTensorMapEncodeTiled(map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, t.rank, (void *)address, sizes, strides, box,
                                  steps, interleave, swizzle, t.promotion, 0);
}

static void print(const char *what, uint64_t address, CUresult result, const CUtensorMap *map)
{
    printf("%s %llx: %d", what, (unsigned long long)address, result);
    for (size_t i = 0; result == CUDA_SUCCESS && i < sizeof map->opaque / sizeof *map->opaque; i++)
        printf(" %llx", (unsigned long long)map->opaque[i]);
    putchar('\n');
}

SUBJECT(print_tensor_maps)
{
    static const tensor tensors[] = {
        {2, 64, 0, false, false},   {2, 4096, 0, false, false}, {1, 64, 1, false, false}, {5, 128, 2, false, false},
        {2, 4096, 3, false, false}, {3, 16, 0, true, false},    {4, 64, 2, false, true},  {6, 64, 0, false, false},
    };
    static const uint64_t offsets[] = {0, 0x30, 0x10, 0x80, 0x20, 8, 0x1ffff0, 0x200000, 0x123456700, -SOMEWHERE, 0x30};
    enum { OFFSETS = sizeof offsets / sizeof *offsets };
    for (size_t t = 0; t < sizeof tensors / sizeof *tensors; t++)
        for (size_t i = 0; i < OFFSETS; i++) {
            CUtensorMap map;
            uint64_t address = SOMEWHERE + offsets[(i + t) % OFFSETS], other = SOMEWHERE + offsets[(i + 3) % OFFSETS];
            CUresult result = encode(&map, tensors[t], address);
            print("encoded", address, result, &map);
            if (result == CUDA_SUCCESS)
                print("moved", other, cuTensorMapReplaceAddress(&map, (void *)other), &map);
        }
}

SUBJECT(steps_that_encode_tensor_maps)
{
    uint32_t steps = steps_or(0);
    CUdeviceptr memory = device_words(4 << 20);
    for (long step = 0; step < steps; step++) {
        CUtensorMap map;
        OK(encode(&map, (tensor){2, 4096, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, false, false}, memory + step * 4608));
        OK(encode(&map, (tensor){4, 64, 0, false, true}, memory + step * 16));
        OK(cuTensorMapReplaceAddress(&map, (void *)(memory + step * 1040)));
    }
}
