/* The driver does not recover from a checkpoint or a restore that fails. So whatever could fail is checked first. */
#include "server/progress/park.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/quantity.h"
#include "base/table.h"
#include "protocol/wire.h"
#include "server/core/gauge.h"
#include "server/core/machine_memory.h"
#include "server/core/outbox.h"
#include "server/core/room.h"
#include "server/core/worker_config.h"
#include "server/progress/fault.h"
#include "server/progress/mirror_pages.h"
#include "server/quota/quota.h"

enum { MAX_CONTEXTS = 256, LOCK_MILLISECONDS = 1000, WORK_POLLS = 50 };

#define MARGIN (UINT64_C(64) << 20)
#define TURN_PATIENCE (120 * OB_SECOND)

static const char *_Atomic obstacle;
static uint64_t needs[OB_MAX_GPUS]; /* the free memory that each device must have for a restore */
static uint64_t parked_bytes;

/* ---- What rules parking out ---- */

static ob_driver_functions unwatched;
static pthread_mutex_t captures_lock = PTHREAD_MUTEX_INITIALIZER;
static ob_table captures;

void ob_park_forbid(const char *why)
{
    obstacle = why;
}

static CUresult note_capture(CUstream stream, CUresult result)
{
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    unwatched.cuStreamIsCapturing(stream, &status);
    pthread_mutex_lock(&captures_lock);
    if (status == CU_STREAM_CAPTURE_STATUS_NONE)
        ob_table_remove(&captures, ob_handle_of(stream) + 1);
    else if (!ob_table_put(&captures, ob_handle_of(stream) + 1, &captures))
        ob_park_forbid("the server ran out of memory");
    pthread_mutex_unlock(&captures_lock);
    return result;
}

static CUresult begin_capture(CUstream stream, CUstreamCaptureMode mode)
{
    return note_capture(stream, unwatched.cuStreamBeginCapture_v2(stream, mode));
}

static CUresult begin_capture_into(CUstream stream, CUgraph graph, const CUgraphNode *after,
                                   const CUgraphEdgeData *edges, size_t count, CUstreamCaptureMode mode)
{
    return note_capture(stream, unwatched.cuStreamBeginCaptureToGraph(stream, graph, after, edges, count, mode));
}

static CUresult end_capture(CUstream stream, CUgraph *graph)
{
    return note_capture(stream, unwatched.cuStreamEndCapture(stream, graph));
}

/* Driver 580 checkpoints host memory from cuMemCreate, and then cannot restore it. Pools are made of the same. */
static CUresult note_location(CUresult result, const CUmemLocation *location, CUmemAllocationType type)
{
    if (result == CUDA_SUCCESS &&
        (location->type != CU_MEM_LOCATION_TYPE_DEVICE || type != CU_MEM_ALLOCATION_TYPE_PINNED))
        ob_park_forbid("it has host or managed memory from cuMemCreate, a pool or a graph");
    return result;
}

static CUresult create(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *wanted,
                       unsigned long long flags)
{
    CUresult result = unwatched.cuMemCreate(handle, size, wanted, flags);
    return wanted != NULL ? note_location(result, &wanted->location, wanted->type) : result;
}

static CUresult create_pool(CUmemoryPool *pool, const CUmemPoolProps *wanted)
{
    CUresult result = unwatched.cuMemPoolCreate(pool, wanted);
    return wanted != NULL ? note_location(result, &wanted->location, wanted->allocType) : result;
}

static CUresult get_default_pool(CUmemoryPool *pool, CUmemLocation *location, CUmemAllocationType type)
{
    return note_location(unwatched.cuMemGetDefaultMemPool(pool, location, type), location, type);
}

static CUresult get_pool(CUmemoryPool *pool, CUmemLocation *location, CUmemAllocationType type)
{
    return note_location(unwatched.cuMemGetMemPool(pool, location, type), location, type);
}

static CUresult add_node(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, const CUgraphEdgeData *edges,
                         size_t count, CUgraphNodeParams *wanted)
{
    CUresult result = unwatched.cuGraphAddNode_v2(node, graph, after, edges, count, wanted);
    if (wanted == NULL || wanted->type != CU_GRAPH_NODE_TYPE_MEM_ALLOC)
        return result;
    return note_location(result, &wanted->alloc.poolProps.location, wanted->alloc.poolProps.allocType);
}

void ob_park_prepare(void)
{
    unwatched = ob_driver;
    ob_driver.cuMemCreate = create;
    ob_driver.cuMemPoolCreate = create_pool;
    ob_driver.cuMemGetDefaultMemPool = get_default_pool;
    ob_driver.cuMemGetMemPool = get_pool;
    ob_driver.cuGraphAddNode_v2 = add_node;
    ob_driver.cuStreamBeginCapture_v2 = begin_capture;
    ob_driver.cuStreamBeginCaptureToGraph = begin_capture_into;
    ob_driver.cuStreamEndCapture = end_capture;
}

