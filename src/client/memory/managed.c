#include "client/memory/managed.h"

#include <stdlib.h>

#include "client/memory/host_memory.h"
#include "client/memory/mirror.h"
#include "generated/client_calls.h"

CUresult ob_cuMemAllocManaged(ob_thread *thread, CUdeviceptr *dptr, size_t bytesize, unsigned int flags)
{
    ob_context *context;
    CUresult result = ob_context_usable(thread, &context);
    if (result != CUDA_SUCCESS)
        return result;
    if (dptr == NULL || bytesize == 0 || (flags != CU_MEM_ATTACH_GLOBAL && flags != CU_MEM_ATTACH_HOST))
        return CUDA_ERROR_INVALID_VALUE;
    uint64_t base;
    result = ob_host_memory_allocate(thread, bytesize, OB_RANGE_MANAGED, flags, &base);
    if (result == CUDA_SUCCESS)
        *dptr = base;
    return result;
}

/* The pages stay accessible, because other variables may be on them. */
static void let_go_of_variable(ob_range *range)
{
    ob_mirror_let_go(range);
    free(range->advice);
}

static bool is_recorded(uint64_t address, size_t size)
{
    const ob_range *range = ob_range_at(address);
    return size == 0 || (range != NULL && ob_range_holds(range, address, size));
}

CUresult ob_variable_record(ob_thread *thread, ob_node *owner, uint64_t address, size_t size, bool is_managed)
{
    if (is_recorded(address, size))
        return CUDA_SUCCESS;
    ob_range *range;
    ob_range_kind kind = is_managed ? OB_RANGE_MANAGED : OB_RANGE_PART;
    CUresult result = ob_range_add_device(thread, address, size, kind, thread->context, owner, &range);
    if (result != CUDA_SUCCESS || kind != OB_RANGE_MANAGED)
        return result;
    range->let_go = let_go_of_variable;
    result = ob_mirror_adopt(thread, range);
    if (result != CUDA_SUCCESS && (range = ob_range_at(address)) != NULL)
        ob_range_remove(range);
    return result;
}
