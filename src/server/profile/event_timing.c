#include "server/profile/event_timing.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "base/clock.h"
#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/profile/gate.h"
#include "server/profile/instrumented_graph.h"
#include "server/profile/profile.h"
#include "server/profile/records.h"

enum { MOST_TIMINGS = 65536, MOST_BUSY_STREAMS = 64, BLANKS = 32 };

/* Work takes this much less than the time between its events, besides what lies between two events with no work: the
 * GPU's delay in starting it and in seeing it end. docs/internals/profiling.md tells how it was found. */
#define START_AND_END 1300
#define SHORTEST_WORK 800

struct ob_timing {
    TAILQ_ENTRY(ob_timing) link;
    struct timer *timer;
    CUstream stream; /* only compared, once the work is queued */
    CUevent before, after;
    bool is_gated, is_in_graph;
    ob_timing *blank;                 /* two events with no work, just before these */
    int64_t queued_at, unfinished_at; /* it started after the one, and ended after the other */
    ob_work_record record;            /* a blank has no correlation */
};

TAILQ_HEAD(timings, ob_timing);

/* One for each context. */
typedef struct timer {
    LIST_ENTRY(timer) link;
    ob_handle handle;
    CUcontext context;
    CUdevice device;
    uint32_t id;
    ob_gate *gate; /* may be null */
    struct timings pending, spare;
    size_t count, under_way; /* of all its timings; of those that have begun and not ended */
    ob_timing *last_read;    /* the driver gives only differences, so the next is read against this */
    int64_t last_read_at;
    _Atomic unsigned blanks;
    int64_t shortest_blank[2]; /* in a stream, and in a graph; zero for none */
} timer;

/* Not held while work is queued, which may block. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t timing_ended = PTHREAD_COND_INITIALIZER;
static LIST_HEAD(, timer) timers;
static bool launches_block;

bool ob_event_timing_start(void)
{
    const char *blocking = getenv("CUDA_LAUNCH_BLOCKING");
    launches_block = blocking != NULL && strcmp(blocking, "1") == 0;
    return ob_gates_start();
}

bool ob_event_timing_is_wanted(CUstream stream)
{
    CUstreamCaptureStatus status;
    return ob_profile_correlation() != 0 && ob_driver.cuStreamIsCapturing(stream, &status) == CUDA_SUCCESS &&
           status == CU_STREAM_CAPTURE_STATUS_NONE;
}

static timer *find_timer(ob_handle handle)
{
    timer *found = LIST_FIRST(&timers);
    while (found != NULL && found->handle != handle)
        found = LIST_NEXT(found, link);
    return found;
}

static timer *add_timer(ob_handle handle)
{
    timer *added = calloc(1, sizeof *added);
    unsigned long long id;
    if (added == NULL || ob_driver.cuCtxGetCurrent(&added->context) != CUDA_SUCCESS ||
        ob_driver.cuCtxGetDevice(&added->device) != CUDA_SUCCESS ||
        ob_driver.cuCtxGetId(added->context, &id) != CUDA_SUCCESS) {
        free(added);
        return NULL;
    }
    added->handle = handle;
    added->id = (uint32_t)id;
    added->gate = launches_block ? NULL : ob_gate_new();
    TAILQ_INIT(&added->pending);
    TAILQ_INIT(&added->spare);
    LIST_INSERT_HEAD(&timers, added, link);
    return added;
}

static void free_timing(ob_timing *timing)
{
    if (timing->before != NULL)
        ob_driver.cuEventDestroy_v2(timing->before);
    if (timing->after != NULL)
        ob_driver.cuEventDestroy_v2(timing->after);
    free(timing);
}

static ob_timing *take_spare(timer *owner)
{
    ob_timing *taken = TAILQ_FIRST(&owner->spare);
    if (taken != NULL) {
        TAILQ_REMOVE(&owner->spare, taken, link);
        return taken;
    }
    if (owner->count == MOST_TIMINGS || (taken = calloc(1, sizeof *taken)) == NULL)
        return NULL;
    if (ob_driver.cuEventCreate(&taken->before, CU_EVENT_DEFAULT) != CUDA_SUCCESS ||
        ob_driver.cuEventCreate(&taken->after, CU_EVENT_DEFAULT) != CUDA_SUCCESS) {
        free_timing(taken);
        return NULL;
    }
    taken->timer = owner;
    owner->count++;
    return taken;
}

static ob_timing *take_timing(void)
{
    ob_handle handle = ob_call_current()->context;
    CUstreamCaptureMode mode = ob_driver_relax_mode();
    pthread_mutex_lock(&lock);
    timer *owner = find_timer(handle);
    ob_timing *taken = owner != NULL || (owner = add_timer(handle)) != NULL ? take_spare(owner) : NULL;
    if (taken != NULL)
        owner->under_way++;
    pthread_mutex_unlock(&lock);
    ob_driver_restore_mode(mode);
    return taken;
}

static ob_timing *prepare(CUstream stream, const ob_work_record *record, bool is_in_graph)
{
    ob_timing *timing = take_timing();
    if (timing == NULL)
        return NULL;
    unsigned long long stream_id = 0;
    ob_driver.cuStreamGetId(stream, &stream_id);
    timing->record = record != NULL ? *record : (ob_work_record){0};
    timing->record.correlation = record != NULL ? ob_profile_correlation() : 0;
    timing->record.device = timing->timer->device;
    timing->record.context = timing->timer->id;
    timing->record.stream = (uint32_t)stream_id;
    timing->stream = stream;
    timing->is_in_graph = is_in_graph;
    timing->queued_at = timing->unfinished_at = ob_now();
    return timing;
}

static void hand_in(ob_timing *timing, bool is_queued)
{
    timer *owner = timing->timer;
    pthread_mutex_lock(&lock);
    TAILQ_INSERT_TAIL(is_queued ? &owner->pending : &owner->spare, timing, link);
    owner->under_way--;
    pthread_cond_broadcast(&timing_ended);
    pthread_mutex_unlock(&lock);
    ob_profile_expect_records();
}

void ob_event_timing_get_ready(void)
{
    ob_timing *taken[BLANKS];
    size_t count = 0;
    while (count < BLANKS && (taken[count] = take_timing()) != NULL)
        count++;
    while (count > 0)
        hand_in(taken[--count], false);
}

/* Only before a context's first pieces of work. */
static ob_timing *queue_blank(timer *owner, CUstream stream)
{
    ob_timing *blank = owner->blanks < BLANKS ? prepare(stream, NULL, false) : NULL;
    if (blank == NULL)
        return NULL;
    owner->blanks++;
    ob_driver.cuEventRecord(blank->before, stream);
    ob_driver.cuEventRecord(blank->after, stream);
    return blank;
}

