/* Two hubs on loopback, in one process. */
#pragma once

#include <outboard/link.h>

#include "link/pair.h"

enum { PATIENCE_MS = 60000 };

#define OK(call) assert_int_equal(call, OB_RESULT_OK)
#define FAILS(call, result, words)                                                                                     \
    do {                                                                                                               \
        assert_int_equal(call, result);                                                                                \
        expect_error(words);                                                                                           \
    } while (0)
#define OUTGOING(...) (&(ob_outgoing){.struct_size = sizeof(ob_outgoing), __VA_ARGS__})
#define INCOMING (&(ob_incoming){.struct_size = sizeof(ob_incoming)})

typedef struct peers {
    ob_hub *client_hub, *server_hub;
    ob_listener *listener;
    ob_endpoint *client, *server; /* no server if there is a handler */
    relay *relay;
} peers;

ob_hub *new_hub(void);
ob_listener *listen_on(ob_hub *hub);
ob_endpoint *connect_to(ob_hub *hub, const ob_listener *listener);
ob_endpoint *accept_from(ob_listener *listener);

peers open_peers(ob_request_handler *handler, void *context, bool is_relayed);
void close_peers(const peers *both);

ob_result send_payload(ob_endpoint *endpoint, const void *bytes, size_t size, int timeout_ms);

/* Receives a message, which must have this payload. */
ob_incoming expect_payload(ob_endpoint *endpoint, const void *bytes, size_t size);

void expect_error(const char *words);
bool is_readable(int descriptor, int timeout_ms);
