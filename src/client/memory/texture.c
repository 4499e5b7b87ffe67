/* Textures over linear memory, which may be the host's: the device then reaches it. */
#include "client/memory/host_memory.h"
#include "generated/client_calls.h"

static CUresult share(ob_thread *thread, CUdeviceptr address)
{
    return ob_host_memory_scan(thread, &address, sizeof address);
}

CUresult ob_cuTexObjectCreate(ob_thread *thread, CUtexObject *pTexObject, const CUDA_RESOURCE_DESC *pResDesc,
                              const CUDA_TEXTURE_DESC *pTexDesc, const CUDA_RESOURCE_VIEW_DESC *pResViewDesc)
{
    CUresult result = CUDA_SUCCESS;
    if (pResDesc != NULL && pResDesc->resType == CU_RESOURCE_TYPE_LINEAR)
        result = share(thread, pResDesc->res.linear.devPtr);
    if (pResDesc != NULL && pResDesc->resType == CU_RESOURCE_TYPE_PITCH2D)
        result = share(thread, pResDesc->res.pitch2D.devPtr);
    return result == CUDA_SUCCESS ? ob_call_cuTexObjectCreate(thread, pTexObject, pResDesc, pTexDesc, pResViewDesc)
                                  : result;
}

CUresult ob_cuTexRefSetAddress_v2(ob_thread *thread, size_t *ByteOffset, CUtexref hTexRef, CUdeviceptr dptr,
                                  size_t bytes)
{
    CUresult result = share(thread, dptr);
    return result == CUDA_SUCCESS ? ob_call_cuTexRefSetAddress_v2(thread, ByteOffset, hTexRef, dptr, bytes) : result;
}

CUresult ob_cuTexRefSetAddress2D_v2(ob_thread *thread, CUtexref hTexRef, const CUDA_ARRAY_DESCRIPTOR *desc,
                                    CUdeviceptr dptr, size_t Pitch)
{
    CUresult result = share(thread, dptr);
    return result == CUDA_SUCCESS ? ob_call_cuTexRefSetAddress2D_v2(thread, hTexRef, desc, dptr, Pitch) : result;
}

CUresult ob_cuTexRefSetAddress2D_v3(ob_thread *thread, CUtexref hTexRef, const CUDA_ARRAY_DESCRIPTOR *desc,
                                    CUdeviceptr dptr, size_t Pitch)
{
    CUresult result = share(thread, dptr);
    return result == CUDA_SUCCESS ? ob_call_cuTexRefSetAddress2D_v3(thread, hTexRef, desc, dptr, Pitch) : result;
}
