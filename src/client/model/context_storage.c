#include "client/model/context_storage.h"

#include <stdlib.h>

#include "client/session/entry.h"

/* Never unlinked, so that the runtime's look-up, which comes with each of its calls, needs no lock. */
typedef struct ob_stored {
    struct ob_stored *next;
    void *key;
    _Atomic(void *) value; /* null once deleted */
    ob_storage_destructor destructor;
} ob_stored;

static CUresult find(CUcontext handle, const void *key, ob_context **context, ob_stored **stored)
{
    if (ob_unlikely(ob_entry_status != CUDA_SUCCESS))
        return ob_entry_refusal();
    *context = handle != NULL           ? ob_context_with_handle(ob_handle_of(handle))
               : ob_this_thread != NULL ? ob_this_thread->current
                                        : NULL;
    if (ob_unlikely(*context == NULL || !(*context)->active))
        return *context == NULL ? CUDA_ERROR_INVALID_CONTEXT : CUDA_ERROR_CONTEXT_IS_DESTROYED;
    for (*stored = (*context)->stored; *stored != NULL && (*stored)->key != key;)
        *stored = (*stored)->next;
    return CUDA_SUCCESS;
}

CUresult ob_context_storage_get(void **value, CUcontext context, void *key)
{
    ob_context *owner;
    ob_stored *stored = NULL;
    CUresult result = find(context, key, &owner, &stored);
    void *found = stored != NULL ? stored->value : NULL;
    if (found == NULL)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_INVALID_HANDLE;
    *value = found;
    return CUDA_SUCCESS;
}

CUresult ob_context_storage_put(CUcontext context, void *key, void *value, ob_storage_destructor destructor)
{
    ob_context *owner = NULL;
    ob_stored *stored = NULL;
    ob_lock();
    CUresult result = find(context, key, &owner, &stored);
    if (result == CUDA_SUCCESS && owner != NULL && stored == NULL && (stored = calloc(1, sizeof *stored)) != NULL) {
        *stored = (ob_stored){.next = owner->stored, .key = key};
        owner->stored = stored;
    }
    if (stored != NULL) {
        stored->destructor = destructor;
        stored->value = value;
    }
    ob_unlock();
    return result == CUDA_SUCCESS && stored == NULL ? CUDA_ERROR_OUT_OF_MEMORY : result;
}

CUresult ob_context_storage_delete(CUcontext context, void *key)
{
    ob_context *owner;
    ob_stored *stored = NULL;
    CUresult result = find(context, key, &owner, &stored);
    if (result != CUDA_SUCCESS)
        return result;
    return stored != NULL && atomic_exchange(&stored->value, NULL) != NULL ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

void ob_context_storage_destroy(ob_context *context)
{
    for (ob_stored *stored = context->stored; stored != NULL; stored = stored->next) {
        void *value = atomic_exchange(&stored->value, NULL);
        ob_storage_destructor destructor = stored->destructor;
        if (value == NULL || destructor == NULL)
            continue;
        ob_pause();
        destructor(ob_pointer_to(context->node.id), stored->key, value);
        ob_resume();
    }
}
