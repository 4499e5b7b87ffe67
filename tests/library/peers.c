#include "peers.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>

ob_hub *new_hub(void)
{
    ob_hub *hub = NULL;
    OK(ob_hub_create(&test_key, sizeof test_key, &hub));
    return hub;
}

ob_listener *listen_on(ob_hub *hub)
{
    ob_listener *listener = NULL;
    OK(ob_listener_open(hub, "127.0.0.1:0", NULL, NULL, &listener));
    return listener;
}

ob_endpoint *connect_to(ob_hub *hub, const ob_listener *listener)
{
    ob_endpoint *endpoint = NULL;
    OK(ob_hub_connect(hub, ob_listener_address(listener), PATIENCE_MS, &endpoint));
    return endpoint;
}

ob_endpoint *accept_from(ob_listener *listener)
{
    ob_endpoint *endpoint = NULL;
    OK(ob_listener_accept(listener, PATIENCE_MS, &endpoint));
    return endpoint;
}

peers open_peers(ob_request_handler *handler, void *context, bool is_relayed)
{
    peers made = {.client_hub = new_hub(), .server_hub = new_hub()};
    OK(ob_listener_open(made.server_hub, "127.0.0.1:0", handler, context, &made.listener));
    ob_address own, dialed;
    assert_true(ob_address_parse(ob_listener_address(made.listener), 0, &own));
    dialed = own;
    if (is_relayed)
        made.relay = relay_start(&own, &dialed);
    OK(ob_hub_connect(made.client_hub, ob_address_format(&dialed).text, PATIENCE_MS, &made.client));
    if (handler == NULL)
        made.server = accept_from(made.listener);
    return made;
}

void close_peers(const peers *both)
{
    ob_hub_destroy(both->client_hub);
    ob_hub_destroy(both->server_hub);
    if (both->relay != NULL)
        relay_stop(both->relay);
}

ob_result send_payload(ob_endpoint *endpoint, const void *bytes, size_t size, int timeout_ms)
{
    struct iovec part = {(void *)bytes, size};
    return ob_endpoint_send(endpoint, OUTGOING(.parts = &part, .part_count = 1), timeout_ms, NULL);
}

ob_incoming expect_payload(ob_endpoint *endpoint, const void *bytes, size_t size)
{
    ob_incoming message = {.struct_size = sizeof message};
    OK(ob_endpoint_receive(endpoint, PATIENCE_MS, &message));
    assert_int_equal(message.payload_size, size);
    void *got = malloc(size + 1);
    OK(ob_endpoint_read(endpoint, &(struct iovec){got, size}, 1));
    assert_int_equal(memcmp(got, bytes, size), 0);
    free(got);
    return message;
}

void expect_error(const char *words)
{
    if (strstr(ob_last_error(), words) == NULL || strstr(ob_last_error(), "outboard serve") != NULL)
        fail_msg("got \"%s\", wanted \"%s\"", ob_last_error(), words);
}

bool is_readable(int descriptor, int timeout_ms)
{
    return poll(&(struct pollfd){.fd = descriptor, .events = POLLIN}, 1, timeout_ms) == 1;
}
