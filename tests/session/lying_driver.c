/* The test driver, with three answers that are larger than any program has room for, and a memset that fails. */
#include <cuda.h>
#include <dlfcn.h>
#include <string.h>

#include "base/compiler.h"

#define HONEST(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

OB_EXPORT CUresult cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr pointer)
{
    if (attribute != CU_POINTER_ATTRIBUTE_SYNC_MEMOPS)
        return HONEST(cuPointerGetAttribute)(data, attribute, pointer);
    memset(data, 1, 16);
    return CUDA_SUCCESS;
}

OB_EXPORT CUresult cuStreamGetCaptureInfo_v3(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id,
                                             CUgraph *graph, const CUgraphNode **nodes, const CUgraphEdgeData **edges,
                                             size_t *count)
{
    CUresult result = HONEST(cuStreamGetCaptureInfo_v3)(stream, status, id, graph, nodes, edges, count);
    if (nodes != NULL) {
        *nodes = NULL;
        *count = 1 << 20;
    }
    return result;
}

OB_EXPORT CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t count, CUstream stream)
{
    return value == 0xee ? CUDA_ERROR_INVALID_VALUE : HONEST(cuMemsetD8Async)(address, value, count, stream);
}

OB_EXPORT CUresult cuMemAllocPitch_v2(CUdeviceptr *address, size_t *pitch, size_t width, size_t height,
                                      unsigned element)
{
    CUresult result = HONEST(cuMemAllocPitch_v2)(address, pitch, width, height, element);
    *pitch = (size_t)1 << 60;
    return result;
}
