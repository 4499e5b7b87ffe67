/* The session's counters, for a benchmark that wants them between two points of its own program. */
#include "client/session/session.h"
#include "client/session/thread.h"

/* calls, round trips, bytes sent, bytes received, nanoseconds waited, the program's own synchronizations, and those of
 * them that followed nothing but uploads. */
OB_EXPORT void outboard_read_counters(uint64_t out[7])
{
    static const ob_job_counters none;
    if (ob_this_thread != NULL)
        ob_thread_count_calls(ob_this_thread);
    const ob_job_counters *counters = ob_the_session.member.counters != NULL ? ob_the_session.member.counters : &none;
    uint64_t values[] = {counters->calls,
                         counters->round_trips,
                         counters->bytes_sent,
                         counters->bytes_received,
                         counters->wait_nanoseconds,
                         ob_the_session.synchronizations,
                         ob_the_session.upload_synchronizations};
    memcpy(out, values, sizeof values);
}

/* Returns zero past the last function. */
OB_EXPORT int outboard_read_function(unsigned index, const char **name, uint64_t *round_trips)
{
    if (index >= OB_OP_COUNT || ob_the_session.member.counters == NULL)
        return 0;
    *name = ob_ops[index].name;
    *round_trips = ob_the_session.member.counters->functions[index].round_trips;
    return 1;
}
