/* Peers. Every device can reach every other, and kernels do so whether or not access was enabled. */
#include "stream.h"

CUresult cuDeviceCanAccessPeer(int *can, CUdevice ordinal, CUdevice other)
{
    TD_ENTER_DEVICE(device, ordinal);
    td_device *peer;
    TD_TRY(td_device_find(other, &peer));
    TD_VALID(can != NULL);
    *can = peer != device;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetP2PAttribute(int *value, CUdevice_P2PAttribute attribute, CUdevice from, CUdevice to)
{
    TD_TRY(cuDeviceCanAccessPeer(value, from, to));
    TD_REQUIRE(from != to, CUDA_ERROR_INVALID_DEVICE);
    *value = attribute != CU_DEVICE_P2P_ATTRIBUTE_PERFORMANCE_RANK;
    return CUDA_SUCCESS;
}

static CUresult set_access(CUcontext peer, bool enabled)
{
    TD_ENTER_CONTEXT(context);
    TD_TRY(td_context_resolve(&peer));
    TD_REQUIRE(peer->device != context->device, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    uint64_t *reached = &context->peers[peer->device->ordinal];
    TD_REQUIRE((*reached == peer->id) != enabled,
               enabled ? CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED : CUDA_ERROR_PEER_ACCESS_NOT_ENABLED);
    *reached = enabled ? peer->id : 0;
    return CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags)
{
    TD_VALID(flags == 0);
    return set_access(peer, true);
}

CUresult cuCtxDisablePeerAccess(CUcontext peer)
{
    return set_access(peer, false);
}

static CUresult check_context(CUcontext context, bool drain)
{
    TD_ENTER();
    TD_TRY(td_context_resolve(&context));
    return drain ? td_context_drain(context) : CUDA_SUCCESS;
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context, size_t size,
                           CUstream stream)
{
    TD_TRY(check_context(to_context, false));
    TD_TRY(check_context(from_context, false));
    return cuMemcpyDtoDAsync_v2(to, from, size, stream);
}

/* Waiting is the simplest way to order it in all three contexts. */
CUresult cuMemcpyPeer(CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context, size_t size)
{
    TD_TRY(check_context(to_context, true));
    TD_TRY(check_context(from_context, true));
    TD_TRY(cuMemcpyDtoD_v2(to, from, size));
    return check_context(NULL, true);
}
