/* Hubs and listeners: finding, dialing and accepting endpoints, and one loop for many. */
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "link/greeting.h"
#include "peers.h"

typedef struct call {
    ob_hub *hub;
    const char *address;
    ob_endpoint *endpoint;
    pthread_barrier_t *start;
} call;

static void *dial(void *argument)
{
    call *own = argument;
    if (own->start != NULL)
        pthread_barrier_wait(own->start);
    return (void *)(intptr_t)ob_hub_connect(own->hub, own->address, PATIENCE_MS, &own->endpoint);
}

static void an_endpoint_is_found_by_any_of_its_addresses(void **state)
{
    (void)state;
    peers both = open_peers(NULL, NULL, false);
    ob_listener *second = listen_on(both.server_hub);
    ob_endpoint *found = NULL;
    OK(ob_hub_connect(both.client_hub, ob_listener_address(both.listener), OB_NO_WAIT, &found));
    assert_ptr_equal(found, both.client);
    assert_int_equal(ob_hub_connect(both.client_hub, ob_listener_address(second), OB_NO_WAIT, &found), OB_RESULT_AGAIN);
    assert_ptr_equal(connect_to(both.client_hub, second), both.client);
    assert_int_equal(ob_listener_accept(second, 20, &found), OB_RESULT_TIMED_OUT);

    ob_endpoint_close(both.client);
    ob_endpoint_close(both.client);
    OK(send_payload(both.client, "held", 4, OB_FOREVER));
    expect_payload(both.server, "held", 4);
    ob_endpoint_close(both.client);
    assert_int_equal(ob_endpoint_receive(both.server, PATIENCE_MS, INCOMING), OB_RESULT_CLOSED);

    OK(send_payload(connect_to(both.client_hub, both.listener), "anew", 4, OB_FOREVER));
    assert_int_equal(expect_payload(accept_from(both.listener), "anew", 4).id, 1);
    close_peers(&both);
}

static void peers_that_dial_at_once_share_one_connection(void **state)
{
    (void)state;
    enum { ROUNDS = 30, CALLS = 4 };
    for (int round = 0; round < ROUNDS; round++) {
        ob_hub *hubs[] = {new_hub(), new_hub()};
        ob_listener *listeners[] = {listen_on(hubs[0]), listen_on(hubs[1])};
        pthread_barrier_t start;
        pthread_barrier_init(&start, NULL, CALLS);
        call calls[CALLS];
        pthread_t threads[CALLS];
        for (int i = 0; i < CALLS; i++) {
            calls[i] = (call){hubs[i % 2], ob_listener_address(listeners[1 - i % 2]), NULL, &start};
            threads[i] = start_thread(dial, &calls[i]);
        }
        for (int i = 0; i < CALLS; i++)
            assert_int_equal(join_thread(threads[i]), OB_RESULT_OK);
        for (int side = 0; side < 2; side++) {
            assert_ptr_equal(calls[side].endpoint, calls[side + 2].endpoint);
            OK(send_payload(calls[side].endpoint, &side, sizeof side, OB_FOREVER));
            assert_int_equal(expect_payload(calls[1 - side].endpoint, &side, sizeof side).id, 1);
            assert_int_equal(ob_listener_accept(listeners[side], OB_NO_WAIT, &(ob_endpoint *){0}), OB_RESULT_AGAIN);
        }
        ob_hub_destroy(hubs[0]);
        ob_hub_destroy(hubs[1]);
    }
}

