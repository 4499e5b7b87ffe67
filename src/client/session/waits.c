#include "client/session/waits.h"

#include <stdio.h>

#include "base/clock.h"
#include "client/session/parcel.h"
#include "client/session/session.h"
#include "place/place.h"

static int64_t clamp(int64_t value, int64_t most)
{
    return value < 0 ? 0 : value > most ? most : value;
}

ob_wait ob_wait_begin(ob_session *session)
{
    ob_waits *waits = &session->waits;
    ob_wait wait = {session, ob_now(), atomic_load_explicit(&waits->downloading, memory_order_relaxed),
                    session->connection.counters->stream_round_trips, session->connection.counters->bytes_sent};
    if (waits->waiters++ == 0)
        waits->counted_until = wait.started;
    return wait;
}

const char *ob_wait_call_name(ob_op call)
{
    return call == OB_OP_obHostCall          ? "(host functions)"
           : call == OB_OP_obManagedAllocate ? "(page faults)"
                                             : ob_ops[call].name;
}

static void count_in_function(ob_job_counters *counters, ob_op call, int64_t length)
{
    if (atomic_fetch_add(&counters->functions[call].nanoseconds, (uint64_t)length) == 0)
        snprintf(counters->functions[call].name, OB_JOB_MAX_NAME, "%s", ob_wait_call_name(call));
}

/* The place is found as the call returns, when it holds no lock. */
static void leave_for_place(ob_thread *thread, ob_job_cost cost)
{
    if (ob_likely(!ob_places_are_wanted))
        return;
    ob_job_cost_add(&thread->unplaced, cost);
    thread->has_more_to_count = true;
}

/* Threads that wait at once hold the process up only once. */
static void end(ob_wait wait, int64_t now, ob_op entry, const int64_t parts[OB_CAUSES])
{
    ob_waits *waits = &wait.session->waits;
    ob_job_counters *counters = wait.session->connection.counters;
    int64_t length = now - wait.started, uncounted = now - waits->counted_until;
    double scale = length > 0 ? (double)uncounted / (double)length : 0;
    for (int cause = 0; cause < OB_CAUSES; cause++)
        counters->nanoseconds[cause] += (uint64_t)((double)parts[cause] * scale);
    waits->counted_until = now;
    waits->counted += uncounted;
    waits->waiters--;

    count_in_function(counters, entry, length);
    leave_for_place(ob_this_thread, (ob_job_cost){0, (uint64_t)length, (uint64_t)(length - parts[OB_CAUSE_GPU])});
    if (ob_unlikely(ob_timeline_is_on()))
        ob_timeline_add_wait(ob_ops[entry].name, wait.started, now, parts);
}

