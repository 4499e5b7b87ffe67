/* Memory and events that processes share. Nothing orders two sessions, so each of these calls waits. */
#include "client/memory/memory.h"
#include "client/memory/shareable.h"
#include "client/model/event.h"
#include "generated/client_calls.h"

CUresult ob_cuIpcOpenEventHandle(ob_thread *thread, CUevent *phEvent, CUipcEventHandle handle)
{
    ob_context *context;
    CUresult result = ob_context_usable(thread, &context);
    if (result == CUDA_SUCCESS)
        result = ob_shareable_note_import(thread, ob_call_cuIpcOpenEventHandle(thread, phEvent, handle));
    if (result == CUDA_SUCCESS &&
        ob_event_new(context, ob_handle_of(*phEvent), CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING) == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    return result;
}

/* A token leaves room in a handle for the block's size, which the driver may take for larger: see model/spares.h. */
#define SIZE_IN(handle) ((handle).reserved + sizeof(ob_token))
_Static_assert(sizeof(ob_token) + sizeof(uint64_t) <= sizeof(CUipcMemHandle), "the size fits");

CUresult ob_cuIpcGetMemHandle(ob_thread *thread, CUipcMemHandle *pHandle, CUdeviceptr dptr)
{
    CUresult result = ob_call_cuIpcGetMemHandle(thread, pHandle, dptr);
    ob_model_of(thread)->shares_memory |= result == CUDA_SUCCESS;
    const ob_range *range = ob_range_at(dptr);
    if (result == CUDA_SUCCESS && range != NULL)
        memcpy(SIZE_IN(*pHandle), &(uint64_t){range->size}, sizeof(uint64_t));
    return result;
}

CUresult ob_cuIpcOpenMemHandle_v2(ob_thread *thread, CUdeviceptr *pdptr, CUipcMemHandle handle, unsigned int Flags)
{
    ob_context *context;
    ob_memory_facts facts;
    CUresult result = pdptr != NULL ? ob_context_usable(thread, &context) : CUDA_ERROR_INVALID_VALUE;
    if (result == CUDA_SUCCESS)
        result = ob_shareable_note_import(thread, ob_call_obIpcOpenMemory(thread, &facts, handle, Flags));
    if (result != CUDA_SUCCESS)
        return result;
    uint64_t size;
    memcpy(&size, SIZE_IN(handle), sizeof size);
    facts.size = size != 0 ? ob_min(size, facts.size) : facts.size;
    ob_range *range = ob_range_at(facts.address);
    bool is_open = range != NULL && range->base == facts.address && range->opens > 0;
    if (!is_open && (result = ob_memory_note(thread, &facts, &context->node, &range)) != CUDA_SUCCESS) {
        ob_call_cuIpcCloseMemHandle(thread, facts.address);
        return result;
    }
    if (range != NULL)
        range->opens++;
    *pdptr = facts.address;
    return CUDA_SUCCESS;
}

CUresult ob_cuIpcCloseMemHandle(ob_thread *thread, CUdeviceptr dptr)
{
    uint64_t serial = ob_memory_serial(dptr);
    CUresult result = ob_call_cuIpcCloseMemHandle(thread, dptr);
    ob_range *range = ob_memory_with_serial(dptr, serial);
    if (result == CUDA_SUCCESS && range != NULL && range->opens > 0 && --range->opens == 0)
        ob_range_remove(range);
    return result;
}
