/* The greeting, as the supervisor, a library's acceptor and a client each hear it. No worker is ever started. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "fuzz.h"
#include "link/admit.h"
#include "link/dial.h"
#include "link/transports.h"
#include "link/unix/unix_transport.h"
#include "supervisor/process/spawn.h"
#include "supervisor/state.h"
#include "supervisor/store_host.h"

static const ob_secret key = {{1}};
static const ob_link_settings settings;
static _Atomic unsigned admissions;

WRAP(ob_spawn);
pid_t wrapped_ob_spawn(const char *role, const char *driver_path, int *channel)
{
    (void)driver_path, (void)channel;
    admissions += strcmp(role, OB_ROLE_SPARE) != 0;
    errno = EAGAIN;
    return -1;
}

WRAP(ob_store_host_admit);
ob_session *wrapped_ob_store_host_admit(ob_supervisor *supervisor, ob_principal *principal,
                                        const ob_transcript *transcript, const ob_secret *secret, ob_error *error)
{
    (void)supervisor, (void)principal, (void)transcript, (void)secret;
    admissions++;
    ob_error_set(error, OB_SYSTEM, "no store");
    return NULL;
}

WRAP(ob_link_accept);
ob_link *wrapped_ob_link_accept(int socket, unsigned scheme, const ob_secret *secret, const ob_link_settings *given)
{
    (void)scheme, (void)secret, (void)given;
    admissions++;
    close(socket);
    return NULL;
}

/* What a caller's input starts with. The greeting and all that follows it come next. */
typedef struct manner {
    uint8_t proves; /* if odd, a true proof follows the greeting */
    uint8_t split;  /* where the greeting is cut in two */
} manner;

static void say(int socket, fuzz_input bytes, void (*let_listen)(void))
{
    send(socket, bytes.bytes, bytes.size, MSG_NOSIGNAL | MSG_DONTWAIT);
    let_listen();
}

/* Returns whether the listener let the caller in, which it may do only for one that proved the key. */
static bool call(int socket, fuzz_input input, void (*let_listen)(void))
{
    unsigned before = admissions;
    manner how;
    ob_transcript transcript;
    ob_greeting_secrets secrets;
    ob_verdict verdict = {0};
    fuzz_take(&input, &how, sizeof how);
    fuzz_input greeting = fuzz_take_part(&input, sizeof transcript.client);
    bool proves = how.proves % 2 == 1 && greeting.size == sizeof transcript.client;
    memcpy(&transcript.client, greeting.bytes, greeting.size);
    say(socket, fuzz_take_part(&greeting, how.split), let_listen);
    say(socket, greeting, let_listen);
    if (proves && ob_fd_receive(socket, &transcript.server, sizeof transcript.server, OB_NO_DEADLINE) == OB_OK) {
        CHECK(ob_greeting_derive(&transcript, &key, &secrets));
        say(socket, (fuzz_input){secrets.client_proof.bytes, sizeof secrets.client_proof}, let_listen);
    }
    say(socket, input, let_listen);
    shutdown(socket, SHUT_WR);
    let_listen();
    if (!proves)
        ob_fd_receive(socket, &transcript.server, sizeof transcript.server, OB_NO_DEADLINE);
    ob_fd_receive(socket, &verdict, sizeof verdict, OB_NO_DEADLINE);
    CHECK(ob_fd_receive(socket, &(char){0}, 1, OB_NO_DEADLINE) == OB_CLOSED);
    close(socket);
    bool is_in = admissions > before || verdict.outcome == OB_OUTCOME_ACCEPTED;
    CHECK(proves || !is_in);
    return is_in;
}

static ob_supervisor *supervisor;

static void run_supervisor(void)
{
    event_base_loop(supervisor->loop, EVLOOP_NONBLOCK);
}

