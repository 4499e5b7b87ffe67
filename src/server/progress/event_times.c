/* The driver gives only the time between two events, so each is read against the last one before it that still holds
 * its record, and the steps are added up. */
#include "server/progress/event_times.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "base/clock.h"
#include "base/table.h"
#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/core/outbox.h"

enum {
    MOST_UNFINISHED = 16, /* that one wait tries, so that a deep queue does not slow every wait */
    TIMES_IN_A_NOTICE = 256,
};

#define LONGEST_EXACT_STEP (4 * OB_MILLISECOND) /* a float still tells its nanoseconds */
#define LONGEST_STEP_MS 1e10F

typedef struct record {
    TAILQ_ENTRY(record) link;
    struct records *list;
    CUevent event;
    ob_event_time time;
} record;

TAILQ_HEAD(records, record);

typedef struct timeline {
    struct records unread, read;
} timeline;

/* Held while the driver reads an event, so that none is destroyed or recorded anew meanwhile. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ob_table by_event, by_context;
static _Atomic size_t unread_count;
static int64_t first_travel;

/* Eras lie so far apart in travel that the client asks instead. */
void ob_event_times_begin_era(uint64_t moves)
{
    first_travel = (int64_t)(moves % 64) << 56;
}

static void unlist(record *listed)
{
    unread_count -= listed->time.travel < 0;
    TAILQ_REMOVE(listed->list, listed, link);
}

static void enlist(record *added, struct records *list)
{
    added->list = list;
    unread_count += added->time.travel < 0;
    TAILQ_INSERT_TAIL(list, added, link);
}

static void discard(record *listed)
{
    unlist(listed);
    ob_table_remove(&by_event, ob_handle_of(listed->event));
    free(listed);
}

static timeline *timeline_of(ob_handle context)
{
    timeline *found = ob_table_get(&by_context, context);
    if (found != NULL || context == 0 || (found = malloc(sizeof *found)) == NULL)
        return found;
    TAILQ_INIT(&found->unread);
    TAILQ_INIT(&found->read);
    if (ob_table_put(&by_context, context, found))
        return found;
    free(found);
    return NULL;
}

void ob_event_times_follow(CUevent event, ob_handle name, uint64_t serial)
{
    pthread_mutex_lock(&lock);
    timeline *line = timeline_of(ob_call_current()->context);
    record *added = line != NULL && ob_table_get(&by_event, ob_handle_of(event)) == NULL ? malloc(sizeof *added) : NULL;
    if (added != NULL && ob_table_put(&by_event, ob_handle_of(event), added)) {
        *added = (record){.event = event, .time = {.event = name, .serial = serial, .travel = -1}};
        enlist(added, &line->unread);
    } else {
        free(added);
    }
    pthread_mutex_unlock(&lock);
}

CUresult ob_serve_obEventForgetTime(CUevent event)
{
    pthread_mutex_lock(&lock);
    record *found = ob_table_get(&by_event, ob_handle_of(event));
    if (found != NULL)
        discard(found);
    pthread_mutex_unlock(&lock);
    return CUDA_SUCCESS;
}

static CUresult read_time(timeline *line, record *unread)
{
    const record *before = TAILQ_LAST(&line->read, records);
    float milliseconds;
    CUresult result =
        ob_driver.cuEventElapsedTime(&milliseconds, (before != NULL ? before : unread)->event, unread->event);
    if (result != CUDA_SUCCESS || !(fabsf(milliseconds) < LONGEST_STEP_MS))
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_UNKNOWN;
    int64_t step = (int64_t)((double)milliseconds * OB_MILLISECOND + (milliseconds < 0 ? -0.5 : 0.5));
    unlist(unread);
    unread->time.nanoseconds = (before != NULL ? before->time.nanoseconds : 0) + step;
    unread->time.travel =
        (before != NULL ? before->time.travel : first_travel) + (llabs(step) > LONGEST_EXACT_STEP ? llabs(step) : 0);
    enlist(unread, &line->read);
    return CUDA_SUCCESS;
}

static void queue_times(const ob_event_time *times, size_t count)
{
    if (count > 0)
        ob_outbox_add((ob_notice){.type = OB_NOTICE_EVENT_TIMES, .size = count * sizeof *times}, times);
}

static void read_times(timeline *line)
{
    ob_event_time times[TIMES_IN_A_NOTICE];
    size_t count = 0, unfinished = 0;
    for (record *each = TAILQ_FIRST(&line->unread), *next; each != NULL && unfinished < MOST_UNFINISHED; each = next) {
        next = TAILQ_NEXT(each, link);
        CUresult result = read_time(line, each);
        if (result == CUDA_SUCCESS)
            times[count++] = each->time;
        else if (result == CUDA_ERROR_NOT_READY)
            unfinished++;
        else
            discard(each);
        if (count == TIMES_IN_A_NOTICE) {
            queue_times(times, count);
            count = 0;
        }
    }
    queue_times(times, count);
}

void ob_event_times_send(ob_handle context)
{
    if (ob_likely(unread_count == 0))
        return;
    CUstreamCaptureMode mode = ob_driver_relax_mode();
    pthread_mutex_lock(&lock);
    timeline *line = ob_table_get(&by_context, context);
    if (line != NULL)
        read_times(line);
    pthread_mutex_unlock(&lock);
    ob_driver_restore_mode(mode);
}

static void discard_all(struct records *list)
{
    for (record *each = TAILQ_FIRST(list), *next; each != NULL; each = next) {
        next = TAILQ_NEXT(each, link);
        discard(each);
    }
}

void ob_event_times_forget_context(ob_handle context)
{
    pthread_mutex_lock(&lock);
    timeline *line = ob_table_get(&by_context, context);
    if (line != NULL) {
        discard_all(&line->unread);
        discard_all(&line->read);
        ob_table_remove(&by_context, context);
        free(line);
    }
    pthread_mutex_unlock(&lock);
}
