/* A request and its reply through include/outboard/link.h. Both ends are in one process here; they need not be.
 *
 *   cc -Iinclude examples/messages.c -Lbuild/lib -loutboard
 */
#include <ctype.h>
#include <outboard/link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LONGEST_TEXT = 100, PATIENCE_MS = 10000 };

static void check(ob_result result)
{
    if (result != OB_RESULT_OK) {
        fprintf(stderr, "messages: %s\n", result == OB_RESULT_TIMED_OUT ? "no answer in time" : ob_last_error());
        exit(EXIT_FAILURE);
    }
}

/* Replies with the request's metadata, and its payload in capitals. */
static void shout(void *context, ob_endpoint *from, const ob_incoming *request)
{
    (void)context;
    char text[LONGEST_TEXT];
    size_t size = request->payload_size < sizeof text ? request->payload_size : sizeof text;
    if (ob_endpoint_read(from, &(struct iovec){text, size}, 1) != OB_RESULT_OK)
        return;
    for (size_t i = 0; i < size; i++)
        text[i] = (char)toupper((unsigned char)text[i]);
    ob_endpoint_reply(from, &(ob_outgoing){.struct_size = sizeof(ob_outgoing),
                                           .metadata = request->metadata,
                                           .metadata_size = request->metadata_size,
                                           .parts = (struct iovec[]){{text, size}, {"!", 1}},
                                           .part_count = 2});
}

int main(void)
{
    unsigned char key[32];
    if (getentropy(key, sizeof key) != 0)
        return EXIT_FAILURE;

    ob_hub *server;
    ob_listener *listener;
    check(ob_hub_create(key, sizeof key, &server));
    check(ob_listener_open(server, "127.0.0.1:0", shout, NULL, &listener));

    ob_hub *client;
    ob_endpoint *endpoint;
    check(ob_hub_create(key, sizeof key, &client));
    check(ob_hub_connect(client, ob_listener_address(listener), PATIENCE_MS, &endpoint));

    ob_outgoing request = {.struct_size = sizeof request,
                           .metadata = "greeting",
                           .metadata_size = strlen("greeting"),
                           .parts = (struct iovec[]){{"hello, ", 7}, {"world", 5}},
                           .part_count = 2};
    check(ob_endpoint_send(endpoint, &request, OB_FOREVER, NULL));

    ob_incoming reply = {.struct_size = sizeof reply};
    char text[LONGEST_TEXT + 1];
    check(ob_endpoint_receive(endpoint, PATIENCE_MS, &reply));
    size_t size = reply.payload_size < sizeof text ? reply.payload_size : sizeof text;
    check(ob_endpoint_read(endpoint, &(struct iovec){text, size}, 1));
    printf("reply to %.*s %llu: %.*s\n", (int)reply.metadata_size, (const char *)reply.metadata,
           (unsigned long long)reply.reply_to, (int)size, text);

    ob_hub_destroy(client);
    ob_hub_destroy(server);
    return EXIT_SUCCESS;
}
