/* The rdma:// transport by itself, on the device whose address is the argument. */
#include <errno.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../memwatch/counts.h"
#include "../memwatch/support.h"
#include "base/clock.h"
#include "base/fd.h"
#include "link/rdma/rdma.h"

#define DEADLINE (ob_now() + 30 * OB_SECOND)
#define rdma (&ob_rdma_transport)

enum { LARGE = 3 * OB_RDMA_IN_PLACE_FROM, STREAM = 6 * OB_RDMA_RING };

static const ob_link_settings opted_in = {.unencrypted = true};
static const ob_secret secret = {{1, 2, 3}};
static const char *host;

typedef struct end {
    ob_establishment from;
    ob_connection *connection;
    ob_status status;
    ob_error error;
} end;

static end client, server;

static void *establish(void *argument)
{
    end *e = argument;
    e->status = rdma->establish(&e->from, &e->connection, &e->error);
    return NULL;
}

static void open_sockets(const char *to)
{
    client = server = (end){{.secret = &secret, .settings = &opted_in, .deadline = DEADLINE}, .status = OB_AGAIN};
    client.from.is_client = true;
    ob_address address = {.scheme = OB_SCHEME_RDMA};
    int listener;
    assert_int_equal(rdma->listen(&address, &opted_in, &listener, NULL), OB_OK);
    strncpy(address.host, to, sizeof address.host - 1);
    assert_int_equal(rdma->dial(&address, "", &opted_in, DEADLINE, &client.from.socket, NULL), OB_OK);
    ob_fd_poll(&(struct pollfd){.fd = listener, .events = POLLIN}, 1, DEADLINE);
    server.from.socket = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    close(listener);
}

static void establish_both(void)
{
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, establish, &client), 0);
    establish(&server);
    pthread_join(thread, NULL);
}

static int open_pair(void **state)
{
    (void)state;
    open_sockets(host);
    establish_both();
    assert_string_equal(server.error.message, "");
    assert_string_equal(client.error.message, "");
    return 0;
}

static void hang_up(end *e, bool orderly)
{
    if (e->connection != NULL)
        rdma->close(e->connection, orderly);
    e->connection = NULL;
}

static int close_pair(void **state)
{
    (void)state;
    hang_up(&client, false);
    hang_up(&server, false);
    return 0;
}

static ob_rdma_sender *sender(const end *e)
{
    return &((ob_rdma_connection *)e->connection)->out;
}

static void sleep_on(const end *e, short direction)
{
    struct pollfd wait;
    if (rdma->watch(e->connection, direction, &wait))
        assert_int_equal(ob_fd_poll(&wait, 1, DEADLINE), 1);
}

static ob_flow send_all(const end *e, const uint8_t *bytes, size_t size)
{
    for (size_t done = 0, moved; done < size; done += moved) {
        ob_flow flow = rdma->send(e->connection, &(struct iovec){(void *)(bytes + done), size - done}, 1, &moved);
        if (flow == OB_FLOW_BLOCKED)
            sleep_on(e, POLLOUT);
        else if (flow != OB_FLOW_MOVED)
            return flow;
    }
    return OB_FLOW_MOVED;
}

static ob_flow receive_all(const end *e, uint8_t *to, size_t size)
{
    for (size_t done = 0, moved; done < size; done += moved) {
        ob_flow flow = rdma->receive(e->connection, to + done, size - done, &moved);
        if (flow == OB_FLOW_BLOCKED)
            sleep_on(e, POLLIN);
        else if (flow != OB_FLOW_MOVED)
            return flow;
    }
    return OB_FLOW_MOVED;
}

static void assert_arrives(const end *e, const uint8_t *wanted, size_t size)
{
    uint8_t *got = malloc(size + 1);
    assert_int_equal(receive_all(e, got, size), OB_FLOW_MOVED);
    assert_int_equal(memcmp(got, wanted, size), 0);
    free(got);
}

static uint8_t *fill(uint8_t *bytes, size_t size, unsigned seed)
{
    for (size_t i = 0; i < size; i += sizeof(int))
        *(int *)(bytes + i) = rand_r(&seed);
    return bytes;
}

static uint8_t *stream;

static void *send_stream(void *from)
{
    static const size_t limits[] = {100, 100, 100, 5000, 5000, 400000};
    unsigned seed = from == &client;
    for (size_t done = 0, size; done < STREAM; done += size) {
        size = ob_min(1 + random_below(&seed, limits[random_below(&seed, OB_COUNT(limits))]), STREAM - done);
        assert_int_equal(send_all(from, stream + done, size), OB_FLOW_MOVED);
    }
    return NULL;
}

