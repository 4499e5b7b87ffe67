#include "client/move/move.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/quantity.h"
#include "base/thread.h"
#include "client/model/capture.h"
#include "client/model/model.h"
#include "client/model/spares.h"
#include "client/move/source.h"
#include "client/session/parcel.h"
#include "generated/client_calls.h"
#include "job/dial.h"
#include "job/environment.h"
#include "job/standby.h"

/* Copying ahead ends when a round is this short, or no longer shrinks. */
#define SHORT_ROUND (100 * OB_MILLISECOND)
enum { MOST_ROUNDS = 5 };

/* One that was spoilt is followed by the next. The program can spoil only an attempt that copies ahead, but a thread of
 * the new worker's can spoil any, so the last is repeated. */
typedef enum attempt { WITH_CACHE, WITHOUT_CACHE, ALL_IN_THE_PAUSE } attempt;
enum { MOST_ATTEMPTS = 8 };

/* Work may be waiting for a call that the pause holds up. So it is lifted after a while, and then tried for longer. */
#define FIRST_PATIENCE (500 * OB_MILLISECOND)
#define LONGEST_WAIT_FOR_QUIET (60 * OB_SECOND)

enum { RETRY_MICROSECONDS = 20000, POLL_MICROSECONDS = 200, REDIAL_MICROSECONDS = 250000 };

typedef struct place {
    ob_address server;
    ob_key key;
    bool is_standby; /* else the session only began there */
} place;

typedef struct ob_mover {
    ob_session *session;
    ob_source source;
    place places[OB_MAX_SERVERS + 1];
    size_t place_count;
    /* Until the next move: the old link, which threads may still have been touching, and the watch by which
     * `outboard run` ends the new session if this process dies. */
    ob_job_connection former;
    attempt attempt;
    ob_error said; /* a server that stops asks again and again */

    /* From the thread that reads. */
    bool has_thread;
    _Atomic bool is_wanted, is_stopping;
    _Atomic uint64_t yard;
    ob_doorbell wanted;
} mover;

/* ---- Choosing where to go ---- */

static bool is_here(const mover *own, const place *candidate)
{
    return strcmp(ob_address_format(&candidate->server).text, own->session->connection.server) == 0;
}

static bool stands_by_here(const mover *own)
{
    for (const place *each = own->places; each < own->places + own->place_count; each++)
        if (each->is_standby && is_here(own, each))
            return true;
    return false;
}

/* The present address comes last. The first failure is the one to report. */
static ob_status find_standby(mover *own, bool may_be_here, bool uses_cache, ob_destination *to, ob_error *error)
{
    ob_status status = OB_OK;
    for (int here = 0; here <= may_be_here; here++) {
        for (const place *each = own->places; each < own->places + own->place_count; each++) {
            if (is_here(own, each) != here || (here && !each->is_standby))
                continue;
            ob_error own_error;
            if (ob_destination_open(to, &each->server, &each->key, own->session->window, own->yard, uses_cache,
                                    &own_error) == OB_OK)
                return OB_OK;
            if (status == OB_OK)
                status = (*error = own_error).status;
        }
    }
    return status != OB_OK ? status : ob_error_set(error, OB_UNREACHABLE, "it has no other standby");
}

/* ---- Copying ---- */

static ob_status copy_ahead(mover *own, ob_destination *to, ob_error *error)
{
    uint64_t before = UINT64_MAX;
    for (int round = 0; round < MOST_ROUNDS; round++) {
        int64_t started = ob_now();
        ob_status status = ob_source_ask(&own->source, OB_MOVE_COPY, (ob_move_order){0}, to, error);
        uint64_t sent = own->source.detail;
        if (ob_debug > 0)
            ob_log("copied %s ahead in %.3f s", ob_format_size(sent).text, (double)(ob_now() - started) / OB_SECOND);
        if (status != OB_OK || ob_now() - started < SHORT_ROUND || sent >= before / 2)
            return status;
        before = sent;
    }
    return OB_OK;
}

static bool await(ob_session *session, bool (*is_so)(ob_session *), int64_t deadline)
{
    for (; !is_so(session); usleep(POLL_MICROSECONDS))
        if (ob_now() > deadline || ob_session_has_ended(session))
            return false;
    return true;
}

/* The caller holds the lock. On success the gate is closed, and `to` has the whole session. */
static ob_status try_to_finish(mover *own, ob_destination *to, int64_t patience, ob_error *error)
{
    ob_session *session = own->session;
    if (ob_capture_is_any_active())
        return ob_error_set(error, OB_AGAIN, "it is in the middle of a stream capture");
    ob_ring_wake_sender(&session->ring);
    if (session->ring.overflow.size > 0 || !await(session, ob_relink_is_drained, ob_now() + patience))
        return ob_error_set(error, OB_AGAIN, "its calls do not return");
    ob_status status = ob_source_ask(&own->source, OB_MOVE_SETTLE, (ob_move_order){.patience = patience}, to, error);
    if (status != OB_OK)
        return status;
    if (!await(session, ob_relink_try_to_close, ob_now() + patience))
        return ob_error_set(error, OB_AGAIN, "it does not stop sending");
    if ((status = ob_source_ask(&own->source, OB_MOVE_FINISH, (ob_move_order){0}, to, error)) != OB_OK)
        ob_relink_open(session);
    return status;
}

