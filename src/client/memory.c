#include "client/memory.h"

#include "client/entry.h"
#include "client/host_memory.h"
#include "client/shareable.h"
#include "generated/client_calls.h"

CUresult ob_memory_note(const ob_memory_facts *facts, ob_node *owner, ob_range **range)
{
    *range = NULL;
    if (facts->type == CU_MEMORYTYPE_HOST || facts->type == CU_MEMORYTYPE_UNIFIED)
        return ob_unsupported("sharing a pool of host memory between processes");
    if (facts->type != CU_MEMORYTYPE_DEVICE || facts->size == 0)
        return CUDA_SUCCESS;
    ob_context *context = ob_context_with_handle(facts->context);
    CUresult result = ob_range_add_device(facts->address, facts->size, OB_RANGE_DEVICE, context, owner, range);
    if (result == CUDA_SUCCESS)
        (*range)->device = facts->device;
    return result;
}

uint64_t ob_memory_serial(CUdeviceptr base)
{
    const ob_range *range = ob_range_at(base);
    return range != NULL && range->base == base ? range->serial : 0;
}

ob_range *ob_memory_with_serial(CUdeviceptr base, uint64_t serial)
{
    ob_range *range = ob_range_at(base);
    return range != NULL && range->serial == serial ? range : NULL;
}

void ob_memory_forget(CUdeviceptr base, uint64_t serial)
{
    ob_range *range = ob_memory_with_serial(base, serial);
    if (range != NULL)
        ob_range_remove(range);
}

CUresult ob_cuMemGetInfo_v2(ob_thread *thread, size_t *free, size_t *total)
{
    ob_shareable_sweep(thread);
    return ob_call_cuMemGetInfo_v2(thread, free, total);
}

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
    ob_shareable_sweep(thread);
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
    const ob_range *range = ob_range_at(dptr);
    if (range != NULL && range->pool != 0)
        return ob_cuMemFreeAsync(thread, dptr, CU_STREAM_LEGACY);
    if (range != NULL && range->kind == OB_RANGE_MANAGED)
        return ob_host_memory_free(thread, dptr, OB_RANGE_MANAGED);
    uint64_t serial = ob_memory_serial(dptr);
    CUresult result = ob_call_cuMemFree_v2(thread, dptr);
    if (result == CUDA_SUCCESS)
        ob_memory_forget(dptr, serial);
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
