#include "client/session/entry.h"

#include "base/doorbell.h"
#include "base/log.h"
#include "base/table.h"
#include "place/place.h"

_Atomic CUresult ob_entry_status = CUDA_ERROR_NOT_INITIALIZED;
_Atomic bool ob_entry_is_open, ob_is_profiled;
static _Atomic bool is_held;
static ob_doorbell released;

void ob_entry_shut(CUresult refusal)
{
    ob_entry_status = refusal;
    ob_entry_is_open = false;
    ob_doorbell_ring(&released);
}

static bool is_released(void *unused)
{
    (void)unused;
    return !is_held || ob_entry_status != CUDA_SUCCESS;
}

bool ob_entry_open(void)
{
    while (ob_entry_status == CUDA_SUCCESS) {
        ob_doorbell_sleep(&released, is_released, NULL, -1);
        if (is_held)
            continue;
        ob_entry_is_open = true;
        if (!is_held && ob_entry_status == CUDA_SUCCESS) /* else whoever shut it meanwhile has been overruled */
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
    CUresult status = ob_entry_status;
    return status != CUDA_SUCCESS ? status : CUDA_ERROR_OUT_OF_MEMORY; /* for the thread's record */
}

static void add_place(ob_thread *thread)
{
    ob_job_place place;
    ob_job_counters *counters = thread->session->connection.counters;
    if (counters != NULL) {
        ob_place_find_here(&place);
        ob_place_add(counters, &place, ob_wait_call_name(thread->entry), thread->unplaced);
    }
    thread->unplaced = (ob_job_cost){0};
}

void ob_leave_slowly(ob_thread *thread, CUresult result)
{
    bool is_polling = ob_polling_follow(thread, result);
    if (thread->unplaced.nanoseconds > 0)
        add_place(thread);
    thread->has_more_to_count = is_polling;
    if (ob_debug > 1 || (ob_debug > 0 && result != CUDA_SUCCESS && result != CUDA_ERROR_NOT_READY))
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

static CUresult refuse(const char *what, const char *where)
{
    if (is_first_mention(what))
        ob_log("%s is not supported %s", what, where);
    return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult ob_unsupported(const char *what)
{
    return refuse(what, "on a remote GPU");
}

CUresult ob_unsupported_between_servers(const char *what)
{
    return refuse(what, "between the GPUs of two servers");
}

CUresult ob_past_limit(size_t limit, const char *what)
{
    if (is_first_mention(what))
        ob_log("a call was refused: the limit is %zu %s", limit, what);
    return CUDA_ERROR_OUT_OF_MEMORY;
}
