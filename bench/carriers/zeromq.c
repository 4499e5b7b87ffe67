/* ZeroMQ 4, if this machine has it: PAIR sockets with a context each, CURVE for encryption, and its calls that do not
 * copy. It is loaded at run time, so the few declarations of its interface that we need are here. */
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>

#include "carrier.h"
#include "link/core/address.h"
#include "link/tcp/tuning.h"

enum { PAIR = 0, DONTWAIT = 1, SRCFD = 2, LINGER = 17, LAST_ENDPOINT = 32 };
enum { CURVE_SERVER = 47, CURVE_PUBLICKEY = 48, CURVE_SECRETKEY = 49, CURVE_SERVERKEY = 50, KEY_TEXT = 41 };

/* Below this, a copy costs less than the allocation that avoids it. */
enum { LARGEST_COPIED = 4096 };

typedef struct message {
    _Alignas(void *) unsigned char opaque[64];
} message;

#define FUNCTIONS(X)                                                                                                   \
    X(void *, ctx_new, void)                                                                                           \
    X(int, ctx_term, void *)                                                                                           \
    X(void *, socket, void *, int)                                                                                     \
    X(int, close, void *)                                                                                              \
    X(int, bind, void *, const char *)                                                                                 \
    X(int, connect, void *, const char *)                                                                              \
    X(int, setsockopt, void *, int, const void *, size_t)                                                              \
    X(int, getsockopt, void *, int, void *, size_t *)                                                                  \
    X(int, curve_keypair, char *, char *)                                                                              \
    X(int, send, void *, const void *, size_t, int)                                                                    \
    X(int, msg_init, message *)                                                                                        \
    X(int, msg_init_data, message *, void *, size_t, void (*)(void *, void *), void *)                                 \
    X(int, msg_send, message *, void *, int)                                                                           \
    X(int, msg_recv, message *, void *, int)                                                                           \
    X(int, msg_get, const message *, int)                                                                              \
    X(int, msg_close, message *)

static struct {
#define DECLARE(result, name, ...) result (*name)(__VA_ARGS__); /* NOLINT(bugprone-macro-parentheses) */
    FUNCTIONS(DECLARE)
} zmq;

static void *contexts[SIDES], *sockets[SIDES];
static message received[SIDES];

static bool load(void)
{
    void *library = dlopen("libzmq.so.5", RTLD_NOW);
    if (library == NULL)
        library = RTLD_DEFAULT; /* it may have been linked in */
    bool has_all = true;
#define FIND(result, name, ...) has_all &= (*(void **)&zmq.name = dlsym(library, "zmq_" #name)) != NULL;
    FUNCTIONS(FIND)
    return has_all;
}

static void set(side end, int option, const void *value, size_t size)
{
    require(zmq.setsockopt(sockets[end], option, value, size) == 0, "set a ZeroMQ option");
}

static uint16_t start_listening(carrier_options options)
{
    char public_keys[SIDES][KEY_TEXT], secret_keys[SIDES][KEY_TEXT];
    if (!load())
        return 0;
    for (side each = CLIENT; each < SIDES; each++) {
        if (options.is_encrypted && zmq.curve_keypair(public_keys[each], secret_keys[each]) != 0)
            return 0;
    }
    for (side each = CLIENT; each < SIDES; each++) {
        sockets[each] = zmq.socket(contexts[each] = zmq.ctx_new(), PAIR);
        set(each, LINGER, &(int){0}, sizeof(int));
        zmq.msg_init(&received[each]);
    }
    if (options.is_encrypted) {
        set(SERVER, CURVE_SERVER, &(int){1}, sizeof(int));
        set(SERVER, CURVE_SECRETKEY, secret_keys[SERVER], KEY_TEXT);
        set(CLIENT, CURVE_SERVERKEY, public_keys[SERVER], KEY_TEXT);
        set(CLIENT, CURVE_PUBLICKEY, public_keys[CLIENT], KEY_TEXT);
        set(CLIENT, CURVE_SECRETKEY, secret_keys[CLIENT], KEY_TEXT);
    }
    ob_address_text bound;
    ob_address address;
    require(zmq.bind(sockets[SERVER], "tcp://127.0.0.1:*") == 0 &&
                zmq.getsockopt(sockets[SERVER], LAST_ENDPOINT, bound.text, &(size_t){sizeof bound.text}) == 0 &&
                ob_address_parse(bound.text, 0, &address),
            "listen");
    return address.port;
}

static void send_message(side from, void *bytes, size_t size)
{
    message lent;
    if (size <= LARGEST_COPIED)
        require(zmq.send(sockets[from], bytes, size, 0) >= 0, "send");
    else
        require(zmq.msg_init_data(&lent, bytes, size, NULL, NULL) == 0 && zmq.msg_send(&lent, sockets[from], 0) >= 0,
                "send");
}

/* The bytes stay in ZeroMQ's buffer. */
static void receive_message(side at, void *bytes, size_t size, waiting how)
{
    (void)bytes;
    int got;
    while ((got = zmq.msg_recv(&received[at], sockets[at], how == SPINNING ? DONTWAIT : 0)) < 0 && errno == EAGAIN) {
    }
    require(got == (int)size, "receive");
}

static void connect_ends(uint16_t port)
{
    ob_address_text address;
    snprintf(address.text, sizeof address.text, "tcp://127.0.0.1:%u", port);
    require(zmq.connect(sockets[CLIENT], address.text) == 0, "connect");
    /* A message tells which socket it came by, and that gets the same congestion control as the other carriers'. */
    for (side from = CLIENT; from < SIDES; from++) {
        side to = from == CLIENT ? SERVER : CLIENT;
        send_message(from, "", 1);
        receive_message(to, NULL, 1, BLOCKING);
        int socket = zmq.msg_get(&received[to], SRCFD);
        require(socket >= 0, "find ZeroMQ's socket");
        ob_tcp_stop_pacing_if_local(socket);
    }
}

static void close_ends(void)
{
    for (side each = CLIENT; each < SIDES; each++) {
        zmq.msg_close(&received[each]);
        zmq.close(sockets[each]);
        zmq.ctx_term(contexts[each]);
    }
}

const carrier zeromq_carrier = {start_listening, connect_ends, send_message, receive_message, close_ends};
