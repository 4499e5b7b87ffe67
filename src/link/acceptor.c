/* Accepting links within one process: a thread that answers greetings, as a supervisor does for its workers. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/queue.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/thread.h"
#include "link/admit.h"
#include "link/crowd.h"
#include "link/state.h"
#include "link/tls.h"
#include "link/transports.h"

enum { MAX_CALLERS = 256 };
#define CALLER_PATIENCE (10 * OB_SECOND)
#define SWEEP_INTERVAL (2 * OB_SECOND)

/* A connection that has not yet become a link's. */
typedef struct caller {
    int socket;
    unsigned group; /* in the crowd */
    int64_t deadline;
    bool is_refused; /* we let it close first, since closing over unread bytes could lose our answer */
    size_t received; /* of its greeting, then its proof */
    ob_transcript transcript;
    ob_secret proof;
} caller;

typedef struct session {
    LIST_ENTRY(session) entry;
    ob_session_id id;
    ob_secret secret;
    ob_link *link;
} session;

struct ob_link_acceptor {
    int listener, stop_fd;
    uint16_t request;
    ob_address address;
    ob_secret key;
    ob_link_settings settings;
    ob_link_welcome welcome;
    void *context;
    pthread_mutex_t lock; /* guards `has_stopped` */
    pthread_cond_t stopped;
    bool has_stopped;
    LIST_HEAD(, session) sessions;
    ob_crowd crowd;
    size_t caller_count;
    caller callers[MAX_CALLERS]; /* oldest first */
};

/* A new socket's buffer has room for all that we ever say. */
static void say(const caller *to, const void *bytes, size_t size)
{
    send(to->socket, bytes, size, MSG_NOSIGNAL);
}

static void refuse(caller *refused, ob_outcome outcome, const char *reason)
{
    ob_verdict verdict = ob_verdict_make(outcome, reason, NULL);
    say(refused, &verdict, sizeof verdict);
    refused->is_refused = true;
}

static void forget_sessions(ob_link_acceptor *acceptor, bool even_live)
{
    for (session *each = LIST_FIRST(&acceptor->sessions), *next; each != NULL; each = next) {
        next = LIST_NEXT(each, entry);
        if (even_live || atomic_load(&each->link->is_stopped)) {
            LIST_REMOVE(each, entry);
            ob_link_release(each->link);
            explicit_bzero(each, sizeof *each);
            free(each);
        }
    }
}

static session *find_session(ob_link_acceptor *acceptor, const ob_session_id *id)
{
    session *each = LIST_FIRST(&acceptor->sessions);
    while (each != NULL && memcmp(&each->id, id, sizeof *id) != 0)
        each = LIST_NEXT(each, entry);
    return each != NULL && !atomic_load(&each->link->is_stopped) ? each : NULL;
}

static void start_session(ob_link_acceptor *acceptor, const caller *from, const ob_secret *secret)
{
    session *made = malloc(sizeof *made);
    if (made == NULL) {
        close(from->socket);
        return;
    }
    *made = (session){.id = from->transcript.server.session, .secret = *secret};
    if ((made->link = ob_link_accept(from->socket, acceptor->address.scheme, secret, &acceptor->settings)) == NULL) {
        free(made);
        return;
    }
    ob_link_hold(made->link);
    LIST_INSERT_HEAD(&acceptor->sessions, made, entry);
    acceptor->welcome(acceptor->context, made->link);
}

