/* A new wire for a lane: the client dials it, the server is handed it, and both say in a hello where they stopped. */
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/thread.h"
#include "link/admit.h"
#include "link/state.h"
#include "link/transports.h"

/* An attempt into a dead path is soon replaced, since the kernel would wait ever longer between its own. Now and then
 * one is patient, in case the path has become a slow one. */
#define QUICK_ATTEMPT (600 * OB_MILLISECOND)
#define PATIENT_ATTEMPT (4 * OB_SECOND)
#define ADOPTION_PATIENCE (10 * OB_SECOND)
enum { ATTEMPTS_A_PATIENT_ONE = 32, FEWEST_BULK_LANES = 2, MOST_BULK_LANES = 8 };

static unsigned bulk_lanes_wanted(const ob_link *link)
{
    const ob_link_settings *settings = &link->settings;
    if (!link->transport->has_lanes || settings->bulk_lanes < 0)
        return 0;
    if (settings->bulk_lanes > 0)
        return (unsigned)ob_min((size_t)settings->bulk_lanes, OB_MAX_BULK_LANES);
    cpu_set_t cores;
    size_t count = sched_getaffinity(link->process, sizeof cores, &cores) == 0 ? (size_t)CPU_COUNT(&cores) : 0;
    return (unsigned)ob_min(ob_max(count / 2, FEWEST_BULK_LANES), MOST_BULK_LANES);
}

void ob_link_open_bulk_lanes(ob_link *link, const ob_hello *server)
{
    if (atomic_load(&link->lane_count) > 1 || atomic_load(&link->large_bytes) < OB_BULK_BEFORE_LANES)
        return;
    const ob_link_settings *settings = &link->settings;
    size_t ours = bulk_lanes_wanted(link), count = ob_min(ours, server->bulk_lanes);
    if (ours > 0 && (settings->bulk_lanes != 0) != (server->insists != 0))
        count = server->insists ? server->bulk_lanes : ours;
    else if (ours > 0 && !server->insists)
        count = ob_max(count, ob_max(ob_list_length(settings->bind), 1 + ob_list_length(settings->paths)));
    for (size_t i = 1; i <= ob_min(count, OB_MAX_BULK_LANES); i++)
        ob_lane_start(&link->lanes[i]);
}

static void replace_wire(ob_lane *lane, ob_wire *wire, bool orderly)
{
    ob_link *link = lane->link;
    atomic_store(&lane->is_usable, false);
    atomic_store(&lane->is_suspect, false);
    pthread_mutex_lock(&lane->in.lock);
    pthread_mutex_lock(&lane->out.lock);
    ob_wire *old = atomic_exchange(&lane->wire, wire);
    if (lane->index == 0)
        ob_link_follow_wire(link, wire);
    if (lane->index == 0 && wire != NULL)
        atomic_store(&link->is_distant, wire->connection->is_distant);
    if (wire != NULL)
        atomic_store(&lane->hosts, (uint64_t)wire->ends.client_host << 32 | wire->ends.server_host);
    ob_inbox_withdraw(link, lane->in.frame);
    lane->in.frame = NULL;
    lane->in.done = 0;
    lane->in.is_greeted = lane->in.is_direct = false;
    atomic_store(&lane->in.has_buffered, false);
    if (wire != NULL)
        ob_lane_restart_output(lane, (ob_hello){.received = lane->in.received,
                                                .grace = link->settings.grace,
                                                .ends = wire->ends,
                                                .bulk_lanes = (uint8_t)bulk_lanes_wanted(link),
                                                .insists = link->settings.bulk_lanes != 0});
    pthread_mutex_unlock(&lane->out.lock);
    pthread_mutex_unlock(&lane->in.lock);
    ob_wire_close(old, orderly);
    ob_link_note_change(link);
}

void ob_lane_install(ob_lane *lane, ob_wire *wire)
{
    replace_wire(lane, wire, false);
}

void ob_lane_drop(ob_lane *lane, bool orderly)
{
    replace_wire(lane, NULL, orderly);
}

