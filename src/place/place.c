#include "place/place.h"

#include <stdio.h>
#include <string.h>

#include "base/table.h"
#include "job/environment.h"
#include "place/native_frames.h"
#include "place/python_frames.h"

_Atomic bool ob_places_are_wanted;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ob_table known; /* by the hash of all that tells places apart */

static void after_fork_in_child(void)
{
    pthread_mutex_init(&lock, NULL);
    known = (ob_table){0};
    ob_python_frames_after_fork();
}

void ob_places_start(void)
{
    if (ob_places_are_wanted || !ob_environment_is_on(OB_ENV_PLACES))
        return;
    ob_native_frames_start();
    ob_python_frames_start();
    pthread_atfork(NULL, NULL, after_fork_in_child);
    ob_places_are_wanted = true;
}

void ob_place_find_here(ob_job_place *place)
{
    *place = (ob_job_place){0};
    if (!ob_python_frames_find_here(place))
        ob_native_frames_find_here(place);
}

void ob_place_find_of(ob_job_place *place, pthread_t thread, const void *code)
{
    *place = (ob_job_place){0};
    if (!ob_python_frames_find_of(place, thread))
        ob_native_frames_find_code(place, code);
}

void ob_place_add(ob_job_counters *counters, const ob_job_place *place, const char *call, ob_job_cost cost)
{
    uint64_t key = ob_hash((uintptr_t)counters + place->kind, call, strlen(call));
    key = ob_hash(key, place->frames, strlen(place->frames));
    pthread_mutex_lock(&lock);
    ob_job_place *kept = ob_table_get(&known, key);
    size_t count = counters->place_count;
    if (kept == NULL && count < OB_JOB_MAX_PLACES && ob_table_put(&known, key, &counters->places[count])) {
        *(kept = &counters->places[count]) = *place;
        snprintf(kept->call, sizeof kept->call, "%s", call);
        counters->place_count = count + 1;
    }
    if (kept != NULL)
        ob_job_cost_add(&kept->cost, cost);
    pthread_mutex_unlock(&lock);
}
