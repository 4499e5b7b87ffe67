#include "client/entry.h"

#include "base/log.h"
#include "base/table.h"

CUresult ob_entry_refusal(void)
{
    if (ob_the_session.ended != CUDA_SUCCESS)
        return ob_the_session.ended;
    return ob_the_session.ready ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_NOT_INITIALIZED;
}

void ob_entry_trace(const ob_thread *thread, CUresult result)
{
    if (ob_the_session.debug > 1 || (result != CUDA_SUCCESS && result != CUDA_ERROR_NOT_READY))
        ob_log("thread %u: %s returned %d", thread->id, ob_ops[thread->entry].name, result);
}

CUresult ob_unsupported(const char *what)
{
    /* Without a lock, so that it is safe in the child of a fork. A full set only repeats a line. */
    static _Atomic uint64_t said[1024];
    uint64_t key = ob_hash(0, what, strlen(what));
    for (size_t i = 0; i < OB_COUNT(said); i++) {
        uint64_t found = 0;
        if (atomic_compare_exchange_strong(&said[i], &found, key))
            break;
        if (found == key)
            return CUDA_ERROR_NOT_SUPPORTED;
    }
    ob_log("%s is not supported on a remote GPU", what);
    return CUDA_ERROR_NOT_SUPPORTED;
}