bool ob_park_is_capturing(void)
{
    pthread_mutex_lock(&captures_lock);
    bool any = captures.count > 0;
    pthread_mutex_unlock(&captures_lock);
    return any;
}

/* A launch leaves no mark, so only the driver knows. This never blocks, as a synchronize could for ever. */
static bool has_finished(CUcontext context)
{
    CUevent event = NULL;
    CUresult result = ob_driver.cuCtxSetCurrent(context);
    if (result == CUDA_SUCCESS)
        result = ob_driver.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING);
    if (result == CUDA_SUCCESS && (result = ob_driver.cuCtxRecordEvent(context, event)) == CUDA_SUCCESS) {
        for (int i = 0; (result = ob_driver.cuEventQuery(event)) == CUDA_ERROR_NOT_READY && i < WORK_POLLS; i++)
            usleep(1000);
    }
    if (event != NULL)
        ob_driver.cuEventDestroy_v2(event);
    ob_driver.cuCtxSetCurrent(NULL);
    if (result != CUDA_SUCCESS && result != CUDA_ERROR_NOT_READY)
        ob_park_forbid(ob_result_is_sticky(result) ? "a kernel has faulted" : "the driver cannot tell when it is idle");
    return result == CUDA_SUCCESS;
}

/* ---- Parking ---- */

static bool stay(const char *why)
{
    static const char *said;
    if (why != said)
        ob_log_with((ob_log_fields){.event = "not_parked"}, "session %" PRIu64 " stays on the GPU: %s",
                    ob_worker_config_get()->session, why);
    said = why;
    return false;
}

static const char *name_of(CUresult result)
{
    const char *name = NULL;
    ob_driver.cuGetErrorName(result, &name);
    return name != NULL ? name : "an unknown error";
}

static bool stay_for_good(CUresult result)
{
    static char why[128];
    snprintf(why, sizeof why, "the driver cannot checkpoint it (%s)", name_of(result));
    ob_park_forbid(why);
    return stay(why);
}

static bool read_free_memory(uint64_t *free_memory)
{
    for (CUdevice device = 0; device < OB_MAX_GPUS; device++) {
        free_memory[device] = 0;
        if ((ob_own_account->devices >> device & 1) != 0 &&
            !ob_gauge_free_memory(ob_own_account->device_names[device], &free_memory[device]))
            return false;
    }
    return true;
}

/* Returns a descriptor to close. One worker at a time moves memory, so that two never count on the same room. All of
 * a server's workers have this one file; a stranger who locks it only causes a delay. */
static int await_turn(int64_t patience)
{
    int file = open("/proc/self/exe", O_RDONLY | O_CLOEXEC);
    for (int64_t started = ob_now(); file >= 0 && flock(file, LOCK_EX | LOCK_NB) != 0; usleep(10000)) {
        if (errno != EWOULDBLOCK || ob_now() - started >= patience)
            break;
    }
    return file;
}

/* What a checkpoint freed is exact, unless another process allocated meanwhile; our books are the other witness. No
 * need may be more than the GPU can ever have free. */
static void note_needs(const uint64_t *before, const size_t *totals)
{
    uint64_t after[OB_MAX_GPUS] = {0};
    read_free_memory(after);
    for (CUdevice device = 0; device < OB_MAX_GPUS; device++) {
        ob_device_holding held = ob_quota_holding(device);
        uint64_t freed = after[device] - ob_min(after[device], before[device]);
        uint64_t ceiling = freed > held.asked ? after[device] : totals[device] - ob_min(totals[device], MARGIN);
        needs[device] = ob_min(ob_max(freed, held.asked + held.overhead) + MARGIN, ceiling);
    }
}

static bool checkpoint(void)
{
    uint64_t before[OB_MAX_GPUS];
    size_t totals[OB_MAX_GPUS] = {0};
    for (CUdevice device = 0; device < OB_MAX_GPUS; device++) {
        if ((ob_own_account->devices >> device & 1) != 0)
            totals[device] = ob_quota_capacity(device);
    }
    if (!read_free_memory(before))
        return stay("without NVML, it could not tell when there is room to come back");
    if (ob_own_account->memory > ob_machine_memory_available() / 10 * 9)
        return stay("the server has too little host memory free");

    CUresult result =
        ob_driver.cuCheckpointProcessLock(getpid(), &(CUcheckpointLockArgs){.timeoutMs = LOCK_MILLISECONDS});
    if (result != CUDA_SUCCESS)
        return result != CUDA_ERROR_NOT_READY && stay_for_good(result);
    result = ob_driver.cuCheckpointProcessCheckpoint(getpid(), &(CUcheckpointCheckpointArgs){0});
    if (result == CUDA_SUCCESS) {
        note_needs(before, totals);
        return true;
    }
    if (ob_driver.cuCheckpointProcessUnlock(getpid(), &(CUcheckpointUnlockArgs){0}) != CUDA_SUCCESS)
        ob_outbox_give_up("the driver lost its state while parking it (%s); serve with --park-after never",
                          name_of(result));
    return stay_for_good(result);
}