/* On success the program is paused, since `*paused_at`: this thread holds the lock. */
static ob_status finish(mover *own, ob_destination *to, int64_t *paused_at, ob_error *error)
{
    int64_t patience = FIRST_PATIENCE;
    for (int64_t deadline = ob_now() + LONGEST_WAIT_FOR_QUIET;; usleep(RETRY_MICROSECONDS)) {
        ob_lock();
        *paused_at = ob_now();
        ob_status status = try_to_finish(own, to, patience, error);
        if (status == OB_OK)
            return OB_OK;
        ob_unlock();
        if (status != OB_AGAIN || ob_now() > deadline || ob_session_has_ended(own->session))
            return status;
        if (ob_now() - *paused_at >= patience)
            patience *= 2;
    }
}

static ob_status transfer(mover *own, ob_destination *to, bool *is_direct, int64_t *paused_at, ob_error *error)
{
    ob_move_order begin = {.route = to->route, .is_for_file = to->file != NULL};
    ob_status status = ob_source_ask(&own->source, OB_MOVE_BEGIN, begin, to, error);
    *is_direct = status == OB_OK && own->source.detail != 0;
    if (*is_direct)
        status = ob_destination_send(to, OB_MOVE_DIRECT, NULL, 0, error);
    if (status == OB_OK && to->file == NULL && own->attempt != ALL_IN_THE_PAUSE)
        status = copy_ahead(own, to, error);
    return status == OB_OK ? finish(own, to, paused_at, error) : status;
}

/* ---- Changing over ---- */

static bool is_news(mover *own, const ob_error *error)
{
    bool is_new = strcmp(own->said.message, error->message) != 0;
    own->said = *error;
    return is_new;
}

/* Replaces a file with a worker that has what the file held. */
static ob_status await_standby(mover *own, ob_destination *to, ob_error *error)
{
    *error = (ob_error){OB_TIMED_OUT, "no standby came up"};
    for (int64_t deadline = ob_now() + OB_USUAL_GRACE; ob_now() < deadline; usleep(REDIAL_MICROSECONDS)) {
        ob_destination found;
        if (find_standby(own, true, false, &found, error) != OB_OK) {
            if (error->status != OB_UNREACHABLE && error->status != OB_CLOSED && is_news(own, error))
                ob_log("still waiting: %s", error->message);
            continue;
        }
        if (ob_destination_pour(to, &found, error) == OB_OK) {
            ob_destination_close(to);
            *to = found;
            return OB_OK;
        }
        ob_destination_close(&found);
        if (error->status == OB_DENIED)
            break;
        if (is_news(own, error))
            ob_log("still waiting: %s", error->message);
        sleep(2);
    }
    return error->status;
}

/* The program is paused, and no notice is being read. */
static ob_status change_over(mover *own, ob_destination *to, ob_error *error)
{
    ob_session *session = own->session;
    ob_source_conclude(&own->source, OB_MOVE_LEAVE, to->file != NULL ? "its client" : to->connection.server);
    own->is_wanted = false;
    ob_link_observe(session->connection.link, NULL, NULL);
    ob_status status = to->file != NULL ? await_standby(own, to, error) : OB_OK;
    if (status != OB_OK || (status = ob_destination_send(to, OB_MOVE_COMMIT, NULL, 0, error)) != OB_OK)
        return status;
    ob_relink_exchange(session, &to->connection);
    session->operations = to->operations;
    session->model->selected.thread = UINT32_MAX;
    ob_spares_forget_runway(session);
    ob_link_shutdown(to->connection.link); /* which wakes the thread that reads */
    ob_job_connection old = to->connection;
    to->connection = own->former;
    own->former = old;
    return OB_OK;
}

static void complete(mover *own, ob_destination *to, bool is_direct, int64_t paused_at)
{
    ob_session *session = own->session;
    ob_error error;
    pthread_mutex_lock(&session->inbox.reading);
    bool has_moved = !ob_session_has_ended(session) && change_over(own, to, &error) == OB_OK;
    if (!has_moved && !ob_session_has_ended(session))
        ob_session_end(session, "lost the session as it moved, and with it all that was on the GPU: %s", error.message);
    pthread_mutex_unlock(&session->inbox.reading);
    ob_relink_open(session);
    if (has_moved) {
        ob_parcels_start(session->parcels);
        ob_log("the session has moved to %s, %s; calls waited for %.2f s, and nothing was lost",
               session->connection.server, is_direct ? "from server to server" : "through this machine",
               (double)(ob_now() - paused_at) / OB_SECOND);
    }
    own->said = (ob_error){0};
    ob_unlock();
}

