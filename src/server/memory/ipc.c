/* Memory and events that processes share. */
#include "server/core/driver.h"
#include "server/core/handles.h"
#include "server/memory/memory.h"
#include "server/memory/offers.h"

CUresult ob_serve_cuIpcGetEventHandle(CUipcEventHandle *pHandle, CUevent event)
{
    CUresult result = ob_driver.cuIpcGetEventHandle(pHandle, event);
    if (result != CUDA_SUCCESS)
        return result;
    return ob_offer_handle(OB_OFFER_EVENT, pHandle, ob_handles_export(OB_HANDLE_CUevent, event, 0, false));
}

CUresult ob_serve_cuIpcOpenEventHandle(CUevent *phEvent, CUipcEventHandle handle)
{
    CUresult result = ob_offer_redeem_handle(OB_OFFER_EVENT, &handle);
    return result == CUDA_SUCCESS ? ob_driver.cuIpcOpenEventHandle(phEvent, handle) : result;
}

CUresult ob_serve_cuIpcGetMemHandle(CUipcMemHandle *pHandle, CUdeviceptr dptr)
{
    CUresult result = ob_driver.cuIpcGetMemHandle(pHandle, dptr);
    return result == CUDA_SUCCESS ? ob_offer_handle(OB_OFFER_MEMORY, pHandle, dptr) : result;
}

CUresult ob_serve_obIpcOpenMemory(ob_memory_facts *facts, CUipcMemHandle handle, unsigned flags)
{
    CUresult result = facts != NULL ? ob_offer_redeem_handle(OB_OFFER_MEMORY, &handle) : CUDA_ERROR_INVALID_VALUE;
    if (result == CUDA_SUCCESS)
        result = ob_driver.cuIpcOpenMemHandle_v2(&facts->address, handle, flags);
    if (result == CUDA_SUCCESS)
        ob_memory_describe(facts->address, facts);
    return result;
}
