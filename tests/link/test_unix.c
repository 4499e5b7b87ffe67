/* unix://: its rings, its doorbells, and what it does when the peer goes or writes nonsense. */
#include "pair.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/fd.h"
#include "link/state.h"
#include "link/unix/unix_transport.h"

static const ob_transport *const transport = &ob_unix_transport;
static uint8_t sent[3 * OB_BYTE_RING_SIZE], got[sizeof sent];

typedef struct ends {
    ob_connection *client, *server;
    int file; /* their memory */
} ends;

static ob_status establish(int socket, bool is_client, ob_connection **made, ob_error *error)
{
    ob_establishment from = {socket, is_client, &test_key, &(ob_link_settings){0}, TEST_DEADLINE, false};
    return transport->establish(&from, made, error);
}

static ends connect_ends(void)
{
    ends made = {0};
    int sockets[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets), 0);
    assert_int_equal(establish(sockets[0], false, &made.server, NULL), OB_OK);
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    struct msghdr first = {
        .msg_iov = &(struct iovec){got, 1}, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
    assert_int_equal(recvmsg(sockets[1], &first, MSG_PEEK), 1);
    memcpy(&made.file, control + CMSG_LEN(0), sizeof made.file);
    assert_int_equal(establish(sockets[1], true, &made.client, NULL), OB_OK);
    return made;
}

static void close_ends(const ends *both)
{
    if (both->client != NULL)
        transport->close(both->client, true);
    transport->close(both->server, true);
    close(both->file);
}

static ob_flow put(ob_connection *from, size_t size)
{
    return transport->send(from, &(struct iovec){sent, size}, 1, &(size_t){0});
}

static ob_flow take(ob_connection *to)
{
    return transport->receive(to, got, sizeof got, &(size_t){0});
}

static bool is_ringing(struct pollfd doorbell)
{
    return poll(&doorbell, 1, 0) == 1;
}

static void bytes_cross_the_end_of_the_ring_in_any_portions(void **state)
{
    (void)state;
    ends both = connect_ends();
    for (uint64_t round = 0, seed = 1; round < 20; round++) {
        fill_randomly(sent, sizeof sent, round);
        for (size_t written = 0, read = 0; read < sizeof sent;) {
            size_t scale = sizeof sent >> next_random(&seed) % 20, moved = 0;
            size_t size = ob_min(next_random(&seed) % scale, sizeof sent - written);
            struct iovec parts[] = {{sent + written, size / 3}, {sent + written + size / 3, size - size / 3}};
            transport->send(both.client, parts, 2, &moved);
            assert_int_equal(moved, ob_min(size, OB_BYTE_RING_SIZE - (written - read)));
            written += moved;
            size = ob_min(next_random(&seed) % scale, sizeof got - read);
            moved = 0;
            transport->receive(both.server, got + read, size, &moved);
            assert_int_equal(moved, ob_min(size, written - read));
            read += moved;
        }
        assert_int_equal(memcmp(got, sent, sizeof sent), 0);
    }
    close_ends(&both);
}

static void a_doorbell_rings_only_for_a_peer_that_sleeps(void **state)
{
    (void)state;
    ends both = connect_ends();
    struct pollfd data, room;
    assert_true(transport->watch(both.server, POLLIN, &data));
    assert_int_equal(put(both.client, 1), OB_FLOW_MOVED);
    assert_true(is_ringing(data));
    assert_int_equal(recv(data.fd, got, 9, 0), 1);
    assert_int_equal(put(both.client, sizeof sent), OB_FLOW_MOVED);
    assert_false(is_ringing(data));

    assert_int_equal(put(both.client, 1), OB_FLOW_BLOCKED);
    assert_true(transport->watch(both.client, POLLOUT, &room));
    assert_false(is_ringing(room));
    assert_int_equal(take(both.server), OB_FLOW_MOVED);
    assert_true(is_ringing(room));
    assert_false(transport->watch(both.client, POLLOUT, &room));
    assert_false(is_ringing(room));

    assert_true(transport->watch(both.server, POLLIN, &data));
    assert_true(transport->hush(both.server, true));
    assert_int_equal(put(both.client, 1), OB_FLOW_MOVED);
    assert_false(is_ringing(data));
    assert_false(transport->hush(both.server, false));
    assert_int_equal(put(both.client, 1), OB_FLOW_MOVED);
    assert_true(is_ringing(data));
    close_ends(&both);
}

static void last_words_arrive_and_a_reset_differs_from_a_close(void **state)
{
    (void)state;
    for (int orderly = 0; orderly < 2; orderly++) {
        ends both = connect_ends();
        struct pollfd doorbell;
        assert_true(transport->watch(both.client, POLLIN, &doorbell));
        assert_int_equal(put(both.server, 1), OB_FLOW_MOVED); /* so it closes with its doorbell ringing */
        assert_int_equal(put(both.client, 1), OB_FLOW_MOVED);
        transport->close(both.client, orderly);
        both.client = NULL;
        assert_false(transport->watch(both.server, POLLIN, &doorbell));
        assert_int_equal(take(both.server), OB_FLOW_MOVED);
        assert_int_equal(take(both.server), orderly ? OB_FLOW_CLOSED : OB_FLOW_BROKEN);
        assert_int_equal(put(both.server, 1), orderly ? OB_FLOW_CLOSED : OB_FLOW_BROKEN);
        close_ends(&both);
    }
}

