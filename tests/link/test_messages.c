/* A working link: every message arrives once, in order and intact. */
#include "pair.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/fd.h"
#include "link/state.h"

enum { SENDERS = 3, MESSAGES = 150, LARGEST = 1 << 20 };

/* Starts each random message, and determines the rest of it. */
typedef struct label {
    uint32_t sender, index;
} label;

typedef struct sender {
    ob_link *link;
    uint32_t number;
} sender;

static size_t make_message(label name, uint8_t *bytes)
{
    uint64_t seed = (uint64_t)name.sender << 32 | name.index;
    size_t scale = (size_t)LARGEST >> next_random(&seed) % 18;
    size_t size = ob_max(sizeof name, next_random(&seed) % scale);
    fill_randomly(bytes, size, seed);
    memcpy(bytes, &name, sizeof name);
    return size;
}

static void *send_in_random_parts(void *argument)
{
    const sender *self = argument;
    uint8_t *bytes = malloc(LARGEST);
    uint64_t seed = self->number;
    ob_status status = OB_OK;
    for (uint32_t i = 0; i < MESSAGES && status == OB_OK; i++) {
        size_t size = make_message((label){self->number, i}, bytes);
        size_t first = next_random(&seed) % (size + 1), second = next_random(&seed) % (size - first + 1);
        struct iovec parts[] = {
            {bytes, first}, {NULL, 0}, {bytes + first, second}, {bytes + first + second, size - first - second}};
        status = ob_link_send(self->link, parts, OB_COUNT(parts));
    }
    free(bytes);
    return (void *)(intptr_t)status;
}

static ob_status receive_in_random_pieces(ob_link *link, uint8_t *bytes, size_t *size, uint64_t *seed)
{
    ob_status status;
    while ((status = ob_link_poll(link, size)) == OB_AGAIN)
        ob_link_wait(link, -1);
    for (size_t done = 0, piece; status == OB_OK && done < *size; done += piece) {
        piece = 1 + next_random(seed) % (*size - done);
        status = ob_link_read(link, bytes + done, piece);
    }
    return status;
}

static void *receive_and_compare(void *link)
{
    uint8_t *got = calloc(1, LARGEST), *expected = malloc(LARGEST);
    uint32_t next[SENDERS] = {0};
    uint64_t seed = 9;
    ob_status status = OB_OK;
    for (int i = 0; i < SENDERS * MESSAGES && status == OB_OK; i++) {
        size_t size;
        status = receive_in_random_pieces(link, got, &size, &seed);
        uint32_t from = got[0] % SENDERS;
        if (status == OB_OK &&
            (make_message((label){from, next[from]++}, expected) != size || memcmp(got, expected, size) != 0))
            status = OB_INVALID;
    }
    if (status != OB_OK)
        ob_link_shutdown(link);
    free(got);
    free(expected);
    return (void *)(intptr_t)status;
}

static void exchange_both_ways(ob_link_settings options)
{
    pair links = open_pair(options);
    sender senders[2 * SENDERS];
    pthread_t threads[2 * SENDERS + 2] = {start_thread(receive_and_compare, links.client),
                                          start_thread(receive_and_compare, links.server)};
    for (uint32_t i = 0; i < 2 * SENDERS; i++) {
        senders[i] = (sender){i < SENDERS ? links.client : links.server, i % SENDERS};
        threads[2 + i] = start_thread(send_in_random_parts, &senders[i]);
    }
    /* So that a signal for the process interrupts one of them. */
    sigset_t alarm, previous;
    sigemptyset(&alarm);
    sigaddset(&alarm, SIGALRM);
    pthread_sigmask(SIG_BLOCK, &alarm, &previous);
    for (size_t i = 0; i < OB_COUNT(threads); i++)
        assert_int_equal(join_thread(threads[i]), OB_OK);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    assert_int_equal(ob_link_poll(links.server, &(size_t){0}), OB_AGAIN);
    close_pair(&links);
}

static void many_threads_send_both_ways(void **state)
{
    (void)state;
    exchange_both_ways((ob_link_settings){0});
}

