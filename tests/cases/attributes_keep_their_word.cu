// What an attribute or a getter says agrees with what the calls then do.
#include "check.h"
#include <sys/mman.h>

static int bad;
#define AGREE(cond, ...)                                                                                               \
    do {                                                                                                               \
        if (!(cond)) {                                                                                                 \
            bad++;                                                                                                     \
            fprintf(stderr, __VA_ARGS__);                                                                              \
            fputc('\n', stderr);                                                                                       \
        }                                                                                                              \
    } while (0)

int main()
{
    void *dev;
    int has = 0, fd, least, greatest, priority;
    OK(cudaMalloc(&dev, 2 << 20));
    cuDeviceGetAttribute(&has, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, 0);
    if (has)
        AGREE(cuMemGetHandleForAddressRange(&fd, (CUdeviceptr)dev, 2 << 20, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0) !=
                  CUDA_ERROR_NOT_SUPPORTED,
              "DMA_BUF_SUPPORTED is 1, but the export is not supported");

    CUstream stream;
    CUstreamAttrValue value = {};
    OK(cuCtxGetStreamPriorityRange(&least, &greatest));
    OK(cuStreamCreate(&stream, 0));
    value.priority = greatest;
    if (cuStreamSetAttribute(stream, CU_STREAM_ATTRIBUTE_PRIORITY, &value) == CUDA_SUCCESS) {
        OK(cuStreamGetPriority(stream, &priority));
        AGREE(priority == greatest, "priority set to %d, but cuStreamGetPriority says %d", greatest, priority);
    }

    void *pages = mmap(0, 1 << 16, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CUresult plain = cuMemHostRegister(pages, 1 << 16, 0);
    AGREE(plain != CUDA_SUCCESS, "read-only pages were registered as writable");
    if (plain == CUDA_SUCCESS)
        OK(cuMemHostUnregister(pages));
    unsigned access = 0;
    if (cuMemHostRegister(pages, 1 << 16, CU_MEMHOSTREGISTER_READ_ONLY | CU_MEMHOSTREGISTER_DEVICEMAP) ==
            CUDA_SUCCESS &&
        cuPointerGetAttribute(&access, CU_POINTER_ATTRIBUTE_ACCESS_FLAGS, (CUdeviceptr)pages) == CUDA_SUCCESS)
        AGREE(access == CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READ, "a READ_ONLY registration has access flags %u", access);
    REQUIRE(bad == 0, "%d disagreements", bad);
    return pass();
}