static void an_impossible_count_breaks_the_connection(void **state)
{
    (void)state;
    static const uint64_t offsets[] = {OB_BYTE_RING_SIZE + 1, UINT64_C(1) << 32, UINT64_C(1) << 63,
                                       -(uint64_t)OB_BYTE_RING_SIZE - 1};
    for (size_t i = 0; i < OB_COUNT(offsets); i++) {
        ends both = connect_ends();
        ob_unix_memory *memory = mmap(NULL, sizeof *memory, PROT_READ | PROT_WRITE, MAP_SHARED, both.file, 0);
        assert_ptr_not_equal(memory, MAP_FAILED);
        memory->rings[true].writer.count = memory->rings[false].reader.count = offsets[i];
        assert_false(transport->watch(both.server, POLLIN, &(struct pollfd){0}));
        assert_int_equal(take(both.server), OB_FLOW_BROKEN);
        assert_int_equal(put(both.server, 1), OB_FLOW_BROKEN);
        assert_int_equal(errno, EPROTO);
        munmap(memory, sizeof *memory);
        close_ends(&both);
    }
}

static void the_memory_cannot_be_resized(void **state)
{
    (void)state;
    ends both = connect_ends();
    assert_int_equal(ftruncate(both.file, 0), -1);
    assert_int_equal(ftruncate(both.file, 2 * sizeof(ob_unix_memory)), -1);
    close_ends(&both);
}

static void memory_that_is_missing_short_or_unsealed_is_refused(void **state)
{
    (void)state;
    static const struct {
        size_t size; /* 0: no file */
        int seals;
        const char *phrase;
    } cases[] = {{0, 0, "did not arrive"},
                 {sizeof(ob_unix_memory), F_SEAL_GROW | F_SEAL_SEAL, "unsealed"},
                 {4096, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL, "another size"}};
    for (size_t i = 0; i < OB_COUNT(cases); i++) {
        int sockets[2], file = memfd_create("test", MFD_ALLOW_SEALING);
        assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets), 0);
        assert_int_equal(ftruncate(file, (off_t)cases[i].size), 0);
        assert_int_equal(fcntl(file, F_ADD_SEALS, cases[i].seals), 0);
        assert_true(ob_fd_send_note(sockets[0], "", 1, cases[i].size > 0 ? file : -1));
        ob_error error;
        assert_int_not_equal(establish(sockets[1], true, &(ob_connection *){0}, &error), OB_OK);
        assert_non_null(strstr(error.message, cases[i].phrase));
        close(sockets[0]);
        close(file);
    }
}

static void *receive_one(void *link)
{
    return (void *)(intptr_t)ob_link_receive(link, got, sizeof got, &(size_t){0});
}

static void a_sleeper_gets_what_a_spinner_left(void **state)
{
    (void)state;
    pair links = open_pair((ob_link_settings){.silence = 3600 * OB_SECOND}); /* no heartbeat comes to the rescue */
    pause_ms(100);
    ob_link_spin(links.client, true);
    pthread_t sleeper = start_thread(receive_one, links.client);
    pause_ms(100);
    assert_int_equal(send_bytes(links.server, "x", 1), OB_OK);
    ob_link_spin(links.client, false);
    assert_int_equal(join_thread(sleeper), OB_OK);
    close_pair(&links);
}

static void *send_numbered(void *link)
{
    ob_status status = OB_OK;
    for (uint64_t i = 0, seed = 2; i < 200 && status == OB_OK; i++) {
        size_t size = next_random(&seed) % (sizeof sent >> i % 16);
        fill_randomly(sent, size, i);
        status = send_bytes(link, sent, size);
    }
    return (void *)(intptr_t)status;
}

static void cut(ob_lane *lane)
{
    pthread_mutex_lock(&lane->in.lock);
    if (lane->wire != NULL)
        ob_wire_note_trouble(lane->wire, ETIMEDOUT);
    pthread_mutex_unlock(&lane->in.lock);
    ob_lane_wake(lane);
}

static void a_link_resumes_on_new_memory(void **state)
{
    (void)state;
    static uint8_t expected[sizeof sent];
    pair links = open_pair((ob_link_settings){.bulk_lanes = 2});
    pthread_t sender = start_thread(send_numbered, links.client);
    for (uint64_t i = 0, seed = 2; i < 200; i++) {
        size_t size;
        if (i % 10 == 5)
            cut(&links.client->lanes[i / 10 % links.client->lane_count]);
        assert_int_equal(ob_link_receive(links.server, got, sizeof got, &size), OB_OK);
        assert_int_equal(size, next_random(&seed) % (sizeof sent >> i % 16));
        fill_randomly(expected, size, i);
        assert_int_equal(memcmp(got, expected, size), 0);
    }
    assert_int_equal(join_thread(sender), OB_OK);
    EVENTUALLY(ob_link_measure(links.client).resumptions > 0);
    close_pair(&links);
}

int main(void)
{
    setenv("OUTBOARD_TEST_UNIX", "1", 1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bytes_cross_the_end_of_the_ring_in_any_portions),
        cmocka_unit_test(a_doorbell_rings_only_for_a_peer_that_sleeps),
        cmocka_unit_test(last_words_arrive_and_a_reset_differs_from_a_close),
        cmocka_unit_test(an_impossible_count_breaks_the_connection),
        cmocka_unit_test(the_memory_cannot_be_resized),
        cmocka_unit_test(memory_that_is_missing_short_or_unsealed_is_refused),
        cmocka_unit_test(a_sleeper_gets_what_a_spinner_left),
        cmocka_unit_test(a_link_resumes_on_new_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
