/* A lane's thread. It sends heartbeats, notices a cut, and waits or dials for the next wire. On a bulk lane it does all
 * the reading and writing; on the main lane, only what the callers have left undone. */
#include <errno.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/thread.h"
#include "link/state.h"

/* A path is dead after this many beats with nothing heard, which is noticed within one more. */
enum { SILENT_BEATS = 4 };

/* While pieces arrive on other lanes, a heartbeat may just be queued behind them in some buffer on the way. */
enum { CROWDED_OUT_BEATS = 30 };

/* While callers are reading the main lane, its thread only looks in this often, and so never races them for a message.
 */
#define LOOK_INTERVAL (10 * OB_MILLISECOND)

#define ROUTE_INTERVAL (500 * OB_MILLISECOND)
#define FIRST_WIRE_PATIENCE (10 * OB_SECOND)
#define LEAVING_PATIENCE (2 * OB_SECOND)
#define LOCAL_RESET_PATIENCE (500 * OB_MILLISECOND)

/* A cut is announced only after this, so that a server that has died gets one line and not two. */
#define ANNOUNCEMENT_DELAY (500 * OB_MILLISECOND)

#define LONGEST_PAUSE (200 * OB_MILLISECOND)
#define UNOPENED_LANE_PAUSE (5 * OB_SECOND)

typedef struct keeper {
    ob_lane *lane;
    ob_link *link;
    bool is_main;
    bool was_ever_up;
    ob_hello hello; /* the peer's latest */

    int64_t next_beat, next_look; /* no look is planned if 0 */
    int64_t next_route_check;
    uint64_t heard_at_beat, heard_at_look, pieces_at_beat;
    unsigned silent_beats;
    bool reads_eagerly; /* because no caller does */

    const char *cut; /* why it is down, or null */
    bool cut_is_announced;
    bool peer_may_be_dead; /* the peer's own host reset the wire */
    int64_t cut_at, give_up_at, next_dial;
    unsigned failures;
} keeper;

