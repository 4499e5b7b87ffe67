/* The table of sessions and their workers. */
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/quantity.h"
#include "supervisor/process/spawn.h"
#include "supervisor/state.h"
#include "supervisor/store_host.h"

/* What a key with a limit on sessions may have of the other kinds, for each session. A program has its NVML too. */
enum { OTHERS_A_SESSION = 16 };

/* For a worker to tell its client why the session ends. */
enum { FAREWELL_SECONDS = 2 };

/* A link waits this much longer than its session is kept, so that the supervisor ends it, and says why. */
#define LINK_SLACK (2 * OB_SECOND)

static const char *role_for(uint16_t request)
{
    switch (request) {
    case OB_REQUEST_CUDA:
        return OB_ROLE_CUDA;
    case OB_REQUEST_NVML:
        return OB_ROLE_NVML;
    case OB_REQUEST_SMI:
        return OB_ROLE_SMI;
    case OB_REQUEST_STATUS:
        return OB_ROLE_STATUS;
    default:
        return NULL;
    }
}

static void give_grace(ob_session *session)
{
    event_add(session->kill_timer, &(struct timeval){.tv_usec = OB_WORKER_GRACE_MS * 1000L});
}

static void kill_worker(evutil_socket_t fd, short events, void *argument)
{
    (void)fd, (void)events;
    ob_session *session = argument;
    if (session->account->is_storing && session->why_evicted == NULL &&
        session->graces++ < OB_STORING_GRACE_MS / OB_WORKER_GRACE_MS)
        give_grace(session);
    else
        kill(session->worker, SIGKILL);
}

/* The worker may write anything. One that writes less than a whole question is not heard again. */
static void answer_worker(evutil_socket_t channel, short events, void *argument)
{
    (void)events;
    ob_session *session = argument;
    ob_shortage shortage;
    if (recv(channel, &shortage, sizeof shortage, MSG_DONTWAIT) != sizeof shortage || shortage.of >= OB_RESOURCES)
        event_del(session->asking);
    else
        session->account->room_answer = ob_shortage_answer(session->supervisor, session, &shortage);
}

static bool listen_to_worker(ob_session *session)
{
    session->asking =
        event_new(session->supervisor->loop, session->channel, EV_READ | EV_PERSIST, answer_worker, session);
    return session->asking != NULL && event_add(session->asking, NULL) == 0;
}

static void free_session(ob_session *session)
{
    if (session != NULL && session->asking != NULL)
        event_free(session->asking);
    if (session != NULL && session->kill_timer != NULL)
        event_free(session->kill_timer);
    if (session != NULL && session->account != NULL)
        ob_principal_close_account(session->principal, session->account);
    free(session);
}

static ob_log_fields about(const ob_session *session, const char *event)
{
    return (ob_log_fields){event, session->principal->terms.name, session->client, session->number};
}

ob_status ob_session_check_room(const ob_supervisor *supervisor, const ob_principal *principal, uint16_t request,
                                ob_error *error)
{
    size_t limit = principal->terms.sessions, others = 0;
    const ob_session *each;
    LIST_FOREACH (each, &supervisor->sessions, entry)
        others += each->principal == principal && !ob_session_is_cuda(each) && each->account->cut_at == 0;
    if (limit != 0 && (request == OB_REQUEST_CUDA ? ob_disconnected_count_slots(supervisor, principal, false) >= limit
                                                  : others >= limit * OTHERS_A_SESSION))
        return ob_error_set(error, OB_AGAIN,
                            "the key %s is at its limit of %zu session%s; end a program, or see `outboard status`",
                            principal->terms.name, limit, limit == 1 ? "" : "s");
    if (supervisor->session_count >= OB_MAX_SESSIONS)
        return ob_error_set(error, OB_AGAIN, "the limit of %d sessions is reached; try again when one has ended",
                            OB_MAX_SESSIONS);
    return OB_OK;
}