static void *receive_stream(void *to)
{
    assert_arrives(to, stream, STREAM);
    return NULL;
}

static void every_size_arrives_both_ways_at_once(void **state)
{
    (void)state;
    pthread_t threads[3];
    pthread_create(&threads[0], NULL, send_stream, &client);
    pthread_create(&threads[1], NULL, send_stream, &server);
    pthread_create(&threads[2], NULL, receive_stream, &client);
    receive_stream(&server);
    for (size_t i = 0; i < OB_COUNT(threads); i++)
        pthread_join(threads[i], NULL);
    ob_rdma_counts counts = sender(&client)->counts;
    assert_true(counts.inlined > 0 && counts.copied > 0 && counts.in_place > STREAM / 2);
    assert_int_equal(counts.inlined + counts.copied + counts.in_place, STREAM);
}

static void parts_are_gathered(void **state)
{
    (void)state;
    struct iovec parts[] = {{stream, 10}, {NULL, 0}, {stream + 10, 20}, {stream + 30, LARGE}, {stream + 30 + LARGE, 1}};
    size_t moved;
    assert_int_equal(rdma->send(client.connection, parts, OB_COUNT(parts), &moved), OB_FLOW_MOVED);
    assert_int_equal(moved, LARGE + 31);
    assert_int_equal(sender(&client)->queue.posted, 3);
    assert_arrives(&server, stream, moved);
}

static void a_sender_stops_where_its_credit_ends(void **state)
{
    (void)state;
    size_t sent = 0, moved;
    while (rdma->send(client.connection, &(struct iovec){stream + sent, 1}, 1, &moved) == OB_FLOW_MOVED)
        sent++;
    assert_int_equal(sent, OB_RDMA_WRITES);
    assert_arrives(&server, stream, sent);

    assert_int_equal(send_all(&server, stream, OB_RDMA_RING), OB_FLOW_MOVED);
    assert_true(ob_rdma_flush((ob_rdma_connection *)server.connection, DEADLINE));
    assert_int_equal(rdma->send(server.connection, &(struct iovec){stream, 1}, 1, &moved), OB_FLOW_BLOCKED);
    assert_arrives(&client, stream, OB_RDMA_RING);

    assert_int_equal(send_all(&client, stream, 1), OB_FLOW_MOVED);
    assert_int_equal(send_all(&server, stream, 1), OB_FLOW_MOVED);
}

static void assert_delivers(const uint8_t *bytes, size_t size)
{
    assert_int_equal(send_all(&client, bytes, size), OB_FLOW_MOVED);
    assert_arrives(&server, bytes, size);
}

/* A stale registration would send the old pages, which it keeps pinned. */
static void new_memory_at_a_freed_address_is_what_is_sent(void **state)
{
    (void)state;
    uint8_t *buffer = map_zeros(LARGE, MAP_PRIVATE);
    assert_delivers(fill(buffer, LARGE, 1), LARGE);
    assert_delivers(fill(buffer, LARGE, 2), LARGE);
    assert_int_equal(counts_of(sender(&client)->cache).hits, 1);

    assert_int_equal(munmap(buffer, LARGE), 0);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    assert_ptr_equal(mmap(buffer, LARGE, PROT_READ | PROT_WRITE, flags, -1, 0), buffer);
    assert_delivers(fill(buffer, LARGE, 3), LARGE);
    assert_int_equal(madvise(buffer, LARGE, MADV_DONTNEED), 0);
    assert_delivers(fill(buffer, LARGE, 4), LARGE);
    assert_int_equal(counts_of(sender(&client)->cache).invalidated, 2);
    assert_int_equal(sender(&client)->counts.in_place, 4 * LARGE);
}

static void a_fork_leaves_registrations_true(void **state)
{
    (void)state;
    uint8_t *buffer = map_zeros(LARGE, MAP_PRIVATE);
    assert_delivers(fill(buffer, LARGE, 1), LARGE);
    pid_t child = fork();
    if (child == 0) {
        rdma->abandon(client.connection);
        rdma->abandon(server.connection);
        pause();
    }
    assert_delivers(fill(buffer, LARGE, 2), LARGE);
    kill(child, SIGKILL);
    waitpid(child, NULL, 0);
}

static int guards_asked_for;

static int note_guard(void)
{
    guards_asked_for++;
    return 0;
}

static int say_forks_are_unguarded(void)
{
    return 0; /* IBV_FORK_DISABLED */
}

