/* What every exported function does on its way in and out. */
#pragma once

#include "client/session/session.h"
#include "client/session/thread.h"

/* The calling thread's record, or null if there is no room for one. */
OB_INLINE ob_thread *ob_enter_early(ob_op entry)
{
    ob_thread *thread = ob_this_thread;
    if (ob_unlikely(thread == NULL) && (thread = ob_thread_adopt()) == NULL)
        return NULL;
    thread->entry = entry;
    thread->uncounted_calls++;
    return thread;
}

/* Success from cuInit on; otherwise what a call that needs the driver returns. */
extern _Atomic CUresult ob_entry_status;

/* True only if that is success and the process is not locked for a checkpoint. */
extern _Atomic bool ob_entry_is_open;

/* Whether a profiler is timing the GPU's work. It ignores whatever finishes after its last synchronize has returned. */
extern _Atomic bool ob_is_profiled;

/* Makes calls return `refusal` from now on. */
void ob_entry_shut(CUresult refusal);

/* Waits while the process is locked. False if calls are refused. */
bool ob_entry_open(void);

/* Locks or unlocks the process. */
void ob_entry_hold(bool holds);

/* After null, the call returns `ob_entry_refusal()`. */
OB_INLINE ob_thread *ob_enter(ob_op entry)
{
    bool is_open = ob_likely(atomic_load_explicit(&ob_entry_is_open, memory_order_acquire)) || ob_entry_open();
    return is_open ? ob_enter_early(entry) : NULL;
}

CUresult ob_entry_refusal(void);
void ob_leave_slowly(ob_thread *thread, CUresult result);

OB_INLINE CUresult ob_leave(ob_thread *thread, CUresult result)
{
    thread->target = NULL;
    if (ob_unlikely(((unsigned)ob_debug | result | thread->has_more_to_count) != 0))
        ob_leave_slowly(thread, result);
    return result;
}

/* These say once, for each `what`, that it is not supported. */
CUresult ob_unsupported(const char *what);
CUresult ob_unsupported_between_servers(const char *what);

/* Says once, for each `what`, that a call would pass `limit` of it. Returns CUDA_ERROR_OUT_OF_MEMORY. */
CUresult ob_past_limit(size_t limit, const char *what);
