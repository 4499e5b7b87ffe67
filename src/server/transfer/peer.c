/* Copies between contexts. */
#include "server/core/driver.h"
#include "server/transfer/copy.h"

static bool may_copy(CUdeviceptr to, CUdeviceptr from, size_t size)
{
    return ob_copy_may_touch(to, size) && ob_copy_may_touch(from, size);
}

CUresult ob_serve_cuMemcpyPeer(CUdeviceptr dstDevice, CUcontext dstContext, CUdeviceptr srcDevice, CUcontext srcContext,
                               size_t ByteCount)
{
    if (!may_copy(dstDevice, srcDevice, ByteCount))
        return CUDA_ERROR_INVALID_VALUE;
    return ob_driver.cuMemcpyPeer(dstDevice, dstContext, srcDevice, srcContext, ByteCount);
}

CUresult ob_serve_cuMemcpyPeerAsync(CUdeviceptr dstDevice, CUcontext dstContext, CUdeviceptr srcDevice,
                                    CUcontext srcContext, size_t ByteCount, CUstream hStream)
{
    if (!may_copy(dstDevice, srcDevice, ByteCount))
        return CUDA_ERROR_INVALID_VALUE;
    return ob_driver.cuMemcpyPeerAsync(dstDevice, dstContext, srcDevice, srcContext, ByteCount, hStream);
}
