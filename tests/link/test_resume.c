/* What each end does about a cut: waiting, going on, and giving up. */
#include "pair.h"

#include <stdatomic.h>
#include <string.h>

#include "base/fd.h"
#include "link/state.h"

typedef struct events {
    atomic_int counts[OB_LINK_LOST + 1];
    _Atomic(const char *) why;
} events;

static void count_event(void *context, ob_link_event event, const char *why)
{
    events *seen = context;
    seen->why = why;
    seen->counts[event]++;
}

static void expect_text(ob_link *link, const char *text)
{
    char got[32];
    assert_int_equal(ob_link_receive(link, got, sizeof got, &(size_t){0}), OB_OK);
    assert_string_equal(got, text);
}

static void expect_loss(ob_link *link, const char *cause)
{
    assert_int_equal(ob_link_receive(link, NULL, 0, &(size_t){0}), OB_CLOSED);
    assert_non_null(strstr(ob_link_failure(link), cause));
}

static void heartbeats_find_a_silent_stall_and_the_link_goes_on(void **state)
{
    (void)state;
    pair links = open_relayed_pair((ob_link_settings){.silence = OB_SECOND});
    events seen = {0};
    ob_link_observe(links.client, count_event, &seen);
    pause_ms(2000); /* idle, with nobody reading */
    assert_int_equal(seen.counts[OB_LINK_CUT], 0);

    relay_stall(links.relay, true);
    assert_int_equal(send_bytes(links.client, "up", 3), OB_OK);
    EVENTUALLY(seen.counts[OB_LINK_CUT] == 1);
    assert_string_equal(seen.why, "the peer stopped answering");
    assert_int_equal(send_bytes(links.server, "down", 5), OB_OK);
    assert_int_equal(ob_link_acknowledged(links.client), 0);
    relay_stall(links.relay, false);
    expect_text(links.server, "up");
    expect_text(links.client, "down");
    assert_int_equal(ob_link_await_acknowledgement(links.client, 1, TEST_DEADLINE), OB_OK);
    EVENTUALLY(seen.counts[OB_LINK_RESUMED] == 1);
    close_pair(&links);
    assert_int_equal(seen.counts[OB_LINK_CUT], 1);
    assert_int_equal(seen.counts[OB_LINK_LOST], 0);
}

static void damaged_bytes_are_sent_again(void **state)
{
    (void)state;
    skip_over_rdma();
    pair links = open_relayed_pair((ob_link_settings){0});
    relay_damage(links.relay);
    send_bytes(links.client, "intact", 7);
    expect_text(links.server, "intact");
    EVENTUALLY(ob_link_measure(links.client).resumptions == 1);
    close_pair(&links);
}

static void both_ends_give_up_after_the_grace(void **state)
{
    (void)state;
    pair links = open_relayed_pair((ob_link_settings){.silence = OB_SECOND / 2, .grace = OB_SECOND / 2});
    events seen = {0};
    ob_link_observe(links.server, count_event, &seen);
    int64_t start = ob_now();
    relay_stall(links.relay, true);
    expect_loss(links.server, "did not come back");
    assert_true(ob_now() - start >= OB_SECOND / 2);
    expect_loss(links.client, "did not come back");
    EVENTUALLY(seen.counts[OB_LINK_LOST] == 1);
    close_pair(&links);
}

static void a_restarted_server_is_named(void **state)
{
    (void)state;
    pair links = open_relayed_pair((ob_link_settings){0});
    ob_link_acceptor_stop(links.acceptor);
    links.acceptor =
        start_accepting(ob_address_format(&links.address).text, (ob_link_settings){.unencrypted = is_over_rdma()})
            .acceptor;
    relay_cut(links.relay);
    expect_loss(links.client, "restarted");
    ob_link_abandon(links.server);
    close_pair(&links);
}

static void the_key_alone_does_not_resume_a_session(void **state)
{
    (void)state;
    pair links = open_pair((ob_link_settings){0});
    ob_dialing other = {.server = &links.address,
                        .settings = &links.client->settings,
                        .key = &test_key,
                        .key_origin = "",
                        .request = OB_REQUEST_JOIN,
                        .session = links.client->pass.id,
                        .deadline = TEST_DEADLINE};
    assert_int_equal(ob_dialing_connect(&other, &(ob_wire *){NULL}), OB_DENIED);
    send_bytes(links.client, "mine", 5);
    expect_text(links.server, "mine");
    assert_int_equal(ob_link_measure(links.server).resumptions, 0);
    close_pair(&links);
}

static size_t send_until_full(ob_link *link, struct iovec message)
{
    size_t count = 0;
    while (ob_link_submit(link, &message, 1, (ob_link_terms){0}, NULL) == OB_OK)
        count++;
    return count;
}

static void what_is_kept_during_a_cut_is_bounded_and_room_is_signalled(void **state)
{
    (void)state;
    skip_over_rdma(); /* the windows are the same there, and filling them on an emulated processor is slow */
    static uint8_t bytes[1 << 20];
    pair links = open_relayed_pair((ob_link_settings){0});
    relay_stall(links.relay, true);
    size_t count = send_until_full(links.client, (struct iovec){bytes, sizeof bytes});
    count += send_until_full(links.client, (struct iovec){bytes, 1000});
    assert_in_range(ob_link_measure(links.client).retained, 64 << 20, 83 << 20);
    ob_link_terms briefly = {.deadline = ob_now() + 20 * OB_MILLISECOND};
    assert_int_equal(ob_link_submit(links.client, &(struct iovec){bytes, 1}, 1, briefly, NULL), OB_AGAIN);

    relay_stall(links.relay, false);
    relay_cut(links.relay);
    for (size_t i = 1; i <= count; i++) {
        assert_int_equal(ob_link_receive(links.server, bytes, sizeof bytes, &(size_t){0}), OB_OK);
        assert_int_equal(ob_link_current_number(links.server), i);
    }
    assert_int_equal(ob_fd_poll(&(struct pollfd){ob_link_descriptor(links.client), POLLIN, 0}, 1, TEST_DEADLINE), 1);
    EVENTUALLY(ob_link_submit(links.client, &(struct iovec){bytes, 1}, 1, (ob_link_terms){0}, NULL) == OB_OK);
    close_pair(&links);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(heartbeats_find_a_silent_stall_and_the_link_goes_on),
        cmocka_unit_test(damaged_bytes_are_sent_again),
        cmocka_unit_test(both_ends_give_up_after_the_grace),
        cmocka_unit_test(a_restarted_server_is_named),
        cmocka_unit_test(the_key_alone_does_not_resume_a_session),
        cmocka_unit_test(what_is_kept_during_a_cut_is_bounded_and_room_is_signalled),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
