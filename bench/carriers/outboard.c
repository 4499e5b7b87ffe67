/* The link, through its public interface. */
#include <outboard/link.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "carrier.h"
#include "link/core/address.h"

enum { PATIENCE_MS = 30000 };

static ob_hub *hubs[SIDES];
static ob_listener *listener;
static ob_endpoint *endpoints[SIDES];
static bool copies;

/* Buffers that have been read are used again, the latest first, as malloc would for ZeroMQ. All have one size. */
typedef struct buffer {
    struct buffer *next;
} buffer;

static pthread_mutex_t spare_lock = PTHREAD_MUTEX_INITIALIZER;
static buffer *spare;

static void *take_buffer(void *unused, const ob_arrival *arrival)
{
    (void)unused;
    pthread_mutex_lock(&spare_lock);
    buffer *taken = spare;
    spare = taken != NULL ? taken->next : NULL;
    pthread_mutex_unlock(&spare_lock);
    return taken != NULL ? taken : malloc(arrival->payload_size);
}

static void return_buffer(buffer *used)
{
    pthread_mutex_lock(&spare_lock);
    used->next = spare;
    spare = used;
    pthread_mutex_unlock(&spare_lock);
}

static void check(ob_result result)
{
    if (result != OB_RESULT_OK) {
        fprintf(stderr, "link_speed: %s\n", result == OB_RESULT_TIMED_OUT ? "timed out" : ob_last_error());
        give_up("use the link");
    }
}

static void listen_at(const char *address, carrier_options options)
{
    uint8_t key[OB_MIN_KEY];
    copies = options.copies;
    require(getentropy(key, sizeof key) == 0, "make a key");
    for (side each = CLIENT; each < SIDES; each++) {
        check(ob_hub_create(key, sizeof key, &hubs[each]));
        check(ob_hub_set(hubs[each], "tls", options.is_encrypted ? "on" : "off"));
        if (options.lanes != NULL)
            check(ob_hub_set(hubs[each], "lanes", options.lanes));
    }
    check(ob_listener_open(hubs[SERVER], address, NULL, NULL, &listener));
}

static uint16_t start_listening(carrier_options options)
{
    listen_at("127.0.0.1:0", options);
    ob_address address = {0};
    ob_address_parse(ob_listener_address(listener), 0, &address);
    return address.port;
}

static void connect_to(ob_address_text address)
{
    check(ob_hub_connect(hubs[CLIENT], address.text, PATIENCE_MS, &endpoints[CLIENT]));
    check(ob_listener_accept(listener, PATIENCE_MS, &endpoints[SERVER]));
    check(ob_endpoint_set_placer(endpoints[SERVER], copies ? NULL : take_buffer, NULL));
}

static void connect_ends(uint16_t port)
{
    connect_to(ob_address_format(&(ob_address){.host = "127.0.0.1", .port = port}));
}

static ob_address_text unix_address(uint16_t port)
{
    ob_address_text address;
    snprintf(address.text, sizeof address.text, "unix://" P_tmpdir "/link_speed-%d-%u.sock", getpid(), port);
    return address;
}

static uint16_t listen_on_unix(carrier_options options)
{
    listen_at(unix_address(1).text, options);
    return 1;
}

static void connect_over_unix(uint16_t port)
{
    connect_to(unix_address(port));
}

static void send_message(side from, void *bytes, size_t size)
{
    ob_outgoing message = {.struct_size = sizeof message,
                           .parts = &(struct iovec){bytes, size},
                           .part_count = 1,
                           .flags = copies ? 0 : OB_SEND_LEND};
    check(ob_endpoint_send(endpoints[from], &message, OB_FOREVER, NULL));
}

static void receive_message(side at, void *bytes, size_t size, waiting how)
{
    ob_endpoint *endpoint = endpoints[at];
    ob_incoming message = {.struct_size = sizeof message};
    ob_result result;
    while ((result = ob_endpoint_receive(endpoint, how == BLOCKING ? OB_FOREVER : OB_NO_WAIT, &message)) ==
           OB_RESULT_AGAIN) {
        if (how == SLEEPING)
            poll(&(struct pollfd){.fd = ob_endpoint_descriptor(endpoint), .events = POLLIN}, 1, -1);
    }
    check(result);
    if (message.payload != NULL)
        return_buffer(message.payload);
    else
        check(ob_endpoint_read(endpoint, &(struct iovec){bytes, size}, 1));
}

static void close_ends(void)
{
    ob_hub_destroy(hubs[CLIENT]);
    ob_hub_destroy(hubs[SERVER]);
    for (buffer *next; spare != NULL; spare = next) {
        next = spare->next;
        free(spare);
    }
}

const carrier outboard_carrier = {start_listening, connect_ends, send_message, receive_message, close_ends};
const carrier unix_carrier = {listen_on_unix, connect_over_unix, send_message, receive_message, close_ends};