void ob_wait_end_round_trip(ob_wait wait, ob_thread *thread)
{
    ob_waits *waits = &wait.session->waits;
    ob_job_counters *counters = wait.session->connection.counters;
    int64_t now = ob_now(), length = now - wait.started;
    int64_t on_link = length - clamp(thread->on_server, length);
    uint64_t bytes = counters->bytes_sent + counters->bytes_received;
    int64_t parts[OB_CAUSES];
    if (bytes - waits->bytes_seen < OB_LONG_MESSAGE) {
        waits->steady_round_trip = waits->round_trip != 0 ? clamp(waits->round_trip, on_link) : on_link;
        waits->round_trip = on_link;
    }
    parts[OB_CAUSE_NETWORK] = clamp(waits->round_trip, on_link);
    /* The server holds a synchronize while it sends the downloads before it. */
    int64_t behind_bytes = on_link - parts[OB_CAUSE_NETWORK], arriving = waits->downloading - wait.downloading_before;
    int64_t moving = (int64_t)ob_max((size_t)arriving, (size_t)behind_bytes);
    /* And it holds any call that follows an upload in the background. Bytes that the link took before the call may
     * still have been on their way. */
    uint64_t sent = counters->bytes_sent - waits->sent_seen;
    double rate = sent >= OB_LONG_MESSAGE ? ob_parcels_link_rate(wait.session->parcels) : 0;
    if (rate > 0) {
        int64_t during = (int64_t)((double)(counters->bytes_sent - wait.bytes_sent_before) / rate * OB_SECOND);
        int64_t left = (int64_t)((double)sent / rate * OB_SECOND) - clamp(wait.started - waits->seen_at, INT64_MAX);
        moving = (int64_t)ob_max((size_t)moving, (size_t)(during > left ? during : left));
    }
    parts[OB_CAUSE_TRANSFERS] = clamp(moving, length - parts[OB_CAUSE_NETWORK]);
    parts[OB_CAUSE_GPU] = length - parts[OB_CAUSE_NETWORK] - parts[OB_CAUSE_TRANSFERS];
    /* A stream that waits for the client holds the call up on the server. */
    int64_t stream_round_trips = (int64_t)(counters->stream_round_trips - wait.stream_round_trips_before);
    int64_t for_client = clamp(stream_round_trips * waits->round_trip, parts[OB_CAUSE_GPU]);
    parts[OB_CAUSE_GPU] -= for_client;
    parts[OB_CAUSE_NETWORK] += for_client;
    waits->bytes_seen = bytes;
    waits->sent_seen = counters->bytes_sent;
    waits->seen_at = now;
    waits->is_in_a_series = false;
    thread->on_server = 0;

    end(wait, now, thread->entry, parts);
    counters->functions[thread->entry].round_trips++;
    counters->round_trips++;
    counters->wait_nanoseconds += (uint64_t)length;
    leave_for_place(thread, (ob_job_cost){.round_trips = 1});
    ob_thread_count_calls(thread);
}

void ob_wait_end_sending(ob_wait wait)
{
    int64_t now = ob_now();
    end(wait, now, ob_this_thread->entry, (int64_t[OB_CAUSES]){[OB_CAUSE_TRANSFERS] = now - wait.started});
}

void ob_wait_note_connected(ob_session *session, int64_t started)
{
    ob_waits *waits = &session->waits;
    int64_t now = ob_now();
    session->connection.counters->connected_at = started;
    ob_places_start();
    waits->first_thread = pthread_self();
    pthread_getcpuclockid(waits->first_thread, &waits->first_thread_clock);
    waits->waiters = 1;
    waits->counted_until = started;
    end((ob_wait){.session = session, .started = started}, now, ob_this_thread->entry,
        (int64_t[OB_CAUSES]){[OB_CAUSE_NETWORK] = now - started});
}

/* After the other destructors, which may still wait. */
__attribute__((destructor(101))) static void announce_end(void)
{
    ob_job_announce_end(&ob_sessions->connection);
}

int64_t ob_waits_total(const ob_waits *waits, int64_t now)
{
    return waits->counted + (waits->waiters > 0 ? clamp(now - waits->counted_until, INT64_MAX) : 0);
}

void ob_wait_count_outside(ob_session *session, ob_op call, int64_t network, int64_t transfers)
{
    ob_job_counters *counters = session->connection.counters;
    counters->nanoseconds[OB_CAUSE_NETWORK] += (uint64_t)network;
    counters->nanoseconds[OB_CAUSE_TRANSFERS] += (uint64_t)transfers;
    count_in_function(counters, call, network + transfers);
}

/* The link hands a message over once most of it is here. So in a series, each was on its way since the one before. */
void ob_wait_note_download(ob_session *session, size_t size)
{
    ob_waits *waits = &session->waits;
    int64_t now = ob_now(),
            started = atomic_exchange(&waits->is_in_a_series, waits->waiters > 0) ? waits->last_download : now;
    waits->downloading += (int64_t)((double)(now - started) * (1 + (double)waits->untimed_size / (double)size));
    waits->untimed_size = started == now ? size : 0;
    waits->last_download = now;
    if (ob_unlikely(ob_timeline_is_on()))
        ob_timeline_add_bytes(session, OB_TRACK_DOWNLOADS, started, now, size);
}
