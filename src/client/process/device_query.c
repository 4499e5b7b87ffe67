/* What a program can ask about a device. */
#include <stdio.h>

#include "base/reserve.h"
#include "client/model/device.h"
#include "generated/client_calls.h"

static CUresult check(const ob_thread *thread, const void *out, CUdevice device)
{
    (void)thread;
    if (out == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    return ob_device_exists(device) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult ob_cuDeviceGet(ob_thread *thread, CUdevice *device, int ordinal)
{
    CUresult result = check(thread, device, ordinal);
    if (result == CUDA_SUCCESS)
        *device = ordinal;
    return result;
}

CUresult ob_cuDeviceGetCount(ob_thread *thread, int *count)
{
    CUresult result = check(thread, count, 0);
    if (result == CUDA_SUCCESS)
        *count = ob_device_count;
    return result;
}

CUresult ob_cuDeviceGetName(ob_thread *thread, char *name, int len, CUdevice dev)
{
    CUresult result = check(thread, len > 0 ? name : NULL, dev);
    if (result == CUDA_SUCCESS) {
        const ob_device_facts *facts = &ob_devices[dev].facts;
        snprintf(name, (size_t)len, "%.*s", (int)sizeof facts->name, facts->name);
    }
    return result;
}

CUresult ob_cuDeviceGetUuid_v2(ob_thread *thread, CUuuid *uuid, CUdevice dev)
{
    CUresult result = check(thread, uuid, dev);
    if (result == CUDA_SUCCESS)
        *uuid = ob_devices[dev].facts.uuid;
    return result;
}

CUresult ob_cuDeviceGetUuid(ob_thread *thread, CUuuid *uuid, CUdevice dev)
{
    if (check(thread, uuid, dev) != CUDA_SUCCESS ||
        memcmp(&ob_devices[dev].facts.whole_uuid, &(CUuuid){0}, sizeof *uuid) == 0)
        return ob_recall_cuDeviceGetUuid(thread, 0, uuid, dev);
    *uuid = ob_devices[dev].facts.whole_uuid;
    return CUDA_SUCCESS;
}

CUresult ob_cuDeviceTotalMem_v2(ob_thread *thread, size_t *bytes, CUdevice dev)
{
    CUresult result = check(thread, bytes, dev);
    if (result == CUDA_SUCCESS)
        *bytes = ob_devices[dev].facts.total_memory;
    return result;
}

/* Whether what an attribute promises of the server's GPU is also true for a program on this machine. */
static bool holds_here(const ob_thread *thread, CUdevice_attribute attribute)
{
    switch (attribute) {
    /* It shares no memory with this processor. */
    case CU_DEVICE_ATTRIBUTE_INTEGRATED:
    case CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS:
    case CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES:
    case CU_DEVICE_ATTRIBUTE_DIRECT_MANAGED_MEM_ACCESS_FROM_HOST:
    case CU_DEVICE_ATTRIBUTE_HOST_NATIVE_ATOMIC_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_ONLY_PARTIAL_HOST_NATIVE_ATOMIC_SUPPORTED:
    /* It would promise that atomic operations on managed memory are atomic between the two. */
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS:
    /* This machine's other devices cannot reach it. */
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING:
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HOST_ALLOC_DMA_BUF_SUPPORTED:
    /* Nor can its graphics libraries. */
    case CU_DEVICE_ATTRIBUTE_TIMELINE_SEMAPHORE_INTEROP_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_D3D12_CIG_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_VULKAN_CIG_SUPPORTED:
        return false;
    case CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM:
        return ob_address_space_end() <= ob_model_of(thread)->worker_address_end;
    default:
        return true;
    }
}

CUresult ob_cuDeviceGetAttribute(ob_thread *thread, int *pi, CUdevice_attribute attrib, CUdevice dev)
{
    CUresult result = check(thread, pi, dev);
    if (result != CUDA_SUCCESS)
        return result;
    if ((unsigned)attrib >= OB_DEVICE_ATTRIBUTES || !ob_devices[dev].facts.has_attribute[attrib])
        return CUDA_ERROR_INVALID_VALUE;
    *pi = holds_here(thread, attrib) ? ob_device_attribute(dev, attrib) : 0;
    return CUDA_SUCCESS;
}

CUresult ob_cuDeviceGetHostAtomicCapabilities(ob_thread *thread, unsigned int *capabilities,
                                              const CUatomicOperation *operations, unsigned int count, CUdevice dev)
{
    CUresult result = ob_recall_cuDeviceGetHostAtomicCapabilities(thread, 0, capabilities, operations, count, dev);
    if (result == CUDA_SUCCESS && capabilities != NULL)
        memset(capabilities, 0, count * sizeof *capabilities);
    return result;
}