static void keys_change_under_load(void **state)
{
    (void)state;
    exchange_both_ways((ob_link_settings){.key_lifetime = 3});
}

static void without_encryption_or_lanes(void **state)
{
    (void)state;
    exchange_both_ways((ob_link_settings){.unencrypted = true, .bulk_lanes = OB_NO_BULK_LANES});
}

static void do_nothing(int number)
{
    (void)number;
}

static void signals_interrupt_nothing(void **state)
{
    (void)state;
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = do_nothing}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 200}, {0, 200}}, NULL);
    exchange_both_ways((ob_link_settings){0});
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
}

static void sizes_around_the_ends_of_records_and_pieces(void **state)
{
    (void)state;
    static uint8_t sent[2 * OB_PIECE_SIZE + 2], got[sizeof sent];
    pair links = open_pair((ob_link_settings){0});
    size_t first = OB_TLS_RECORD - sizeof(ob_frame_header);
    size_t sizes[] = {0,
                      1,
                      first - 1,
                      first,
                      first + 1,
                      first + OB_TLS_RECORD,
                      first + OB_TLS_RECORD + 1,
                      0,
                      OB_PIECE_SIZE,
                      OB_PIECE_SIZE + 1,
                      2 * OB_PIECE_SIZE,
                      2 * OB_PIECE_SIZE + 1};
    for (size_t i = 0, size; i < OB_COUNT(sizes); i++) {
        fill_randomly(sent, sizes[i], i);
        assert_int_equal(send_bytes(links.client, sent, sizes[i]), OB_OK);
        assert_int_equal(ob_link_receive(links.server, got, sizeof got, &size), OB_OK);
        assert_int_equal(size, sizes[i]);
        assert_memory_equal(got, sent, size);
    }
    close_pair(&links);
}

static uint8_t *largest;

static void *send_largest(void *link)
{
    return (void *)(intptr_t)send_bytes(link, largest, OB_LINK_MAX_MESSAGE);
}

static void expect_largest(ob_link *link)
{
    uint8_t *got = malloc(OB_LINK_MAX_MESSAGE);
    size_t size;
    assert_int_equal(ob_link_receive(link, got, OB_LINK_MAX_MESSAGE, &size), OB_OK);
    assert_int_equal(size, OB_LINK_MAX_MESSAGE);
    assert_int_equal(memcmp(got, largest, size), 0);
    free(got);
}

static void a_blocked_sender_holds_up_no_receiver_and_is_not_taken_for_dead(void **state)
{
    (void)state;
    pair links = open_pair((ob_link_settings){.silence = OB_SECOND, .grace = OB_SECOND / 2});
    for (int i = 0; i < 2; i++) /* they fill the window */
        assert_int_equal((intptr_t)send_largest(links.client), OB_OK);
    pthread_t blocked = start_thread(send_largest, links.client);
    pause_ms(2000);
    char reply[2];
    assert_int_equal(send_bytes(links.server, "x", 2), OB_OK);
    assert_int_equal(ob_link_receive(links.client, reply, sizeof reply, &(size_t){0}), OB_OK);
    assert_string_equal(reply, "x");
    assert_int_not_equal(pthread_tryjoin_np(blocked, NULL), 0);

    for (int i = 0; i < 3; i++)
        expect_largest(links.server);
    assert_int_equal(join_thread(blocked), OB_OK);
    assert_null(atomic_load(&links.client->failure));
    close_pair(&links);
}

static void *send_largest_and_close(void *link)
{
    void *result = send_largest(link);
    ob_link_close(link);
    return result;
}

static void what_was_sent_arrives_though_the_sender_closes_over_unread_input(void **state)
{
    (void)state;
    pair links = open_pair((ob_link_settings){0});
    assert_int_equal(send_bytes(links.server, "never read", 10), OB_OK);
    pthread_t closing = start_thread(send_largest_and_close, links.client);
    expect_largest(links.server);
    assert_int_equal(join_thread(closing), OB_OK);
    assert_int_equal(ob_link_receive(links.server, NULL, 0, &(size_t){0}), OB_CLOSED);
    links.client = NULL;
    close_pair(&links);
}