static void answer_proof(ob_link_acceptor *acceptor, caller *from)
{
    const ob_greeting *greeting = &from->transcript.client;
    bool joins = greeting->request == OB_REQUEST_JOIN;
    session *joined = joins ? find_session(acceptor, &greeting->session) : NULL;
    const char *mismatch =
        ob_greeting_find_mismatch(greeting, acceptor->address.scheme, acceptor->settings.unencrypted);
    ob_greeting_secrets secrets;
    if (joins && joined == NULL) {
        refuse(from, OB_OUTCOME_NO_SESSION, "");
    } else if (!ob_greeting_check(&from->transcript, joins ? &joined->secret : &acceptor->key, &from->proof,
                                  &secrets)) {
        refuse(from, OB_OUTCOME_WRONG_KEY, "");
    } else if (mismatch != NULL || (!joins && greeting->request != acceptor->request)) {
        refuse(from, OB_OUTCOME_REFUSED, mismatch != NULL ? mismatch : "it is not `outboard serve`; check the port");
    } else {
        ob_verdict verdict = ob_verdict_make(OB_OUTCOME_ACCEPTED, "", &secrets);
        say(from, &verdict, sizeof verdict);
        if (joins)
            ob_link_adopt(joined->link, from->socket, greeting->lane, &secrets.session);
        else
            start_session(acceptor, from, &secrets.session);
        from->socket = -1;
    }
}

static bool answer_greeting(caller *from)
{
    ob_greeting *answer = &from->transcript.server;
    if (!ob_greeting_make(from->transcript.client.request, answer) ||
        getentropy(&answer->session, sizeof answer->session) != 0)
        return false;
    say(from, answer, sizeof *answer);
    from->is_refused = from->transcript.client.version != OB_PROTOCOL_VERSION;
    return true;
}

/* Reads no further than the proof. False once the caller needs nothing more of us. */
static bool hear(ob_link_acceptor *acceptor, caller *from)
{
    enum { GREETING = sizeof(ob_greeting), WHOLE = GREETING + sizeof(ob_secret) };
    uint8_t discarded[4096];
    struct iovec awaited = {discarded, sizeof discarded};
    if (from->received < GREETING)
        awaited = (struct iovec){(uint8_t *)&from->transcript.client + from->received, GREETING - from->received};
    else if (!from->is_refused)
        awaited = (struct iovec){from->proof.bytes + (from->received - GREETING), WHOLE - from->received};
    ssize_t got = recv(from->socket, awaited.iov_base, awaited.iov_len, 0);
    if (got <= 0 || from->is_refused)
        return got > 0 || (got < 0 && (errno == EAGAIN || errno == EINTR));
    from->received += (size_t)got;
    if (!ob_greeting_is_ours(&from->transcript.client, from->received))
        return false;
    if (from->received == GREETING)
        return answer_greeting(from);
    if (from->received == WHOLE)
        answer_proof(acceptor, from);
    return from->socket >= 0;
}

static void dismiss(ob_link_acceptor *acceptor, size_t index)
{
    caller *gone = &acceptor->callers[index];
    ob_crowd_leave(&acceptor->crowd, gone->group);
    if (gone->socket >= 0)
        close(gone->socket);
    memmove(gone, gone + 1, (--acceptor->caller_count - index) * sizeof *gone);
}

static void make_room(ob_link_acceptor *acceptor)
{
    size_t oldest = 0;
    for (unsigned largest = ob_crowd_largest_group(&acceptor->crowd); acceptor->callers[oldest].group != largest;)
        oldest++;
    dismiss(acceptor, oldest);
}

