/* Listeners that answer requests themselves. */
#include <stdatomic.h>
#include <string.h>

#include "peers.h"

enum { LARGEST = 2 << 20, SPARE = 4096 };

static uint8_t pattern[LARGEST + SPARE];

typedef struct tally {
    atomic_uint requests, faults;
    _Atomic(relay *) cuts; /* after each request has arrived, and before its reply leaves */
} tally;

/* The metadata is the size wanted. Request and reply both hold the pattern from the request's id on. */
static void answer(void *context, ob_endpoint *from, const ob_incoming *request)
{
    static uint8_t got[LARGEST];
    tally *counts = context;
    size_t size = *(const size_t *)request->metadata;
    uint8_t *wanted = pattern + request->id % SPARE;
    bool is_right = ob_endpoint_read(from, &(struct iovec){got, request->payload_size}, 1) == OB_RESULT_OK &&
                    memcmp(got, wanted, request->payload_size) == 0;
    if (counts->cuts != NULL) {
        relay_cut(counts->cuts);
        pause_ms(20);
    }
    memcpy(got, wanted, size);
    struct iovec halves[] = {{got, size / 2}, {got + size / 2, size - size / 2}};
    ob_result result = ob_endpoint_reply(from, OUTGOING(.parts = halves, .part_count = 2));
    memset(got, 0, size);
    is_right &= result == OB_RESULT_CLOSED ||
                (result == OB_RESULT_OK && ob_endpoint_reply(from, OUTGOING()) == OB_RESULT_INVALID);
    is_right &= ob_endpoint_send(from, OUTGOING(), OB_FOREVER, NULL) == OB_RESULT_INVALID;
    counts->faults += !is_right;
    counts->requests++;
}

static void ask(ob_endpoint *endpoint, uint64_t id, size_t size, size_t reply_size)
{
    struct iovec part = {pattern + id % SPARE, size};
    uint64_t given = 0;
    OK(ob_endpoint_send(
        endpoint,
        OUTGOING(.metadata = &reply_size, .metadata_size = sizeof reply_size, .parts = &part, .part_count = 1),
        PATIENCE_MS, &given));
    assert_int_equal(given, id);
}

static void expect_reply(ob_endpoint *endpoint, uint64_t id, size_t size)
{
    assert_int_equal(expect_payload(endpoint, pattern + id % SPARE, size).reply_to, id);
}

static void requests_are_answered_in_order(void **state)
{
    (void)state;
    enum { REQUESTS = 500 };
    tally counts = {0};
    peers both = open_peers(answer, &counts, false);
    for (uint64_t id = 1; id <= REQUESTS; id++)
        ask(both.client, id, id, 3 * id);
    for (uint64_t id = 1; id <= REQUESTS; id++)
        expect_reply(both.client, id, 3 * id);
    FAILS(ob_listener_accept(both.listener, OB_FOREVER, &both.server), OB_RESULT_INVALID, "handler");

    ob_endpoint *own = connect_to(both.server_hub, both.listener);
    ask(own, 1, 10, 10);
    expect_reply(own, 1, 10);
    ob_listener_close(both.listener);
    assert_int_equal(ob_endpoint_receive(both.client, PATIENCE_MS, INCOMING), OB_RESULT_CLOSED);
    close_peers(&both);
    assert_true(counts.requests == REQUESTS + 1 && counts.faults == 0);
}

static void a_caller_that_does_not_read_holds_up_no_other(void **state)
{
    (void)state;
    enum { REQUESTS = 50, FITTING = (65 << 20) / LARGEST + 1, WITH_THE_PARKED = FITTING + 1 };
    tally counts = {0};
    peers both = open_peers(answer, &counts, false);
    for (uint64_t id = 1; id <= REQUESTS; id++)
        ask(both.client, id, 0, LARGEST);
    EVENTUALLY(counts.requests >= WITH_THE_PARKED);
    ob_hub *other_hub = new_hub();
    ob_endpoint *other = connect_to(other_hub, both.listener);
    ask(other, 1, 10, 10);
    expect_reply(other, 1, 10);
    ob_hub_destroy(other_hub);
    assert_true(counts.requests <= WITH_THE_PARKED + 1);
    for (uint64_t id = 1; id <= REQUESTS; id++)
        expect_reply(both.client, id, LARGEST);
    close_peers(&both);
    assert_true(counts.requests == REQUESTS + 1 && counts.faults == 0);
}

static void a_request_that_is_cut_runs_once(void **state)
{
    (void)state;
    enum { CUT_IN_THE_HANDLER = 5, CUT_ANYWHERE = 60 };
    tally counts = {0};
    peers both = open_peers(answer, &counts, true);
    counts.cuts = both.relay;
    uint64_t id = 0, seed = 7;
    while (id < CUT_IN_THE_HANDLER) {
        ask(both.client, ++id, 100, 100);
        expect_reply(both.client, id, 100);
    }
    counts.cuts = NULL;
    relay_cut_randomly(both.relay, seed, CUT_ANYWHERE);
    relay_cut(both.relay);
    while (relay_count(both.relay).cuts < CUT_ANYWHERE) {
        size_t size = next_random(&seed) % (id % 4 == 0 ? LARGEST : 5000);
        ask(both.client, ++id, size, size);
        expect_reply(both.client, id, size);
    }
    close_peers(&both);
    assert_true(counts.requests == id && counts.faults == 0);
}

int main(void)
{
    fill_randomly(pattern, sizeof pattern, 2);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(requests_are_answered_in_order),
        cmocka_unit_test(a_caller_that_does_not_read_holds_up_no_other),
        cmocka_unit_test(a_request_that_is_cut_runs_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
