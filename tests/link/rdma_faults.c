#include "rdma_faults.h"

#include <errno.h>

#include "link/rdma/rdma_transport.h"
#include "link/transports.h"
#include "pair.h"

enum { MAX_CONNECTIONS = 16 };

typedef struct victim {
    const ob_connection *connection;
    bool is_client, is_dead, is_doomed, is_cut;
    size_t left; /* until it is cut, if it is doomed */
} victim;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards all that follows */
static ob_transport faulty;
static bool is_enabled, is_stalled;
static victim victims[MAX_CONNECTIONS];
static uint64_t seed;
static unsigned cuts_wanted, cuts[2];

#define LOCKED(statement) (pthread_mutex_lock(&lock), (statement), pthread_mutex_unlock(&lock))

static victim *victim_for(const ob_connection *connection)
{
    victim *found = victims;
    while (found < victims + MAX_CONNECTIONS - 1 && found->connection != connection)
        found++;
    return found;
}

/* Every scale from a byte to a piece is as likely as another. */
static void plan_cut(victim *doomed)
{
    size_t scale = (size_t)256 << next_random(&seed) % 12;
    doomed->left = next_random(&seed) % scale;
    doomed->is_doomed = cuts_wanted > 0;
}

static ob_status establish(const ob_establishment *from, ob_connection **made, ob_error *error)
{
    ob_status status = ob_rdma_transport.establish(from, made, error);
    if (status != OB_OK)
        return status;
    (*made)->transport = &faulty;
    pthread_mutex_lock(&lock);
    victim *added = victim_for(NULL);
    *added = (victim){.connection = *made, .is_client = from->is_client, .is_dead = is_stalled};
    plan_cut(added);
    pthread_mutex_unlock(&lock);
    return OB_OK;
}

static ob_flow send_some(ob_connection *connection, const struct iovec *parts, size_t count, size_t *moved)
{
    pthread_mutex_lock(&lock);
    victim *self = victim_for(connection);
    self->is_doomed &= cuts[0] + cuts[1] < cuts_wanted;
    if (self->is_doomed && self->left == 0 && !self->is_cut) {
        self->is_cut = true;
        cuts[self->is_client]++;
    }
    struct iovec first = {parts->iov_base, ob_min(parts->iov_len, self->left)};
    ob_flow flow = OB_FLOW_MOVED;
    if (self->is_cut) {
        flow = OB_FLOW_BROKEN;
        errno = ECONNRESET;
    } else if (self->is_dead) {
        *moved = parts->iov_len;
    } else {
        flow = ob_rdma_transport.send(connection, self->is_doomed ? &first : parts, self->is_doomed ? 1 : count, moved);
        self->left -= self->is_doomed && flow == OB_FLOW_MOVED ? *moved : 0;
    }
    pthread_mutex_unlock(&lock);
    return flow;
}

static void close_connection(ob_connection *connection, bool orderly)
{
    LOCKED(victim_for(connection)->connection = NULL);
    ob_rdma_transport.close(connection, orderly);
}

/* The linker's --wrap gives these their names. NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
const ob_transport *__real_ob_transport_for(unsigned scheme);
const ob_transport *__wrap_ob_transport_for(unsigned scheme);

const ob_transport *__wrap_ob_transport_for(unsigned scheme)
{
    const ob_transport *transport = __real_ob_transport_for(scheme);
    LOCKED(transport = transport == &ob_rdma_transport && is_enabled ? &faulty : transport);
    return transport;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

void rdma_faults_enable(bool enabled)
{
    pthread_mutex_lock(&lock);
    if (faulty.establish == NULL) {
        faulty = ob_rdma_transport;
        faulty.establish = establish;
        faulty.send = send_some;
        faulty.close = close_connection;
    }
    is_enabled = enabled;
    is_stalled = false;
    cuts_wanted = cuts[0] = cuts[1] = 0;
    pthread_mutex_unlock(&lock);
}

void rdma_faults_stall(bool stalled)
{
    pthread_mutex_lock(&lock);
    is_stalled = stalled;
    for (victim *each = victims; each < victims + MAX_CONNECTIONS; each++)
        each->is_dead |= stalled;
    pthread_mutex_unlock(&lock);
}

void rdma_faults_cut_randomly(uint64_t first_seed, unsigned count)
{
    LOCKED((seed = first_seed, cuts_wanted = count));
}

unsigned rdma_faults_count(bool of_client)
{
    unsigned count;
    LOCKED(count = cuts[of_client]);
    return count;
}
