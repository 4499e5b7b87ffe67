/* Each way that a link can fail ends in a status and a cause, never a hang. */
#include "pair.h"

#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/fd.h"
#include "link/state.h"
#include "link/tcp/tcp.h"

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

static void a_wrong_key_or_a_lone_opt_out_of_encryption_is_refused(void **state)
{
    (void)state;
    pair links = start_accepting("127.0.0.1", (ob_link_settings){0});
    ob_link_settings usual = {0}, unencrypted = {.unencrypted = true};
    ob_error error;
    assert_int_equal(ob_link_dial(&links.address, &(ob_secret){{9}}, &usual, TEST_DEADLINE, &links.client, &error),
                     OB_DENIED);
    assert_non_null(strstr(error.message, "wrong key"));
    assert_int_not_equal(ob_link_dial(&links.address, &test_key, &unencrypted, TEST_DEADLINE, &links.client, &error),
                         OB_OK);
    assert_non_null(strstr(error.message, "only one end"));
    close_pair(&links);
}

static void a_silent_peer_times_the_handshake_out(void **state)
{
    (void)state;
    ob_address address = {.host = "127.0.0.1"};
    int listener;
    ob_link *link;
    ob_error error;
    assert_int_equal(ob_tcp_listen(&address, &(ob_link_settings){0}, &listener, NULL), OB_OK);
    assert_int_equal(
        ob_link_dial(&address, &test_key, &(ob_link_settings){0}, ob_now() + 200 * OB_MILLISECOND, &link, &error),
        OB_UNREACHABLE);
    assert_non_null(strstr(error.message, "did not answer"));
    close(listener);
}

static void a_bad_header_ends_the_link(void **state)
{
    (void)state;
    static const struct {
        ob_frame_header header;
        const char *cause;
    } cases[] = {
        {{.number = 2}, "protocol"},
        {{.number = 1, .kind = 99}, "protocol"},
        {{.number = 1, .kind = OB_FRAME_HELLO, .size = sizeof(ob_hello)}, "protocol"},
        {{.number = 1, .kind = OB_FRAME_ANNOUNCEMENT, .size = 4}, "protocol"},
        {{.number = 1, .kind = OB_FRAME_PIECE, .size = 8, .piece = {8, 1}}, "protocol"},
        {{.number = 1, .kind = OB_FRAME_PIECE, .size = 8, .piece = {9, 0}}, "protocol"},
        {{.number = 0, .kind = OB_FRAME_PIECE, .size = 8, .piece = {8, 0}}, "protocol"},
        {{.number = 1, .kind = OB_FRAME_PIECE, .size = 8, .piece = {OB_LINK_MAX_MESSAGE + 1, 0}}, "protocol"},
        {{.number = 1, .acknowledged = 1}, "protocol"},
        {{.number = 1, .size = OB_PIECE_SIZE + 1}, "protocol"},
        {{.number = 1, .size = 65}, "longer than expected"},
    };
    for (size_t i = 0; i < OB_COUNT(cases); i++) {
        pair links = open_pair((ob_link_settings){0});
        ob_lane *lane = ob_link_main_lane(links.client);
        struct iovec parts[] = {{(void *)&cases[i].header, sizeof cases[i].header},
                                {bulk, cases[i].header.size % OB_PIECE_SIZE}};
        pthread_mutex_lock(&lane->out.lock);
        ob_lane_transmit(lane);
        assert_int_equal(ob_wire_write(lane->wire, parts, &(size_t){0}), OB_OK);
        assert_int_equal(ob_wire_flush(lane->wire), OB_OK);
        pthread_mutex_unlock(&lane->out.lock);
        expect_death(links.server, cases[i].cause);
        close_pair(&links);
    }
}

static void reading_past_a_message_ends_the_link(void **state)
{
    (void)state;
    pair links = open_pair((ob_link_settings){0});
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
    pair links = open_pair((ob_link_settings){0});
    send_bytes(links.server, "goodbye", 8);
    ob_link_close(links.server);
    assert_int_equal((intptr_t)send_bulk(links.client), OB_CLOSED); /* and no SIGPIPE */
    char words[8];
    assert_int_equal(ob_link_receive(links.client, words, sizeof words, &(size_t){0}), OB_OK);
    assert_string_equal(words, "goodbye");
    expect_death(links.client, "by peer");
    links.server = NULL;
    close_pair(&links);
}

static void shutdown_wakes_every_blocked_thread(void **state)
{
    (void)state;
    pair links = open_pair((ob_link_settings){0});
    for (int i = 0; i < 2; i++) /* they fill the window */
        assert_int_equal((intptr_t)send_bulk(links.client), OB_OK);
    pthread_t threads[] = {start_thread(receive_one, links.client), start_thread(send_bulk, links.client),
                           start_thread(send_bulk, links.client)};
    pause_ms(100);
    ob_link_shutdown(links.client);
    for (size_t i = 0; i < OB_COUNT(threads); i++)
        assert_int_equal(join_thread(threads[i]), OB_CLOSED);
    close_pair(&links);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_wrong_key_or_a_lone_opt_out_of_encryption_is_refused),
        cmocka_unit_test(a_silent_peer_times_the_handshake_out),
        cmocka_unit_test(a_bad_header_ends_the_link),
        cmocka_unit_test(reading_past_a_message_ends_the_link),
        cmocka_unit_test(last_words_can_be_read_after_a_send_has_failed),
        cmocka_unit_test(shutdown_wakes_every_blocked_thread),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
