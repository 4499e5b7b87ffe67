#include "server/handover/contexts.h"

#include <pthread.h>
#include <stdatomic.h>

#include "server/core/handles.h"
#include "server/quota/quota.h"

static pthread_rwlock_t holders = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
static _Atomic uint64_t changes_begun, changes_ended, changes_watched;

void ob_contexts_list(ob_live_contexts *contexts)
{
    CUcontext real[OB_MAX_MOVED_CONTEXTS];
    size_t count = ob_min(ob_quota_list_contexts(real, OB_COUNT(real)), OB_COUNT(real));
    contexts->count = 0;
    for (size_t i = 0; i < count; i++) {
        ob_handle name = ob_handles_name_of(OB_HANDLE_CUcontext, real[i]);
        if (name != 0 && ob_driver.cuCtxSetCurrent(real[i]) == CUDA_SUCCESS &&
            ob_driver.cuCtxGetDevice(&contexts->each[contexts->count].device) == CUDA_SUCCESS)
            contexts->each[contexts->count++].name = name;
    }
}

ob_handle ob_contexts_find(const ob_live_contexts *contexts, CUdevice device)
{
    for (size_t i = 0; i < contexts->count; i++)
        if (contexts->each[i].device == device)
            return contexts->each[i].name;
    return 0;
}

ob_handle ob_contexts_enter_any(void)
{
    ob_live_contexts contexts;
    ob_contexts_list(&contexts);
    ob_handle first = contexts.count > 0 ? contexts.each[0].name : 0;
    ob_move_enter(first);
    return first;
}

ob_handle ob_contexts_or_any(ob_handle name)
{
    return name != 0 ? name : ob_contexts_enter_any();
}

void ob_contexts_await_holders(void)
{
    pthread_rwlock_wrlock(&holders);
    pthread_rwlock_unlock(&holders);
}

void ob_contexts_begin_change(void)
{
    changes_begun++;
    ob_contexts_await_holders();
}

void ob_contexts_end_change(void)
{
    changes_ended++;
}

void ob_contexts_watch(void)
{
    changes_watched = changes_ended;
}

bool ob_contexts_have_changed(void)
{
    return changes_begun != changes_watched;
}

ob_status ob_contexts_hold(ob_error *error)
{
    pthread_rwlock_rdlock(&holders);
    if (!ob_contexts_have_changed())
        return OB_OK;
    pthread_rwlock_unlock(&holders);
    return ob_error_set(error, OB_INVALID, "the program ended a context, or made or freed managed memory, meanwhile");
}

void ob_contexts_release(void)
{
    pthread_rwlock_unlock(&holders);
}