static bool start_worker(ob_supervisor *supervisor, ob_session *session, const ob_worker_config *config)
{
    ob_worker_config_files files = {session->principal->accounting_fd, supervisor->locks};
    if (ob_session_is_cuda(session) &&
        ob_spare_worker_take(supervisor, config, files, &session->worker, &session->channel))
        return true;
    if ((session->worker = ob_spawn(role_for(session->request), supervisor->driver_path, &session->channel)) < 0)
        return false;
    if (!ob_worker_config_send(session->channel, config, files))
        shutdown(session->channel, SHUT_RDWR); /* it leaves, and the client tries again */
    if (session->request == OB_REQUEST_STATUS)
        ob_status_send(supervisor, session->principal, session->channel);
    return true;
}

ob_session *ob_session_start(ob_supervisor *supervisor, ob_principal *principal, const char *client,
                             const ob_transcript *transcript, const ob_secret *secret, ob_error *error)
{
    uint16_t request = transcript->client.request;
    if (role_for(request) == NULL) {
        ob_error_set(error, OB_VERSION, "the request is unknown to this server; upgrade Outboard there");
        return NULL;
    }
    ob_worker_config config;
    if (ob_session_check_room(supervisor, principal, request, error) != OB_OK ||
        ob_worker_config_make(supervisor, principal, &config, error) != OB_OK)
        return NULL;
    config.session = request == OB_REQUEST_CUDA ? supervisor->sessions_started + 1 : 0;
    ob_session *session = malloc(sizeof *session);
    if (session != NULL)
        *session = (ob_session){.id = transcript->server.session,
                                .secret = *secret,
                                .principal = principal,
                                .request = request,
                                .number = config.session,
                                .release = OB_VERSION_STRING,
                                .supervisor = supervisor,
                                .started_at = ob_now()};
    if (session == NULL || (session->kill_timer = evtimer_new(supervisor->loop, kill_worker, session)) == NULL ||
        (session->account = ob_principal_open_account(supervisor, principal, &config.account)) == NULL ||
        !start_worker(supervisor, session, &config)) {
        ob_error_set(error, OB_SYSTEM, "a worker could not start (%s); raise the server's limits", strerror(errno));
        free_session(session);
        return NULL;
    }
    snprintf(session->client, sizeof session->client, "%s", client);
    LIST_INSERT_HEAD(&supervisor->sessions, session, entry);
    supervisor->session_count++;
    if (ob_session_is_cuda(session)) {
        listen_to_worker(session);
        ob_disconnected_share_slots(supervisor);
        supervisor->sessions_started++;
        principal->sessions_started++;
        ob_log_with(about(session, "session_started"), "session %" PRIu64 " started for %s at %s, in worker %d",
                    session->number, principal->terms.name, client, session->worker);
    }
    return session;
}

bool ob_session_inherit(const ob_session *earlier)
{
    ob_supervisor *supervisor = earlier->supervisor;
    ob_session *session = malloc(sizeof *session), *newer = NULL, *each;
    if (session == NULL)
        return false;
    *session = *earlier;
    LIST_FOREACH (each, &supervisor->sessions, entry)
        newer = each->started_at > session->started_at ? each : newer;
    if (newer != NULL)
        LIST_INSERT_AFTER(newer, session, entry);
    else
        LIST_INSERT_HEAD(&supervisor->sessions, session, entry);
    supervisor->session_count++;
    session->kill_timer = evtimer_new(supervisor->loop, kill_worker, session);
    if (session->kill_timer == NULL ||
        (session->is_ending && event_add(session->kill_timer, &(struct timeval){.tv_sec = FAREWELL_SECONDS}) != 0))
        return false;
    return !ob_session_is_cuda(session) || listen_to_worker(session);
}