static void a_message_over_the_limit_is_refused_and_the_link_lives(void **state)
{
    (void)state;
    pair links = open_pair((ob_link_settings){0});
    struct iovec too_much[] = {{largest, OB_LINK_MAX_MESSAGE}, {largest, 1}},
                 wraps[] = {{largest, 2}, {largest, SIZE_MAX}};
    assert_int_equal(ob_link_send(links.client, too_much, 2), OB_INVALID);
    assert_int_equal(ob_link_send(links.client, wraps, 2), OB_INVALID);
    assert_int_equal(ob_link_send(links.client, NULL, 0), OB_OK);
    assert_int_equal(ob_link_receive(links.server, NULL, 0, &(size_t){0}), OB_OK);
    close_pair(&links);
}

static void waiting_returns_for_a_message_that_is_already_buffered(void **state)
{
    (void)state;
    pair links = open_pair((ob_link_settings){0});
    char got;
    send_bytes(links.client, "a", 1);
    send_bytes(links.client, "b", 1);
    pause_ms(50);
    assert_int_equal(ob_link_receive(links.server, &got, 1, &(size_t){0}), OB_OK);
    ob_link_wait(links.server, -1);
    assert_int_equal(ob_link_receive(links.server, &got, 1, &(size_t){0}), OB_OK);
    assert_int_equal(got, 'b');

    /* An acknowledgement or a heartbeat may end one wait early, but they do not keep coming. */
    int waits = 0;
    for (int64_t end = ob_now() + 300 * OB_MILLISECOND; ob_now() < end; waits++) {
        assert_int_equal(ob_link_poll(links.server, &(size_t){0}), OB_AGAIN);
        ob_link_wait(links.server, 30);
    }
    assert_in_range(waits, 1, 15);
    close_pair(&links);
}

static void the_wire_carries_no_plain_text(void **state)
{
    (void)state;
    skip_over_rdma();
    static const char text[] = "the model's weights";
    for (int unencrypted = 0; unencrypted < 2; unencrypted++) {
        pair links = open_relayed_pair((ob_link_settings){.unencrypted = unencrypted});
        relay_look_for(links.relay, "weights");
        send_bytes(links.client, text, sizeof text);
        assert_int_equal(ob_link_receive(links.server, (char[sizeof text]){0}, sizeof text, &(size_t){0}), OB_OK);
        assert_int_equal(relay_count(links.relay).sightings, unencrypted);
        close_pair(&links);
    }
}

static void a_forked_child_lets_go_without_disturbing_its_parent(void **state)
{
    (void)state;
    pair links = open_pair((ob_link_settings){0});
    pid_t child = fork();
    if (child == 0) {
        ob_link_abandon(links.client);
        bool refused = send_bytes(links.client, "x", 1) == OB_CLOSED;
        ob_link_close(links.client);
        _exit(refused ? 0 : 1);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    char got;
    assert_int_equal(send_bytes(links.client, "p", 1), OB_OK);
    assert_int_equal(ob_link_receive(links.server, &got, 1, &(size_t){0}), OB_OK);
    assert_int_equal(got, 'p');
    close_pair(&links);
}

int main(void)
{
    largest = malloc(OB_LINK_MAX_MESSAGE);
    fill_randomly(largest, OB_LINK_MAX_MESSAGE, 1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(many_threads_send_both_ways),
        cmocka_unit_test(keys_change_under_load),
        cmocka_unit_test(without_encryption_or_lanes),
        cmocka_unit_test(signals_interrupt_nothing),
        cmocka_unit_test(sizes_around_the_ends_of_records_and_pieces),
        cmocka_unit_test(a_blocked_sender_holds_up_no_receiver_and_is_not_taken_for_dead),
        cmocka_unit_test(what_was_sent_arrives_though_the_sender_closes_over_unread_input),
        cmocka_unit_test(a_message_over_the_limit_is_refused_and_the_link_lives),
        cmocka_unit_test(waiting_returns_for_a_message_that_is_already_buffered),
        cmocka_unit_test(the_wire_carries_no_plain_text),
        cmocka_unit_test(a_forked_child_lets_go_without_disturbing_its_parent),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
