#include "client/session/entry.h"

#include "base/clock.h"
#include "base/doorbell.h"
#include "base/log.h"
#include "base/table.h"

_Atomic bool ob_entry_is_open;
static _Atomic bool is_held;
static ob_doorbell released;

static bool is_released(void *unused)
{
    (void)unused;
    return !is_held || !ob_the_session.ready;
}

bool ob_entry_open(void)
{
    while (ob_the_session.ready) {
        ob_doorbell_sleep(&released, is_released, NULL, OB_SECOND); /* the end of the session rings no doorbell here */
        if (is_held)
            continue;
        ob_entry_is_open = true;
        if (!is_held && ob_the_session.ready) /* else whoever shut it meanwhile has been overruled */
            return true;
        ob_entry_is_open = false;
    }
    return false;
}

void ob_entry_hold(bool holds)
{
    is_held = holds;
    ob_entry_is_open = false;
    ob_doorbell_ring(&released);
}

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

/* Without a lock, so that it is safe in the child of a fork. A full set only repeats a line. */
static bool is_first_mention(const char *what)
{
    static _Atomic uint64_t said[1024];
    uint64_t key = ob_hash(0, what, strlen(what));
    for (size_t i = 0; i < OB_COUNT(said); i++) {
        uint64_t found = 0;
        if (atomic_compare_exchange_strong(&said[i], &found, key))
            break;
        if (found == key)
            return false;
    }
    return true;
}

CUresult ob_unsupported(const char *what)
{
    if (is_first_mention(what))
        ob_log("%s is not supported on a remote GPU", what);
    return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult ob_past_limit(size_t limit, const char *what)
{
    if (is_first_mention(what))
        ob_log("a call was refused: the limit is %zu %s", limit, what);
    return CUDA_ERROR_OUT_OF_MEMORY;
}
