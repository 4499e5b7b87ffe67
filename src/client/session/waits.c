#include "client/session/waits.h"

#include <stdio.h>

#include "base/clock.h"
#include "client/session/session.h"

static int64_t clamp(int64_t value, int64_t most)
{
    return value < 0 ? 0 : value > most ? most : value;
}

ob_wait ob_wait_begin(ob_session *session)
{
    ob_waits *waits = &session->waits;
    ob_wait wait = {session, ob_now(), atomic_load_explicit(&waits->downloading, memory_order_relaxed)};
    if (waits->waiters++ == 0)
        waits->counted_until = wait.started;
    return wait;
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
    waits->waiters--;

    if (counters->functions[entry].name[0] == '\0')
        snprintf(counters->functions[entry].name, OB_JOB_MAX_NAME, "%s", ob_ops[entry].name);
    counters->functions[entry].nanoseconds += (uint64_t)length;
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
    if (bytes - waits->bytes_seen < OB_LONG_MESSAGE)
        waits->round_trip = on_link;
    parts[OB_CAUSE_NETWORK] = clamp(waits->round_trip, on_link);
    /* The server holds a synchronize while it sends the downloads before it. */
    int64_t behind_bytes = on_link - parts[OB_CAUSE_NETWORK], arriving = waits->downloading - wait.downloading_before;
    parts[OB_CAUSE_TRANSFERS] =
        clamp(arriving > behind_bytes ? arriving : behind_bytes, length - parts[OB_CAUSE_NETWORK]);
    parts[OB_CAUSE_GPU] = length - parts[OB_CAUSE_NETWORK] - parts[OB_CAUSE_TRANSFERS];
    waits->bytes_seen = bytes;
    waits->is_in_a_series = false;
    thread->on_server = 0;

    end(wait, now, thread->entry, parts);
    counters->functions[thread->entry].round_trips++;
    counters->round_trips++;
    counters->wait_nanoseconds += (uint64_t)length;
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
    waits->waiters = 1;
    waits->counted_until = started;
    end((ob_wait){session, started, 0}, now, ob_this_thread->entry,
        (int64_t[OB_CAUSES]){[OB_CAUSE_NETWORK] = now - started});
}

/* The link hands a message over once most of it is here. So in a series, each was on its way since the one before. */
void ob_wait_note_download(ob_session *session, size_t size)
{
    ob_waits *waits = &session->waits;
    int64_t now = ob_now(),
            started = atomic_exchange(&waits->is_in_a_series, waits->waiters > 0) ? waits->last_download : now;
    waits->downloading += now - started;
    waits->last_download = now;
    if (ob_unlikely(ob_timeline_is_on()))
        ob_timeline_add_bytes(session, OB_TRACK_DOWNLOADS, started, now, size);
}
