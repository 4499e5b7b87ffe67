/* What the link does differently on a distant path. bench/real_tcp.py shows what that gains on a real one. */
#include "pair.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include "base/fd.h"
#include "distance.h"
#include "link/state.h"
#include "link/tcp/tcp_transport.h"

enum { LANES = 3, FAR_US = 30000, NEAR_US = 300, SLOW = 5000000, FAST = 1000000000 };

static uint8_t bulk[2 * OB_BULK_BEFORE_LANES];

static pair open_over(unsigned round_trip_us, unsigned bytes_a_second, ob_link_settings settings)
{
    test_path = (pretended_path){.round_trip_us = round_trip_us, .bytes_a_second = bytes_a_second};
    settings.bulk_lanes = settings.bulk_lanes != 0 ? settings.bulk_lanes : LANES;
    return open_pair(settings);
}

static uint64_t submit(const pair *links, size_t size, ob_link_terms terms)
{
    uint64_t number;
    assert_int_equal(ob_link_submit(links->client, &(struct iovec){bulk, size}, 1, terms, &number), OB_OK);
    return number;
}

static size_t receive(const pair *links)
{
    static uint8_t received[sizeof bulk];
    size_t size;
    assert_int_equal(ob_link_receive(links->server, received, sizeof received, &size), OB_OK);
    return size;
}

static void upload(const pair *links, size_t size)
{
    uint64_t number = submit(links, size, (ob_link_terms){OB_NO_DEADLINE, .urgent = true});
    assert_int_equal(receive(links), size);
    assert_int_equal(ob_link_await_acknowledgement(links->client, number, TEST_DEADLINE), OB_OK);
}

static void open_lanes(const pair *links, size_t size)
{
    upload(links, size);
    EVENTUALLY(ob_link_measure(links->client).bulk_lanes == LANES &&
               ob_link_measure(links->server).bulk_lanes == LANES);
}

static uint64_t frames_written(ob_lane *lane)
{
    pthread_mutex_lock(&lane->out.lock);
    uint64_t count = lane->out.written;
    pthread_mutex_unlock(&lane->out.lock);
    return count;
}

static unsigned count_lanes_that_carry_bulk(const pair *links)
{
    uint64_t before[1 + LANES];
    for (unsigned i = 1; i <= LANES; i++)
        before[i] = frames_written(&links->client->lanes[i]);
    /* While the lanes cannot write, it is the same where the pieces go however the threads are scheduled. */
    for (unsigned i = 1; i <= LANES; i++)
        pthread_mutex_lock(&links->client->lanes[i].out.lock);
    submit(links, 2 << 20, (ob_link_terms){0});
    for (unsigned i = 1; i <= LANES; i++)
        pthread_mutex_unlock(&links->client->lanes[i].out.lock);
    receive(links);
    unsigned count = 0;
    for (unsigned i = 1; i <= LANES; i++)
        count += frames_written(&links->client->lanes[i]) > before[i];
    return count;
}

static int unsent_limit(const pair *links)
{
    struct pollfd wait;
    int limit = -1;
    ob_tcp_transport.watch(links->client->lanes[0].wire->connection, POLLIN, &wait);
    getsockopt(wait.fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &limit, &(socklen_t){sizeof limit});
    return limit;
}

static void a_near_path_is_left_as_the_system_has_it(void **state)
{
    (void)state;
    pair links = open_over(NEAR_US, SLOW, (ob_link_settings){0});
    test_path.retransmitted = 100;
    open_lanes(&links, sizeof bulk);
    assert_int_equal(count_lanes_that_carry_bulk(&links), LANES);
    assert_int_equal(test_path.requests_for_bbr, 0);
    assert_int_equal(unsent_limit(&links), 0);
    close_pair(&links);
}

static void bulk_gets_bbr_at_once_and_commands_after_losses(void **state)
{
    (void)state;
    pair links = open_over(FAR_US, SLOW, (ob_link_settings){0});
    open_lanes(&links, 1 << 20);
    for (unsigned recoveries = 1; recoveries <= 4; recoveries++) {
        test_path.retransmitted += 50;
        upload(&links, 100 << 10);
        assert_int_equal(test_path.requests_for_bbr, 2 * LANES + (recoveries >= 3));
    }
    close_pair(&links);
}

