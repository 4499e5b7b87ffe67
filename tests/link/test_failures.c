/* Each way that a link can fail ends in a status and a cause, never a hang. */
#include "pair.h"

#include <linux/filter.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "link/fd.h"
#include "link/state.h"

static uint8_t bulk[OB_LINK_MAX_MESSAGE];

static void *receive_one(void *link)
{
    char message[64];
    return (void *)(intptr_t)ob_link_receive(link, message, sizeof message, &(size_t){0});
}

static void *send_bulk(void *link)
{
    return (void *)(intptr_t)send_bytes(link, bulk, sizeof bulk);
}

static void expect_death(ob_link *link, const char *cause)
{
    assert_int_equal((intptr_t)receive_one(link), OB_CLOSED);
    if (strstr(ob_link_failure(link), cause) == NULL)
        fail_msg("died of \"%s\", not \"%s\"", ob_link_failure(link), cause);
    assert_int_equal(send_bytes(link, "x", 1), OB_CLOSED);
}

static void a_wrong_secret_is_refused_at_both_ends(void **state)
{
    (void)state;
    pair links;
    assert_int_equal(try_pair(&(ob_secret){{1}}, &(ob_secret){{2}}, (ob_link_options){0}, &links), OB_DENIED);
    expect_death(links.client, "handshake failed");
    close_pair(&links);
}

static void a_silent_peer_times_the_handshake_out(void **state)
{
    (void)state;
    int client, server;
    connect_sockets(&client, &server);
    ob_link *link = ob_link_open(client, &(ob_secret){{1}}, (ob_link_options){.is_client = true});
    assert_int_equal(ob_link_handshake(link, ob_now() + 50 * OB_MILLISECOND), OB_TIMED_OUT);
    close(server);
    ob_link_close(link);
}

static void bytes_not_sealed_by_the_peer_end_the_link(void **state)
{
    (void)state;
    pair links = open_pair((ob_link_options){0});
    uint8_t record[5 + 64] = {0x17, 3, 3, 0, 64};
    assert_int_equal(ob_fd_send(links.client_socket, record, sizeof record, TEST_DEADLINE), OB_OK);
    expect_death(links.server, "damaged");
    close_pair(&links);
}

static void a_bad_header_ends_the_link(void **state)
{
    (void)state;
    static const struct {
        ob_frame_header header;
        const char *cause;
    } cases[] = {
        {{.number = 2}, "out of order"},
        {{.number = 1, .kind = 1}, "out of order"},
        {{.number = 1, .size = OB_LINK_MAX_MESSAGE + 1}, "size limit"},
        {{.number = 1, .size = 65}, "longer than expected"},
    };
    for (size_t i = 0; i < OB_COUNT(cases); i++) {
        pair links = open_pair((ob_link_options){0});
        assert_true(ob_tls_seal(links.client->tls, &cases[i].header, sizeof cases[i].header));
        assert_int_equal(ob_link_flush(links.client), OB_OK);
        expect_death(links.server, cases[i].cause);
        close_pair(&links);
    }
}

static void reading_past_a_message_ends_the_link(void **state)
{
    (void)state;
    pair links = open_pair((ob_link_options){0});
    send_bytes(links.client, "a", 1);
    while (ob_link_poll(links.server, &(size_t){0}) == OB_AGAIN)
        ob_link_wait(links.server, -1);
    assert_int_equal(ob_link_read(links.server, bulk, 2), OB_CLOSED);
    expect_death(links.server, "shorter than expected");
    close_pair(&links);
}

static void last_words_can_be_read_after_a_send_has_failed(void **state)
{
    (void)state;
    pair links = open_pair((ob_link_options){0});
    send_bytes(links.server, "goodbye", 8);
    ob_link_close(links.server);
    assert_int_equal((intptr_t)send_bulk(links.client), OB_CLOSED); /* and no SIGPIPE */
    char words[8];
    assert_int_equal(ob_link_receive(links.client, words, sizeof words, &(size_t){0}), OB_OK);
    assert_string_equal(words, "goodbye");
    expect_death(links.client, "by peer");
    ob_link_close(links.client);
}

static void shutdown_wakes_every_blocked_thread(void **state)
{
    (void)state;
    pair links = open_pair((ob_link_options){0});
    pthread_t threads[] = {start_thread(receive_one, links.client), start_thread(send_bulk, links.client),
                           start_thread(send_bulk, links.client)};
    pause_ms(100);
    ob_link_shutdown(links.client);
    for (size_t i = 0; i < OB_COUNT(threads); i++)
        assert_int_equal(join_thread(threads[i]), OB_CLOSED);
    ob_link_abandon(links.server);
    close_pair(&links);
}

/* Has the kernel drop every packet for `socket` unanswered, and stop its own probes, as a host that lost power would.
 */
static void vanish(int socket)
{
    struct sock_filter drop = BPF_STMT(BPF_RET | BPF_K, 0);
    struct sock_fprog program = {.len = 1, .filter = &drop};
    setsockopt(socket, SOL_SOCKET, SO_KEEPALIVE, &(int){0}, sizeof(int));
    if (setsockopt(socket, SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof program) != 0)
        skip();
}

static void a_vanished_host_is_noticed_when_idle_sending_or_blocked(void **state)
{
    (void)state;
    enum { IDLE, SENDING, BLOCKED, CASES };
    pair links[CASES];
    for (int i = 0; i < CASES; i++)
        links[i] = open_pair((ob_link_options){.silence_seconds = 1});
    pthread_t blocked = start_thread(send_bulk, links[BLOCKED].client);
    pause_ms(300);
    for (int i = 0; i < CASES; i++)
        vanish(links[i].server_socket);
    assert_int_equal(send_bytes(links[SENDING].client, "x", 1), OB_OK);

    assert_int_equal(join_thread(blocked), OB_CLOSED);
    for (int i = 0; i < CASES; i++) {
        expect_death(links[i].client, "stopped answering");
        ob_link_abandon(links[i].client);
        close_pair(&links[i]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_wrong_secret_is_refused_at_both_ends),
        cmocka_unit_test(a_silent_peer_times_the_handshake_out),
        cmocka_unit_test(bytes_not_sealed_by_the_peer_end_the_link),
        cmocka_unit_test(a_bad_header_ends_the_link),
        cmocka_unit_test(reading_past_a_message_ends_the_link),
        cmocka_unit_test(last_words_can_be_read_after_a_send_has_failed),
        cmocka_unit_test(shutdown_wakes_every_blocked_thread),
        cmocka_unit_test(a_vanished_host_is_noticed_when_idle_sending_or_blocked),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
