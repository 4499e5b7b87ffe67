#include "server/memory/memory.h"

#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/core/handles.h"

void ob_memory_describe(CUdeviceptr address, ob_memory_facts *facts)
{
    CUcontext context = NULL;
    CUdeviceptr start = 0;
    unsigned managed = 0;
    CUpointer_attribute attributes[] = {CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE,
                                        CU_POINTER_ATTRIBUTE_CONTEXT,          CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,      CU_POINTER_ATTRIBUTE_IS_MANAGED};
    void *values[] = {&start, &facts->size, &context, &facts->device, &facts->type, &managed};
    *facts = (ob_memory_facts){.address = address};
    if (ob_driver.cuPointerGetAttributes(OB_COUNT(attributes), attributes, values, address) != CUDA_SUCCESS)
        facts->type = 0;
    else if (managed)
        facts->type = CU_MEMORYTYPE_UNIFIED;
    if (start != address && facts->type != CU_MEMORYTYPE_HOST) /* in a host pool, driver 580 gives an offset */
        facts->size = 0;
    facts->context = ob_handles_export(OB_HANDLE_CUcontext, context, 0, false);
}

uint64_t ob_memory_buffer_id(CUdeviceptr address)
{
    uint64_t id;
    return ob_driver.cuPointerGetAttribute(&id, CU_POINTER_ATTRIBUTE_BUFFER_ID, address) == CUDA_SUCCESS ? id : 0;
}

static CUresult ask(CUdeviceptr pointer, CUpointer_attribute attribute, bool lenient, uint8_t fill, uint64_t value[2])
{
    void *data = memset(value, fill, 2 * sizeof *value);
    return lenient ? ob_driver.cuPointerGetAttributes(1, &attribute, &data, pointer)
                   : ob_driver.cuPointerGetAttribute(data, attribute, pointer);
}

/* The header calls several attributes "boolean" without a size, so the driver writes over two different fills. */
static CUresult answer(CUdeviceptr pointer, CUpointer_attribute attribute, bool lenient, ob_pointer_answer *out)
{
    uint64_t again[2];
    CUresult result = ask(pointer, attribute, lenient, 0, out->value);
    if (result == CUDA_SUCCESS)
        result = ask(pointer, attribute, lenient, UINT8_MAX, again);
    if (result != CUDA_SUCCESS)
        return result;
    while (out->size < sizeof again && ((uint8_t *)out->value)[out->size] == ((uint8_t *)again)[out->size])
        out->size++;

    ob_call *call = ob_call_current();
    if (attribute == CU_POINTER_ATTRIBUTE_CONTEXT)
        ob_call_export_all(call, OB_HANDLE_CUcontext, out->value, sizeof(CUcontext), 0, false);
    if (attribute == CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE)
        ob_call_export_all(call, OB_HANDLE_CUmemoryPool, out->value, sizeof(CUmemoryPool), 0, false);
    return CUDA_SUCCESS;
}

CUresult ob_serve_obPointerAttributes(CUdeviceptr pointer, const CUpointer_attribute *attributes, unsigned count,
                                      int lenient, ob_pointer_answer *answers)
{
    CUresult result = attributes != NULL && answers != NULL ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
    for (unsigned i = 0; result == CUDA_SUCCESS && i < count; i++)
        result = answer(pointer, attributes[i], lenient, &answers[i]);
    return result;
}