/* What the entry leaves out is as in the session's own address. */
static ob_address choose_path(const ob_link *link, size_t route)
{
    const ob_address *first = &link->pass.server;
    size_t choice = route % (1 + ob_list_length(link->settings.paths));
    char entry[OB_MAX_SETTING];
    ob_address other;
    if (choice == 0)
        return *first;
    ob_list_pick(link->settings.paths, choice - 1, entry);
    if (!ob_address_parse(entry, first->port, &other))
        return *first;
    if (other.host[0] == '\0')
        memcpy(other.host, first->host, sizeof other.host);
    other.scheme = first->scheme;
    return other;
}

ob_wire *ob_lane_dial(ob_lane *lane, unsigned failures, ob_dialing *dialing)
{
    const ob_link *link = lane->link;
    size_t route = lane->index + failures;
    ob_address address = choose_path(link, route);
    int64_t patience = (failures + 1) % ATTEMPTS_A_PATIENT_ONE == 0 ? PATIENT_ATTEMPT : QUICK_ATTEMPT;
    *dialing = (ob_dialing){.server = &address,
                            .settings = &link->settings,
                            .key = &link->pass.secret,
                            .key_origin = "the session",
                            .request = OB_REQUEST_JOIN,
                            .lane = (uint8_t)lane->index,
                            .session = link->pass.id,
                            .route = route,
                            .deadline = ob_now() + patience + 3 * link->first_dial_time / 2};
    ob_wire *wire = NULL;
    ob_dialing_connect(dialing, &wire);
    dialing->server = NULL;
    /* Only the address that gave the session can say that it is gone. */
    if (route % (1 + ob_list_length(link->settings.paths)) != 0) {
        dialing->outcome = 0;
        dialing->nobody_listens = false;
    }
    return wire;
}

typedef struct adoption {
    ob_lane *lane;
    int socket;
    ob_secret secret;
    uint64_t serial;
} adoption;

/* Returns the wire that is no longer wanted, if any. */
static ob_wire *offer(const adoption *job, ob_wire *wire)
{
    ob_lane *lane = job->lane;
    pthread_mutex_lock(&lane->link->lock);
    if (job->serial > lane->newest_offer && !atomic_load(&lane->link->is_stopped)) {
        ob_wire *older = lane->offered;
        lane->offered = wire;
        lane->newest_offer = job->serial;
        wire = older;
    }
    pthread_mutex_unlock(&lane->link->lock);
    ob_lane_wake(lane);
    return wire;
}

ob_wire *ob_lane_take_offer(ob_lane *lane)
{
    pthread_mutex_lock(&lane->link->lock);
    ob_wire *wire = lane->offered;
    lane->offered = NULL;
    pthread_mutex_unlock(&lane->link->lock);
    return wire;
}

static void *shake_hands(void *argument)
{
    adoption *job = argument;
    ob_link *link = job->lane->link;
    ob_establishment from = {job->socket,          false, &job->secret, &link->settings, ob_now() + ADOPTION_PATIENCE,
                             job->lane->index != 0};
    ob_wire *wire = NULL;
    if (ob_wire_open(link->transport, &from, &wire, NULL) == OB_OK && ob_wire_handshake(wire, from.deadline) == OB_OK)
        wire = offer(job, wire);
    ob_wire_close(wire, false);
    explicit_bzero(job, sizeof *job);
    free(job);
    ob_link_release(link);
    return NULL;
}

void ob_link_adopt(ob_link *link, int socket, unsigned lane, const ob_secret *secret)
{
    adoption *job = malloc(sizeof *job);
    if (job != NULL && ob_lane_start(&link->lanes[lane])) {
        pthread_mutex_lock(&link->lock);
        *job = (adoption){&link->lanes[lane], socket, *secret, ++link->lanes[lane].offers};
        pthread_mutex_unlock(&link->lock);
        ob_link_hold(link);
        if (ob_thread_start("ob-handshake", shake_hands, job))
            return;
        atomic_fetch_sub(&link->holders, 1);
    }
    free(job);
    close(socket);
}

ob_link *ob_link_accept(int socket, unsigned scheme, const ob_secret *secret, const ob_link_settings *settings)
{
    ob_link *link = ob_link_new(ob_transport_for(scheme), settings);
    if (link != NULL && ob_lane_start(ob_link_main_lane(link))) {
        ob_link_adopt(link, socket, 0, secret);
        return link;
    }
    if (link != NULL)
        ob_link_release(link);
    close(socket);
    return NULL;
}