static ob_status open_destination(mover *own, ob_destination *to, ob_error *error)
{
    bool uses_cache = own->attempt == WITH_CACHE && !ob_environment_is_on(OB_ENV_NO_CACHE);
    ob_status status = find_standby(own, !own->is_stopping, uses_cache, to, error);
    ob_parcels_keep_own(own->session->parcels, &to->holdings); /* the old server is to learn nothing of the rest */
    return status != OB_OK && own->is_stopping && stands_by_here(own) ? ob_destination_open_file(to, error) : status;
}

static void announce(const mover *own, const ob_destination *to)
{
    const char *here = own->session->connection.server;
    if (to->file != NULL)
        ob_log("the server at %s is stopping; keeping the session on this machine until a standby is up", here);
    else
        ob_log("moving the session from %s to %s", here, to->connection.server);
}

static void move(mover *own)
{
    ob_destination to = {0};
    ob_error error;
    bool is_direct = false;
    int64_t paused_at = 0;
    own->attempt = WITH_CACHE;
    ob_status status = open_destination(own, &to, &error);
    bool has_begun = status == OB_OK;
    if (has_begun) {
        announce(own, &to);
        status = transfer(own, &to, &is_direct, &paused_at, &error);
    }
    for (int attempts = 1; status != OB_OK && to.is_spoilt && attempts < MOST_ATTEMPTS; attempts++) {
        own->attempt = own->attempt == WITH_CACHE ? WITHOUT_CACHE : ALL_IN_THE_PAUSE;
        if (ob_debug > 0)
            ob_log("starting the move over: %s", error.message);
        ob_source_conclude(&own->source, OB_MOVE_START_OVER, "");
        ob_destination_close(&to);
        if ((status = open_destination(own, &to, &error)) == OB_OK)
            status = transfer(own, &to, &is_direct, &paused_at, &error);
    }
    if (status == OB_OK) {
        complete(own, &to, is_direct, paused_at);
    } else if (!ob_session_has_ended(own->session)) {
        if (is_news(own, &error) || has_begun || !own->is_stopping)
            ob_log("the session stays at %s: %s", own->session->connection.server, error.message);
        own->is_wanted = false;
        ob_source_conclude(&own->source, OB_MOVE_STAY, error.message);
    }
    ob_destination_close(&to);
}

static bool is_wanted(void *own)
{
    return ((mover *)own)->is_wanted;
}

static void *keep_moving(void *argument)
{
    mover *own = argument;
    while (!ob_session_has_ended(own->session)) {
        ob_doorbell_sleep(&own->wanted, is_wanted, own, -1);
        move(own);
    }
    return NULL;
}

ob_status ob_move_receive(ob_session *session, const ob_notice *notice)
{
    mover *own = session->mover;
    if (own == NULL || (notice->code == OB_MOVE_WANTED && notice->size > 0))
        return OB_INVALID;
    if (notice->code != OB_MOVE_WANTED)
        return ob_source_receive(&own->source, notice);
    own->is_stopping = notice->subject != 0;
    own->yard = notice->detail;
    own->is_wanted = true;
    ob_doorbell_ring(&own->wanted);
    own->has_thread = own->has_thread || ob_thread_start("ob-move", keep_moving, own);
    return own->has_thread ? OB_OK : OB_NO_MEMORY;
}

/* ---- Starting ---- */

/* Of several servers, each tries the standby with its own number first. */
static ob_status list_places(mover *own, const ob_servers *standbys, bool have_keys, ob_error *error)
{
    place *origin = &own->places[standbys->count];
    ob_status status = ob_servers_chosen(&origin->server, &origin->key, error);
    for (size_t i = 0; i < standbys->count; i++) {
        size_t index = (own->session->number + i) % standbys->count;
        own->places[i] = (place){standbys->addresses[index], have_keys ? standbys->keys[index] : origin->key, true};
    }
    own->place_count = standbys->count + 1;
    return status;
}

static CUresult offer(ob_thread *thread, const ob_servers *standbys, bool have_keys)
{
    ob_session *session = thread->session;
    if (session->operations.differs[OB_OP_obMoveOffer]) {
        ob_log("the session cannot move: the server at %s has another release of Outboard; install the same on both",
               session->connection.server);
        return CUDA_SUCCESS;
    }
    mover *own = calloc(1, sizeof *own);
    if (own == NULL)
        return ob_session_lack_memory(session);
    own->session = session;
    ob_source_init(&own->source, session);
    session->mover = own;
    ob_error error;
    if (list_places(own, standbys, have_keys, &error) != OB_OK)
        return ob_session_end(session, "%s", error.message);
    ob_lock();
    CUresult result = ob_submit_obMoveOffer(thread, OB_POST);
    ob_unlock();
    return result;
}

CUresult ob_move_offer(ob_thread *thread)
{
    static ob_servers standbys; /* too large for the stack of someone else's thread */
    bool have_keys;
    ob_error error;
    CUresult result = ob_standbys_read(NULL, NULL, &standbys, &have_keys, &error) != OB_OK
                          ? ob_session_end(thread->session, "%s", error.message)
                      : standbys.count > 0 ? offer(thread, &standbys, have_keys)
                                           : CUDA_SUCCESS;
    if (standbys.count > 0)
        explicit_bzero(&standbys, sizeof standbys);
    return result;
}
