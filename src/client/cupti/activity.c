/* Which kinds of activity are recorded, and what ties the GPU's work to the call that queued it. */
#include <cupti_driver_cbid.h>
#include <cupti_runtime_cbid.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "client/cupti/cupti.h"
#include "client/cupti/records.h"
#include "client/profile/recording.h"

enum {
    EXTERNAL_KINDS = CUPTI_EXTERNAL_CORRELATION_KIND_SIZE,
    DEEPEST_NESTING = 1 << 16,
    CALLS_REMEMBERED = 1 << 18,
    MOST_WAITING = 1 << 19,
};

#define BIT(kind) (UINT64_C(1) << CUPTI_ACTIVITY_KIND_##kind)
#define GPU_KINDS (BIT(CONCURRENT_KERNEL) | BIT(KERNEL) | BIT(MEMCPY) | BIT(MEMSET))
#define CALL_KINDS (BIT(DRIVER) | BIT(RUNTIME))
/* PyTorch or JAX asks for these, and they have no records here: a copy between devices is a MEMCPY. */
#define SILENT_KINDS (BIT(MEMCPY2) | BIT(OVERHEAD) | BIT(MARKER) | BIT(MARKER_DATA))
#define KNOWN_KINDS (GPU_KINDS | CALL_KINDS | BIT(EXTERNAL_CORRELATION) | SILENT_KINDS)

static _Atomic uint64_t enabled;
static _Atomic bool omits_driver_call[CUPTI_DRIVER_TRACE_CBID_SIZE], omits_runtime_call[CUPTI_RUNTIME_TRACE_CBID_SIZE];
static _Atomic bool uses_system_thread_ids;

/* What held when a call was made. */
typedef struct origin {
    uint32_t correlation;
    ob_cupti_terms terms;
    uint8_t has_external; /* a bit for each kind */
    uint64_t enabled;
    uint64_t external[EXTERNAL_KINDS];
} origin;

/* Guards `origins` and `waiting`, and is never held while the program's code runs. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static origin *origins;   /* of the latest calls that queued work, by correlation */
static ob_buffer waiting; /* ob_work, until one of the program's threads comes by */
static _Atomic bool is_any_waiting;

/* Each is taken before `lock`. */
static pthread_mutex_t switching = PTHREAD_MUTEX_INITIALIZER, delivering = PTHREAD_MUTEX_INITIALIZER;

static _Thread_local ob_buffer external_stacks[EXTERNAL_KINDS];
static pthread_key_t stack_owner;

static void free_stacks(void *unused)
{
    (void)unused;
    for (size_t kind = 0; kind < EXTERNAL_KINDS; kind++)
        ob_buffer_free(&external_stacks[kind]);
}

static void after_fork_in_child(void)
{
    pthread_mutex_init(&lock, NULL);
    pthread_mutex_init(&switching, NULL);
    pthread_mutex_init(&delivering, NULL);
    waiting = (ob_buffer){0}; /* another thread may have been changing it */
}

__attribute__((constructor)) static void set_up(void)
{
    pthread_key_create(&stack_owner, free_stacks);
    pthread_atfork(NULL, NULL, after_fork_in_child);
}

/* ---- Switching ---- */

bool ob_cupti_wants_calls(void)
{
    return (enabled & (GPU_KINDS | CALL_KINDS)) != 0;
}

static CUptiResult switch_kinds(uint64_t on, uint64_t off)
{
    pthread_mutex_lock(&switching);
    pthread_mutex_lock(&lock);
    bool has_room = !(on & GPU_KINDS) || origins != NULL || (origins = calloc(CALLS_REMEMBERED, sizeof *origins));
    pthread_mutex_unlock(&lock);
    if (has_room) {
        enabled = (enabled | on) & ~off;
        ob_recording_want((enabled & GPU_KINDS) != 0);
        ob_cupti_update_watching();
    }
    pthread_mutex_unlock(&switching);
    return has_room ? CUPTI_SUCCESS : CUPTI_ERROR_OUT_OF_MEMORY;
}

static uint64_t bit_of(CUpti_ActivityKind kind)
{
    return (unsigned)kind < 64 ? UINT64_C(1) << kind & KNOWN_KINDS : 0;
}

CUptiResult ob_cuptiActivityEnable(CUpti_ActivityKind kind)
{
    if (bit_of(kind) != 0)
        return switch_kinds(bit_of(kind), 0);
    char what[64];
    snprintf(what, sizeof what, "cuptiActivityEnable for CUpti_ActivityKind %d", kind);
    return ob_cupti_refuse(what);
}

