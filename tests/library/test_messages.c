/* Sending and receiving on one endpoint. */
#include <string.h>

#include "peers.h"

static uint8_t pattern[OB_MAX_PAYLOAD];

static int set_up(void **state)
{
    static peers both;
    both = open_peers(NULL, NULL, false);
    *state = &both;
    return 0;
}

static int tear_down(void **state)
{
    close_peers(*state);
    return 0;
}

static void parts_are_gathered_and_scattered(void **state)
{
    const peers *both = *state;
    enum { PARTS = 40, PART = 10000, SPLIT = 12345 };
    struct iovec parts[PARTS + 1] = {{NULL, 0}};
    for (size_t i = 0; i < PARTS; i++)
        parts[1 + i] = (struct iovec){pattern + i * PART, PART};
    uint64_t id = 0;
    OK(ob_endpoint_send(both->client,
                        OUTGOING(.metadata = "about", .metadata_size = 5, .parts = parts, .part_count = PARTS + 1,
                                 .reply_to = 77, .channel = 9),
                        OB_FOREVER, &id));
    ob_incoming message = {.struct_size = sizeof message};
    OK(ob_endpoint_receive(both->server, OB_FOREVER, &message));
    assert_true(id == 1 && message.id == 1 && message.reply_to == 77 && message.channel == 9);
    assert_true(message.metadata_size == 5 && message.payload_size == PARTS * PART);
    assert_memory_equal(message.metadata, "about", 5);
    static uint8_t head[SPLIT], rest[PARTS * PART - SPLIT];
    OK(ob_endpoint_read(both->server, (struct iovec[]){{head, sizeof head}, {rest, sizeof rest}}, 2));
    assert_memory_equal(head, pattern, sizeof head);
    assert_memory_equal(rest, pattern + SPLIT, sizeof rest);
    FAILS(ob_endpoint_read(both->server, &(struct iovec){head, 1}, 1), OB_RESULT_INVALID, "0 bytes left");
}

static void the_smallest_and_largest_cross_both_ways(void **state)
{
    const peers *both = *state;
    OK(ob_endpoint_send(both->server, OUTGOING(), OB_NO_WAIT, NULL));
    assert_int_equal(expect_payload(both->client, "", 0).id, 1);
    struct iovec all = {pattern, OB_MAX_PAYLOAD};
    OK(ob_endpoint_send(
        both->client,
        OUTGOING(.metadata = pattern + 1, .metadata_size = OB_MAX_METADATA, .parts = &all, .part_count = 1), OB_FOREVER,
        NULL));
    assert_memory_equal(expect_payload(both->server, pattern, OB_MAX_PAYLOAD).metadata, pattern + 1, OB_MAX_METADATA);
}

enum { PLACED = 3 << 20 };

static void *place_reply(void *place, const ob_arrival *arrival)
{
    return arrival->reply_to == 77 && arrival->channel == 9 && arrival->payload_size == PLACED ? place : NULL;
}

static void a_lent_payload_lands_where_the_placer_says(void **state)
{
    const peers *both = *state;
    static uint8_t place[PLACED];
    OK(ob_endpoint_set_placer(both->server, place_reply, place));
    for (uint64_t reply_to = 76, id; reply_to <= 77; reply_to++) {
        char about[] = "about";
        OK(ob_endpoint_send(both->client,
                            OUTGOING(.metadata = about, .metadata_size = 5, .parts = &(struct iovec){pattern, PLACED},
                                     .part_count = 1, .reply_to = reply_to, .channel = 9, .flags = OB_SEND_LEND),
                            OB_FOREVER, &id));
        explicit_bzero(about, sizeof about);
        ob_incoming message = expect_payload(both->server, pattern, PLACED);
        assert_memory_equal(message.metadata, "about", 5);
        assert_ptr_equal(message.payload, reply_to == 77 ? place : NULL);
        OK(ob_endpoint_await_acknowledgement(both->client, id, PATIENCE_MS));
    }
    assert_memory_equal(place, pattern, PLACED);
}

static void an_unread_payload_is_dropped(void **state)
{
    const peers *both = *state;
    OK(send_payload(both->client, pattern, 1 << 20, OB_FOREVER));
    OK(send_payload(both->client, "next", 4, OB_FOREVER));
    OK(ob_endpoint_receive(both->server, PATIENCE_MS, INCOMING));
    assert_int_equal(expect_payload(both->server, "next", 4).id, 2);
}

