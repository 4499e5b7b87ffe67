/* The supervisor's side of the greeting. Nothing here blocks, and a peer without the key costs one small record. */
#include <errno.h>
#include <inttypes.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "supervisor/state.h"
#include "supervisor/store_host.h"

enum { GREETING_SECONDS = 10 };

/* The worker of a program that has just ended takes a moment to give its place up. */
#define ROOM_PATIENCE (1500 * OB_MILLISECOND)

typedef enum stage { AWAITING_GREETING, AWAITING_PROOF, AWAITING_GPU_CHECK, AWAITING_ROOM, LEAVING } stage;

struct ob_visitor {
    TAILQ_ENTRY(ob_visitor) entry;
    ob_supervisor *supervisor;
    struct event *readable, *too_slow;
    int socket;
    unsigned scheme; /* of its listener */
    unsigned group;  /* in the crowd */
    stage stage;
    size_t received;     /* of what the stage awaits */
    int64_t waits_until; /* for room */
    ob_transcript transcript;
    ob_secret proof;
    ob_greeting_secrets secrets;
};

static void dismiss(ob_visitor *visitor)
{
    TAILQ_REMOVE(&visitor->supervisor->visitors, visitor, entry);
    visitor->supervisor->visitor_count--;
    ob_crowd_leave(&visitor->supervisor->crowd, visitor->group);
    if (visitor->readable != NULL)
        event_free(visitor->readable);
    if (visitor->too_slow != NULL)
        event_free(visitor->too_slow);
    close(visitor->socket);
    free(visitor);
}

static void name_client(const ob_visitor *visitor, char name[OB_MAX_CLIENT_TEXT])
{
    struct sockaddr_storage peer = {0};
    socklen_t size = sizeof peer;
    if (getpeername(visitor->socket, (struct sockaddr *)&peer, &size) != 0 || peer.ss_family == AF_UNIX ||
        getnameinfo((struct sockaddr *)&peer, size, name, OB_MAX_CLIENT_TEXT, NULL, 0, NI_NUMERICHOST) != 0)
        snprintf(name, OB_MAX_CLIENT_TEXT, "%s", peer.ss_family == AF_UNIX ? "localhost" : "an unknown address");
    else if (strncmp(name, "::ffff:", strlen("::ffff:")) == 0 && strchr(name, '.') != NULL)
        memmove(name, name + strlen("::ffff:"), strlen(name) - strlen("::ffff:") + 1);
}

/* At most one line a second, so that strangers cannot fill the log. */
static void complain(const ob_visitor *visitor, const char *what)
{
    int64_t now = ob_now();
    visitor->supervisor->refusals++;
    if (now - visitor->supervisor->last_complaint < OB_SECOND)
        return;
    visitor->supervisor->last_complaint = now;
    char client[OB_MAX_CLIENT_TEXT];
    name_client(visitor, client);
    ob_log_with((ob_log_fields){.event = "refused", .client = client}, "refused a client at %s: %s", client, what);
}

/* A new socket's buffer has room for all that we ever say. If the peer has gone, the next read shows it. */
static void say(const ob_visitor *visitor, const void *bytes, size_t size)
{
    ob_fd_send(visitor->socket, bytes, size, 0);
}

/* Lets the peer close first: closing over unread bytes resets the connection, and could lose our answer. */
static void see_out(ob_visitor *visitor)
{
    shutdown(visitor->socket, SHUT_WR);
    event_add(visitor->readable, NULL);
    ob_crowd_regroup(&visitor->supervisor->crowd, &visitor->group, false);
    visitor->stage = LEAVING;
    visitor->received = 0;
}

static void say_verdict(const ob_visitor *visitor, ob_outcome outcome, const char *reason)
{
    ob_verdict verdict = ob_verdict_make(outcome, reason, &visitor->secrets);
    say(visitor, &verdict, sizeof verdict);
}

static void conclude(ob_visitor *visitor, ob_outcome outcome, const char *reason)
{
    say_verdict(visitor, outcome, reason);
    see_out(visitor);
}