/* If the worker cannot take it, the client sees its connection close, and tries again. */
void ob_session_hand_over(ob_supervisor *supervisor, ob_session *session, int socket, const ob_greeting *greeting,
                          const ob_secret *secret)
{
    ob_handover handover = {*secret, greeting->lane, greeting->scheme, supervisor->settings};
    if (greeting->request == OB_REQUEST_FEED)
        handover.lane = OB_LANE_OF_FEED;
    /* A program's links last together. The client learns the time from the worker, and never gives up first. */
    if (session->request != OB_REQUEST_SMI && session->request != OB_REQUEST_STATUS)
        handover.settings.grace = ob_disconnected_time_limit(supervisor) + LINK_SLACK;
    if (!ob_fd_send_note(session->channel, &handover, sizeof handover, socket) &&
        greeting->request != OB_REQUEST_JOIN && greeting->request != OB_REQUEST_FEED)
        shutdown(session->channel, SHUT_RDWR); /* or it would wait for ever for its first socket */
}

ob_session *ob_session_find(ob_supervisor *supervisor, const ob_session_id *id)
{
    ob_session *session = LIST_FIRST(&supervisor->sessions);
    while (session != NULL && memcmp(&session->id, id, sizeof *id) != 0)
        session = LIST_NEXT(session, entry);
    return session;
}

void ob_session_end(ob_session *session)
{
    if (!evtimer_pending(session->kill_timer, NULL))
        give_grace(session);
    session->is_ending = true;
}

void ob_session_evict(ob_session *session, const char *why)
{
    if (session->is_ending)
        return;
    session->is_ending = true;
    session->why_evicted = why;
    if (why != NULL)
        ob_disconnected_note_end(session->supervisor, session, why);
    snprintf(session->account->end_reason, sizeof session->account->end_reason, "%s", why != NULL ? why : "");
    shutdown(session->channel, SHUT_RDWR);
    event_add(session->kill_timer, &(struct timeval){.tv_sec = FAREWELL_SECONDS});
}

void ob_sessions_evict(ob_supervisor *supervisor, const ob_principal *principal, const char *why)
{
    ob_store_host_evict(supervisor, principal);
    ob_session *each;
    LIST_FOREACH (each, &supervisor->sessions, entry) {
        if (each->principal == principal)
            ob_session_evict(each, why);
    }
}

bool ob_session_kill(ob_supervisor *supervisor, const ob_principal *asker, uint64_t number)
{
    ob_session *found = LIST_FIRST(&supervisor->sessions);
    while (found != NULL && !(ob_session_is_cuda(found) && found->number == number))
        found = LIST_NEXT(found, entry);
    if (found == NULL || !ob_principal_may_see(asker, found->principal))
        return false;
    ob_session_evict(found, asker == found->principal ? "`outboard kill` was run with its key"
                                                      : "the server's owner ran `outboard kill`");
    return true;
}

void ob_session_reaped(ob_supervisor *supervisor, pid_t worker, int wait_status)
{
    ob_session *session = LIST_FIRST(&supervisor->sessions);
    while (session != NULL && session->worker != worker)
        session = LIST_NEXT(session, entry);
    if (session == NULL)
        return;
    if (WIFSIGNALED(wait_status) && !session->is_ending) {
        supervisor->crashes++;
        ob_disconnected_note_end(supervisor, session,
                                 WTERMSIG(wait_status) == SIGKILL
                                     ? "its worker was killed, perhaps for lack of host memory"
                                     : "its worker crashed");
        ob_log_with(about(session, "worker_died"), "worker %d died (%s); other sessions go on", worker,
                    strsignal(WTERMSIG(wait_status)));
    }
    if (ob_session_is_cuda(session))
        ob_log_with(about(session, "session_ended"), "session %" PRIu64 " of %s ended after %s%s%s", session->number,
                    session->principal->terms.name, ob_format_duration(ob_now() - session->started_at).text,
                    session->why_evicted != NULL ? ": " : "", session->why_evicted != NULL ? session->why_evicted : "");
    ob_moves_note_end(supervisor, session);
    LIST_REMOVE(session, entry);
    supervisor->session_count--;
    int channel = session->channel;
    free_session(session);
    close(channel);
}