static void an_old_kernel_is_guarded_and_pins_none_of_the_programs_pages(void **state)
{
    (void)state;
    struct ob_rdma_library real = ob_rdma;
    assert_true(real.may_pin_programs_pages);
    ob_rdma.ibv_fork_init = note_guard;
    for (int has_old_library = 0; has_old_library <= 1; has_old_library++) {
        ob_rdma.ibv_is_fork_initialized = has_old_library ? NULL : say_forks_are_unguarded;
        assert_int_equal(ob_rdma_guard_against_forks(), 0);
        assert_delivers(stream, LARGE);
    }
    ob_rdma = real;
    assert_int_equal(guards_asked_for, 2);
    assert_int_equal(sender(&client)->counts.copied, 2 * LARGE);
    assert_int_equal(counts_of(sender(&client)->cache).misses, 0);
}

static struct ibv_mr *refuse_to_register(struct ibv_pd *domain, void *address, size_t size, int access)
{
    (void)domain, (void)address, (void)size, (void)access;
    return NULL;
}

static void memory_that_cannot_be_kept_or_pinned_still_arrives(void **state)
{
    (void)state;
    assert_delivers(fill(map_zeros(OB_RDMA_RING, MAP_SHARED), OB_RDMA_RING, 1), OB_RDMA_RING);
    assert_int_equal(counts_of(sender(&client)->cache).unwatched, 1);

    struct ob_rdma_library real = ob_rdma;
    ob_rdma.ibv_reg_mr = refuse_to_register;
    assert_delivers(stream, LARGE);
    ob_rdma = real;
    assert_int_equal(sender(&client)->counts.copied, LARGE);
}

static void an_orderly_close_delivers_all_first(void **state)
{
    (void)state;
    assert_int_equal(send_all(&client, stream, OB_RDMA_RING), OB_FLOW_MOVED);
    hang_up(&client, true);
    assert_arrives(&server, stream, OB_RDMA_RING);
    assert_int_equal(receive_all(&server, &(uint8_t){0}, 1), OB_FLOW_CLOSED);
    assert_int_not_equal(send_all(&server, stream, STREAM), OB_FLOW_MOVED);
}

static void any_other_close_is_a_break(void **state)
{
    (void)state;
    hang_up(&client, false);
    assert_int_equal(receive_all(&server, &(uint8_t){0}, 1), OB_FLOW_BROKEN);
    assert_int_equal(send_all(&server, stream, STREAM), OB_FLOW_BROKEN);
}

static void a_length_past_the_ring_breaks_the_connection(void **state)
{
    (void)state;
    struct ibv_send_wr request = {.opcode = IBV_WR_SEND_WITH_IMM, .imm_data = htonl(OB_RDMA_RING + 1)}, *refused;
    assert_int_equal(ibv_post_send(sender(&client)->queue.id->qp, &request, &refused), 0);
    assert_int_equal(receive_all(&server, &(uint8_t){0}, 1), OB_FLOW_BROKEN);
    assert_int_equal(errno, EPROTO);
}

static void a_caller_without_the_secret_is_rejected(void **state)
{
    (void)state;
    open_sockets(host);
    client.from.secret = &(ob_secret){{9}};
    establish_both();
    assert_non_null(strstr(client.error.message, "REJECTED"));
    assert_int_equal(server.status, OB_CLOSED); /* It was still waiting for the real one. */
}

static void an_address_without_a_device_is_explained(void **state)
{
    (void)state;
    open_sockets("127.0.0.1");
    establish_both();
    assert_int_equal(client.status, OB_SYSTEM);
    assert_non_null(strstr(client.error.message, "use the address of the server's RDMA interface"));
}

#define PAIR_TEST(name) cmocka_unit_test_setup_teardown(name, open_pair, close_pair)

int main(int count, char **arguments)
{
    const struct CMUnitTest tests[] = {
        PAIR_TEST(every_size_arrives_both_ways_at_once),
        PAIR_TEST(parts_are_gathered),
        PAIR_TEST(a_sender_stops_where_its_credit_ends),
        PAIR_TEST(new_memory_at_a_freed_address_is_what_is_sent),
        PAIR_TEST(a_fork_leaves_registrations_true),
        PAIR_TEST(an_old_kernel_is_guarded_and_pins_none_of_the_programs_pages),
        PAIR_TEST(memory_that_cannot_be_kept_or_pinned_still_arrives),
        PAIR_TEST(an_orderly_close_delivers_all_first),
        PAIR_TEST(any_other_close_is_a_break),
        PAIR_TEST(a_length_past_the_ring_breaks_the_connection),
        cmocka_unit_test(a_caller_without_the_secret_is_rejected),
        cmocka_unit_test(an_address_without_a_device_is_explained),
    };
    if (count != 2)
        return 2;
    host = arguments[1];
    stream = fill(map_zeros(STREAM, MAP_PRIVATE), STREAM, 7);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