static void calls_wait_as_long_as_they_are_told(void **state)
{
    const peers *both = *state;
    assert_int_equal(ob_endpoint_receive(both->server, OB_NO_WAIT, INCOMING), OB_RESULT_AGAIN);
    int64_t start = ob_now();
    assert_int_equal(ob_endpoint_receive(both->server, 30, INCOMING), OB_RESULT_TIMED_OUT);
    assert_true(ob_now() - start >= 30 * OB_MILLISECOND);
    EVENTUALLY(ob_endpoint_receive(both->server, OB_NO_WAIT, INCOMING) == OB_RESULT_AGAIN &&
               !is_readable(ob_endpoint_descriptor(both->server), 0));
    OK(send_payload(both->client, "x", 1, OB_NO_WAIT));
    assert_true(is_readable(ob_endpoint_descriptor(both->server), PATIENCE_MS));
    expect_payload(both->server, "x", 1);
}

static void a_hubs_first_wait_covers_older_endpoints(void **state)
{
    const peers *both = *state;
    ob_endpoint *ready;
    ob_listener *listener;
    EVENTUALLY(ob_endpoint_receive(both->client, OB_NO_WAIT, INCOMING) == OB_RESULT_AGAIN &&
               ob_hub_wait(both->client_hub, OB_NO_WAIT, &ready, &listener) == OB_RESULT_AGAIN);
    OK(send_payload(both->server, "x", 1, OB_FOREVER));
    OK(ob_hub_wait(both->client_hub, PATIENCE_MS, &ready, &listener));
    assert_ptr_equal(ready, both->client);
}

static void only_what_arrived_is_acknowledged(void **state)
{
    (void)state;
    peers both = open_peers(NULL, NULL, true);
    uint64_t id = 0;
    FAILS(ob_endpoint_await_acknowledgement(both.client, 1, OB_FOREVER), OB_RESULT_INVALID, "no message has the id 1");
    OK(ob_endpoint_send(both.client, OUTGOING(.flags = OB_SEND_URGENT), OB_FOREVER, &id));
    OK(ob_endpoint_await_acknowledgement(both.client, id, PATIENCE_MS));
    relay_stall(both.relay, true);
    OK(ob_endpoint_send(both.client, OUTGOING(), OB_FOREVER, &id));
    assert_int_equal(ob_endpoint_await_acknowledgement(both.client, id, OB_NO_WAIT), OB_RESULT_AGAIN);
    assert_int_equal(ob_endpoint_await_acknowledgement(both.client, id, 50), OB_RESULT_TIMED_OUT);
    relay_cut(both.relay);
    EVENTUALLY(ob_endpoint_get_state(both.client) == OB_ENDPOINT_CUT);
    relay_stall(both.relay, false);
    OK(ob_endpoint_await_acknowledgement(both.client, id, PATIENCE_MS));
    EVENTUALLY(ob_endpoint_get_state(both.client) == OB_ENDPOINT_CONNECTED);
    close_peers(&both);
}

static void push_back(const peers *both, size_t size, size_t bound)
{
    size_t sent = 0;
    ob_result result;
    while ((result = send_payload(both->client, pattern + sent, size, OB_NO_WAIT)) == OB_RESULT_OK)
        assert_true(sent++ * size <= bound);
    assert_int_equal(result, OB_RESULT_AGAIN);
    assert_true(sent * size > bound / 2);
    assert_int_equal(send_payload(both->client, pattern, size, 30), OB_RESULT_TIMED_OUT);
    for (size_t i = 0; i < sent; i++)
        expect_payload(both->server, pattern + i, size);
    assert_true(is_readable(ob_endpoint_descriptor(both->client), PATIENCE_MS));
    OK(send_payload(both->client, pattern + sent, size, PATIENCE_MS));
    expect_payload(both->server, pattern + sent, size); /* so the two that were turned down left no trace */
}

static void a_slow_receiver_holds_the_sender_back(void **state)
{
    push_back(*state, 32 << 10, 16 << 20);
    push_back(*state, 2 << 20, 65 << 20);
}

/* Until the bulk lanes have opened, the main lane carries the large message and nothing overtakes it. */
static bool is_overtaken(const peers *both)
{
    enum { LARGE = 2 << 20 };
    relay_hold_bulk_lanes(both->relay, true);
    OK(send_payload(both->client, pattern, LARGE, OB_NO_WAIT));
    OK(send_payload(both->client, "behind", 6, OB_NO_WAIT));
    OK(ob_endpoint_send(both->client, OUTGOING(.channel = 1), OB_NO_WAIT, NULL));
    ob_incoming first = {.struct_size = sizeof first};
    OK(ob_endpoint_receive(both->server, PATIENCE_MS, &first));
    relay_hold_bulk_lanes(both->relay, false);
    assert_int_equal(first.payload_size, first.channel == 1 ? 0 : LARGE);
    if (first.channel == 1)
        expect_payload(both->server, pattern, LARGE);
    expect_payload(both->server, "behind", 6);
    if (first.channel == 0)
        expect_payload(both->server, "", 0);
    return first.channel == 1;
}

static void only_another_channel_overtakes_a_large_message(void **state)
{
    (void)state;
    peers both = open_peers(NULL, NULL, true);
    for (int64_t deadline = TEST_DEADLINE; !is_overtaken(&both); pause_ms(20))
        assert_true(ob_now() < deadline);
    close_peers(&both);
}

