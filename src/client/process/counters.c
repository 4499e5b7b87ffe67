/* The sessions' counters, added up, for a benchmark that wants them between two points of its own program. */
#include "client/model/model.h"

/* calls, round trips, bytes sent, bytes received, nanoseconds waited, the program's own synchronizations, and those of
 * them that followed nothing but uploads. */
OB_EXPORT void outboard_read_counters(uint64_t out[7])
{
    if (ob_this_thread != NULL)
        ob_thread_count_calls(ob_this_thread);
    memset(out, 0, 7 * sizeof *out);
    OB_EACH_SESSION (session) {
        const ob_job_counters *counters = session->connection.counters;
        if (counters == NULL)
            continue;
        uint64_t values[] = {counters->calls,
                             counters->round_trips,
                             counters->bytes_sent,
                             counters->bytes_received,
                             counters->wait_nanoseconds,
                             session->model->synchronizations,
                             session->model->upload_synchronizations};
        for (size_t i = 0; i < OB_COUNT(values); i++)
            out[i] += values[i];
    }
}

/* Returns zero past the last function. */
OB_EXPORT int outboard_read_function(unsigned index, const char **name, uint64_t *round_trips)
{
    if (index >= OB_OP_COUNT || ob_sessions->connection.counters == NULL)
        return 0;
    *name = ob_ops[index].name;
    *round_trips = 0;
    OB_EACH_SESSION (session)
        *round_trips +=
            session->connection.counters != NULL ? session->connection.counters->functions[index].round_trips : 0;
    return 1;
}

/* The program's copies from the device to the host. */
OB_EXPORT uint64_t outboard_count_reads(void)
{
    uint64_t reads = 0;
    OB_EACH_SESSION (session)
        reads += session->connection.counters != NULL ? session->model->reads : 0;
    return reads;
}