static void accept_caller(ob_link_acceptor *acceptor)
{
    int socket = ob_fd_above_stdio(accept4(acceptor->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (socket < 0) {
        if (errno != EAGAIN && errno != ECONNABORTED)
            ob_fd_poll(NULL, 0, ob_now() + 10 * OB_MILLISECOND); /* out of descriptors, we would spin */
        return;
    }
    if (acceptor->caller_count == MAX_CALLERS)
        make_room(acceptor);
    acceptor->callers[acceptor->caller_count++] = (caller){
        .socket = socket, .group = ob_crowd_join(&acceptor->crowd, socket), .deadline = ob_now() + CALLER_PATIENCE};
}

static void *run(void *argument)
{
    ob_link_acceptor *acceptor = argument;
    enum { STOP, LISTENER, CALLERS };
    struct pollfd waits[CALLERS + MAX_CALLERS] = {[STOP] = {.fd = acceptor->stop_fd, .events = POLLIN},
                                                  [LISTENER] = {.fd = acceptor->listener, .events = POLLIN}};
    while (waits[STOP].revents == 0) {
        size_t count = acceptor->caller_count;
        for (size_t i = 0; i < count; i++)
            waits[CALLERS + i] = (struct pollfd){.fd = acceptor->callers[i].socket, .events = POLLIN};
        bool is_idle = count == 0 && LIST_EMPTY(&acceptor->sessions);
        ob_fd_poll(waits, CALLERS + count, is_idle ? OB_NO_DEADLINE : ob_now() + SWEEP_INTERVAL);
        while (count-- > 0) {
            caller *each = &acceptor->callers[count];
            if ((waits[CALLERS + count].revents != 0 && !hear(acceptor, each)) || ob_now() > each->deadline)
                dismiss(acceptor, count);
            else
                ob_crowd_regroup(&acceptor->crowd, &each->group,
                                 each->received >= sizeof(ob_greeting) && !each->is_refused);
        }
        if (waits[LISTENER].revents != 0)
            accept_caller(acceptor);
        forget_sessions(acceptor, false);
    }
    pthread_mutex_lock(&acceptor->lock);
    acceptor->has_stopped = true;
    pthread_cond_signal(&acceptor->stopped);
    pthread_mutex_unlock(&acceptor->lock);
    return NULL;
}

static void destroy(ob_link_acceptor *acceptor)
{
    close(acceptor->listener);
    ob_transport_clean_up(&acceptor->address);
    if (acceptor->stop_fd >= 0)
        close(acceptor->stop_fd);
    while (acceptor->caller_count > 0)
        dismiss(acceptor, acceptor->caller_count - 1);
    forget_sessions(acceptor, true);
    explicit_bzero(&acceptor->key, sizeof acceptor->key);
    free(acceptor);
}

ob_status ob_link_acceptor_start(ob_address *address, const ob_secret *key, const ob_link_settings *settings,
                                 ob_link_welcome welcome, void *context, ob_link_acceptor **acceptor, ob_error *error)
{
    return ob_link_acceptor_start_for(OB_REQUEST_LINK, address, key, settings, welcome, context, acceptor, error);
}

ob_status ob_link_acceptor_start_for(uint16_t request, ob_address *address, const ob_secret *key,
                                     const ob_link_settings *settings, ob_link_welcome welcome, void *context,
                                     ob_link_acceptor **acceptor, ob_error *error)
{
    const ob_transport *transport = ob_transport_for(address->scheme);
    if (transport == NULL)
        return ob_error_set(error, OB_INVALID, "this build has no such transport; use tcp://");
    int listener;
    ob_status status = transport->listen(address, settings, &listener, error);
    if (status != OB_OK)
        return status;
    ob_link_acceptor *made = ob_tls_rehearse() ? malloc(sizeof *made) : NULL;
    if (made == NULL) {
        close(listener);
    } else {
        *made = (ob_link_acceptor){.listener = listener,
                                   .stop_fd = ob_fd_above_stdio(eventfd(0, EFD_CLOEXEC)),
                                   .request = request,
                                   .address = *address,
                                   .key = *key,
                                   .settings = *settings,
                                   .welcome = welcome,
                                   .context = context,
                                   .lock = PTHREAD_MUTEX_INITIALIZER,
                                   .stopped = PTHREAD_COND_INITIALIZER};
        if (made->stop_fd >= 0 && ob_thread_start("ob-accept", run, made)) {
            *acceptor = made;
            return OB_OK;
        }
        destroy(made);
    }
    return ob_error_set(error, OB_NO_MEMORY, "out of memory, threads or descriptors; raise this process's limits");
}

void ob_link_acceptor_stop(ob_link_acceptor *acceptor)
{
    if (acceptor == NULL)
        return;
    eventfd_write(acceptor->stop_fd, 1);
    pthread_mutex_lock(&acceptor->lock);
    while (!acceptor->has_stopped)
        pthread_cond_wait(&acceptor->stopped, &acceptor->lock);
    pthread_mutex_unlock(&acceptor->lock);
    destroy(acceptor);
}
