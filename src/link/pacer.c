#include "link/pacer.h"

#include "base/compiler.h"
#include "base/fd.h"

#define FIRST_RATE 5e6

enum { LOWEST_LIMIT = 128 << 10 };

static double rate_of(const ob_pacer *pacer)
{
    return pacer->rate > 0 ? pacer->rate : FIRST_RATE;
}

size_t ob_pacer_limit(const ob_pacer *pacer, int64_t queue)
{
    return ob_max((size_t)(rate_of(pacer) * (double)(pacer->round_trip + queue) / OB_SECOND), LOWEST_LIMIT);
}

/* All that was in flight has arrived in `time`. That is the path's rate if it had a queue, and else a lower bound. */
static void learn(ob_pacer *pacer, size_t in_flight, int64_t time)
{
    bool has_collapsed = ob_pacer_limit(pacer, OB_SHORT_QUEUE) == LOWEST_LIMIT; /* as when the path has grown longer */
    if (pacer->round_trip == 0 || time < pacer->round_trip || (has_collapsed && in_flight <= 2 * LOWEST_LIMIT))
        pacer->round_trip = time;
    double shown = (double)in_flight * OB_SECOND / (double)time;
    if (shown > rate_of(pacer) || time > pacer->round_trip + OB_SHORT_QUEUE)
        pacer->rate = shown;
}

/* Returns the newest of those that have arrived, if any have. */
static const ob_flight *land(ob_pacer *pacer, const ob_link *link)
{
    const ob_flight *landed = NULL;
    uint64_t acknowledged = ob_link_acknowledged(link);
    while (pacer->oldest < pacer->next && pacer->flights[pacer->oldest % OB_PACER_FLIGHTS].number <= acknowledged) {
        landed = &pacer->flights[pacer->oldest++ % OB_PACER_FLIGHTS];
        pacer->in_flight -= landed->size;
    }
    return landed;
}

/* Only an acknowledgement that was waited for is timed: another may have come long ago. */
void ob_pacer_await_room(ob_pacer *pacer, ob_link *link, int64_t queue)
{
    land(pacer, link);
    while (pacer->in_flight >= ob_pacer_limit(pacer, queue) || pacer->next - pacer->oldest == OB_PACER_FLIGHTS) {
        uint64_t oldest = pacer->flights[pacer->oldest % OB_PACER_FLIGHTS].number;
        const ob_flight *landed =
            ob_link_await_acknowledgement(link, oldest, OB_NO_DEADLINE) == OB_OK ? land(pacer, link) : NULL;
        if (landed == NULL) {
            pacer->oldest = pacer->next;
            pacer->in_flight = 0;
            return;
        }
        learn(pacer, landed->in_flight, ob_now() - landed->sent_at + 1);
    }
}

void ob_pacer_note_sent(ob_pacer *pacer, uint64_t number, size_t size, int64_t sent_at)
{
    pacer->in_flight += size;
    pacer->flights[pacer->next++ % OB_PACER_FLIGHTS] = (ob_flight){number, sent_at, size, pacer->in_flight};
}
