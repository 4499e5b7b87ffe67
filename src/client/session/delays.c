#include "client/session/delays.h"

#include <stdlib.h>

#include "base/clock.h"
#include "client/session/session.h"
#include "client/session/transfer_progress.h"
#include "place/place.h"

/* A thread that asks less often, or that makes other calls meanwhile, has other things to do. One round of a polling
 * loop may still set a context, say. */
#define LONGEST_POLLING_GAP (5 * OB_MILLISECOND)
enum { MOST_OTHER_CALLS = 3, FEWEST_REFUSALS = 2 };

#define SHORTEST_DELAY (250 * OB_MICROSECOND)
#define WAKING_TIME (3 * OB_MILLISECOND)

typedef struct delay {
    int64_t network, transfers;
} delay;

static int64_t least(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static ob_delay_mark mark_now(const ob_session *session)
{
    int64_t now = ob_now();
    return (ob_delay_mark){now, ob_waits_total(&session->waits, now), ob_transfer_time(),
                           session->connection.counters->stream_round_trips};
}

/* The time between the marks in which no call was waiting, which is counted already. */
static int64_t uncounted_time(ob_delay_mark from, ob_delay_mark to)
{
    return to.time - from.time - (to.waited - from.waited);
}

/* How much of `idle` the link explains: `latency`, the streams' own round trips, and long copies. */
static delay explain(const ob_session *session, ob_delay_mark from, ob_delay_mark to, int64_t idle, int64_t latency)
{
    if (idle <= 0)
        return (delay){0};
    int64_t held = (int64_t)(to.stream_round_trips - from.stream_round_trips) * session->waits.steady_round_trip;
    int64_t network = least(idle, latency + held);
    return (delay){network, least(idle - network, to.transferring - from.transferring)};
}

static ob_job_cost count(ob_session *session, ob_op call, delay lost)
{
    uint64_t length = (uint64_t)(lost.network + lost.transfers);
    if (length > 0)
        ob_wait_count_outside(session, call, lost.network, lost.transfers);
    return (ob_job_cost){0, length, length};
}

/* ---- Polling ---- */

static void end_polling(ob_thread *thread)
{
    ob_session *session = thread->polling.session;
    ob_delay_mark start = thread->polling.start, end = mark_now(session);
    delay lost = explain(session, start, end, uncounted_time(start, end), session->waits.steady_round_trip);
    ob_job_cost cost = count(session, thread->entry, lost);
    if (ob_places_are_wanted)
        ob_job_cost_add(&thread->unplaced, cost);
}

bool ob_polling_follow(ob_thread *thread, CUresult result)
{
    ob_polling *polling = &thread->polling;
    if (thread->entry != OB_OP_cuEventQuery && thread->entry != OB_OP_cuStreamQuery) {
        if (polling->refusals > 0 && ++polling->other_calls > MOST_OTHER_CALLS)
            polling->refusals = 0;
        return polling->refusals > 0;
    }
    int64_t now = ob_now();
    if (now - polling->last_refusal > LONGEST_POLLING_GAP || thread->session->connection.counters == NULL)
        polling->refusals = 0;
    if (result != CUDA_ERROR_NOT_READY) {
        if (polling->refusals >= FEWEST_REFUSALS)
            end_polling(thread);
        polling->refusals = 0;
        return false;
    }
    if (polling->refusals < FEWEST_REFUSALS && ++polling->refusals == FEWEST_REFUSALS) {
        polling->session = thread->session;
        polling->start = mark_now(thread->session);
        polling->start.time = polling->last_refusal;
    }
    polling->last_refusal = now;
    polling->other_calls = 0;
    return true;
}

/* ---- Host functions ----
 *
 * The program was waiting for a host function if its first thread slept before the function, and woke right after. */

struct ob_host_delays {
    ob_session *session;
    pthread_mutex_t lock; /* guards the next two */
    ob_delay_mark start;
    int64_t start_cpu;

    delay unconfirmed; /* since the thread last ran */
    ob_job_place place;
    int64_t arrival_cpu, returned_at;
};

/* Zero once the thread has ended, so that it never seems to wake. */
static int64_t read_cpu_time(const ob_host_delays *delays)
{
    struct timespec used = {0};
    clock_gettime(delays->session->waits.first_thread_clock, &used);
    return used.tv_sec * OB_SECOND + used.tv_nsec;
}

ob_host_delays *ob_host_delays_create(ob_session *session)
{
    ob_host_delays *delays = malloc(sizeof *delays);
    if (delays != NULL) {
        *delays = (ob_host_delays){.session = session, .lock = PTHREAD_MUTEX_INITIALIZER};
        ob_host_delays_restart(delays);
    }
    return delays;
}

void ob_host_delays_restart(ob_host_delays *delays)
{
    pthread_mutex_lock(&delays->lock);
    delays->start = mark_now(delays->session);
    delays->start_cpu = read_cpu_time(delays);
    pthread_mutex_unlock(&delays->lock);
}

static bool has_unconfirmed(const ob_host_delays *delays)
{
    return delays->unconfirmed.network + delays->unconfirmed.transfers > 0;
}

void ob_host_delays_note_arrival(ob_host_delays *delays, int64_t queued_at, uintptr_t function)
{
    ob_session *session = delays->session;
    if (has_unconfirmed(delays) && ob_now() - delays->returned_at < WAKING_TIME)
        ob_host_delays_settle(delays);

    pthread_mutex_lock(&delays->lock);
    ob_delay_mark start = delays->start, end = delays->start = mark_now(session);
    int64_t cpu = read_cpu_time(delays), busy = cpu - delays->start_cpu;
    delays->start_cpu = cpu;
    pthread_mutex_unlock(&delays->lock);

    if (cpu != delays->arrival_cpu) /* it has run, but not because of the last function */
        delays->unconfirmed = (delay){0};
    /* One round trip of the function's age is the link's. With several pending, each has its share of the sleep. */
    int64_t idle = uncounted_time(start, end) - busy, age = end.time - (queued_at != 0 ? queued_at : start.time);
    double share = (double)least(session->waits.steady_round_trip, age) / (double)(age + 1);
    delay lost = explain(session, start, end, idle, (int64_t)((double)idle * share));
    if (has_unconfirmed(delays) || lost.network + lost.transfers >= SHORTEST_DELAY) {
        if (ob_places_are_wanted && !has_unconfirmed(delays))
            ob_place_find_of(&delays->place, session->waits.first_thread, ob_pointer_to(function));
        delays->unconfirmed.network += lost.network;
        delays->unconfirmed.transfers += lost.transfers;
    }
    delays->arrival_cpu = cpu;
    delays->returned_at = 0;
}

int64_t ob_host_delays_settle(ob_host_delays *delays)
{
    if (!has_unconfirmed(delays) || delays->returned_at < 0)
        return 0;
    int64_t now = ob_now();
    delays->returned_at = delays->returned_at != 0 ? delays->returned_at : now;
    if (read_cpu_time(delays) == delays->arrival_cpu) {
        int64_t left = delays->returned_at + WAKING_TIME - now;
        delays->returned_at = left > 0 ? delays->returned_at : -1;
        return left > 0 ? left : 0;
    }
    ob_job_cost cost = count(delays->session, OB_OP_obHostCall, delays->unconfirmed);
    if (ob_places_are_wanted)
        ob_place_add(delays->session->connection.counters, &delays->place, ob_wait_call_name(OB_OP_obHostCall), cost);
    delays->unconfirmed = (delay){0};
    return 0;
}