CUptiResult ob_cuptiActivityDisable(CUpti_ActivityKind kind)
{
    return switch_kinds(0, bit_of(kind));
}

void ob_cupti_disable_all(void)
{
    switch_kinds(0, KNOWN_KINDS);
}

/* These two only leave functions out of a kind that is enabled, or put them back. */
CUptiResult ob_cuptiActivityEnableDriverApi(CUpti_CallbackId id, uint8_t enable)
{
    if (id < OB_COUNT(omits_driver_call))
        omits_driver_call[id] = !enable;
    return enable && !(enabled & BIT(DRIVER)) ? ob_cupti_refuse("cuptiActivityEnableDriverApi by itself")
                                              : CUPTI_SUCCESS;
}

CUptiResult ob_cuptiActivityEnableRuntimeApi(CUpti_CallbackId id, uint8_t enable)
{
    if (id < OB_COUNT(omits_runtime_call))
        omits_runtime_call[id] = !enable;
    return enable && !(enabled & BIT(RUNTIME)) ? ob_cupti_refuse("cuptiActivityEnableRuntimeApi by itself")
                                               : CUPTI_SUCCESS;
}

CUptiResult ob_cuptiSetThreadIdType(CUpti_ActivityThreadIdType type)
{
    if (type != CUPTI_ACTIVITY_THREAD_ID_TYPE_DEFAULT && type != CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM)
        return CUPTI_ERROR_INVALID_PARAMETER;
    uses_system_thread_ids = type == CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM;
    return CUPTI_SUCCESS;
}

/* ---- The profiler's own numbers for what each thread is doing ---- */

static bool is_external_kind(CUpti_ExternalCorrelationKind kind)
{
    return kind > CUPTI_EXTERNAL_CORRELATION_KIND_INVALID && kind < CUPTI_EXTERNAL_CORRELATION_KIND_SIZE;
}

CUptiResult ob_cuptiActivityPushExternalCorrelationId(CUpti_ExternalCorrelationKind kind, uint64_t id)
{
    if (!is_external_kind(kind))
        return CUPTI_ERROR_INVALID_PARAMETER;
    ob_buffer *stack = &external_stacks[kind];
    if (stack->bytes == NULL)
        pthread_setspecific(stack_owner, stack);
    uint8_t *top = stack->size < DEEPEST_NESTING * sizeof id ? ob_buffer_extend(stack, sizeof id) : NULL;
    if (top == NULL)
        return CUPTI_ERROR_OUT_OF_MEMORY;
    memcpy(top, &id, sizeof id);
    return CUPTI_SUCCESS;
}

CUptiResult ob_cuptiActivityPopExternalCorrelationId(CUpti_ExternalCorrelationKind kind, uint64_t *id)
{
    if (!is_external_kind(kind))
        return CUPTI_ERROR_INVALID_PARAMETER;
    ob_buffer *stack = &external_stacks[kind];
    if (stack->size == 0)
        return CUPTI_ERROR_QUEUE_EMPTY;
    stack->size -= sizeof *id;
    if (id != NULL)
        memcpy(id, stack->bytes + stack->size, sizeof *id);
    return CUPTI_SUCCESS;
}

static origin origin_of(const ob_traced_call *call)
{
    origin found = {.correlation = call->correlation, .enabled = enabled};
    for (size_t kind = 0; kind < EXTERNAL_KINDS && (found.enabled & BIT(EXTERNAL_CORRELATION)); kind++) {
        const ob_buffer *stack = &external_stacks[kind];
        if (stack->size == 0)
            continue;
        found.has_external |= 1 << kind;
        memcpy(&found.external[kind], stack->bytes + stack->size - sizeof(uint64_t), sizeof(uint64_t));
    }
    return found;
}

/* ---- Records ---- */

/* PyTorch reads its buffers in no particular order, so each record has the external ones just before it. */
static void add_record(const origin *from, const ob_cupti_record *record)
{
    ob_cupti_record records[EXTERNAL_KINDS + 1];
    size_t count = 0;
    for (size_t kind = 0; kind < EXTERNAL_KINDS; kind++)
        if (from->has_external & 1 << kind)
            records[count++].external = (CUpti_ActivityExternalCorrelation){
                CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION, kind, from->external[kind], from->correlation, 0};
    records[count++] = *record;
    ob_cupti_buffers_add(records, count);
}