static void connecting_retries_until_its_deadline(void **state)
{
    (void)state;
    /* Bound and not listening: the port stays ours, and refuses callers. */
    struct sockaddr_in own = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int reserved = socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(setsockopt(reserved, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)), 0);
    assert_int_equal(bind(reserved, (struct sockaddr *)&own, sizeof own), 0);
    assert_int_equal(getsockname(reserved, (struct sockaddr *)&own, &(socklen_t){sizeof own}), 0);
    char address[32];
    snprintf(address, sizeof address, "127.0.0.1:%u", ntohs(own.sin_port));

    call early = {.hub = new_hub(), .address = address};
    int64_t start = ob_now();
    FAILS(ob_hub_connect(early.hub, address, 200, &early.endpoint), OB_RESULT_UNREACHABLE, address);
    assert_true(ob_now() - start >= 200 * OB_MILLISECOND);

    pthread_t dialer = start_thread(dial, &early);
    pause_ms(150);
    ob_hub *late = new_hub();
    ob_listener *listener = NULL;
    OK(ob_listener_open(late, address, NULL, NULL, &listener));
    assert_int_equal(join_thread(dialer), OB_RESULT_OK);
    OK(send_payload(early.endpoint, "at last", 7, OB_FOREVER));
    expect_payload(accept_from(listener), "at last", 7);
    ob_hub_destroy(early.hub);
    ob_hub_destroy(late);
    close(reserved);
}

static void hopeless_calls_are_not_retried(void **state)
{
    (void)state;
    ob_hub *server = new_hub(), *plain = new_hub(), *stranger = NULL;
    const char *address = ob_listener_address(listen_on(server));
    ob_endpoint *endpoint = NULL;
    FAILS(ob_hub_create("short", 5, &stranger), OB_RESULT_INVALID, "at least 16");
    OK(ob_hub_create("another key, long enough", 24, &stranger));
    FAILS(ob_hub_connect(stranger, address, OB_FOREVER, &endpoint), OB_RESULT_REFUSED, "wrong key");
    OK(ob_hub_set(plain, "tls", "off"));
    FAILS(ob_hub_connect(plain, address, OB_FOREVER, &endpoint), OB_RESULT_REFUSED, "refused");
    FAILS(ob_hub_connect(server, address, OB_FOREVER, &endpoint), OB_RESULT_INVALID, "own address");
    FAILS(ob_hub_connect(server, "127.0.0.1", OB_FOREVER, &endpoint), OB_RESULT_INVALID, "no port");
    FAILS(ob_hub_connect(server, "not one", OB_FOREVER, &endpoint), OB_RESULT_INVALID, "not an address");
    FAILS(ob_listener_open(plain, address, NULL, NULL, &(ob_listener *){0}), OB_RESULT_SYSTEM, "cannot listen");
    FAILS(ob_listener_open(server, "rdma://127.0.0.1:0", NULL, NULL, &(ob_listener *){0}), OB_RESULT_INVALID,
          "set \"tls\" to \"off\"");
    FAILS(ob_hub_set(plain, "lanes", "many"), OB_RESULT_INVALID, "0 to 16");
    FAILS(ob_hub_set(plain, "tls", "maybe"), OB_RESULT_INVALID, "on or off");
    FAILS(ob_hub_set(plain, "colour", "red"), OB_RESULT_INVALID, "no setting");
    assert_null(endpoint);
    ob_hub_destroy(stranger);
    ob_hub_destroy(plain);
    ob_hub_destroy(server);
}

static void a_closed_listener_ends_only_what_it_still_holds(void **state)
{
    (void)state;
    peers both = open_peers(NULL, NULL, false);
    ob_hub *third = new_hub();
    assert_false(is_readable(ob_listener_descriptor(both.listener), 0));
    ob_endpoint *unaccepted = connect_to(third, both.listener);
    assert_true(is_readable(ob_listener_descriptor(both.listener), PATIENCE_MS));
    ob_listener_close(both.listener);
    assert_int_equal(ob_endpoint_receive(unaccepted, PATIENCE_MS, INCOMING), OB_RESULT_CLOSED);
    OK(send_payload(both.client, "alive", 5, OB_FOREVER));
    expect_payload(both.server, "alive", 5);
    ob_hub_destroy(third);
    close_peers(&both);
}

