/* A new connection's handshake, on the server's side: it checks the client's key, and then answers the request or hands
 * the socket to a worker. Nothing here blocks, and a peer without the key costs one small record. */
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

struct ob_handshake {
    TAILQ_ENTRY(ob_handshake) entry;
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

static void dismiss(ob_handshake *handshake)
{
    TAILQ_REMOVE(&handshake->supervisor->handshakes, handshake, entry);
    handshake->supervisor->handshake_count--;
    ob_crowd_leave(&handshake->supervisor->crowd, handshake->group);
    if (handshake->readable != NULL)
        event_free(handshake->readable);
    if (handshake->too_slow != NULL)
        event_free(handshake->too_slow);
    close(handshake->socket);
    free(handshake);
}

static void name_client(const ob_handshake *handshake, char name[OB_MAX_CLIENT_TEXT])
{
    struct sockaddr_storage peer = {0};
    socklen_t size = sizeof peer;
    if (getpeername(handshake->socket, (struct sockaddr *)&peer, &size) != 0 || peer.ss_family == AF_UNIX ||
        getnameinfo((struct sockaddr *)&peer, size, name, OB_MAX_CLIENT_TEXT, NULL, 0, NI_NUMERICHOST) != 0)
        snprintf(name, OB_MAX_CLIENT_TEXT, "%s", peer.ss_family == AF_UNIX ? "localhost" : "an unknown address");
    else if (strncmp(name, "::ffff:", strlen("::ffff:")) == 0 && strchr(name, '.') != NULL)
        memmove(name, name + strlen("::ffff:"), strlen(name) - strlen("::ffff:") + 1);
}

/* At most one line a second, so that strangers cannot fill the log. */
static void complain(const ob_handshake *handshake, const char *what)
{
    int64_t now = ob_now();
    handshake->supervisor->refusals++;
    if (now - handshake->supervisor->last_complaint < OB_SECOND)
        return;
    handshake->supervisor->last_complaint = now;
    char client[OB_MAX_CLIENT_TEXT];
    name_client(handshake, client);
    ob_log_with((ob_log_fields){.event = "refused", .client = client}, "refused a client at %s: %s", client, what);
}

/* A new socket's buffer has room for all that we ever say. If the peer has gone, the next read shows it. */
static void say(const ob_handshake *handshake, const void *bytes, size_t size)
{
    ob_fd_send(handshake->socket, bytes, size, 0);
}

/* Lets the peer close first: closing over unread bytes resets the connection, and could lose our answer. */
static void see_out(ob_handshake *handshake)
{
    shutdown(handshake->socket, SHUT_WR);
    event_add(handshake->readable, NULL);
    ob_crowd_regroup(&handshake->supervisor->crowd, &handshake->group, false);
    handshake->stage = LEAVING;
    handshake->received = 0;
}

static void say_verdict(const ob_handshake *handshake, ob_outcome outcome, const char *reason)
{
    ob_verdict verdict = ob_verdict_make(outcome, reason, &handshake->secrets);
    say(handshake, &verdict, sizeof verdict);
}

static void conclude(ob_handshake *handshake, ob_outcome outcome, const char *reason)
{
    say_verdict(handshake, outcome, reason);
    see_out(handshake);
}

static void answer_greeting(ob_handshake *handshake)
{
    ob_greeting *answer = &handshake->transcript.server;
    if (!ob_greeting_make(handshake->transcript.client.request, answer) ||
        getentropy(&answer->session, sizeof answer->session) != 0) {
        dismiss(handshake);
        return;
    }
    say(handshake, answer, sizeof *answer);
    ob_crowd_regroup(&handshake->supervisor->crowd, &handshake->group, true);
    handshake->stage = AWAITING_PROOF;
    handshake->received = 0;
    if (handshake->transcript.client.version != OB_PROTOCOL_VERSION) {
        complain(handshake, "it speaks another protocol version");
        see_out(handshake);
    }
}

/* The verdict goes first, because the worker may speak as soon as it has the socket. */
static void hand_over(ob_handshake *handshake, ob_session *session)
{
    say_verdict(handshake, OB_OUTCOME_ACCEPTED, "");
    ob_session_hand_over(handshake->supervisor, session, handshake->socket, &handshake->transcript.client,
                         &handshake->secrets.session);
    dismiss(handshake);
}

static void refuse(ob_handshake *handshake, const char *reason)
{
    complain(handshake, reason);
    conclude(handshake, OB_OUTCOME_REFUSED, reason);
}

/* What the client sends meanwhile is for its worker, and so is left unread. */
static void keep_waiting(ob_handshake *handshake, stage awaited)
{
    handshake->stage = awaited;
    event_del(handshake->readable);
    event_add(handshake->too_slow, &(struct timeval){.tv_sec = OB_DRIVER_START_SECONDS + GREETING_SECONDS});
    if (awaited == AWAITING_GPU_CHECK)
        ob_gpu_check_start(handshake->supervisor);
}

static void start_session(ob_handshake *handshake, ob_principal *principal)
{
    if (handshake->waits_until == 0)
        handshake->waits_until = ob_now() + ROOM_PATIENCE;
    if (handshake->supervisor->session_count >= OB_MAX_SESSIONS)
        ob_disconnected_free_a_worker(handshake->supervisor);
    if (ob_session_check_room(handshake->supervisor, principal, handshake->transcript.client.request, NULL) != OB_OK &&
        ob_now() < handshake->waits_until) {
        keep_waiting(handshake, AWAITING_ROOM);
        return;
    }
    ob_error error;
    char client[OB_MAX_CLIENT_TEXT];
    name_client(handshake, client);
    ob_session *session = ob_session_start(handshake->supervisor, principal, client, &handshake->transcript,
                                           &handshake->secrets.session, &error);
    if (session != NULL)
        hand_over(handshake, session);
    else
        refuse(handshake, error.message);
}

static void start_store_session(ob_handshake *handshake, ob_principal *principal)
{
    ob_error error;
    ob_session *session = ob_store_host_admit(handshake->supervisor, principal, &handshake->transcript,
                                              &handshake->secrets.session, &error);
    if (session != NULL)
        hand_over(handshake, session);
    else
        refuse(handshake, error.message);
}

static void kill_session(ob_handshake *handshake, const ob_principal *asker)
{
    uint64_t number;
    memcpy(&number, &handshake->transcript.client.session, sizeof number);
    char reason[OB_MAX_REASON];
    snprintf(reason, sizeof reason, "%s has no session %" PRIu64 "; see `outboard status`",
             asker->is_owner ? "it" : "this key", number);
    bool killed = ob_session_kill(handshake->supervisor, asker, number);
    conclude(handshake, killed ? OB_OUTCOME_ACCEPTED : OB_OUTCOME_REFUSED, killed ? "" : reason);
}

static void move_session(ob_handshake *handshake, const ob_principal *asker)
{
    uint64_t number;
    memcpy(&number, &handshake->transcript.client.session, sizeof number);
    ob_error error = {0};
    bool moves = ob_moves_ask(handshake->supervisor, asker, number, &error) == OB_OK;
    conclude(handshake, moves ? OB_OUTCOME_ACCEPTED : OB_OUTCOME_REFUSED, error.message);
}

static void stop_server(ob_handshake *handshake, const ob_principal *asker)
{
    if (!asker->is_owner || !handshake->supervisor->options.is_for_one_job) {
        refuse(handshake, "only a signal stops it");
        return;
    }
    event_base_loopbreak(handshake->supervisor->loop);
    conclude(handshake, OB_OUTCOME_ACCEPTED, "");
}

static void answer_check(ob_handshake *handshake, const ob_principal *principal)
{
    ob_worker_config config;
    ob_error error;
    if (ob_worker_config_make(handshake->supervisor, principal, &config, &error) == OB_OK)
        conclude(handshake, OB_OUTCOME_ACCEPTED, "");
    else
        refuse(handshake, error.message);
}

static void serve_principal(ob_handshake *handshake, ob_principal *principal)
{
    const ob_supervisor *supervisor = handshake->supervisor;
    uint16_t request = handshake->transcript.client.request;
    /* A program that is being waited for may come to NVML or the store late. */
    bool outlasts_drain = request == OB_REQUEST_STATUS || request == OB_REQUEST_NVML || request == OB_REQUEST_SMI ||
                          request == OB_REQUEST_STORE;
    if (ob_key_has_expired(&principal->terms))
        refuse(handshake, "the key has expired; ask the server's owner for another");
    else if (request == OB_REQUEST_KILL)
        kill_session(handshake, principal);
    else if (request == OB_REQUEST_MOVE)
        move_session(handshake, principal);
    else if (request == OB_REQUEST_STOP)
        stop_server(handshake, principal);
    else if (supervisor->is_draining && !outlasts_drain)
        refuse(handshake, "it is stopping, and takes no new sessions; try again later");
    else if (request == OB_REQUEST_STORE)
        start_store_session(handshake, principal);
    else if (!supervisor->gpu_check.passed && (request == OB_REQUEST_CHECK || principal->terms.gpus[0] != '\0'))
        keep_waiting(handshake, AWAITING_GPU_CHECK);
    else if (request == OB_REQUEST_CHECK)
        answer_check(handshake, principal);
    else
        start_session(handshake, principal);
}

static bool has_proved(ob_handshake *handshake, const ob_secret *key)
{
    return ob_greeting_check(&handshake->transcript, key, &handshake->proof, &handshake->secrets);
}

static ob_principal *identify(ob_handshake *handshake)
{
    return ob_principals_identify(handshake->supervisor, &handshake->transcript, &handshake->proof,
                                  &handshake->secrets);
}

static void end_session(ob_handshake *handshake)
{
    ob_session *session = ob_session_find(handshake->supervisor, &handshake->transcript.client.session);
    bool proved = session != NULL && has_proved(handshake, &session->secret);
    if (proved)
        ob_session_end(session);
    conclude(handshake, proved ? OB_OUTCOME_ACCEPTED : OB_OUTCOME_WRONG_KEY, "");
}

static bool is_feed_of(ob_handshake *handshake, const ob_session *session)
{
    ob_secret secret;
    ob_session_id name;
    bool is_so = session->account->mobility == OB_ARRIVING && ob_feed_secret(&session->secret, &secret) &&
                 ob_feed_name(&secret, &name) &&
                 memcmp(&name, &handshake->transcript.client.session, sizeof name) == 0 &&
                 has_proved(handshake, &secret);
    explicit_bzero(&secret, sizeof secret);
    return is_so;
}

static void feed_session(ob_handshake *handshake)
{
    ob_session *session = LIST_FIRST(&handshake->supervisor->sessions);
    while (session != NULL && !(ob_session_is_cuda(session) && is_feed_of(handshake, session)))
        session = LIST_NEXT(session, entry);
    if (session != NULL)
        hand_over(handshake, session);
    else
        conclude(handshake, OB_OUTCOME_WRONG_KEY, "");
}

static void answer_proof(ob_handshake *handshake)
{
    ob_supervisor *supervisor = handshake->supervisor;
    const ob_greeting *greeting = &handshake->transcript.client;
    bool joins = greeting->request == OB_REQUEST_JOIN;
    ob_session *joined = joins ? ob_session_find(supervisor, &greeting->session) : NULL;
    if (joins && joined == NULL)
        joined = ob_store_host_find(supervisor, &greeting->session);
    const char *mismatch = ob_greeting_find_mismatch(greeting, handshake->scheme, supervisor->settings.unencrypted);
    ob_principal *principal = NULL;
    if (greeting->request == OB_REQUEST_END) {
        end_session(handshake);
    } else if (greeting->request == OB_REQUEST_FEED && mismatch == NULL) {
        feed_session(handshake);
    } else if (joins && (joined == NULL || joined->is_ending)) {
        conclude(handshake, OB_OUTCOME_NO_SESSION, ob_disconnected_explain(supervisor, &greeting->session));
    } else if (joins ? !has_proved(handshake, &joined->secret) : (principal = identify(handshake)) == NULL) {
        complain(handshake, joins ? "the session is not its own" : "wrong key");
        conclude(handshake, OB_OUTCOME_WRONG_KEY, "");
    } else if (mismatch != NULL) {
        refuse(handshake, mismatch);
    } else if (joins) {
        hand_over(handshake, joined);
    } else {
        serve_principal(handshake, principal);
    }
}

/* Reads no further than `size`: what follows the proof is the worker's. False if the handshake has gone. */
static bool receive(ob_handshake *handshake, void *awaited, size_t size)
{
    ssize_t got = recv(handshake->socket, (char *)awaited + handshake->received, size - handshake->received, 0);
    if (got > 0)
        handshake->received += (size_t)got;
    return got > 0 || (got < 0 && (errno == EAGAIN || errno == EINTR));
}

static void read_from(evutil_socket_t socket, short events, void *argument)
{
    (void)socket, (void)events;
    ob_handshake *handshake = argument;
    ob_greeting *greeting = &handshake->transcript.client;
    char discarded[4096]; /* more than a client sends before it has read the verdict */
    switch (handshake->stage) {
    case AWAITING_GREETING:
        if (!receive(handshake, greeting, sizeof *greeting) || !ob_greeting_is_ours(greeting, handshake->received))
            dismiss(handshake);
        else if (handshake->received == sizeof *greeting)
            answer_greeting(handshake);
        break;
    case AWAITING_PROOF:
        if (!receive(handshake, &handshake->proof, sizeof handshake->proof))
            dismiss(handshake);
        else if (handshake->received == sizeof handshake->proof)
            answer_proof(handshake);
        break;
    default:
        if (!receive(handshake, discarded, sizeof discarded) || handshake->received == sizeof discarded)
            dismiss(handshake);
    }
}

static void give_up_on(evutil_socket_t socket, short events, void *handshake)
{
    (void)socket, (void)events;
    dismiss(handshake);
}

/* Those who have proved a key go last. */
static void make_room(ob_supervisor *supervisor)
{
    unsigned largest = ob_crowd_largest_group(&supervisor->crowd);
    ob_handshake *each, *oldest_unproved = NULL;
    TAILQ_FOREACH (each, &supervisor->handshakes, entry) {
        if (each->stage == AWAITING_GPU_CHECK || each->stage == AWAITING_ROOM)
            continue;
        if (each->group == largest)
            break;
        if (oldest_unproved == NULL)
            oldest_unproved = each;
    }
    dismiss(each != NULL ? each : oldest_unproved != NULL ? oldest_unproved : TAILQ_FIRST(&supervisor->handshakes));
}

void ob_handshake_start(ob_supervisor *supervisor, int socket, unsigned scheme)
{
    if (supervisor->handshake_count >= supervisor->max_handshakes)
        make_room(supervisor);
    ob_handshake *handshake = malloc(sizeof *handshake);
    if (handshake == NULL) {
        close(socket);
        return;
    }
    *handshake = (ob_handshake){.supervisor = supervisor, .socket = socket, .scheme = scheme};
    handshake->group = ob_crowd_join(&supervisor->crowd, socket);
    TAILQ_INSERT_TAIL(&supervisor->handshakes, handshake, entry);
    supervisor->handshake_count++;
    handshake->readable = event_new(supervisor->loop, socket, EV_READ | EV_PERSIST, read_from, handshake);
    handshake->too_slow = evtimer_new(supervisor->loop, give_up_on, handshake);
    if (handshake->readable == NULL || handshake->too_slow == NULL || event_add(handshake->readable, NULL) != 0 ||
        event_add(handshake->too_slow, &(struct timeval){.tv_sec = GREETING_SECONDS}) != 0)
        dismiss(handshake);
}

/* From the proof on, since the key may have changed meanwhile. */
static void resume(ob_supervisor *supervisor, stage awaited, const char *gpu_problem)
{
    for (ob_handshake *each = TAILQ_FIRST(&supervisor->handshakes), *next; each != NULL; each = next) {
        next = TAILQ_NEXT(each, entry);
        if (each->stage == awaited && gpu_problem != NULL)
            conclude(each, OB_OUTCOME_NO_GPU, gpu_problem);
        else if (each->stage == awaited)
            answer_proof(each);
    }
}

void ob_handshakes_answer_check(ob_supervisor *supervisor, const char *problem)
{
    resume(supervisor, AWAITING_GPU_CHECK, problem);
}

void ob_handshakes_retry(ob_supervisor *supervisor)
{
    resume(supervisor, AWAITING_ROOM, NULL);
}

bool ob_handshakes_are_under_way(const ob_supervisor *supervisor)
{
    const ob_handshake *each = TAILQ_FIRST(&supervisor->handshakes);
    while (each != NULL && each->stage == LEAVING)
        each = TAILQ_NEXT(each, entry);
    return each != NULL;
}

void ob_handshakes_dismiss(ob_supervisor *supervisor)
{
    for (ob_handshake *each = TAILQ_FIRST(&supervisor->handshakes), *next; each != NULL; each = next) {
        next = TAILQ_NEXT(each, entry);
        dismiss(each);
    }
}
