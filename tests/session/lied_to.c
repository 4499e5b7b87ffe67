/* Asks the three questions that lying_driver.c answers, and prints what reached it. */
#include <cuda.h>
#include <stdio.h>

int main(void)
{
    CUcontext context;
    CUdeviceptr memory;
    CUstream stream;
    unsigned words[4] = {0};
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context) || cuMemAlloc(&memory, 1) ||
        cuPointerGetAttribute(words, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, memory) || cuStreamCreate(&stream, 0))
        return 1;
    printf("allocation %d, ", cuMemAllocPitch(&memory, &(size_t){0}, 4, 1, 4));
    if (cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL))
        return 1;
    const CUgraphNode *nodes;
    size_t count = 0;
    cuStreamGetCaptureInfo(stream, &(CUstreamCaptureStatus){0}, NULL, NULL, &nodes, NULL, &count);
    printf("attribute %x, then %x; %zu nodes\n", words[0], words[1] | words[2] | words[3], count);
    return 0;
}