static void answer_greeting(ob_visitor *visitor)
{
    ob_greeting *answer = &visitor->transcript.server;
    if (!ob_greeting_make(visitor->transcript.client.request, answer) ||
        getentropy(&answer->session, sizeof answer->session) != 0) {
        dismiss(visitor);
        return;
    }
    say(visitor, answer, sizeof *answer);
    ob_crowd_regroup(&visitor->supervisor->crowd, &visitor->group, true);
    visitor->stage = AWAITING_PROOF;
    visitor->received = 0;
    if (visitor->transcript.client.version != OB_PROTOCOL_VERSION) {
        complain(visitor, "it speaks another protocol version");
        see_out(visitor);
    }
}

/* The verdict goes first, because the worker may speak as soon as it has the socket. */
static void hand_over(ob_visitor *visitor, ob_session *session)
{
    say_verdict(visitor, OB_OUTCOME_ACCEPTED, "");
    ob_session_hand_over(visitor->supervisor, session, visitor->socket, &visitor->transcript.client,
                         &visitor->secrets.session);
    dismiss(visitor);
}

static void refuse(ob_visitor *visitor, const char *reason)
{
    complain(visitor, reason);
    conclude(visitor, OB_OUTCOME_REFUSED, reason);
}

/* What the client sends meanwhile is for its worker, and so is left unread. */
static void keep_waiting(ob_visitor *visitor, stage awaited)
{
    visitor->stage = awaited;
    event_del(visitor->readable);
    event_add(visitor->too_slow, &(struct timeval){.tv_sec = OB_DRIVER_START_SECONDS + GREETING_SECONDS});
    if (awaited == AWAITING_GPU_CHECK)
        ob_gpu_check_start(visitor->supervisor);
}

static void start_session(ob_visitor *visitor, ob_holder *holder)
{
    if (visitor->waits_until == 0)
        visitor->waits_until = ob_now() + ROOM_PATIENCE;
    if (visitor->supervisor->session_count >= OB_MAX_SESSIONS)
        ob_absence_free_a_worker(visitor->supervisor);
    if (ob_session_check_room(visitor->supervisor, holder, visitor->transcript.client.request, NULL) != OB_OK &&
        ob_now() < visitor->waits_until) {
        keep_waiting(visitor, AWAITING_ROOM);
        return;
    }
    ob_error error;
    char client[OB_MAX_CLIENT_TEXT];
    name_client(visitor, client);
    ob_session *session =
        ob_session_start(visitor->supervisor, holder, client, &visitor->transcript, &visitor->secrets.session, &error);
    if (session != NULL)
        hand_over(visitor, session);
    else
        refuse(visitor, error.message);
}

static void start_store_session(ob_visitor *visitor, ob_holder *holder)
{
    ob_error error;
    ob_session *session =
        ob_store_host_admit(visitor->supervisor, holder, &visitor->transcript, &visitor->secrets.session, &error);
    if (session != NULL)
        hand_over(visitor, session);
    else
        refuse(visitor, error.message);
}

static void kill_session(ob_visitor *visitor, const ob_holder *asker)
{
    uint64_t number;
    memcpy(&number, &visitor->transcript.client.session, sizeof number);
    char reason[OB_MAX_REASON];
    snprintf(reason, sizeof reason, "%s has no session %" PRIu64 "; see `outboard status`",
             asker->is_owner ? "it" : "this key", number);
    bool killed = ob_session_kill(visitor->supervisor, asker, number);
    conclude(visitor, killed ? OB_OUTCOME_ACCEPTED : OB_OUTCOME_REFUSED, killed ? "" : reason);
}

static void stop_server(ob_visitor *visitor, const ob_holder *asker)
{
    if (!asker->is_owner || !visitor->supervisor->operation.is_for_one_job) {
        refuse(visitor, "only a signal stops it");
        return;
    }
    event_base_loopbreak(visitor->supervisor->loop);
    conclude(visitor, OB_OUTCOME_ACCEPTED, "");
}