ob_timing *ob_event_timing_begin(CUstream stream, const ob_work_record *record, bool is_gated)
{
    ob_timing *timing = prepare(stream, record, false);
    if (timing == NULL) {
        ob_work_records_note_lost(1);
        return NULL;
    }
    timing->is_gated = is_gated && timing->timer->gate != NULL;
    if (timing->is_gated)
        ob_gate_close(timing->timer->gate, stream);
    timing->blank = timing->is_gated ? queue_blank(timing->timer, stream) : NULL;
    ob_driver.cuEventRecord(timing->before, stream);
    return timing;
}

CUresult ob_event_timing_end(ob_timing *timing, CUresult result)
{
    if (timing == NULL)
        return result;
    bool is_queued = result == CUDA_SUCCESS && ob_driver.cuEventRecord(timing->after, timing->stream) == CUDA_SUCCESS;
    if (timing->is_gated)
        ob_gate_open(timing->timer->gate);
    if (timing->blank != NULL)
        hand_in(timing->blank, is_queued);
    hand_in(timing, is_queued);
    return result;
}

ob_timing *ob_event_timing_begin_node(CUstream stream, const ob_work_record *record, CUevent events[2])
{
    ob_timing *timing = prepare(stream, record, true);
    if (timing != NULL) {
        events[0] = timing->before;
        events[1] = timing->after;
    }
    return timing;
}

void ob_event_timing_end_node(ob_timing *timing, bool is_queued)
{
    hand_in(timing, is_queued);
}

static CUresult read_step(CUevent from, CUevent to, int64_t *nanoseconds)
{
    float milliseconds = 0;
    CUresult result = ob_driver.cuEventElapsedTime(&milliseconds, from, to);
    *nanoseconds = (int64_t)((double)milliseconds * OB_MILLISECOND);
    return result;
}