bool ob_park_try(void)
{
    CUcontext contexts[MAX_CONTEXTS];
    size_t count = ob_quota_list_contexts(contexts, MAX_CONTEXTS);
    if (count == 0)
        return false;
    if (count > MAX_CONTEXTS)
        return stay("it has too many contexts");
    if (ob_mirror_pages_have_managed())
        return stay("the driver cannot checkpoint its managed memory");
    if (obstacle == NULL && ob_park_is_capturing())
        return stay("it is in the middle of a stream capture");
    bool is_idle = obstacle == NULL;
    for (size_t i = 0; is_idle && i < count; i++)
        is_idle = has_finished(contexts[i]);
    if (!is_idle)
        return obstacle != NULL && stay(obstacle);

    ob_quota_survey(true);
    parked_bytes = ob_own_account->memory;
    if (!ob_accounting_charge_host(parked_bytes))
        return stay("its key has too little host memory left");
    ob_fault_pause();
    int turn = await_turn(TURN_PATIENCE);
    bool is_parked = checkpoint();
    close(turn);
    if (!is_parked) {
        ob_own_account->host_memory -= parked_bytes;
        ob_fault_resume();
        return false;
    }
    ob_own_account->rest = OB_PARKED;
    ob_log_with((ob_log_fields){.event = "parked"}, "session %" PRIu64 " is parked, which frees %s",
                ob_worker_config_get()->session, ob_format_size(ob_own_account->memory).text);
    return true;
}

/* ---- Waking ---- */

static void lack(ob_resource of, const char *gpu, uint64_t needed, uint64_t available)
{
    ob_room_ask(of, gpu, needed - available);
    if (ob_own_account->rest == OB_WAITING_FOR_ROOM)
        return;
    ob_own_account->rest = OB_WAITING_FOR_ROOM;
    ob_room_tell_user("this session was parked, and %s has filled up: it needs %s and %s is free. Waiting for room; "
                      "nothing is lost",
                      of == OB_RESOURCE_GPU ? "the GPU" : "its key's share of GPU memory", ob_format_size(needed).text,
                      ob_format_size(available).text);
    ob_log_with((ob_log_fields){.event = "waiting_for_memory"}, "session %" PRIu64 " waits for %s of GPU memory",
                ob_worker_config_get()->session, ob_format_size(needed).text);
}

/* The first device with too little free, or OB_MAX_GPUS. */
static CUdevice find_full_device(uint64_t *available)
{
    if (!read_free_memory(available))
        return OB_MAX_GPUS; /* the driver must judge */
    CUdevice device = 0;
    while (device < OB_MAX_GPUS && available[device] >= needs[device])
        device++;
    return device;
}

static CUresult restore_if_room(void)
{
    uint64_t available[OB_MAX_GPUS], own = ob_own_account->memory, over_limit = ob_accounting_take_back();
    if (over_limit > 0) {
        lack(OB_RESOURCE_KEY_MEMORY, NULL, ob_max(own, over_limit), own - ob_min(own, over_limit));
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    CUdevice full = find_full_device(available);
    if (full < OB_MAX_GPUS) {
        lack(OB_RESOURCE_GPU, ob_own_account->device_names[full], needs[full], available[full]);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    int turn = await_turn(TURN_PATIENCE);
    ob_room_begin_restoring();
    CUresult result = find_full_device(available) < OB_MAX_GPUS
                          ? CUDA_ERROR_OUT_OF_MEMORY
                          : ob_driver.cuCheckpointProcessRestore(getpid(), &(CUcheckpointRestoreArgs){0});
    ob_room_end_restoring();
    close(turn);
    return result;
}

bool ob_park_wake(void)
{
    CUresult result = restore_if_room();
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
        return false;
    if (result == CUDA_SUCCESS)
        result = ob_driver.cuCheckpointProcessUnlock(getpid(), &(CUcheckpointUnlockArgs){0});
    if (result != CUDA_SUCCESS)
        ob_outbox_give_up("it was parked, and the driver could not bring it back (%s); another process may have taken "
                          "the GPU's memory at that moment",
                          name_of(result));
    ob_own_account->host_memory -= parked_bytes;
    ob_fault_resume();
    if (atomic_exchange(&ob_own_account->rest, OB_AWAKE) == OB_WAITING_FOR_ROOM)
        ob_room_tell_user("the session is back on the GPU");
    ob_log_with((ob_log_fields){.event = "woken"}, "session %" PRIu64 " is back on the GPU",
                ob_worker_config_get()->session);
    return true;
}
