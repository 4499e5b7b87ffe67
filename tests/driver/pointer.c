/* What the driver knows about an address. */
#include "graph_heap.h"

CUresult cuMemGetAddressRange_v2(CUdeviceptr *start, size_t *size, CUdeviceptr address)
{
    TD_ENTER_CONTEXT(context);
    const td_allocation *allocation = td_live_allocation_at(address);
    TD_REQUIRE(allocation != NULL, CUDA_ERROR_NOT_FOUND);
    if (start != NULL)
        *start = allocation->start;
    if (size != NULL)
        *size = allocation->size;
    return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr *device_address, void *address, unsigned flags)
{
    TD_ENTER_CONTEXT(context);
    const td_allocation *allocation = td_allocation_at((CUdeviceptr)address);
    TD_VALID(device_address != NULL && flags == 0 && allocation != NULL && td_allocation_on_host(allocation));
    *device_address = (CUdeviceptr)address;
    return CUDA_SUCCESS;
}

CUresult cuMemHostGetFlags(unsigned *flags, void *address)
{
    TD_ENTER_CONTEXT(context);
    const td_allocation *allocation = td_allocation_at((CUdeviceptr)address);
    TD_VALID(flags != NULL && allocation != NULL && td_allocation_on_host(allocation));
    *flags = allocation->flags;
    return CUDA_SUCCESS;
}

/* An unknown address, for which `allocation` is null, has a null value for every attribute. */
static CUresult describe(const td_allocation *allocation, CUdeviceptr address, CUpointer_attribute attribute, void *out)
{
#define ANSWER(type, value)                                                                                            \
    memcpy(out, &(type){allocation != NULL ? (type)(value) : (type)0}, sizeof(type));                                  \
    return CUDA_SUCCESS

    TD_VALID(out != NULL);
    size_t range_size = allocation != NULL ? allocation->size : 0;
    CUdeviceptr range_start = allocation != NULL ? allocation->start : 0;
    if (allocation != NULL && allocation->origin == TD_MAPPED)
        range_start = td_reservation_of(allocation, &range_size);
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
        ANSWER(uintptr_t, allocation->context);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        ANSWER(unsigned, td_allocation_on_host(allocation) ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
        ANSWER(CUdeviceptr, address);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
        ANSWER(uintptr_t, td_allocation_on_host(allocation) || allocation->origin == TD_MANAGED ? address : 0);
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
        ANSWER(unsigned, allocation->sync_memops);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
    case CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID:
        ANSWER(uint64_t, allocation->id);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
        ANSWER(unsigned, allocation->origin == TD_MANAGED || allocation->managed_variable);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        *(int *)out = allocation != NULL ? allocation->device->ordinal : CU_DEVICE_INVALID;
        return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
        ANSWER(unsigned, allocation->origin == TD_DEVICE);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: /* NVIDIA's gives the offset in a host pool's block */
        ANSWER(CUdeviceptr, allocation->in_host_pool ? 0 : range_start);
    case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR:
        ANSWER(CUdeviceptr, allocation->start);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        ANSWER(size_t, range_size);
    case CU_POINTER_ATTRIBUTE_MAPPING_SIZE:
        ANSWER(size_t, allocation->size);
    case CU_POINTER_ATTRIBUTE_MAPPED:
        ANSWER(unsigned, true);
    case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE:
        ANSWER(unsigned, false);
    case CU_POINTER_ATTRIBUTE_ACCESS_FLAGS:
        ANSWER(unsigned, CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE);
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
        ANSWER(uint64_t, allocation->origin == TD_MAPPED ? td_handle_types_of(allocation) : 0);
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
        ANSWER(uintptr_t, allocation->origin == TD_POOLED ? allocation->source : NULL);
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
#undef ANSWER
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address)
{
    TD_ENTER();
    const td_allocation *allocation = td_live_allocation_at(address);
    TD_VALID(allocation != NULL);
    TD_VALID(!allocation->of_graph || allocation->id < td_latest_graph_launch); /* as NVIDIA's, until it has run */
    if (attribute == CU_POINTER_ATTRIBUTE_HOST_POINTER)
        TD_VALID(td_allocation_on_host(allocation) || allocation->origin == TD_MANAGED);
    return describe(allocation, address, attribute, value);
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values, CUdeviceptr address)
{
    TD_ENTER();
    TD_VALID(count > 0 && attributes != NULL && values != NULL);
    for (unsigned i = 0; i < count; i++)
        TD_TRY(describe(td_live_allocation_at(address), address, attributes[i], values[i]));
    return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute attribute, CUdeviceptr address)
{
    TD_ENTER();
    td_allocation *allocation = td_live_allocation_at(address);
    TD_VALID(value != NULL && allocation != NULL && attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS);
    allocation->sync_memops = *(const unsigned *)value != 0;
    return CUDA_SUCCESS;
}
