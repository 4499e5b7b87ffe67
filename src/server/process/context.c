#include "server/process/context.h"

#include <pthread.h>

#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/core/handles.h"
#include "server/process/green_context.h"
#include "server/profile/event_timing.h"
#include "server/progress/core_dump.h"
#include "server/progress/event_times.h"
#include "server/progress/fault.h"
#include "server/progress/progress.h"

/* The lock makes a count and the driver call that goes with it one step. */
static struct primary {
    pthread_mutex_t lock;
    unsigned retains;
    _Atomic ob_handle handle; /* from the first retain on. Its staging memory is kept under this name alone */
} primaries[OB_MAX_DEVICES] = {[0 ... OB_MAX_DEVICES - 1] = {.lock = PTHREAD_MUTEX_INITIALIZER}};

static CUresult describe(CUcontext context, ob_context_facts *facts)
{
    CUresult result = ob_driver.cuCtxSetCurrent(context);
    if (result == CUDA_SUCCESS)
        result = ob_driver.cuCtxGetDevice(&facts->device);
    if (result == CUDA_SUCCESS)
        result = ob_driver.cuCtxGetFlags(&facts->flags);
    if (result == CUDA_SUCCESS)
        result = ob_driver.cuCtxGetId(context, &facts->id);
    if (result == CUDA_SUCCESS)
        result = ob_driver.cuCtxGetApiVersion(context, &facts->api_version);
    if (result == CUDA_SUCCESS)
        result = ob_driver.cuCtxGetStreamPriorityRange(&facts->least_priority, &facts->greatest_priority);
    if (result == CUDA_SUCCESS) /* if this fails, the client takes the device to be full */
        ob_driver.cuMemGetInfo_v2(&facts->free_memory, &(size_t){0});
    return result;
}

CUresult ob_context_adopt(ob_handle handle, CUcontext context, ob_context_facts *facts)
{
    void *known;
    CUresult result = describe(context, facts);
    if (result != CUDA_SUCCESS || (ob_handles_import(OB_HANDLE_CUcontext, handle, &known) && known == context))
        return result;
    return ob_handles_is_free(handle) ? ob_handles_adopt(OB_HANDLE_CUcontext, handle, context, 0)
                                      : CUDA_ERROR_INVALID_HANDLE;
}

void ob_context_wind_up(ob_handle handle, CUcontext context)
{
    if (ob_driver.cuCtxSetCurrent(context) == CUDA_SUCCESS)
        ob_driver.cuCtxSynchronize();
    ob_green_wind_up(handle);
    ob_progress_abandon(handle, CUDA_ERROR_CONTEXT_IS_DESTROYED);
    ob_staging_forget(handle);
    ob_event_times_forget_context(handle);
    ob_event_timing_forget_context(handle);
    ob_handles_remove_owned(handle);
}

static bool may_name_primary(CUdevice device, ob_handle handle)
{
    return device >= 0 && device < OB_MAX_DEVICES &&
           (primaries[device].handle == 0 || primaries[device].handle == handle);
}

static bool is_primary(ob_handle handle)
{
    for (size_t device = 0; device < OB_MAX_DEVICES; device++)
        if (primaries[device].handle == handle)
            return true;
    return false;
}

CUresult ob_serve_obPrimaryRetain(CUdevice device, ob_handle handle, ob_context_facts *facts)
{
    if (!may_name_primary(device, handle) || facts == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    struct primary *primary = &primaries[device];
    pthread_mutex_lock(&primary->lock);
    CUcontext context;
    CUresult result = ob_driver.cuDevicePrimaryCtxRetain(&context, device);
    if (result == CUDA_SUCCESS) {
        result = ob_context_adopt(handle, context, facts);
        if (result == CUDA_SUCCESS) {
            primary->handle = handle;
            primary->retains++;
        } else {
            ob_driver.cuDevicePrimaryCtxRelease_v2(device);
        }
    }
    pthread_mutex_unlock(&primary->lock);
    return result;
}

CUresult ob_serve_obPrimaryRelease(CUdevice device, ob_handle handle, int reset)
{
    if (!may_name_primary(device, handle))
        return CUDA_ERROR_INVALID_VALUE;
    struct primary *primary = &primaries[device];
    pthread_mutex_lock(&primary->lock);
    ob_fault_pause();
    void *context;
    if ((reset || primary->retains == 1) && ob_handles_import(OB_HANDLE_CUcontext, handle, &context) && context != NULL)
        ob_context_wind_up(handle, context);
    CUresult result =
        reset ? ob_driver.cuDevicePrimaryCtxReset_v2(device) : ob_driver.cuDevicePrimaryCtxRelease_v2(device);
    if (result == CUDA_SUCCESS && !reset)
        primary->retains--;
    ob_call_select_context(ob_call_current());
    ob_fault_resume();
    pthread_mutex_unlock(&primary->lock);
    return result;
}

CUresult ob_serve_obContextCreate(ob_handle handle, const CUexecAffinityParam *affinities, int count, unsigned flags,
                                  CUdevice device, ob_context_facts *facts)
{
    if (facts == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result = ob_core_dump_prepare_for(flags, false);
    if (result != CUDA_SUCCESS)
        return result;
    CUcontext context, popped;
    result = affinities != NULL
                 ? ob_driver.cuCtxCreate_v3(&context, (CUexecAffinityParam *)affinities, count, flags, device)
                 : ob_driver.cuCtxCreate_v2(&context, flags, device);
    if (result != CUDA_SUCCESS)
        return result;
    result = ob_context_adopt(handle, context, facts);
    ob_driver.cuCtxPopCurrent_v2(&popped); /* the stack that counts is the client's */
    if (result != CUDA_SUCCESS)
        ob_driver.cuCtxDestroy_v2(context);
    return result;
}

CUresult ob_serve_obContextDestroy(ob_handle handle)
{
    CUcontext context = ob_call_import(ob_call_current(), OB_HANDLE_CUcontext, handle);
    if (context == NULL || is_primary(handle))
        return CUDA_ERROR_INVALID_CONTEXT;
    ob_fault_pause();
    ob_context_wind_up(handle, context);
    ob_handles_remove(handle);
    CUresult result = ob_driver.cuCtxDestroy_v2(context);
    ob_call_select_context(ob_call_current());
    ob_fault_resume();
    return result;
}