static void one_loop_serves_many_endpoints(void **state)
{
    (void)state;
    enum { CLIENTS = 12, MESSAGES = 50 };
    ob_hub *server = new_hub(), *clients[CLIENTS];
    ob_listener *own = listen_on(server), *listener = NULL;
    ob_endpoint *endpoint = NULL;
    assert_int_equal(ob_hub_wait(server, 10, &endpoint, &listener), OB_RESULT_TIMED_OUT);
    for (int i = 0; i < CLIENTS; i++) {
        endpoint = connect_to(clients[i] = new_hub(), own);
        for (int j = 0; j < MESSAGES; j++)
            OK(ob_endpoint_send(endpoint, OUTGOING(), OB_FOREVER, NULL));
    }
    uint64_t counts[CLIENTS] = {0};
    for (int accepted = 0, finished = 0, ended = 0; ended < CLIENTS;) {
        while (ob_hub_wait(server, OB_NO_WAIT, &endpoint, &listener) == OB_RESULT_AGAIN)
            assert_true(is_readable(ob_hub_descriptor(server), PATIENCE_MS));
        if (listener != NULL) {
            assert_true(listener == own && endpoint == NULL && accepted < CLIENTS);
            ob_endpoint_set_context(accept_from(listener), &counts[accepted++]);
            continue;
        }
        /* One message a turn, so the hub must bring up again an endpoint that has more. */
        uint64_t *count = ob_endpoint_get_context(endpoint);
        ob_incoming message = {.struct_size = sizeof message};
        ob_result result = ob_endpoint_receive(endpoint, OB_NO_WAIT, &message);
        if (result == OB_RESULT_OK) {
            assert_int_equal(message.id, ++*count);
            finished += *count == MESSAGES;
            for (int i = 0; finished == CLIENTS && i < CLIENTS; i++)
                ob_hub_destroy(clients[i]);
        } else if (result == OB_RESULT_CLOSED) {
            assert_int_equal(*count, MESSAGES);
            ob_endpoint_close(endpoint);
            ended++;
        }
    }
    assert_int_equal(ob_hub_wait(server, OB_NO_WAIT, &endpoint, &listener), OB_RESULT_AGAIN);
    ob_hub_destroy(server);
}

static int open_socket_to(const ob_listener *listener)
{
    uint16_t port = (uint16_t)strtoul(strrchr(ob_listener_address(listener), ':') + 1, NULL, 10);
    struct sockaddr_in to = {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int made = socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(connect(made, (struct sockaddr *)&to, sizeof to), 0);
    return made;
}

static void silent_strangers_displace_only_each_other(void **state)
{
    (void)state;
    enum { PLACES = 256, STRANGERS = PLACES + 50 };
    ob_hub *server = new_hub(), *client = new_hub();
    ob_listener *listener = listen_on(server);
    int slow = open_socket_to(listener), strangers[STRANGERS];
    ob_greeting greeting;
    assert_true(ob_greeting_make(OB_REQUEST_LINK, &greeting));
    assert_int_equal(send(slow, &greeting, sizeof greeting, 0), sizeof greeting);
    assert_int_equal(recv(slow, &greeting, sizeof greeting, MSG_WAITALL), sizeof greeting);
    for (int i = 0; i < STRANGERS; i++)
        strangers[i] = open_socket_to(listener);
    connect_to(client, listener);
    assert_true(is_readable(strangers[STRANGERS - PLACES], PATIENCE_MS));
    assert_false(is_readable(strangers[STRANGERS - 1], 0));
    assert_false(is_readable(slow, 0));
    for (int i = 0; i < STRANGERS; i++)
        close(strangers[i]);
    close(slow);
    ob_hub_destroy(client);
    ob_hub_destroy(server);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_endpoint_is_found_by_any_of_its_addresses),
        cmocka_unit_test(peers_that_dial_at_once_share_one_connection),
        cmocka_unit_test(connecting_retries_until_its_deadline),
        cmocka_unit_test(hopeless_calls_are_not_retried),
        cmocka_unit_test(a_closed_listener_ends_only_what_it_still_holds),
        cmocka_unit_test(one_loop_serves_many_endpoints),
        cmocka_unit_test(silent_strangers_displace_only_each_other),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
