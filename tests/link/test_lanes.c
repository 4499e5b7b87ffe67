/* Bulk lanes, and the settings that shape them. */
#include "pair.h"

#include <dirent.h>
#include <netdb.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/fd.h"
#include "link/state.h"
#include "link/tcp/tcp.h"
#include "link/tcp/tcp_transport.h"

static uint8_t bulk[2 * OB_BULK_BEFORE_LANES];

static void move(const pair *links, bool upwards, size_t size)
{
    assert_int_equal(send_bytes(upwards ? links->client : links->server, bulk, size), OB_OK);
    assert_int_equal(ob_link_receive(upwards ? links->server : links->client, bulk, size, &(size_t){0}), OB_OK);
}

static void open_lanes(const pair *links, unsigned count)
{
    move(links, false, sizeof bulk);
    EVENTUALLY(ob_link_measure(links->client).bulk_lanes == count &&
               ob_link_measure(links->server).bulk_lanes == count);
}

static void lanes_open_only_for_bulk_and_then_carry_it(void **state)
{
    (void)state;
    pair links = open_pair((ob_link_settings){.bulk_lanes = 3});
    move(&links, true, 1 << 20);
    pause_ms(100);
    assert_int_equal(ob_link_measure(links.client).bulk_lanes, 0);
    open_lanes(&links, 3);
    move(&links, true, sizeof bulk);
    assert_int_equal(ob_link_measure(links.client).striped, sizeof bulk);
    close_pair(&links);
}

static void a_small_message_passes_only_the_bulk_of_other_sequences(void **state)
{
    (void)state;
    pair links = open_relayed_pair((ob_link_settings){.bulk_lanes = 2});
    open_lanes(&links, 2);
    relay_hold_bulk_lanes(links.relay, true);
    const struct {
        size_t size;
        uint8_t sequence;
    } sent[] = {{sizeof bulk, 1}, {1, 1}, {2, 2}};
    for (size_t i = 0, size; i < 2 * OB_COUNT(sent); i++) {
        if (i < OB_COUNT(sent)) {
            ob_link_terms terms = {.sequence = sent[i].sequence};
            assert_int_equal(ob_link_submit(links.client, &(struct iovec){bulk, sent[i].size}, 1, terms, NULL), OB_OK);
            continue;
        }
        assert_int_equal(ob_link_receive(links.server, bulk, sizeof bulk, &size), OB_OK);
        assert_int_equal(size, sent[(i + 2) % OB_COUNT(sent)].size);
        relay_hold_bulk_lanes(links.relay, false);
    }
    close_pair(&links);
}

static int socket_of_lane(ob_link *link, unsigned index)
{
    struct pollfd wait;
    ob_tcp_transport.watch(link->lanes[index].wire->connection, POLLIN, &wait);
    return wait.fd;
}

static void expect_address(int socket, int (*get)(int, __SOCKADDR_ARG, socklen_t *), const char *expected)
{
    struct sockaddr_storage address;
    socklen_t size = sizeof address;
    char host[64];
    assert_int_equal(get(socket, (struct sockaddr *)&address, &size), 0);
    assert_int_equal(getnameinfo((struct sockaddr *)&address, size, host, sizeof host, NULL, 0, NI_NUMERICHOST), 0);
    assert_string_equal(host, expected);
}

static void lanes_take_the_given_paths_addresses_and_buffers(void **state)
{
    (void)state;
    ob_link_settings settings = {
        .bulk_lanes = 2, .socket_buffer = 100000, .bind = "127.0.0.5, lo", .paths = "127.0.0.2"};
    pair links = start_accepting("lo", settings);
    ob_address first = {.host = "127.0.0.1", .port = links.address.port};
    assert_int_equal(ob_link_dial(&first, &test_key, &settings, TEST_DEADLINE, &links.client, NULL), OB_OK);
    links.server = accepted_link();
    open_lanes(&links, 2);
    expect_address(socket_of_lane(links.client, 0), getsockname, "127.0.0.5");
    expect_address(socket_of_lane(links.client, 1), getpeername, "127.0.0.2");
    expect_address(socket_of_lane(links.client, 2), getpeername, "127.0.0.1");
    char device[16] = "";
    getsockopt(socket_of_lane(links.client, 1), SOL_SOCKET, SO_BINDTODEVICE, device, &(socklen_t){sizeof device});
    assert_string_equal(device, "lo");
    int buffer = 0;
    getsockopt(socket_of_lane(links.server, 1), SOL_SOCKET, SO_RCVBUF, &buffer, &(socklen_t){sizeof buffer});
    assert_int_equal(buffer, 2 * settings.socket_buffer); /* the kernel doubles it for its own bookkeeping */
    close_pair(&links);
}