static void answer_check(ob_visitor *visitor, const ob_holder *holder)
{
    ob_grant grant;
    ob_error error;
    if (ob_grant_make(visitor->supervisor, holder, &grant, &error) == OB_OK)
        conclude(visitor, OB_OUTCOME_ACCEPTED, "");
    else
        refuse(visitor, error.message);
}

static void serve_holder(ob_visitor *visitor, ob_holder *holder)
{
    const ob_supervisor *supervisor = visitor->supervisor;
    uint16_t request = visitor->transcript.client.request;
    /* A program that is being waited for may come to NVML or the store late. */
    bool outlasts_drain = request == OB_REQUEST_STATUS || request == OB_REQUEST_NVML || request == OB_REQUEST_SMI ||
                          request == OB_REQUEST_STORE;
    if (ob_key_has_expired(&holder->terms))
        refuse(visitor, "the key has expired; ask the server's owner for another");
    else if (request == OB_REQUEST_KILL)
        kill_session(visitor, holder);
    else if (request == OB_REQUEST_STOP)
        stop_server(visitor, holder);
    else if (supervisor->is_draining && !outlasts_drain)
        refuse(visitor, "it is stopping, and takes no new sessions; try again later");
    else if (request == OB_REQUEST_STORE)
        start_store_session(visitor, holder);
    else if (!supervisor->gpu_check.passed && (request == OB_REQUEST_CHECK || holder->terms.gpus[0] != '\0'))
        keep_waiting(visitor, AWAITING_GPU_CHECK);
    else if (request == OB_REQUEST_CHECK)
        answer_check(visitor, holder);
    else
        start_session(visitor, holder);
}

static bool has_proved(ob_visitor *visitor, const ob_secret *key)
{
    return ob_greeting_check(&visitor->transcript, key, &visitor->proof, &visitor->secrets);
}

static ob_holder *identify(ob_visitor *visitor)
{
    return ob_holders_identify(visitor->supervisor, &visitor->transcript, &visitor->proof, &visitor->secrets);
}

static void end_session(ob_visitor *visitor)
{
    ob_session *session = ob_session_find(visitor->supervisor, &visitor->transcript.client.session);
    bool proved = session != NULL && has_proved(visitor, &session->secret);
    if (proved)
        ob_session_end(session);
    conclude(visitor, proved ? OB_OUTCOME_ACCEPTED : OB_OUTCOME_WRONG_KEY, "");
}

static void answer_proof(ob_visitor *visitor)
{
    ob_supervisor *supervisor = visitor->supervisor;
    const ob_greeting *greeting = &visitor->transcript.client;
    bool joins = greeting->request == OB_REQUEST_JOIN;
    ob_session *joined = joins ? ob_session_find(supervisor, &greeting->session) : NULL;
    if (joins && joined == NULL)
        joined = ob_store_host_find(supervisor, &greeting->session);
    const char *mismatch = ob_greeting_find_mismatch(greeting, visitor->scheme, supervisor->settings.unencrypted);
    ob_holder *holder = NULL;
    if (greeting->request == OB_REQUEST_END) {
        end_session(visitor);
    } else if (joins && (joined == NULL || joined->is_ending)) {
        conclude(visitor, OB_OUTCOME_NO_SESSION, ob_absence_explain(supervisor, &greeting->session));
    } else if (joins ? !has_proved(visitor, &joined->secret) : (holder = identify(visitor)) == NULL) {
        complain(visitor, joins ? "the session is not its own" : "wrong key");
        conclude(visitor, OB_OUTCOME_WRONG_KEY, "");
    } else if (mismatch != NULL) {
        refuse(visitor, mismatch);
    } else if (joins) {
        hand_over(visitor, joined);
    } else {
        serve_holder(visitor, holder);
    }
}

/* Reads no further than `size`: what follows the proof is the worker's. False if the visitor has gone. */
static bool receive(ob_visitor *visitor, void *awaited, size_t size)
{
    ssize_t got = recv(visitor->socket, (char *)awaited + visitor->received, size - visitor->received, 0);
    if (got > 0)
        visitor->received += (size_t)got;
    return got > 0 || (got < 0 && (errno == EAGAIN || errno == EINTR));
}