static bool call_supervisor(fuzz_input input)
{
    if (supervisor == NULL) {
        struct sigaction interrupt, terminate; /* libFuzzer's, which the supervisor replaces */
        sigaction(SIGINT, NULL, &interrupt);
        sigaction(SIGTERM, NULL, &terminate);
        supervisor = ob_supervisor_new(&(ob_listeners){0}, &settings, &key, "none");
        CHECK(supervisor != NULL &&
              ob_supervisor_configure(supervisor, &(ob_serve_options){.is_unconfined = true}, NULL) == OB_OK);
        supervisor->gpu_check.passed = true;
        sigaction(SIGINT, &interrupt, NULL);
        sigaction(SIGTERM, &terminate, NULL);
    }
    int ends[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    ob_handshake_start(supervisor, ends[1], OB_SCHEME_TCP);
    return call(ends[0], input, run_supervisor);
}

static void leave_to_thread(void)
{
}

static bool call_acceptor(fuzz_input input)
{
    static ob_link_acceptor *acceptor;
    static ob_address address = {.scheme = OB_SCHEME_UNIX};
    if (acceptor == NULL) {
        snprintf(address.host, sizeof address.host, "%s", fuzz_scratch("socket"));
        CHECK(ob_link_acceptor_start(&address, &key, &settings, NULL, NULL, &acceptor, NULL) == OB_OK);
    }
    int socket;
    CHECK(ob_unix_transport.dial(&address, "", &settings, ob_now() + 60 * OB_SECOND, &socket, NULL) == OB_OK);
    return call(socket, input, leave_to_thread);
}

static int client_socket;

static ob_status give_socket(const ob_address *address, const char *from, const ob_link_settings *given,
                             int64_t deadline, int *socket, ob_error *error)
{
    (void)address, (void)from, (void)given, (void)deadline, (void)error;
    *socket = client_socket;
    return OB_OK;
}

WRAP(ob_transport_for);
const ob_transport *wrapped_ob_transport_for(unsigned scheme)
{
    static const ob_transport prepared = {.dial = give_socket};
    return scheme == OB_SCHEME_TCP ? &prepared : real_ob_transport_for(scheme);
}

/* The input cannot know the client's nonce, so it must never be believed. */
static bool answer_client(fuzz_input input)
{
    int ends[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    say(ends[1], input, leave_to_thread);
    shutdown(ends[1], SHUT_WR);
    client_socket = ends[0];
    ob_dialing dialing = {.server = &(ob_address){"server"},
                          .settings = &settings,
                          .key = &key,
                          .key_origin = "the key file",
                          .request = OB_REQUEST_CHECK,
                          .deadline = OB_NO_DEADLINE,
                          .error = &(ob_error){0}};
    CHECK(ob_dialing_ask(&dialing, 0) != OB_OK);
    close(ends[1]);
    return dialing.outcome != 0;
}

fuzz_parser *const fuzz_parsers[] = {call_supervisor, call_acceptor, answer_client, NULL};

static ob_greeting make_greeting(uint16_t request, ob_scheme scheme)
{
    ob_greeting greeting;
    CHECK(ob_greeting_make(request, &greeting));
    memset(greeting.nonce, 0, sizeof greeting.nonce); /* so that every run has the same seeds */
    greeting.scheme = scheme;
    return greeting;
}

static void seed_caller(fuzz_parser *listener, uint16_t request, ob_scheme scheme)
{
    ob_buffer seed = {0};
    ob_greeting greeting = make_greeting(request, scheme);
    FUZZ_APPEND(&seed, manner, true, 5);
    fuzz_append(&seed, &greeting, sizeof greeting);
    fuzz_append(&seed, &key, sizeof key); /* where a false proof goes, or TLS after a true one */
    fuzz_seed_buffer(listener, &seed);
}

void fuzz_make_seeds(void)
{
    static const uint16_t requests[] = {OB_REQUEST_CUDA, OB_REQUEST_CHECK, OB_REQUEST_STATUS, OB_REQUEST_STORE};
    for (size_t i = 0; i < OB_COUNT(requests); i++)
        seed_caller(call_supervisor, requests[i], OB_SCHEME_TCP);
    seed_caller(call_acceptor, OB_REQUEST_LINK, OB_SCHEME_UNIX);

    ob_buffer seed = {0};
    ob_greeting greeting = make_greeting(OB_REQUEST_CHECK, OB_SCHEME_TCP);
    fuzz_append(&seed, &greeting, sizeof greeting);
    FUZZ_APPEND(&seed, ob_verdict, OB_OUTCOME_REFUSED, "it is stopping");
    fuzz_seed_buffer(answer_client, &seed);
}
