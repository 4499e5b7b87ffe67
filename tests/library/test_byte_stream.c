/* An endpoint as a stream of bytes, and the calls that wake, abort and describe an endpoint. */
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "library/library.h"
#include "peers.h"

enum { LARGE = OB_MAX_PAYLOAD + (2 << 20), MIB = 1 << 20 };

static uint8_t pattern[LARGE], got[LARGE];

typedef struct streams {
    peers both;
    ob_byte_stream *client, *server;
} streams;

static int set_up(void **state)
{
    static streams made;
    made.both = open_peers(NULL, NULL, true);
    OK(ob_byte_stream_open(made.both.client, &made.client));
    OK(ob_byte_stream_open(made.both.server, &made.server));
    *state = &made;
    return 0;
}

static int tear_down(void **state)
{
    close_peers(&((streams *)*state)->both);
    return 0;
}

static void writes_and_reads_need_not_have_the_same_sizes(void **state)
{
    const streams *self = *state;
    enum { TOTAL = 3 * MIB };
    unsigned seed = 1;
    assert_int_equal(ob_byte_stream_wait(self->server, OB_NO_WAIT), OB_RESULT_AGAIN);
    for (size_t done = 0, run; done < TOTAL; done += run) {
        run = ob_min(TOTAL - done, (size_t)rand_r(&seed) % 3000);
        OK(ob_byte_stream_write(self->client, pattern + done, run, 0));
    }
    OK(ob_byte_stream_flush(self->client));
    OK(ob_byte_stream_wait(self->server, PATIENCE_MS));
    for (size_t done = 0, run; done < TOTAL; done += run) {
        run = ob_min(TOTAL - done, (size_t)rand_r(&seed) % 50000);
        bool drops = run % 3 == 0;
        OK(ob_byte_stream_read(self->server, drops ? NULL : got, run));
        assert_true(drops || memcmp(got, pattern + done, run) == 0);
    }
    assert_int_equal(ob_byte_stream_wait(self->server, 1), OB_RESULT_TIMED_OUT);
    ob_endpoint_shutdown(self->both.client);
    FAILS(ob_byte_stream_read(self->server, got, 1), OB_RESULT_CLOSED, "has ended");
    OK(ob_byte_stream_write(self->client, pattern, 1, 0));
    FAILS(ob_byte_stream_flush(self->client), OB_RESULT_CLOSED, "closed at this end");
    assert_string_equal(ob_endpoint_get_failure(self->both.client), "closed at this end");
}

static void *lend_pattern(void *stream)
{
    ob_byte_stream_write(stream, pattern, 5, OB_SEND_LEND);
    ob_byte_stream_write(stream, pattern + 5, LARGE - 5, OB_SEND_LEND);
    ob_byte_stream_flush(stream);
    return NULL;
}

static void more_than_a_message_lands_in_place_across_a_cut(void **state)
{
    const streams *self = *state;
    OK(ob_byte_stream_expect(self->server, got, 5));
    OK(ob_byte_stream_expect(self->server, got + 5, LARGE - 5));
    pthread_t writer = start_thread(lend_pattern, self->client);
    OK(ob_byte_stream_read(self->server, got, MIB));
    relay_cut(self->both.relay);
    OK(ob_byte_stream_read(self->server, got + MIB, LARGE - MIB));
    pthread_join(writer, NULL);
    assert_int_equal(memcmp(got, pattern, LARGE), 0);
    assert_true(ob_link_measure(self->both.server->link).placed >= LARGE - 5);
    assert_in_range(ob_link_measure(self->both.client->link).copied, 0, 1000);
}

static void recalled_bytes_may_change_before_the_peer_has_them(void **state)
{
    const streams *self = *state;
    static uint8_t lent[OB_MIN_LOAN];
    memcpy(lent, pattern, sizeof lent);
    assert_int_equal(ob_endpoint_get_cut_ms(self->both.client), -1);
    relay_stall(self->both.relay, true);
    OK(ob_byte_stream_write(self->client, lent, sizeof lent, OB_SEND_LEND));
    ob_byte_stream_recall(self->client, 1);
    memset(lent, 0, sizeof lent);
    relay_cut(self->both.relay);
    EVENTUALLY(ob_endpoint_get_cut_ms(self->both.client) >= 2);
    assert_null(ob_endpoint_get_failure(self->both.client));
    relay_stall(self->both.relay, false);
    relay_cut(self->both.relay);
    OK(ob_byte_stream_read(self->server, got, sizeof lent));
    assert_int_equal(memcmp(got, pattern, sizeof lent), 0);
}

static void *wake_soon(void *endpoint)
{
    pause_ms(20);
    ob_endpoint_wake(endpoint);
    return NULL;
}

