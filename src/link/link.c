/* A link's life: opening, waiting, failing and closing. */
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "link/state.h"

#define DEFAULT_GRACE (600 * OB_SECOND)
#define DEFAULT_SILENCE (10 * OB_SECOND)
#define EXIT_PATIENCE (20 * OB_MILLISECOND)
#define SHORT_LINGER (2 * OB_SECOND)

static void close_descriptor(int *fd)
{
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
}

static void close_own_descriptors(ob_link *link)
{
    close_descriptor(&link->descriptor);
    close_descriptor(&link->signal_fd);
    for (size_t i = 0; i < OB_COUNT(link->lanes); i++)
        close_descriptor(&link->lanes[i].wake_fd);
}

ob_link *ob_link_new(const ob_transport *transport, const ob_link_settings *settings)
{
    ob_link *link = aligned_alloc(_Alignof(ob_link), sizeof *link);
    if (link == NULL)
        return NULL;
    /* The short locks spin a little before they sleep. */
    *link = (ob_link){.transport = transport,
                      .settings = *settings,
                      .has_own_grace = settings->grace > 0,
                      .process = getpid(),
                      .holders = 1,
                      .input_fd = -1,
                      .lock = PTHREAD_MUTEX_INITIALIZER,
                      .pool.lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP,
                      .inbox.lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP};
    link->settings.grace = settings->grace > 0 ? settings->grace : DEFAULT_GRACE;
    link->settings.silence = settings->silence > 0 ? settings->silence : DEFAULT_SILENCE;
    for (unsigned i = 0; i < OB_COUNT(link->lanes); i++)
        link->lanes[i] = (ob_lane){.link = link,
                                   .index = i,
                                   .wake_fd = -1,
                                   .out.lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP,
                                   .in.lock = PTHREAD_MUTEX_INITIALIZER};
    link->descriptor = ob_fd_above_stdio(epoll_create1(EPOLL_CLOEXEC));
    link->signal_fd = ob_fd_above_stdio(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (epoll_ctl(link->descriptor, EPOLL_CTL_ADD, link->signal_fd, &(struct epoll_event){.events = EPOLLIN}) != 0) {
        ob_link_release(link);
        return NULL;
    }
    return link;
}

void ob_link_hold(ob_link *link)
{
    atomic_fetch_add(&link->holders, 1);
}

void ob_link_release(ob_link *link)
{
    if (atomic_fetch_sub(&link->holders, 1) > 1)
        return;
    for (ob_lane *lane = link->lanes; lane < link->lanes + OB_COUNT(link->lanes); lane++) {
        ob_wire_close(lane->offered, false);
        ob_frame_free_list(&link->pool, lane->out.oldest);
        ob_frame_free_list(&link->pool, atomic_load(&lane->handed));
    }
    ob_message_free(link, link->current);
    ob_inbox_clear(link);
    link->pool.was_used = false;
    ob_frame_pool_trim(&link->pool);
    close_own_descriptors(link);
    explicit_bzero(&link->pass, sizeof link->pass);
    free(link);
}

void ob_link_signal(ob_link *link)
{
    if (!atomic_load(&link->is_signalled) && !atomic_exchange(&link->is_signalled, true))
        eventfd_write(link->signal_fd, 1);
}

void ob_link_note_change(ob_link *link)
{
    atomic_fetch_add(&link->changes, 1);
    ob_doorbell_ring(&link->changed);
}

typedef struct sighting {
    const ob_link *link;
    unsigned seen;
} sighting;

static bool has_changed(void *argument)
{
    const sighting *last = argument;
    return atomic_load(&last->link->changes) != last->seen;
}

bool ob_link_await_change(ob_link *link, unsigned seen, int64_t deadline)
{
    int64_t left = deadline - ob_now();
    return left > 0 && ob_doorbell_sleep(&link->changed, has_changed, &(sighting){link, seen},
                                         deadline == OB_NO_DEADLINE ? -1 : left);
}

bool ob_link_await_peer(ob_link *link, unsigned seen, int64_t deadline)
{
    if (atomic_fetch_add(&link->waiting_for_peer, 1) == 0)
        ob_lane_wake(ob_link_main_lane(link));
    bool changed = ob_link_await_change(link, seen, deadline);
    atomic_fetch_sub(&link->waiting_for_peer, 1);
    return changed;
}

void ob_link_note_large(ob_link *link, size_t size)
{
    /* A distant main lane is slow to clear, so a long transfer leaves it as soon as it can. */
    if (size > OB_LONG_TRANSFER && atomic_load(&link->is_distant))
        size = OB_BULK_BEFORE_LANES;
    uint64_t before = atomic_fetch_add(&link->large_bytes, size);
    if (before < OB_BULK_BEFORE_LANES && before + size >= OB_BULK_BEFORE_LANES)
        ob_lane_wake(ob_link_main_lane(link));
}

void ob_link_observe(ob_link *link, ob_link_observer observer, void *context)
{
    pthread_mutex_lock(&link->lock);
    link->observer = observer;
    link->observer_context = context;
    if (link->is_lost && observer != NULL)
        observer(context, OB_LINK_LOST, ob_link_failure(link));
    pthread_mutex_unlock(&link->lock);
}

void ob_link_tell_observer(ob_link *link, ob_link_event event, const char *why)
{
    pthread_mutex_lock(&link->lock);
    link->is_lost |= event == OB_LINK_LOST;
    if (link->observer != NULL)
        link->observer(link->observer_context, event, why);
    pthread_mutex_unlock(&link->lock);
}

void ob_link_fail(ob_link *link, const char *why)
{
    const char *none = NULL;
    atomic_compare_exchange_strong(&link->failure, &none, why);
    ob_link_note_change(link);
}

ob_status ob_link_stop(ob_link *link, const char *why)
{
    ob_link_fail(link, why);
    if (!atomic_exchange(&link->is_stopped, true)) {
        ob_link_note_change(link);
        ob_link_signal(link);
        ob_lane_wake(ob_link_main_lane(link)); /* which wakes the others */
    }
    return OB_CLOSED;
}

ob_status ob_link_end(ob_link *link, const char *why)
{
    ob_link_fail(link, why);
    atomic_store(&link->is_ended, true);
    return ob_link_stop(link, why);
}

bool ob_link_has_failed(const ob_link *link)
{
    return atomic_load(&link->failure) != NULL;
}

const char *ob_link_failure(const ob_link *link)
{
    const char *why = atomic_load(&link->failure);
    return why != NULL ? why : "no failure";
}

bool ob_link_ran_out(const ob_link *link)
{
    return strcmp(ob_link_failure(link), OB_NO_MEMORY_FOR_MESSAGE) == 0;
}

const ob_address *ob_link_peer(const ob_link *link)
{
    return &link->pass.server;
}

bool ob_link_has_bulk_lanes(const ob_link *link)
{
    return atomic_load(&link->lane_count) > 1;
}

ob_link_statistics ob_link_measure(ob_link *link)
{
    ob_lane *lane = ob_link_main_lane(link);
    ob_link_statistics now = {.resumptions = link->resumptions,
                              .striped = link->striped,
                              .copied = link->copied,
                              .placed = link->placed,
                              .is_connected = lane->is_usable};
    for (size_t i = 1; i < OB_COUNT(link->lanes); i++)
        now.bulk_lanes += atomic_load(&link->lanes[i].is_usable);
    pthread_mutex_lock(&lane->out.lock);
    now.retained = lane->out.retained + link->retained;
    pthread_mutex_unlock(&lane->out.lock);
    return now;
}

static void say_goodbye(ob_link *link)
{
    ob_lane *lane = ob_link_main_lane(link);
    ob_frame *goodbye =
        ob_frame_new(&link->pool, (ob_frame_header){.kind = OB_FRAME_GOODBYE, .flags = OB_FRAME_URGENT}, 0);
    if (goodbye == NULL) {
        ob_link_stop(link, OB_NO_MEMORY_FOR_MESSAGE);
        return;
    }
    pthread_mutex_lock(&lane->out.lock);
    link->goodbye_number = goodbye->header.number = ++link->last_number;
    ob_lane_enqueue(lane, goodbye);
    ob_lane_transmit(lane);
    pthread_mutex_unlock(&lane->out.lock);
}

void ob_link_shutdown(ob_link *link)
{
    if (atomic_load(&link->is_ended))
        return;
    ob_link_fail(link, "closed at this end");
    if (!atomic_exchange(&link->has_left, true))
        say_goodbye(link); /* first, because a receiver that hears of the end may exit */
    atomic_store(&link->is_ended, true);
    ob_link_note_change(link);
    ob_link_signal(link);
    ob_lane_wake(ob_link_main_lane(link));
}

void ob_link_expect_exit(ob_link *link)
{
    if (link->process != getpid())
        return;
    ob_lane *lane = ob_link_main_lane(link);
    atomic_store(&link->is_exiting, true);
    atomic_store(&lane->report_is_due, true);
    /* With a limit: `exit` may have been called from a signal handler that interrupted the lock's holder. */
    for (int64_t deadline = ob_now() + EXIT_PATIENCE; pthread_mutex_trylock(&lane->out.lock) != 0; sched_yield()) {
        if (ob_now() > deadline)
            return;
    }
    ob_lane_transmit(lane);
    pthread_mutex_unlock(&lane->out.lock);
}

/* The main lane's thread stops the link once the goodbye is acknowledged. */
static void linger(ob_link *link)
{
    for (;;) {
        unsigned seen = atomic_load(&link->changes);
        bool is_delivering =
            ob_link_acknowledged(link) + 1 < link->goodbye_number && ob_link_main_lane(link)->is_usable;
        if (atomic_load(&link->is_stopped) ||
            !ob_link_await_peer(link, seen, ob_now() + SHORT_LINGER + (is_delivering ? link->settings.silence : 0)))
            return;
    }
}

static bool has_no_wire(void *argument)
{
    const ob_link *link = argument;
    for (size_t i = 0; i < OB_COUNT(link->lanes); i++) {
        if (atomic_load(&link->lanes[i].wire) != NULL)
            return false;
    }
    return true;
}

void ob_link_close(ob_link *link)
{
    /* In the child of a fork, nothing that the link's threads were changing can be trusted. */
    if (link == NULL || link->process != getpid())
        return;
    ob_link_observe(link, NULL, NULL);
    ob_link_shutdown(link);
    linger(link);
    ob_link_reclaim(link);
    ob_doorbell_sleep(&link->changed, has_no_wire, link, SHORT_LINGER);
    ob_link_release(link);
}

void ob_link_abandon(ob_link *link)
{
    if (link->process == getpid()) {
        ob_link_end(link, "abandoned at this end");
        return;
    }
    atomic_store(&link->failure, "the connection belongs to the parent process");
    atomic_store(&link->is_ended, true);
    atomic_store(&link->is_stopped, true);
    for (size_t i = 0; i < OB_COUNT(link->lanes); i++) {
        ob_wire *wire = atomic_exchange(&link->lanes[i].wire, NULL);
        if (wire != NULL)
            link->transport->abandon(wire->connection);
    }
    close_own_descriptors(link);
}
