/* Allocating and freeing device memory. */
#include "client/ranges.h"
#include "generated/client_calls.h"

static CUresult note_allocation(ob_thread *thread, CUdeviceptr address, size_t size)
{
    ob_range *range;
    ob_context *context = thread->context;
    CUresult result =
        size > 0 ? ob_range_add_device(address, size, OB_RANGE_DEVICE, context, &context->node, &range) : CUDA_SUCCESS;
    if (result != CUDA_SUCCESS)
        ob_call_cuMemFree_v2(thread, address);
    return result;
}

CUresult ob_cuMemAlloc_v2(ob_thread *thread, CUdeviceptr *dptr, size_t bytesize)
{
    CUresult result = ob_call_cuMemAlloc_v2(thread, dptr, bytesize);
    return result == CUDA_SUCCESS ? note_allocation(thread, *dptr, bytesize) : result;
}

CUresult ob_cuMemAllocPitch_v2(ob_thread *thread, CUdeviceptr *dptr, size_t *pPitch, size_t WidthInBytes, size_t Height,
                               unsigned int ElementSizeBytes)
{
    CUresult result = ob_call_cuMemAllocPitch_v2(thread, dptr, pPitch, WidthInBytes, Height, ElementSizeBytes);
    return result == CUDA_SUCCESS ? note_allocation(thread, *dptr, *pPitch * Height) : result;
}

/* Waited, because programs rely on the wait for the device that comes with it. */
CUresult ob_cuMemFree_v2(ob_thread *thread, CUdeviceptr dptr)
{
    const ob_range *before = ob_range_at(dptr);
    uint64_t serial = before != NULL && before->base == dptr ? before->serial : 0;
    CUresult result = ob_call_cuMemFree_v2(thread, dptr);
    ob_range *range = ob_range_at(dptr); /* another thread may have been given the address since */
    if (result == CUDA_SUCCESS && range != NULL && range->serial == serial)
        ob_range_remove(range);
    return result;
}

CUresult ob_cuMemGetAddressRange_v2(ob_thread *thread, CUdeviceptr *pbase, size_t *psize, CUdeviceptr dptr)
{
    const ob_range *range = ob_range_at(dptr);
    if (range == NULL || range->kind == OB_RANGE_PART || range->context == NULL)
        return ob_call_cuMemGetAddressRange_v2(thread, pbase, psize, dptr);
    if (pbase != NULL)
        *pbase = range->base;
    if (psize != NULL)
        *psize = range->size;
    return CUDA_SUCCESS;
}