static int count_threads_pinned_to(int cpu)
{
    int count = 0;
    DIR *threads = opendir("/proc/self/task");
    for (struct dirent *each; threads != NULL && (each = readdir(threads)) != NULL;) {
        cpu_set_t cores;
        pid_t thread = (pid_t)strtol(each->d_name, NULL, 10);
        count += thread > 0 && sched_getaffinity(thread, sizeof cores, &cores) == 0 && CPU_COUNT(&cores) == 1 &&
                 CPU_ISSET(cpu, &cores);
    }
    if (threads != NULL)
        closedir(threads);
    return count;
}

static void lanes_are_pinned_and_speak_ipv6(void **state)
{
    (void)state;
    ob_link_settings settings = {.bulk_lanes = 2};
    int cpu = sched_getcpu(), listener = -1;
    snprintf(settings.cpus, sizeof settings.cpus, "%d", cpu);
    if (count_threads_pinned_to(cpu) > 0 ||
        ob_tcp_listen(&(ob_address){.host = "::1"}, &settings, &listener, NULL) != OB_OK)
        skip();
    close(listener);
    pair links = start_accepting("::1", settings);
    assert_int_equal(ob_link_dial(&links.address, &test_key, &settings, TEST_DEADLINE, &links.client, NULL), OB_OK);
    links.server = accepted_link();
    open_lanes(&links, 2);
    assert_int_equal(count_threads_pinned_to(cpu), 4);
    close_pair(&links);
}

static void settings_are_read_as_people_write_them(void **state)
{
    (void)state;
    static const char *const good[][2] = {{"lanes", " 0\r\n"}, {"socket-buffer", "1.5 mib"}, {"grace", "2M"},
                                          {"bind", "lo, ::1"}, {"paths", "80,gpu"},          {"cpus", "0-0,0"}};
    static const char *const bad[][2] = {{"lanes", "17"},   {"lanes", "-1"},           {"lanes", "1.5"},
                                         {"lanes", "1,2"},  {"grace", "soon"},         {"grace", "1e99"},
                                         {"grace", ""},     {"socket-buffer", "513M"}, {"bind", "no-such-card"},
                                         {"paths", "a,,b"}, {"cpus", "1-0"},           {"cpus", "99999"},
                                         {"colour", "1"}};
    ob_link_settings settings = {0};
    for (size_t i = 0; i < OB_COUNT(good); i++)
        assert_int_equal(ob_link_settings_parse(&settings, good[i][0], good[i][1], "it", NULL), OB_OK);
    for (size_t i = 0; i < OB_COUNT(bad); i++) {
        if (ob_link_settings_parse(&settings, bad[i][0], bad[i][1], "it", NULL) != OB_INVALID)
            fail_msg("accepted %s \"%s\"", bad[i][0], bad[i][1]);
    }
    assert_int_equal(settings.bulk_lanes, OB_NO_BULK_LANES);
    assert_int_equal(settings.socket_buffer, 3 << 19);
    assert_int_equal(settings.grace, 120 * OB_SECOND);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lanes_open_only_for_bulk_and_then_carry_it),
        cmocka_unit_test(a_small_message_passes_only_the_bulk_of_other_sequences),
        cmocka_unit_test(lanes_take_the_given_paths_addresses_and_buffers),
        cmocka_unit_test(lanes_are_pinned_and_speak_ipv6),
        cmocka_unit_test(settings_are_read_as_people_write_them),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