static void a_wake_ends_one_wait_and_no_read(void **state)
{
    const streams *self = *state;
    pthread_t waker = start_thread(wake_soon, self->both.server);
    assert_int_equal(ob_byte_stream_wait(self->server, OB_FOREVER), OB_RESULT_TIMED_OUT);
    pthread_join(waker, NULL);

    ob_endpoint_wake(self->both.server);
    assert_int_equal(ob_byte_stream_wait(self->server, OB_NO_WAIT), OB_RESULT_AGAIN);
    OK(ob_byte_stream_write(self->client, "x", 1, 0));
    OK(ob_byte_stream_flush(self->client));
    OK(ob_byte_stream_read(self->server, got, 1));
    assert_int_equal(ob_byte_stream_wait(self->server, OB_FOREVER), OB_RESULT_TIMED_OUT);
    assert_false(self->both.server->is_woken);
}

static void a_stream_refuses_the_calls_for_messages(void **state)
{
    const streams *self = *state;
    ob_endpoint *endpoint = self->both.client;
    FAILS(send_payload(endpoint, "x", 1, OB_NO_WAIT), OB_RESULT_INVALID, "byte stream");
    FAILS(ob_endpoint_receive(endpoint, OB_NO_WAIT, INCOMING), OB_RESULT_INVALID, "byte stream");
    FAILS(ob_endpoint_read(endpoint, NULL, 0), OB_RESULT_INVALID, "byte stream");
    FAILS(ob_endpoint_set_placer(endpoint, NULL, NULL), OB_RESULT_INVALID, "byte stream");
    FAILS(ob_byte_stream_open(endpoint, &(ob_byte_stream *){0}), OB_RESULT_INVALID, "byte stream");
    FAILS(ob_byte_stream_write(self->client, "x", 1, OB_SEND_URGENT), OB_RESULT_INVALID, "flag");
    FAILS(ob_byte_stream_write(self->client, NULL, 1, 0), OB_RESULT_INVALID, "null");
}

static void a_message_out_of_place_ends_the_stream_and_frees_its_buffers(void **state)
{
    (void)state;
    peers both = open_peers(NULL, NULL, false);
    ob_byte_stream *stream;
    OK(ob_byte_stream_open(both.server, &stream));
    uint8_t *buffer = malloc((size_t)4 * MIB);
    OK(ob_byte_stream_expect(stream, buffer, (size_t)4 * MIB));
    for (int i = 0; i < 3; i++)
        ob_endpoint_send(both.client, OUTGOING(.parts = &(struct iovec){pattern, MIB}, .part_count = 1), OB_FOREVER,
                         NULL);
    FAILS(ob_byte_stream_read(stream, buffer, (size_t)4 * MIB), OB_RESULT_CLOSED, "no part of the byte stream");
    free(buffer);
    assert_int_equal(ob_byte_stream_wait(stream, OB_FOREVER), OB_RESULT_CLOSED);
    close_peers(&both);
}

static void an_abort_gives_back_what_was_lent(void **state)
{
    (void)state;
    peers both = open_peers(NULL, NULL, true);
    relay_stall(both.relay, true);
    struct iovec lent = {calloc(MIB, 1), MIB};
    OK(ob_endpoint_send(both.client, OUTGOING(.parts = &lent, .part_count = 1, .flags = OB_SEND_LEND), OB_NO_WAIT,
                        NULL));
    ob_endpoint_abort(both.client);
    free(lent.iov_base);
    relay_stall(both.relay, false);
    relay_cut(both.relay); /* a link that lived on would now send it again */
    assert_int_not_equal(ob_endpoint_receive(both.server, 100, INCOMING), OB_RESULT_OK);
    assert_int_equal(ob_endpoint_get_state(both.client), OB_ENDPOINT_ENDED);
    ob_endpoint_abort(both.server);
    close_peers(&both);
}

static void the_child_of_a_fork_leaves_the_connections_to_its_parent(void **state)
{
    const streams *self = *state;
    pid_t child = fork();
    if (child == 0) {
        const char *failure = ob_endpoint_get_failure(self->both.client);
        _exit(failure == NULL || strstr(failure, "parent") == NULL);
    }
    int status;
    assert_true(waitpid(child, &status, 0) == child && status == 0);
    OK(ob_byte_stream_write(self->client, "x", 1, 0));
    OK(ob_byte_stream_flush(self->client));
    OK(ob_byte_stream_read(self->server, got, 1));
    assert_int_equal(got[0], 'x');
}

int main(void)
{
    fill_randomly(pattern, LARGE, 1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(writes_and_reads_need_not_have_the_same_sizes, set_up, tear_down),
        cmocka_unit_test_setup_teardown(more_than_a_message_lands_in_place_across_a_cut, set_up, tear_down),
        cmocka_unit_test_setup_teardown(recalled_bytes_may_change_before_the_peer_has_them, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_wake_ends_one_wait_and_no_read, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_stream_refuses_the_calls_for_messages, set_up, tear_down),
        cmocka_unit_test(a_message_out_of_place_ends_the_stream_and_frees_its_buffers),
        cmocka_unit_test(an_abort_gives_back_what_was_lent),
        cmocka_unit_test_setup_teardown(the_child_of_a_fork_leaves_the_connections_to_its_parent, set_up, tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