static void note_length(timer *owner, ob_timing *timing, int64_t length)
{
    int64_t *blank = &owner->shortest_blank[timing->is_in_graph];
    if (timing->record.correlation == 0) {
        *blank = *blank == 0 || length < *blank ? length : *blank;
        return;
    }
    int64_t added = *blank + START_AND_END, most = length > SHORTEST_WORK ? length - SHORTEST_WORK : 0;
    added = added < most ? added : most;
    timing->record.start = owner->last_read_at - length + added / 2;
    timing->record.end = timing->record.start + length - added;
    ob_work_records_add(&timing->record);
}

/* The GPU's clock is not the worker's. Work is placed by its distance from the work before it, but moved if it would
 * then have run before it was queued, or not have ended between the last two looks. On an idle GPU the first bound is
 * tight, and on a busy one the others are. No move makes it overlap the work that it followed. */
static CUresult read_timing(timer *owner, ob_timing *timing)
{
    int64_t looked_at = ob_now(), length, gap = 0;
    CUresult result = read_step(timing->before, timing->after, &length);
    if (result == CUDA_ERROR_NOT_READY)
        timing->unfinished_at = looked_at;
    if (result != CUDA_SUCCESS)
        return result;
    int64_t end = 0, latest = ob_now();
    if (owner->last_read != NULL && read_step(owner->last_read->after, timing->before, &gap) == CUDA_SUCCESS) {
        end = owner->last_read_at + gap + length;
        if (gap >= 0 && latest < end - gap)
            latest = end - gap;
    }
    end = end > timing->queued_at + length ? end : timing->queued_at + length;
    end = end > timing->unfinished_at ? end : timing->unfinished_at;
    owner->last_read_at = end < latest ? end : latest;
    note_length(owner, timing, length);
    return CUDA_SUCCESS;
}

static bool is_among(CUstream stream, const CUstream *streams, size_t count)
{
    while (count > 0 && streams[count - 1] != stream)
        count--;
    return count > 0;
}

static void read_finished(timer *owner)
{
    CUcontext current = NULL;
    ob_driver.cuCtxGetCurrent(&current);
    ob_driver.cuCtxSetCurrent(owner->context);
    CUstream busy[MOST_BUSY_STREAMS];
    size_t busy_count = 0;
    for (ob_timing *each = TAILQ_FIRST(&owner->pending), *next; each != NULL && busy_count < MOST_BUSY_STREAMS;
         each = next) {
        next = TAILQ_NEXT(each, link);
        if (is_among(each->stream, busy, busy_count))
            continue;
        CUresult result = read_timing(owner, each);
        if (result == CUDA_ERROR_NOT_READY) {
            busy[busy_count++] = each->stream;
            continue;
        }
        TAILQ_REMOVE(&owner->pending, each, link);
        ob_timing *spent = result == CUDA_SUCCESS ? owner->last_read : each;
        if (result == CUDA_SUCCESS)
            owner->last_read = each;
        if (spent != NULL)
            TAILQ_INSERT_TAIL(&owner->spare, spent, link);
    }
    ob_driver.cuCtxSetCurrent(current);
}

bool ob_event_timing_collect(void)
{
    bool has_more = false;
    pthread_mutex_lock(&lock);
    for (timer *each = LIST_FIRST(&timers); each != NULL; each = LIST_NEXT(each, link)) {
        if (!TAILQ_EMPTY(&each->pending))
            read_finished(each);
        has_more |= !TAILQ_EMPTY(&each->pending);
    }
    pthread_mutex_unlock(&lock);
    return has_more;
}

static void free_all(struct timings *list)
{
    for (ob_timing *each = TAILQ_FIRST(list), *next; each != NULL; each = next) {
        next = TAILQ_NEXT(each, link);
        free_timing(each);
    }
}

void ob_event_timing_forget_context(ob_handle context)
{
    ob_instrumented_graph_forget_context(context);
    pthread_mutex_lock(&lock);
    timer *found = find_timer(context);
    if (found != NULL) {
        LIST_REMOVE(found, link);
        while (found->under_way > 0)
            pthread_cond_wait(&timing_ended, &lock);
    }
    pthread_mutex_unlock(&lock);
    if (found == NULL)
        return;
    read_finished(found);
    if (found->last_read != NULL)
        TAILQ_INSERT_TAIL(&found->spare, found->last_read, link);
    TAILQ_CONCAT(&found->spare, &found->pending, link);
    free_all(&found->spare);
    if (found->gate != NULL)
        ob_gate_free(found->gate);
    free(found);
}