void ob_cupti_take_work(const ob_work *work)
{
    pthread_mutex_lock(&lock);
    uint32_t correlation = work->record.correlation;
    if (origins != NULL && origins[correlation % CALLS_REMEMBERED].correlation == correlation) {
        uint8_t *place = waiting.size < MOST_WAITING * sizeof *work ? ob_buffer_extend(&waiting, sizeof *work) : NULL;
        if (place != NULL)
            memcpy(place, work, sizeof *work);
        else
            ob_cupti_note_dropped(1);
        is_any_waiting = true;
    } else if (origins != NULL && origins[correlation % CALLS_REMEMBERED].correlation > correlation) {
        ob_cupti_note_dropped(1);
    }
    pthread_mutex_unlock(&lock);
}

static void deliver(const ob_work *work, const ob_cupti_clock *clock)
{
    pthread_mutex_lock(&lock);
    origin from = origins[work->record.correlation % CALLS_REMEMBERED];
    pthread_mutex_unlock(&lock);
    ob_cupti_record record = ob_cupti_record_of(work, from.terms, clock);
    if (work->record.kind == OB_WORK_KERNEL && !(from.enabled & BIT(CONCURRENT_KERNEL)))
        record.kind = CUPTI_ACTIVITY_KIND_KERNEL;
    if (from.correlation != work->record.correlation)
        ob_cupti_note_dropped(1);
    else if (from.enabled & bit_of(record.kind))
        add_record(&from, &record);
}

/* The caller holds `delivering`. */
static void deliver_waiting(void)
{
    pthread_mutex_lock(&lock);
    ob_buffer taken = waiting;
    waiting = (ob_buffer){0};
    is_any_waiting = false;
    pthread_mutex_unlock(&lock);
    ob_cupti_clock clock = ob_cupti_clock_read();
    for (size_t at = 0; at < taken.size; at += sizeof(ob_work))
        deliver((const ob_work *)(taken.bytes + at), &clock);
    ob_buffer_free(&taken);
}

void ob_cupti_begin_activity(ob_traced_call *call)
{
    if (call->queues_work && (enabled & GPU_KINDS)) {
        origin from = origin_of(call);
        from.terms = ob_cupti_terms_of(call);
        pthread_mutex_lock(&lock);
        origins[call->correlation % CALLS_REMEMBERED] = from;
        pthread_mutex_unlock(&lock);
    }
    call->observer.start = enabled & CALL_KINDS ? ob_cupti_now() : 0;
}

/* Only the driver's functions pass through the shim. PyTorch shows few of those, so a call goes by the name of the
 * runtime's function for it where it can. */
static void add_call(const ob_traced_call *call)
{
    CUpti_CallbackId runtime_id = enabled & BIT(RUNTIME) ? ob_cupti_runtime_id(call->op) : 0;
    if (runtime_id != 0 ? omits_runtime_call[runtime_id]
                        : !(enabled & BIT(DRIVER)) || omits_driver_call[call->callback_id])
        return;
    ob_cupti_record record = {
        .call = {.kind = runtime_id != 0 ? CUPTI_ACTIVITY_KIND_RUNTIME : CUPTI_ACTIVITY_KIND_DRIVER,
                 .cbid = runtime_id != 0 ? runtime_id : call->callback_id,
                 .start = call->observer.start,
                 .end = ob_cupti_now(),
                 .processId = (uint32_t)getpid(),
                 .threadId = uses_system_thread_ids ? (uint32_t)syscall(SYS_gettid) : (uint32_t)pthread_self(),
                 .correlationId = call->correlation,
                 .returnValue = call->result}};
    origin from = origin_of(call);
    add_record(&from, &record);
}

void ob_cupti_end_activity(const ob_traced_call *call)
{
    if (call->observer.start != 0)
        add_call(call);
    if (call->queues_work && (enabled & GPU_KINDS))
        ob_cupti_buffers_add(NULL, 0);
    if (is_any_waiting && pthread_mutex_trylock(&delivering) == 0) {
        deliver_waiting();
        pthread_mutex_unlock(&delivering);
    }
}

CUptiResult ob_cuptiActivityFlushAll(uint32_t flag)
{
    bool was_in_call = ob_is_in_traced_call;
    ob_is_in_traced_call = true;
    ob_recording_flush(flag & CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
    pthread_mutex_lock(&delivering);
    deliver_waiting();
    ob_cupti_buffers_give_back();
    pthread_mutex_unlock(&delivering);
    ob_is_in_traced_call = was_in_call;
    return CUPTI_SUCCESS;
}
