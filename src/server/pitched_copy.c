#include "server/pitched_copy.h"

#include "protocol/box.h"
#include "server/call.h"
#include "server/driver.h"
#include "server/mirror.h"

static bool ask(void *answer, CUpointer_attribute attribute, uint64_t address)
{
    return ob_driver.cuPointerGetAttribute(answer, attribute, address) == CUDA_SUCCESS;
}

/* The driver takes host memory that it does not know for the worker's own, so all the rows must lie in one thing that
 * it knows. A copy that starts in device memory it checks by itself. */
static CUresult check_memory(const ob_box *box, ob_box_end *end)
{
    uint64_t start = ob_box_start(end), base;
    size_t span = ob_box_span(box, end), size;
    unsigned type, base_type;
    if (span == 0)
        return CUDA_SUCCESS;
    if (span >= OB_WIRE_TOO_LARGE || start - ob_box_base(end) >= OB_WIRE_TOO_LARGE)
        return CUDA_ERROR_INVALID_VALUE;
    if (end->type == CU_MEMORYTYPE_DEVICE || ob_mirror_covers(start, span))
        return CUDA_SUCCESS;
    if (!ask(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, start) ||
        !ask(&base_type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, ob_box_base(end)) || type != base_type)
        return CUDA_ERROR_INVALID_VALUE;
    if (type == CU_MEMORYTYPE_DEVICE) {
        end->device = ob_box_base(end);
        end->type = CU_MEMORYTYPE_UNIFIED;
        return CUDA_SUCCESS;
    }
    bool inside = ask(&base, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, start) &&
                  ask(&size, CU_POINTER_ATTRIBUTE_RANGE_SIZE, start) && start - base + span <= size;
    return inside ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static CUresult import_end(const ob_box *box, ob_box_end *end, bool is_peer)
{
    ob_call *call = ob_call_current();
    if (end->context != NULL && !is_peer)
        return CUDA_ERROR_INVALID_VALUE;
    end->context = ob_call_import(call, OB_HANDLE_CUcontext, ob_handle_of(end->context));
    bool is_array = end->type == CU_MEMORYTYPE_ARRAY;
    end->array = is_array ? ob_call_import(call, OB_HANDLE_CUarray, ob_handle_of(end->array)) : NULL;
    return is_array || call->refusal != CUDA_SUCCESS ? call->refusal : check_memory(box, end);
}

CUresult ob_pitched_copy_import(CUDA_MEMCPY3D *copy)
{
    ob_box box = {.plain = *copy};
    CUresult result = import_end(&box, &box.from, false);
    if (result == CUDA_SUCCESS)
        result = import_end(&box, &box.to, false);
    *copy = box.plain;
    return result;
}

static void export_array(CUmemorytype type, CUarray *array)
{
    if (type == CU_MEMORYTYPE_ARRAY)
        ob_call_export_all(ob_call_current(), OB_HANDLE_CUarray, array, sizeof(CUarray), 0, false);
    else
        *array = NULL;
}

void ob_pitched_copy_export(CUDA_MEMCPY3D *copy)
{
    export_array(copy->srcMemoryType, &copy->srcArray);
    export_array(copy->dstMemoryType, &copy->dstArray);
}
