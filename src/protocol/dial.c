#include "protocol/dial.h"

#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "link/fd.h"
#include "link/open.h"
#include "link/tcp.h"
#include "protocol/environment.h"

/* Leaves time to say so within the five seconds that we promise. */
#define PATIENCE (4500 * OB_MILLISECOND)

typedef struct call {
    const ob_address *server;
    const ob_secret *key;
    const char *key_origin;
    ob_error *error;
    int64_t deadline;
    int socket;
    ob_transcript transcript;
    ob_greeting_secrets secrets;
} call;

static ob_status explain_no_greeting(const call *c, const char *what_happened)
{
    return ob_error_set(c->error, OB_UNREACHABLE,
                        "%s %s; check that `outboard serve` is running there, and that this is its port",
                        ob_address_format(c->server).text, what_happened);
}

static ob_status explain_lost(const call *c, ob_status status)
{
    return ob_error_set(c->error, status, "the server at %s %s during the handshake; see its log, and try again",
                        ob_address_format(c->server).text,
                        status == OB_TIMED_OUT ? "stopped answering" : "closed the connection");
}

static ob_status explain_exhausted(const call *c)
{
    return ob_error_set(c->error, OB_NO_MEMORY,
                        "cannot set up encryption; this process is out of memory or descriptors, so raise its limits");
}

static ob_status receive_greeting(call *c)
{
    ob_greeting *greeting = &c->transcript.server;
    size_t magic_size = sizeof greeting->magic;
    ob_status status = ob_fd_receive(c->socket, greeting, magic_size, c->deadline);
    if (status == OB_OK && !ob_greeting_is_ours(greeting, magic_size))
        return explain_no_greeting(c, "is not an Outboard server");
    if (status == OB_OK)
        status = ob_fd_receive(c->socket, (char *)greeting + magic_size, sizeof *greeting - magic_size, c->deadline);
    if (status != OB_OK)
        return explain_no_greeting(c, status == OB_TIMED_OUT ? "took the connection but did not answer"
                                                             : "closed the connection without an answer");
    if (greeting->version != OB_PROTOCOL_VERSION)
        return ob_error_set(c->error, OB_VERSION,
                            "the server at %s speaks protocol version %u and this client version %d; upgrade Outboard "
                            "on the %s",
                            ob_address_format(c->server).text, greeting->version, OB_PROTOCOL_VERSION,
                            greeting->version < OB_PROTOCOL_VERSION ? "server" : "client");
    return OB_OK;
}

static ob_status exchange_greetings(call *c)
{
    /* A failed send shows in the receive that follows it. */
    ob_fd_send(c->socket, &c->transcript.client, sizeof c->transcript.client, c->deadline);
    ob_status status = receive_greeting(c);
    if (status != OB_OK)
        return status;
    if (!ob_greeting_derive(&c->transcript, c->key, &c->secrets))
        return explain_exhausted(c);
    ob_fd_send(c->socket, &c->secrets.client_proof, sizeof c->secrets.client_proof, c->deadline);
    return OB_OK;
}

/* Connects, greets and sends the proof. On success the caller owns `c->socket`. */
static ob_status begin(call *c, ob_request request, ob_session_id session)
{
    c->deadline = ob_now() + PATIENCE;
    if (!ob_greeting_make(request, &c->transcript.client))
        return explain_exhausted(c);
    c->transcript.client.session = session;
    ob_status status = ob_tcp_connect(c->server, c->deadline, &c->socket, c->error);
    if (status != OB_OK)
        return status;
    status = exchange_greetings(c);
    if (status != OB_OK)
        close(c->socket);
    return status;
}

static ob_status receive_verdict(const call *c)
{
    ob_verdict verdict;
    ob_status status = ob_fd_receive(c->socket, &verdict, sizeof verdict, c->deadline);
    if (status != OB_OK)
        return explain_lost(c, status);
    verdict.reason[sizeof verdict.reason - 1] = '\0';
    ob_address_text server = ob_address_format(c->server);
    switch (verdict.outcome) {
    case OB_OUTCOME_ACCEPTED:
        if (ob_secret_equal(&verdict.proof, &c->secrets.server_proof))
            return OB_OK;
        return ob_error_set(c->error, OB_DENIED,
                            "the server at %s could not prove that it holds the key; check the address", server.text);
    case OB_OUTCOME_WRONG_KEY:
        return ob_error_set(c->error, OB_DENIED,
                            "wrong key: the server at %s refused the one in %s; use the key that `outboard serve` "
                            "named when it started",
                            server.text, c->key_origin);
    case OB_OUTCOME_NO_GPU:
        return ob_error_set(c->error, OB_NO_GPU, "no GPU on the server at %s: %s", server.text, verdict.reason);
    default:
        return ob_error_set(c->error, OB_UNREACHABLE, "the server at %s refused: %s", server.text, verdict.reason);
    }
}

static ob_status dial_worker(const ob_address *server, const ob_key *key, ob_request request, ob_link **link,
                             ob_ticket *ticket, ob_error *error)
{
    call c = {.server = server, .key = &key->secret, .key_origin = ob_key_origin(key), .error = error};
    ob_status status = begin(&c, request, (ob_session_id){0});
    if (status != OB_OK)
        return status;
    ob_link *opened = ob_link_open(c.socket, &c.secrets.session, (ob_link_options){.is_client = true});
    if (opened == NULL)
        return explain_exhausted(&c);
    status = receive_verdict(&c);
    if (status == OB_OK && (status = ob_link_handshake(opened, c.deadline)) != OB_OK)
        explain_lost(&c, status);
    if (status != OB_OK) {
        ob_link_abandon(opened); /* nothing that was sent is worth waiting for */
        ob_link_close(opened);
        return status;
    }
    *link = opened;
    *ticket = (ob_ticket){.server = *server, .id = c.transcript.server.session, .secret = c.secrets.session};
    return OB_OK;
}

ob_status ob_dial_from_environment(ob_request request, ob_link **link, ob_ticket *ticket, ob_error *error)
{
    ob_address server;
    ob_key key;
    ob_status status = ob_environment_server(NULL, &server, error);
    if (status == OB_OK)
        status = ob_key_load(NULL, &key, error);
    if (status == OB_OK)
        status = dial_worker(&server, &key, request, link, ticket, error);
    explicit_bzero(&key.secret, sizeof key.secret);
    return status;
}

static ob_status ask(call *c, ob_request request, ob_session_id session, int64_t extra_time)
{
    ob_status status = begin(c, request, session);
    if (status != OB_OK)
        return status;
    c->deadline += extra_time;
    status = receive_verdict(c);
    close(c->socket);
    return status;
}

ob_status ob_dial_check(const ob_address *server, const ob_key *key, ob_error *error)
{
    call c = {.server = server, .key = &key->secret, .key_origin = ob_key_origin(key), .error = error};
    return ask(&c, OB_REQUEST_CHECK, (ob_session_id){0}, OB_DRIVER_START_SECONDS * OB_SECOND);
}

ob_status ob_dial_end(const ob_ticket *ticket)
{
    call c = {.server = &ticket->server, .key = &ticket->secret, .key_origin = "the session"};
    return ask(&c, OB_REQUEST_END, ticket->id, 0);
}