static void read_from(evutil_socket_t socket, short events, void *argument)
{
    (void)socket, (void)events;
    ob_visitor *visitor = argument;
    ob_greeting *greeting = &visitor->transcript.client;
    char discarded[4096]; /* more than a client sends before it has read the verdict */
    switch (visitor->stage) {
    case AWAITING_GREETING:
        if (!receive(visitor, greeting, sizeof *greeting) || !ob_greeting_is_ours(greeting, visitor->received))
            dismiss(visitor);
        else if (visitor->received == sizeof *greeting)
            answer_greeting(visitor);
        break;
    case AWAITING_PROOF:
        if (!receive(visitor, &visitor->proof, sizeof visitor->proof))
            dismiss(visitor);
        else if (visitor->received == sizeof visitor->proof)
            answer_proof(visitor);
        break;
    default:
        if (!receive(visitor, discarded, sizeof discarded) || visitor->received == sizeof discarded)
            dismiss(visitor);
    }
}

static void give_up_on(evutil_socket_t socket, short events, void *visitor)
{
    (void)socket, (void)events;
    dismiss(visitor);
}

/* Those who have proved a key go last. */
static void make_room(ob_supervisor *supervisor)
{
    unsigned largest = ob_crowd_largest_group(&supervisor->crowd);
    ob_visitor *each, *oldest_unproved = NULL;
    TAILQ_FOREACH (each, &supervisor->visitors, entry) {
        if (each->stage == AWAITING_GPU_CHECK || each->stage == AWAITING_ROOM)
            continue;
        if (each->group == largest)
            break;
        if (oldest_unproved == NULL)
            oldest_unproved = each;
    }
    dismiss(each != NULL ? each : oldest_unproved != NULL ? oldest_unproved : TAILQ_FIRST(&supervisor->visitors));
}

void ob_visitor_arrive(ob_supervisor *supervisor, int socket, unsigned scheme)
{
    if (supervisor->visitor_count >= supervisor->max_visitors)
        make_room(supervisor);
    ob_visitor *visitor = malloc(sizeof *visitor);
    if (visitor == NULL) {
        close(socket);
        return;
    }
    *visitor = (ob_visitor){.supervisor = supervisor, .socket = socket, .scheme = scheme};
    visitor->group = ob_crowd_join(&supervisor->crowd, socket);
    TAILQ_INSERT_TAIL(&supervisor->visitors, visitor, entry);
    supervisor->visitor_count++;
    visitor->readable = event_new(supervisor->loop, socket, EV_READ | EV_PERSIST, read_from, visitor);
    visitor->too_slow = evtimer_new(supervisor->loop, give_up_on, visitor);
    if (visitor->readable == NULL || visitor->too_slow == NULL || event_add(visitor->readable, NULL) != 0 ||
        event_add(visitor->too_slow, &(struct timeval){.tv_sec = GREETING_SECONDS}) != 0)
        dismiss(visitor);
}

/* From the proof on, since the key may have changed meanwhile. */
static void resume(ob_supervisor *supervisor, stage awaited, const char *gpu_problem)
{
    for (ob_visitor *each = TAILQ_FIRST(&supervisor->visitors), *next; each != NULL; each = next) {
        next = TAILQ_NEXT(each, entry);
        if (each->stage == awaited && gpu_problem != NULL)
            conclude(each, OB_OUTCOME_NO_GPU, gpu_problem);
        else if (each->stage == awaited)
            answer_proof(each);
    }
}

void ob_visitors_answer_check(ob_supervisor *supervisor, const char *problem)
{
    resume(supervisor, AWAITING_GPU_CHECK, problem);
}

void ob_visitors_retry(ob_supervisor *supervisor)
{
    resume(supervisor, AWAITING_ROOM, NULL);
}

void ob_visitors_dismiss(ob_supervisor *supervisor)
{
    for (ob_visitor *each = TAILQ_FIRST(&supervisor->visitors), *next; each != NULL; each = next) {
        next = TAILQ_NEXT(each, entry);
        dismiss(each);
    }
}