static void what_was_sent_outlives_a_close(void **state)
{
    const peers *both = *state;
    OK(send_payload(both->client, pattern, 3 << 20, OB_FOREVER));
    ob_endpoint_close(both->client);
    expect_payload(both->server, pattern, 3 << 20);
    FAILS(ob_endpoint_receive(both->server, PATIENCE_MS, INCOMING), OB_RESULT_CLOSED, "has ended");
    assert_int_equal(send_payload(both->server, "x", 1, OB_FOREVER), OB_RESULT_CLOSED);
    assert_int_equal(ob_endpoint_get_state(both->server), OB_ENDPOINT_ENDED);
}

static void *receive_for_ever(void *endpoint)
{
    return (void *)(intptr_t)ob_endpoint_receive(endpoint, OB_FOREVER, INCOMING);
}

static void a_shutdown_wakes_the_receiver(void **state)
{
    const peers *both = *state;
    pthread_t receiver = start_thread(receive_for_ever, both->server);
    pause_ms(20);
    ob_endpoint_shutdown(both->server);
    assert_int_equal(join_thread(receiver), OB_RESULT_CLOSED);
}

static void bad_messages_are_refused_and_harm_nothing(void **state)
{
    const peers *both = *state;
    struct iovec too_much[] = {{pattern, OB_MAX_PAYLOAD}, {pattern, 1}},
                 wrapping[] = {{pattern, 2}, {pattern, SIZE_MAX}};
    const struct {
        const ob_outgoing *message;
        const char *words;
    } cases[] = {
        {NULL, "null pointer"},
        {&(ob_outgoing){0}, "struct_size"},
        {OUTGOING(.flags = 1u << 31), "flag"},
        {OUTGOING(.channel = OB_MAX_CHANNEL + 1), "0 to 255"},
        {OUTGOING(.metadata_size = 1), "metadata"},
        {OUTGOING(.metadata = pattern, .metadata_size = OB_MAX_METADATA + 1), "64 KiB"},
        {OUTGOING(.part_count = 1), "null part"},
        {OUTGOING(.parts = too_much, .part_count = 2), "63 MiB"},
        {OUTGOING(.parts = wrapping, .part_count = 2), "63 MiB"},
    };
    for (size_t i = 0; i < OB_COUNT(cases); i++)
        FAILS(ob_endpoint_send(both->client, cases[i].message, OB_FOREVER, NULL), OB_RESULT_INVALID, cases[i].words);
    FAILS(ob_endpoint_reply(both->client, OUTGOING()), OB_RESULT_INVALID, "only a handler");
    OK(send_payload(both->client, "fine", 4, OB_FOREVER));
    FAILS(ob_endpoint_receive(both->server, OB_FOREVER, &(ob_incoming){0}), OB_RESULT_INVALID, "struct_size");
    assert_int_equal(expect_payload(both->server, "fine", 4).id, 1);
}

static void structs_of_a_later_header_work(void **state)
{
    const peers *both = *state;
    struct {
        ob_outgoing known;
        uint64_t later;
    } out = {{.struct_size = sizeof out}, 1};
    struct {
        ob_incoming known;
        uint64_t later;
    } in = {{.struct_size = sizeof in}, 1};
    FAILS(ob_endpoint_send(both->client, &out.known, OB_FOREVER, NULL), OB_RESULT_INVALID, "field");
    out.later = 0;
    OK(ob_endpoint_send(both->client, &out.known, OB_FOREVER, NULL));
    OK(ob_endpoint_receive(both->server, PATIENCE_MS, &in.known));
    assert_true(in.known.id == 1 && in.known.struct_size == sizeof in && in.later == 0);
}

int main(void)
{
    fill_randomly(pattern, sizeof pattern, 1);
#define WITH_PEERS(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)
    const struct CMUnitTest tests[] = {
        WITH_PEERS(parts_are_gathered_and_scattered),
        WITH_PEERS(the_smallest_and_largest_cross_both_ways),
        WITH_PEERS(a_lent_payload_lands_where_the_placer_says),
        WITH_PEERS(an_unread_payload_is_dropped),
        WITH_PEERS(calls_wait_as_long_as_they_are_told),
        WITH_PEERS(a_hubs_first_wait_covers_older_endpoints),
        cmocka_unit_test(only_what_arrived_is_acknowledged),
        WITH_PEERS(a_slow_receiver_holds_the_sender_back),
        cmocka_unit_test(only_another_channel_overtakes_a_large_message),
        WITH_PEERS(what_was_sent_outlives_a_close),
        WITH_PEERS(a_shutdown_wakes_the_receiver),
        WITH_PEERS(bad_messages_are_refused_and_harm_nothing),
        WITH_PEERS(structs_of_a_later_header_work),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
