/* Checkpoints of this process. Locking holds its other calls here, and a checkpoint parks its workers. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "client/model/capture.h"
#include "client/model/spares.h"
#include "client/model/visit.h"
#include "client/process/tools.h"
#include "client/session/entry.h"
#include "generated/client_calls.h"

static pthread_mutex_t changing = PTHREAD_MUTEX_INITIALIZER; /* taken before the client's lock */
static _Atomic CUprocessState state = CU_PROCESS_STATE_RUNNING;

static bool may_use_cuda(int pid)
{
    char path[32], *line = NULL;
    size_t room = 0;
    snprintf(path, sizeof path, "/proc/%d/maps", pid);
    FILE *maps = fopen(path, "re");
    if (maps == NULL)
        return errno != ENOENT;
    bool found = false;
    while (!found && getline(&line, &room, maps) > 0)
        found = strstr(line, "/libcuda.so") != NULL;
    free(line);
    fclose(maps);
    return found;
}

static CUresult ask_worker(ob_thread *thread, bool of_itself)
{
    CUresult result = ob_tool_begin(thread);
    return result == CUDA_SUCCESS ? ob_tool_finish(ob_call_obProcessState(thread, of_itself, &(CUprocessState){0}))
                                  : result;
}

/* Asking while the process is locked would wake a parked worker, or wait behind a checkpoint. */
static CUresult admit(ob_thread *thread, int pid)
{
    if (pid != getpid() && may_use_cuda(pid))
        return ob_unsupported("a checkpoint call for another CUDA process");
    if (state != CU_PROCESS_STATE_RUNNING)
        return pid == getpid() ? thread->session->ended : CUDA_ERROR_NOT_INITIALIZED;
    return ask_worker(thread, pid == getpid());
}

static bool is_zero(const void *bytes, size_t size)
{
    static const uint8_t zeroes[64];
    return memcmp(bytes, zeroes, size) == 0;
}

static CUresult change(ob_thread *thread, int pid, bool valid, CUprocessState from, CUprocessState to,
                       CUresult (*step)(ob_thread *))
{
    pthread_mutex_lock(&changing);
    CUresult result = valid ? admit(thread, pid) : CUDA_ERROR_INVALID_VALUE;
    if (result == CUDA_SUCCESS && ob_entry_status != CUDA_SUCCESS)
        result = CUDA_ERROR_NOT_INITIALIZED;
    if (result == CUDA_SUCCESS && state != from)
        result = CUDA_ERROR_ILLEGAL_STATE;
    if (result == CUDA_SUCCESS && step != NULL)
        result = step(thread);
    if (result == CUDA_SUCCESS) {
        state = to;
        ob_entry_hold(to != CU_PROCESS_STATE_RUNNING);
    }
    pthread_mutex_unlock(&changing);
    return result;
}

CUresult ob_cuCheckpointProcessGetState(ob_thread *thread, int pid, CUprocessState *answer)
{
    CUresult result = answer != NULL ? admit(thread, pid) : CUDA_ERROR_INVALID_VALUE;
    if (result == CUDA_SUCCESS)
        *answer = state;
    return result;
}

/* A restore needs the thread that hears from the server. */
CUresult ob_cuCheckpointProcessGetRestoreThreadId(ob_thread *thread, int pid, int *tid)
{
    CUresult result = tid != NULL ? admit(thread, pid) : CUDA_ERROR_INVALID_VALUE;
    if (result == CUDA_SUCCESS)
        *tid = ob_inbox_thread_id(thread->session);
    return result;
}

CUresult ob_cuCheckpointProcessLock(ob_thread *thread, int pid, CUcheckpointLockArgs *args)
{
    bool valid = args == NULL || (args->reserved0 == 0 && is_zero(args->reserved1, sizeof args->reserved1));
    return change(thread, pid, valid, CU_PROCESS_STATE_RUNNING, CU_PROCESS_STATE_LOCKED, NULL);
}

static CUresult park_one(ob_thread *thread)
{
    CUresult result = ob_tool_begin(thread);
    if (result != CUDA_SUCCESS)
        return result;
    if (ob_capture_is_any_active())
        return ob_tool_finish(ob_unsupported("a checkpoint during a stream capture"));
    ob_spares_make_room(thread); /* giving them back later would wake the worker */
    result = ob_tool_finish(ob_call_obProcessCheckpoint(thread));
    return result == CUDA_ERROR_NOT_SUPPORTED
               ? ob_unsupported("a checkpoint of a session that cannot be parked (the server's log says why)")
               : result;
}

/* A server that is lost must not keep the others parked. */
static CUresult wake(ob_thread *thread)
{
    CUresult result = CUDA_SUCCESS;
    OB_EACH_SESSION (session) {
        ob_visit before = ob_visit_begin(thread, session);
        CUresult own = ob_visit_end(thread, before, ask_worker(thread, true));
        result = result != CUDA_SUCCESS ? result : own;
    }
    return result;
}

static CUresult park(ob_thread *thread)
{
    OB_EACH_SESSION (session) {
        ob_visit before = ob_visit_begin(thread, session);
        CUresult result = ob_visit_end(thread, before, park_one(thread));
        if (result != CUDA_SUCCESS && session != ob_sessions)
            wake(thread);
        if (result != CUDA_SUCCESS)
            return result;
    }
    return CUDA_SUCCESS;
}

CUresult ob_cuCheckpointProcessCheckpoint(ob_thread *thread, int pid, CUcheckpointCheckpointArgs *args)
{
    bool valid = args == NULL || is_zero(args, sizeof *args);
    return change(thread, pid, valid, CU_PROCESS_STATE_LOCKED, CU_PROCESS_STATE_CHECKPOINTED, park);
}

static CUresult refuse_move(ob_thread *thread)
{
    (void)thread;
    return ob_unsupported("restoring a checkpoint onto other GPUs");
}

CUresult ob_cuCheckpointProcessRestore(ob_thread *thread, int pid, CUcheckpointRestoreArgs *args)
{
    bool valid = args == NULL || (is_zero(args->reserved, sizeof args->reserved) && args->reserved1 == 0 &&
                                  (args->gpuPairs != NULL || args->gpuPairsCount == 0));
    bool moves = false;
    for (unsigned i = 0; valid && args != NULL && i < args->gpuPairsCount; i++)
        moves |= memcmp(&args->gpuPairs[i].oldUuid, &args->gpuPairs[i].newUuid, sizeof(CUuuid)) != 0;
    return change(thread, pid, valid, CU_PROCESS_STATE_CHECKPOINTED, CU_PROCESS_STATE_LOCKED,
                  moves ? refuse_move : wake);
}

CUresult ob_cuCheckpointProcessUnlock(ob_thread *thread, int pid, CUcheckpointUnlockArgs *args)
{
    bool valid = args == NULL || is_zero(args, sizeof *args);
    return change(thread, pid, valid, CU_PROCESS_STATE_LOCKED, CU_PROCESS_STATE_RUNNING, NULL);
}
