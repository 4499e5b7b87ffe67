#include "server/process/green_context.h"

#include <pthread.h>
#include <stdlib.h>

#include "server/core/driver.h"
#include "server/core/handles.h"
#include "server/profile/event_timing.h"
#include "server/progress/fault.h"
#include "server/progress/progress.h"

/* Kept until its primary context ends, as is all that was made in it. */
typedef struct green_context {
    struct green_context *next;
    ob_handle handle, context, primary;
    CUgreenCtx real; /* null once destroyed */
} green_context;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static green_context *greens;

static CUresult adopt(const green_context *green, unsigned long long *context_id)
{
    CUcontext context;
    CUresult result = ob_driver.cuCtxFromGreenCtx(&context, green->real);
    if (result == CUDA_SUCCESS)
        result = ob_driver.cuCtxGetId(context, context_id);
    if (result == CUDA_SUCCESS)
        result = ob_handles_adopt(OB_HANDLE_CUgreenCtx, green->handle, green->real, green->primary);
    if (result == CUDA_SUCCESS &&
        (result = ob_handles_adopt(OB_HANDLE_CUcontext, green->context, context, green->primary)) != CUDA_SUCCESS)
        ob_handles_remove(green->handle);
    return result;
}

CUresult ob_serve_obGreenCreate(ob_handle green, ob_handle context, ob_handle primary, CUdevResourceDesc resources,
                                CUdevice device, unsigned flags, unsigned long long *context_id)
{
    void *parent;
    if (!ob_handles_is_free(green) || !ob_handles_is_free(context) ||
        !ob_handles_import(OB_HANDLE_CUcontext, primary, &parent) || parent == NULL || context_id == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    green_context *added = malloc(sizeof *added);
    if (added == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *added = (green_context){.handle = green, .context = context, .primary = primary};
    CUresult result = ob_driver.cuGreenCtxCreate(&added->real, resources, device, flags);
    if (result == CUDA_SUCCESS && (result = adopt(added, context_id)) != CUDA_SUCCESS)
        ob_driver.cuGreenCtxDestroy(added->real);
    if (result != CUDA_SUCCESS) {
        free(added);
        return result;
    }
    pthread_mutex_lock(&lock);
    added->next = greens;
    greens = added;
    pthread_mutex_unlock(&lock);
    return CUDA_SUCCESS;
}

/* The caller holds the lock, and has waited for the context's work. */
static CUresult destroy(green_context *green)
{
    void *primary;
    ob_progress_abandon(green->context, CUDA_ERROR_CONTEXT_IS_DESTROYED);
    ob_event_timing_forget_context(green->context);
    ob_handles_import(OB_HANDLE_CUcontext, green->primary, &primary);
    ob_handles_redirect(green->context, primary); /* for calls about what outlives it */
    ob_handles_remove(green->handle);
    CUresult result = ob_driver.cuGreenCtxDestroy(green->real);
    green->real = NULL;
    return result;
}

CUresult ob_serve_obGreenDestroy(ob_handle green)
{
    ob_fault_pause();
    pthread_mutex_lock(&lock);
    green_context *found = greens;
    while (found != NULL && (found->handle != green || found->real == NULL))
        found = found->next;
    CUresult result = found != NULL ? destroy(found) : CUDA_ERROR_INVALID_CONTEXT;
    pthread_mutex_unlock(&lock);
    ob_fault_resume();
    return result;
}

void ob_green_wind_up(ob_handle primary)
{
    pthread_mutex_lock(&lock);
    for (green_context **at = &greens, *green; (green = *at) != NULL;) {
        if (green->primary != primary) {
            at = &green->next;
            continue;
        }
        if (green->real != NULL)
            destroy(green);
        ob_staging_forget(green->context);
        ob_event_timing_forget_context(green->context);
        *at = green->next;
        free(green);
    }
    pthread_mutex_unlock(&lock);
}
