/* Measures the host memory that workers hold beyond what they have counted: the driver's own, modules, graphs and
 * buffers. */
#include "server/core/machine_memory.h"
#include "supervisor/state.h"

enum { DEFAULT_SHARE = 4 };

/* What a key's workers may hold uncounted, beside its limit, before one is ended. */
#define ALLOWANCE (UINT64_C(1) << 30)

uint64_t ob_principal_host_limit(const ob_supervisor *supervisor, const ob_principal *principal)
{
    uint64_t chosen = principal->terms.host_memory;
    return principal->is_owner || chosen == OB_UNLIMITED ? 0
           : chosen != 0                                 ? chosen
                                                         : supervisor->machine_memory / DEFAULT_SHARE;
}

/* The worker may count or give back meanwhile, and neither must pass for overhead. */
static uint64_t measure(const ob_session *session)
{
    uint64_t counted = session->account->host_memory, held = ob_machine_memory_held_by(session->worker);
    counted = ob_max(counted, session->account->host_memory);
    uint64_t overhead = held - ob_min(held, counted);
    session->account->host_overhead = overhead;
    return overhead;
}

uint64_t ob_principal_measure_host(const ob_supervisor *supervisor, const ob_principal *principal)
{
    uint64_t total = 0;
    const ob_session *each;
    LIST_FOREACH (each, &supervisor->sessions, entry)
        total += each->principal == principal ? measure(each) + each->account->host_memory : 0;
    return total;
}

/* Calls that could be refused have been by then. This stops a program that grows by those that cannot. */
static void enforce(ob_supervisor *supervisor, const ob_principal *principal, uint64_t limit)
{
    ob_session *each, *largest = NULL;
    uint64_t overhead = 0, most = 0;
    LIST_FOREACH (each, &supervisor->sessions, entry) {
        uint64_t own = each->principal == principal && !each->is_ending ? measure(each) : 0;
        overhead += own;
        if (own > most) {
            largest = each;
            most = own;
        }
    }
    /* A large change to mirrored memory is held twice more while it travels. */
    if (largest != NULL && overhead > ALLOWANCE && (overhead - ALLOWANCE) / 2 > limit)
        ob_session_evict(largest, "its key's sessions held far more of the server's host memory than the key allows");
}

void ob_principals_watch_host(ob_supervisor *supervisor)
{
    const ob_principal *each;
    TAILQ_FOREACH (each, &supervisor->principals, entry) {
        uint64_t limit = ob_principal_host_limit(supervisor, each);
        if (limit != 0 && each->session_count > 0)
            enforce(supervisor, each, limit);
    }
}
