#include "link/dial.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "link/state.h"
#include "link/transports.h"

static ob_status explain_no_greeting(const ob_dialing *c, const char *what_happened)
{
    return ob_error_set(c->error, OB_UNREACHABLE,
                        "%s %s; check that `outboard serve` is running there, and that this is its port",
                        ob_address_format(c->server).text, what_happened);
}

static ob_status explain_lost(ob_dialing *c, ob_status status)
{
    c->was_cut = status == OB_CLOSED;
    return ob_error_set(c->error, status, "the server at %s %s during the handshake; see its log, and try again",
                        ob_address_format(c->server).text,
                        status == OB_TIMED_OUT ? "stopped answering" : "closed the connection");
}

static ob_status explain_exhausted(const ob_dialing *c)
{
    return ob_error_set(c->error, OB_NO_MEMORY,
                        "cannot set up encryption; this process is out of memory or descriptors, so raise its limits");
}

static ob_status receive_greeting(ob_dialing *c)
{
    ob_greeting *greeting = &c->transcript.server;
    size_t magic_size = sizeof greeting->magic;
    ob_status status = ob_fd_receive(c->socket, greeting, magic_size, c->deadline);
    if (status == OB_OK && !ob_greeting_is_ours(greeting, magic_size))
        return explain_no_greeting(c, "is not an Outboard server");
    if (status == OB_OK)
        status = ob_fd_receive(c->socket, (char *)greeting + magic_size, sizeof *greeting - magic_size, c->deadline);
    c->was_cut = status == OB_CLOSED;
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

static ob_status exchange_greetings(ob_dialing *c)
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
static ob_status begin(ob_dialing *c)
{
    const ob_transport *transport = ob_transport_for(c->server->scheme);
    if (transport == NULL)
        return ob_error_set(c->error, OB_INVALID, "this build has no such transport; use tcp://");
    ob_greeting *greeting = &c->transcript.client;
    if (!ob_greeting_make(c->request, greeting))
        return explain_exhausted(c);
    greeting->session = c->session;
    greeting->lane = c->lane;
    greeting->scheme = c->server->scheme;
    greeting->unencrypted = c->settings->unencrypted;
    char from[OB_MAX_SETTING];
    ob_list_pick(c->settings->bind, c->route, from);
    errno = 0;
    ob_status status = transport->dial(c->server, from, c->settings, c->deadline, &c->socket, c->error);
    c->nobody_listens = status != OB_OK && errno == ECONNREFUSED;
    if (status != OB_OK)
        return status;
    status = exchange_greetings(c);
    if (status != OB_OK)
        close(c->socket);
    return status;
}

static ob_status receive_verdict(ob_dialing *c)
{
    ob_verdict verdict;
    ob_status status = ob_fd_receive(c->socket, &verdict, sizeof verdict, c->deadline);
    if (status != OB_OK)
        return explain_lost(c, status);
    verdict.reason[sizeof verdict.reason - 1] = '\0';
    ob_address_text server = ob_address_format(c->server);
    c->outcome = verdict.outcome;
    memcpy(c->reason, verdict.reason, sizeof c->reason);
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
    case OB_OUTCOME_NO_SESSION:
        return ob_error_set(c->error, OB_CLOSED, "the server at %s does not hold the session", server.text);
    default:
        return ob_error_set(c->error, OB_UNREACHABLE, "the server at %s refused: %s", server.text, verdict.reason);
    }
}

ob_status ob_dialing_ask(ob_dialing *c, int64_t extra_time)
{
    ob_status status = begin(c);
    if (status != OB_OK)
        return status;
    c->deadline += extra_time;
    status = receive_verdict(c);
    close(c->socket);
    return status;
}

ob_status ob_dialing_connect(ob_dialing *c, ob_wire **wire)
{
    ob_status status = begin(c);
    if (status != OB_OK)
        return status;
    /* Where it can, the first TLS flight follows the proof, which saves a round trip. */
    const ob_transport *transport = ob_transport_for(c->server->scheme);
    if (!transport->establishes_mutely && (status = receive_verdict(c)) != OB_OK) {
        close(c->socket);
        return status;
    }
    ob_establishment from = {c->socket, true, &c->secrets.session, c->settings, c->deadline, c->lane != 0};
    ob_wire *opened;
    if ((status = ob_wire_open(transport, &from, &opened, c->error)) != OB_OK)
        return status;
    if (transport->establishes_mutely)
        status = receive_verdict(c);
    if (status == OB_OK && (status = ob_wire_handshake(opened, c->deadline)) != OB_OK)
        status = status == OB_NO_MEMORY ? explain_exhausted(c) : explain_lost(c, status);
    if (status == OB_OK)
        *wire = opened;
    else
        ob_wire_close(opened, false);
    return status;
}

ob_status ob_dialing_open_link(ob_dialing *c, ob_link **link, ob_pass *pass)
{
    int64_t started = ob_now();
    ob_wire *wire = NULL;
    ob_status status = ob_dialing_connect(c, &wire);
    if (status != OB_OK)
        return status;
    ob_pass issued = {.server = *c->server, .id = c->transcript.server.session, .secret = c->secrets.session};
    ob_link *made = ob_link_new(wire->connection->transport, c->settings);
    if (made == NULL) {
        ob_wire_close(wire, false);
        return explain_exhausted(c);
    }
    made->is_client = true;
    made->pass = issued;
    made->first_dial_time = ob_now() - started;
    ob_lane_install(ob_link_main_lane(made), wire);
    ob_link_report(made); /* the hello, by which the server can tell our death from a cut */
    if (!ob_lane_start(ob_link_main_lane(made))) {
        ob_lane_drop(ob_link_main_lane(made), false);
        ob_link_release(made);
        return explain_exhausted(c);
    }
    *link = made;
    if (pass != NULL)
        *pass = issued;
    return OB_OK;
}

ob_status ob_link_dial(const ob_address *peer, const ob_secret *key, const ob_link_settings *settings, int64_t deadline,
                       ob_link **link, ob_error *error)
{
    ob_dialing dialing = {.server = peer,
                          .settings = settings,
                          .key = key,
                          .key_origin = "use",
                          .request = OB_REQUEST_LINK,
                          .deadline = deadline,
                          .error = error};
    return ob_dialing_open_link(&dialing, link, NULL);
}