static int64_t earlier(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

void ob_lane_wake(ob_lane *lane)
{
    eventfd_write(lane->wake_fd, 1);
}

static void announce_cut(keeper *self)
{
    if (self->is_main && self->cut != NULL && !self->cut_is_announced && !atomic_load(&self->link->has_left) &&
        !atomic_load(&self->link->is_stopped)) {
        self->cut_is_announced = true;
        ob_link_tell_observer(self->link, OB_LINK_CUT, self->cut);
    }
}

static void note_cut(keeper *self, const char *why)
{
    ob_link *link = self->link;
    atomic_store(&self->lane->is_usable, false);
    if (self->cut != NULL)
        return;
    self->cut = why;
    self->cut_at = ob_now();
    /* The server may have noticed later than we did. */
    int64_t grace = link->settings.grace;
    if (link->is_client && self->hello.grace > 0)
        grace = earlier(self->hello.grace, link->has_own_grace ? grace : INT64_MAX / 4) +
                (link->has_own_grace ? 0 : link->settings.silence);
    if (!self->is_main && !(link->is_client && self->was_ever_up))
        self->give_up_at = OB_NO_DEADLINE;
    else if (self->was_ever_up || link->is_client)
        self->give_up_at = self->cut_at + grace;
    for (unsigned i = 1; self->is_main && link->is_client && i < atomic_load(&link->lane_count); i++) {
        atomic_store(&link->lanes[i].is_suspect, true);
        ob_lane_wake(&link->lanes[i]);
    }
}

static void note_up(keeper *self)
{
    if (self->cut != NULL && self->was_ever_up) {
        atomic_fetch_add(&self->link->resumptions, 1);
        announce_cut(self);
    }
    if (self->cut_is_announced)
        ob_link_tell_observer(self->link, OB_LINK_RESUMED, self->cut);
    self->cut = NULL;
    self->cut_is_announced = self->peer_may_be_dead = false;
    self->was_ever_up = true;
    self->failures = 0;
    self->next_dial = 0;
    self->give_up_at = OB_NO_DEADLINE;
    atomic_store(&self->lane->usable_since, ob_now());
    atomic_store(&self->lane->is_usable, true);
    ob_link_note_change(self->link);
}

static void install(keeper *self, ob_wire *wire)
{
    if (atomic_load(&self->lane->wire) != NULL)
        note_cut(self, "the peer connected anew");
    ob_lane_install(self->lane, wire);
    self->silent_beats = 0;
}

/* Neither end ever closes a wire in order while its link lives, so only a relay or the end of a process does that. A
 * process that dies with bytes unread resets its wires instead; on one host, nothing else is likely to. */
static void lose_wire(keeper *self, ob_wire *wire)
{
    ob_lane *lane = self->lane;
    pthread_mutex_lock(&lane->in.lock);
    for (uint64_t before = lane->in.heard - 1; before != lane->in.heard;) {
        before = lane->in.heard;
        ob_lane_ingest(lane, false);
    }
    pthread_mutex_lock(&lane->out.lock); /* so a writer that was told of a reset has noted it */
    int trouble = atomic_load(&wire->trouble);
    bool is_direct = self->is_main && lane->in.is_direct, is_local = wire->is_local;
    self->was_ever_up |= lane->in.is_greeted;
    pthread_mutex_unlock(&lane->out.lock);
    pthread_mutex_unlock(&lane->in.lock);

    ob_lane_drop(lane, false);
    note_cut(self, ob_wire_explain(trouble));
    self->peer_may_be_dead = is_direct && trouble == ECONNRESET;
    if (trouble == EFAULT || (is_direct && trouble == OB_WIRE_CLOSED) ||
        (self->is_main && atomic_load(&self->link->peer_is_exiting)))
        ob_link_stop(self->link, self->cut);
    else if (self->peer_may_be_dead && is_local && !self->link->is_client)
        self->give_up_at = earlier(self->give_up_at, ob_now() + LOCAL_RESET_PATIENCE);
}

static const char *explain_ending(ob_link *link, const char *reason)
{
    if (reason[0] == '\0')
        return "the server was restarted, or has ended the session";
    snprintf(link->ending, sizeof link->ending, "the server has ended the session: %s", reason);
    return link->ending;
}

static void dial(keeper *self)
{
    ob_dialing dialing;
    int64_t started = ob_now();
    ob_wire *wire = ob_lane_dial(self->lane, self->failures, &dialing);
    int64_t pause = earlier(LONGEST_PAUSE, OB_MILLISECOND << ob_min(self->failures, 10));
    if (!self->is_main && !self->was_ever_up && pause == LONGEST_PAUSE)
        pause = UNOPENED_LANE_PAUSE;
    self->next_dial = started + pause;
    self->failures++; /* until the peer says hello */
    if (wire != NULL)
        install(self, wire);
    else if (self->is_main && dialing.outcome == OB_OUTCOME_NO_SESSION)
        ob_link_stop(self->link, explain_ending(self->link, dialing.reason));
    else if (dialing.nobody_listens && self->peer_may_be_dead)
        ob_link_stop(self->link, self->cut);
    /* Otherwise it may be a firewall that refuses, and only for now. */
    self->peer_may_be_dead &= ob_now() - self->cut_at < ANNOUNCEMENT_DELAY;
}

/* Beats are counted rather than timed, so that a process that was itself stopped does not blame its peer. */
static void beat(keeper *self, ob_wire *wire, uint64_t heard)
{
    atomic_store(&self->lane->report_is_due, true);
    self->silent_beats = heard == self->heard_at_beat ? self->silent_beats + 1 : 0;
    self->heard_at_beat = heard;
    uint64_t pieces = atomic_load(&self->link->pieces_received);
    bool is_crowded = pieces != self->pieces_at_beat;
    self->pieces_at_beat = pieces;
    if (self->silent_beats < (is_crowded ? CROWDED_OUT_BEATS : SILENT_BEATS))
        return;
    /* The server keeps the wire, which works again if the client was merely stopped. */
    if (self->link->is_client)
        ob_wire_note_trouble(wire, ETIMEDOUT);
    note_cut(self, ob_wire_explain(ETIMEDOUT));
    announce_cut(self);
}

/* Returns when to do so again. */
static int64_t check_route(keeper *self, ob_wire *wire, int64_t now)
{
    const ob_transport *transport = self->link->transport;
    if (!self->is_main || !self->link->is_client || wire->is_local || transport->check_route == NULL)
        return OB_NO_DEADLINE;
    if (now < self->next_route_check)
        return self->next_route_check;
    ob_route route = transport->check_route(wire->connection);
    if (route == OB_ROUTE_LOST)
        ob_wire_note_trouble(wire, EADDRNOTAVAIL);
    else if (route == OB_ROUTE_CHANGED)
        atomic_store(&self->lane->report_is_due, true); /* only sending shows whether it still works */
    return self->next_route_check = now + ROUTE_INTERVAL;
}

static bool is_needed_to_read(const keeper *self)
{
    return !self->is_main || self->reads_eagerly || !atomic_load(&self->lane->is_usable) ||
           atomic_load(&self->link->waiting_for_peer) > 0 || atomic_load(&self->link->is_ended);
}

/* Returns false if there is more to read already. Leaves `wait` alone unless input is to end the sleep. */
static bool read_input(keeper *self, ob_wire *wire, bool beat_is_due, bool look_is_due, struct pollfd *wait)
{
    ob_lane *lane = self->lane;
    bool is_needed = is_needed_to_read(self);
    if (!is_needed && !beat_is_due && !look_is_due && self->next_look != 0)
        return true;
    /* A caller that holds the lock is reading, and sleeping on the lock would cost it a system call. */
    if (is_needed || beat_is_due || !look_is_due) {
        pthread_mutex_lock(&lane->in.lock);
    } else if (pthread_mutex_trylock(&lane->in.lock) != 0) {
        self->next_look = ob_now() + LOOK_INTERVAL;
        return true;
    }
    uint64_t before = lane->in.heard;
    if (is_needed || beat_is_due || look_is_due)
        ob_lane_ingest(lane, false);
    uint64_t heard = lane->in.heard;
    bool is_greeted = lane->in.is_greeted;
    if (is_greeted)
        self->hello = lane->in.hello;
    self->reads_eagerly = heard - before >= OB_TLS_RECORD;
    if (heard != self->heard_at_look && self->next_look == 0)
        self->next_look = ob_now() + LOOK_INTERVAL;
    if (look_is_due) {
        self->next_look = heard != self->heard_at_look ? ob_now() + LOOK_INTERVAL : 0;
        self->heard_at_look = heard;
    }
    if (!self->is_main)
        self->next_look = 0;
    else
        atomic_store(&lane->is_dozing, self->next_look == 0);
    bool may_sleep = (self->next_look != 0 && !is_needed_to_read(self)) || ob_wire_watch(wire, POLLIN, wait);
    self->reads_eagerly |= !may_sleep;
    pthread_mutex_unlock(&lane->in.lock);

    if (heard != self->heard_at_beat)
        self->silent_beats = 0;
    if (beat_is_due)
        beat(self, wire, heard);
    if (is_greeted && self->silent_beats < SILENT_BEATS && !atomic_load(&lane->is_usable))
        note_up(self);
    return may_sleep;
}

static bool write_output(keeper *self, ob_wire *wire, bool reports_news, struct pollfd *wait)
{
    ob_lane *lane = self->lane;
    pthread_mutex_lock(&lane->out.lock);
    if (reports_news && ob_lane_has_news(lane))
        atomic_store(&lane->report_is_due, true);
    ob_lane_transmit(lane);
    bool may_sleep = !lane->out.is_blocked || ob_wire_watch(wire, POLLOUT, wait);
    pthread_mutex_unlock(&lane->out.lock);
    if (self->is_main)
        return may_sleep;
    atomic_store(&lane->is_dozing, true);
    return may_sleep && atomic_load(&lane->handed) == NULL;
}

static void stop_if_parted(keeper *self)
{
    ob_link *link = self->link;
    uint64_t goodbye = atomic_load(&link->goodbye_number);
    if (goodbye != 0 && ob_link_acknowledged(link) >= goodbye)
        ob_link_stop(link, ob_link_failure(link));
    if (!atomic_load(&link->peer_has_left))
        return;
    pthread_mutex_lock(&link->inbox.lock);
    bool has_all = link->inbox.partial == NULL;
    pthread_mutex_unlock(&link->inbox.lock);
    if (has_all) {
        pthread_mutex_lock(&self->lane->out.lock);
        atomic_store(&self->lane->report_is_due, true);
        ob_lane_transmit(self->lane);
        pthread_mutex_unlock(&self->lane->out.lock);
        ob_link_stop(link, ob_link_failure(link));
    } else if (self->cut != NULL) {
        self->give_up_at = earlier(self->give_up_at, self->cut_at + LEAVING_PATIENCE);
    }
}

/* Does what is due, and returns until when it may sleep. */
static int64_t work(keeper *self, struct pollfd *input, struct pollfd *output)
{
    ob_lane *lane = self->lane;
    ob_link *link = self->link;
    ob_wire *wire = link->is_client ? NULL : ob_lane_take_offer(lane);
    if (wire != NULL)
        install(self, wire);
    int64_t now = ob_now();
    bool beat_is_due = now >= self->next_beat, look_is_due = self->next_look != 0 && now >= self->next_look;
    if (beat_is_due) {
        self->next_beat = now + link->settings.silence / (SILENT_BEATS + 1);
        if (self->is_main)
            ob_frame_pool_trim(&link->pool);
    }
    bool may_sleep = true;
    int64_t until = self->next_beat;
    if ((wire = atomic_load(&lane->wire)) != NULL) {
        if (atomic_load(&lane->is_suspect))
            ob_wire_note_trouble(wire, ENETRESET);
        until = earlier(until, check_route(self, wire, now));
        may_sleep = read_input(self, wire, beat_is_due, look_is_due, input);
        may_sleep &= write_output(self, wire, look_is_due, output);
        if (atomic_load(&wire->trouble) != 0) {
            lose_wire(self, wire);
            return 0;
        }
    }
    if (self->is_main)
        stop_if_parted(self);
    if (self->is_main && link->is_client && self->was_ever_up)
        ob_link_open_bulk_lanes(link, &self->hello);
    if (wire == NULL && link->is_client && now >= self->next_dial && !atomic_load(&link->is_stopped)) {
        dial(self);
        may_sleep = false;
    }
    if (now >= self->give_up_at)
        ob_link_stop(link, self->peer_may_be_dead ? self->cut : "the connection did not come back in time");

    until = earlier(until, self->give_up_at);
    if (self->is_main && self->cut != NULL && !self->cut_is_announced) {
        if (ob_now() >= self->cut_at + ANNOUNCEMENT_DELAY)
            announce_cut(self);
        else
            until = earlier(until, self->cut_at + ANNOUNCEMENT_DELAY);
    }
    if (wire == NULL && link->is_client)
        until = earlier(until, self->next_dial);
    if (wire != NULL && self->next_look != 0)
        until = earlier(until, self->next_look);
    return may_sleep ? until : 0;
}

static void leave(keeper *self)
{
    ob_link *link = self->link;
    uint64_t goodbye = atomic_load(&link->goodbye_number);
    ob_lane_drop(self->lane, goodbye != 0 || atomic_load(&link->peer_has_left));
    ob_wire_close(ob_lane_take_offer(self->lane), false);
    if (self->is_main) {
        pthread_mutex_lock(&link->lock);
        for (unsigned i = 1; i < atomic_load(&link->lane_count); i++)
            ob_lane_wake(&link->lanes[i]);
        pthread_mutex_unlock(&link->lock);
        if (!atomic_load(&link->is_ended) && !atomic_load(&link->has_left))
            ob_link_tell_observer(link, OB_LINK_LOST, ob_link_failure(link));
    }
    ob_link_release(link);
}

static void *keep(void *argument)
{
    ob_lane *lane = argument;
    keeper self = {.lane = lane, .link = lane->link, .is_main = lane->index == 0, .give_up_at = OB_NO_DEADLINE};
    if (self.is_main && !self.link->is_client)
        self.give_up_at = ob_now() + FIRST_WIRE_PATIENCE;
    if (!self.is_main)
        ob_link_settings_pin(&self.link->settings, lane->index - 1);
    while (!atomic_load(&self.link->is_stopped)) {
        enum { WAKE, INPUT, OUTPUT };
        struct pollfd waits[] = {[WAKE] = {.fd = lane->wake_fd, .events = POLLIN}, [INPUT].fd = -1, [OUTPUT].fd = -1};
        int64_t until = work(&self, &waits[INPUT], &waits[OUTPUT]);
        if (until != 0 && !atomic_load(&self.link->is_stopped))
            ob_fd_poll(waits, OB_COUNT(waits), until);
        if (!self.is_main)
            atomic_store(&lane->is_dozing, false);
        if (waits[WAKE].revents & POLLNVAL)
            ob_link_stop(self.link, ob_wire_explain(EBADF));
        else if (waits[WAKE].revents != 0)
            eventfd_read(lane->wake_fd, &(eventfd_t){0});
        /* The callers get the first chance at what has come. */
        if (self.is_main && waits[INPUT].revents != 0 && self.next_look == 0)
            self.next_look = ob_now() + LOOK_INTERVAL;
    }
    leave(&self);
    return NULL;
}

static bool start_thread(ob_lane *lane)
{
    ob_link *link = lane->link;
    if (lane->wake_fd < 0 && (lane->wake_fd = ob_fd_above_stdio(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK))) < 0)
        return false;
    ob_link_hold(link);
    if (!ob_thread_start(lane->index == 0 ? "ob-link" : "ob-lane", keep, lane)) {
        atomic_fetch_sub(&link->holders, 1);
        return false;
    }
    if (atomic_load(&link->lane_count) <= lane->index)
        atomic_store(&link->lane_count, lane->index + 1);
    return true;
}

bool ob_lane_start(ob_lane *lane)
{
    pthread_mutex_lock(&lane->link->lock);
    bool runs = !atomic_load(&lane->link->is_stopped) && (lane->is_started || (lane->is_started = start_thread(lane)));
    pthread_mutex_unlock(&lane->link->lock);
    return runs;
}