static void the_kernel_s_queue_follows_the_rate(void **state)
{
    (void)state;
    pair links = open_over(FAR_US, SLOW, (ob_link_settings){0});
    assert_in_range(unsent_limit(&links), SLOW / 100, SLOW / 50);
    test_path.bytes_a_second = FAST;
    upload(&links, 100 << 10);
    assert_in_range(unsent_limit(&links), FAST / 100, FAST / 50);
    close_pair(&links);
}

static void only_a_long_transfer_opens_and_uses_the_lanes(void **state)
{
    (void)state;
    pair links = open_over(FAR_US, SLOW, (ob_link_settings){0});
    for (size_t sent = 0; sent < sizeof bulk; sent += 512 << 10)
        upload(&links, 512 << 10);
    assert_int_equal(links.client->lane_count, 1);
    open_lanes(&links, 1 << 20);
    uint64_t striped = ob_link_measure(links.client).striped;
    upload(&links, 512 << 10);
    assert_int_equal(ob_link_measure(links.client).striped, striped);
    upload(&links, 1 << 20);
    assert_int_equal(ob_link_measure(links.client).striped, striped + (1 << 20));
    close_pair(&links);
}

static void one_lane_carries_the_bulk_until_the_path_outgrows_it(void **state)
{
    (void)state;
    pair links = open_over(FAR_US, SLOW, (ob_link_settings){0});
    open_lanes(&links, 1 << 20);
    assert_int_equal(count_lanes_that_carry_bulk(&links), 1);
    test_path.bytes_a_second = FAST;
    upload(&links, sizeof bulk);
    assert_int_equal(count_lanes_that_carry_bulk(&links), LANES);
    close_pair(&links);
}

static void without_bbr_all_lanes_carry_it(void **state)
{
    (void)state;
    pair links = open_over(FAR_US, SLOW, (ob_link_settings){0});
    test_path.refuses_bbr = true;
    open_lanes(&links, 1 << 20);
    assert_int_equal(count_lanes_that_carry_bulk(&links), LANES);
    close_pair(&links);
}

static void each_local_address_has_a_lane_that_carries_it(void **state)
{
    (void)state;
    pair links = open_over(FAR_US, SLOW, (ob_link_settings){.bind = "127.0.0.5,127.0.0.6"});
    open_lanes(&links, 1 << 20);
    assert_int_equal(count_lanes_that_carry_bulk(&links), 2);
    close_pair(&links);
}

static void a_short_message_passes_what_waits_on_the_main_lane(void **state)
{
    (void)state;
    static const size_t sizes[] = {2 << 20, 100 << 10};
    for (size_t i = 0; i < OB_COUNT(sizes); i++) {
        pair links = open_over(FAR_US, SLOW, (ob_link_settings){OB_NO_BULK_LANES, .socket_buffer = 64 << 10});
        pthread_mutex_lock(&links.server->lanes[0].in.lock);
        for (size_t sent = 0; sent < sizeof bulk; sent += sizes[i])
            submit(&links, sizes[i], (ob_link_terms){0});
        submit(&links, 2, (ob_link_terms){0});
        submit(&links, 1, (ob_link_terms){.express = true});
        pthread_mutex_unlock(&links.server->lanes[0].in.lock);
        size_t ahead = 0, size;
        while ((size = receive(&links)) == sizes[i])
            ahead += size;
        assert_int_equal(size, 1);
        assert_in_range(ahead, 0, 1 << 20);
        for (; ahead < sizeof bulk; ahead += sizes[i])
            assert_int_equal(receive(&links), sizes[i]);
        assert_int_equal(receive(&links), 2);
        close_pair(&links);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        /* First, since a lane of a closed link may still be dialing, and would be counted. */
        cmocka_unit_test(bulk_gets_bbr_at_once_and_commands_after_losses),
        cmocka_unit_test(a_near_path_is_left_as_the_system_has_it),
        cmocka_unit_test(the_kernel_s_queue_follows_the_rate),
        cmocka_unit_test(only_a_long_transfer_opens_and_uses_the_lanes),
        cmocka_unit_test(one_lane_carries_the_bulk_until_the_path_outgrows_it),
        cmocka_unit_test(without_bbr_all_lanes_carry_it),
        cmocka_unit_test(each_local_address_has_a_lane_that_carries_it),
        cmocka_unit_test(a_short_message_passes_what_waits_on_the_main_lane),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
