#include "server/move/events.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/table.h"
#include "server/core/handles.h"
#include "server/handover/contexts.h"
#include "server/handover/outlet.h"

/* Times are in milliseconds. */
typedef struct correction {
    ob_handle context;
    CUevent arrival; /* ours, recorded as the session arrived */
    float found;     /* from that to the event, for as long as it holds the record that we gave it */
    double shift;
} correction;

static __typeof__(cuEventElapsedTime) *read_time;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ob_table corrections; /* by event */

static double shift_of(CUevent event)
{
    pthread_mutex_lock(&lock);
    correction *known = ob_table_get(&corrections, ob_handle_of(event));
    float found;
    if (known != NULL && read_time(&found, known->arrival, event) == CUDA_SUCCESS && found != known->found) {
        ob_table_remove(&corrections, ob_handle_of(event));
        free(known);
        known = NULL;
    }
    double shift = known != NULL ? known->shift : 0;
    pthread_mutex_unlock(&lock);
    return shift;
}

static CUresult read_corrected_time(float *milliseconds, CUevent start, CUevent end)
{
    CUresult result = read_time(milliseconds, start, end);
    if (result == CUDA_SUCCESS)
        *milliseconds = (float)(*milliseconds + shift_of(end) - shift_of(start));
    return result;
}

static bool free_if_of(void *each, const void *context)
{
    if (((correction *)each)->context != *(const ob_handle *)context)
        return false;
    free(each);
    return true;
}

void ob_events_forget_context(ob_handle context)
{
    pthread_mutex_lock(&lock);
    ob_table_sweep(&corrections, free_if_of, &context);
    pthread_mutex_unlock(&lock);
}

static CUresult record_now(CUevent event)
{
    CUresult result = ob_driver.cuEventRecordWithFlags(event, NULL, 0);
    return result == CUDA_SUCCESS ? ob_driver.cuEventSynchronize(event) : result;
}

static CUresult mark_the_time(ob_handle context, CUevent *now)
{
    CUresult result = ob_move_enter(context);
    if (result == CUDA_SUCCESS)
        result = ob_driver.cuEventCreate(now, CU_EVENT_DEFAULT);
    return result == CUDA_SUCCESS ? record_now(*now) : result;
}

/* A float would round a great age coarsely. So each is given from the one before, which was made at about its time. */
static ob_status send_context(ob_handle context, const ob_handle_list *all, ob_error *error)
{
    CUevent now = NULL;
    ob_status status = ob_move_check(mark_the_time(context, &now), "read its events", error);
    ob_draft draft = {0};
    ob_draft_word(&draft, context);
    CUevent before = now;
    double time = 0;
    for (const ob_handle_facts *each = all->each; status == OB_OK && each < all->each + all->count; each++) {
        float step;
        if (each->kind != OB_HANDLE_CUevent || each->owner != context ||
            ob_driver.cuEventElapsedTime(&step, before, each->real) != CUDA_SUCCESS)
            continue; /* it was never recorded, or keeps no time */
        before = each->real;
        time += step;
        ob_draft_word(&draft, each->name);
        ob_draft_value(&draft, &time, sizeof time);
    }
    if (now != NULL)
        ob_driver.cuEventDestroy_v2(now);
    if (status == OB_OK)
        return ob_outlet_send(OB_RECORD_EVENTS, &draft, error);
    ob_buffer_free(&draft.buffer);
    return status;
}

ob_status ob_events_send(ob_error *error)
{
    ob_live_contexts contexts;
    ob_contexts_list(&contexts);
    ob_handle_list all;
    ob_status status = ob_handles_list(&all) ? OB_OK : ob_error_no_memory(error);
    for (size_t i = 0; status == OB_OK && i < contexts.count; i++)
        status = send_context(contexts.each[i].name, &all, error);
    free(all.each);
    return status;
}

void ob_events_take(ob_reader *record)
{
    ob_handle context = ob_get_word(record);
    CUevent arrival = NULL;
    if (!ob_reader_has_more(record))
        return;
    if (read_time == NULL) {
        read_time = ob_driver.cuEventElapsedTime;
        ob_driver.cuEventElapsedTime = read_corrected_time;
    }
    ob_arrival_must(mark_the_time(context, &arrival), "its events");
    while (ob_reader_has_more(record)) {
        CUevent event = ob_arrival_import(OB_HANDLE_CUevent, ob_get_word(record));
        correction *added = ob_arrival_allocate(1, sizeof *added);
        *added = (correction){.context = context, .arrival = arrival};
        ob_get_value(record, &added->shift, sizeof added->shift);
        ob_arrival_must(record_now(event), "its events");
        ob_arrival_must(read_time(&added->found, arrival, event), "its events");
        added->shift -= added->found;
        if (!ob_table_put(&corrections, ob_handle_of(event), added))
            ob_arrival_must(CUDA_ERROR_OUT_OF_MEMORY, "its events");
    }
}
