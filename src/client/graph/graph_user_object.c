/* User objects. The driver counts their references, and the worker asks for the destructor as a host call. */
#include <stdlib.h>

#include "client/model/host_call.h"
#include "generated/client_calls.h"

typedef struct destructor {
    CUhostFn function;
    void *data;
    uint64_t id;
} destructor;

static void discard(destructor *self)
{
    ob_host_call_remove(self->id);
    free(self);
}

static void run_once(void *argument)
{
    destructor *self = argument;
    self->function(self->data);
    discard(self);
}

CUresult ob_cuUserObjectCreate(ob_thread *thread, CUuserObject *object_out, void *ptr, CUhostFn destroy,
                               unsigned int initialRefcount, unsigned int flags)
{
    if (object_out == NULL || destroy == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    destructor *self = malloc(sizeof *self);
    if (self == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *self = (destructor){destroy, ptr, 0};
    ob_handle handle;
    /* Lasting, because it is ordered with no stream, and so must not count as a pending host function. */
    CUresult result =
        ob_host_call_add(thread, &(ob_host_call){.function = run_once, .data = self, .lasting = true}, &self->id);
    if (result == CUDA_SUCCESS)
        result = ob_call_obUserObjectCreate(thread, &handle, self->id, initialRefcount, flags);
    if (result == CUDA_SUCCESS)
        *object_out = ob_pointer_to(handle);
    else
        discard(self);
    return result;
}
