/* Whole links over rdma://, in the ways that differ from TCP. OUTBOARD_TEST_RDMA has the address. */
#include "../link/pair.h"
#include "../memwatch/counts.h"

#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "link/rdma/rdma.h"
#include "link/state.h"

enum { BUFFER = 2 * OB_PIECE_SIZE, CUTS = 8, MESSAGES_A_CUT = 4 };

static uint8_t wanted[BUFFER], got[BUFFER];

static ob_rdma_connection *connection_of(ob_link *link)
{
    return (ob_rdma_connection *)atomic_load(&ob_link_main_lane(link)->wire)->connection;
}

static void expect_message(ob_link *link, size_t size, uint64_t seed)
{
    size_t arrived;
    fill_randomly(wanted, size, seed);
    assert_int_equal(ob_link_receive(link, got, sizeof got, &arrived), OB_OK);
    assert_int_equal(arrived, size);
    assert_int_equal(memcmp(got, wanted, size), 0);
}

static void new_memory_at_a_freed_address_is_what_is_sent(void **state)
{
    (void)state;
    pair links = open_pair((ob_link_settings){0});
    uint8_t *buffer = (uint8_t *)0x300000000000; /* far from where other threads are given memory */
    for (uint64_t round = 0; round < 3; round++) {
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
        assert_ptr_equal(mmap(buffer, BUFFER, PROT_READ | PROT_WRITE, flags, -1, 0), buffer);
        for (uint64_t seed = 2 * round; seed < 2 * round + 2; seed++) {
            fill_randomly(buffer, BUFFER, seed);
            assert_int_equal(send_bytes(links.client, buffer, BUFFER), OB_OK);
            expect_message(links.server, BUFFER, seed);
        }
        assert_int_equal(munmap(buffer, BUFFER), 0);
    }
    /* Each of the buffer's two pieces was registered, used again and dropped, in each round. */
    ob_memory_cache_counts counts = counts_of(connection_of(links.client)->out.cache);
    assert_int_equal(counts.hits, 6);
    assert_int_equal(counts.invalidated, 6);
    close_pair(&links);
}

static size_t size_of_message(uint64_t seed)
{
    size_t most = seed % 2 ? BUFFER : 300;
    return 1 + next_random(&seed) % most;
}

static void *send_all(void *link)
{
    static uint8_t bytes[BUFFER];
    ob_status status = OB_OK;
    for (uint64_t i = 0; i < (CUTS + 1) * MESSAGES_A_CUT && status == OB_OK; i++) {
        fill_randomly(bytes, size_of_message(i), i);
        status = send_bytes(link, bytes, size_of_message(i));
    }
    return (void *)(intptr_t)status;
}

/* Fails the queue pair that `link` sends on, as a dead port would, or resets its socket. */
static void cut(ob_link *link, bool by_queue)
{
    ob_lane *lane = ob_link_main_lane(link);
    pthread_mutex_lock(&lane->out.lock);
    ob_rdma_connection *c = connection_of(link);
    struct ibv_send_wr forbidden = {.sg_list =
                                        &(struct ibv_sge){(uintptr_t)c->out.staging->addr, 1, c->out.staging->lkey},
                                    .num_sge = 1,
                                    .opcode = IBV_WR_RDMA_WRITE,
                                    .wr.rdma = {c->out.ring_address + OB_RDMA_RING, c->out.ring_key}},
                       *refused;
    int result = by_queue ? ibv_post_send(c->out.queue.id->qp, &forbidden, &refused)
                          : connect(c->socket, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof(struct sockaddr));
    pthread_mutex_unlock(&lane->out.lock);
    assert_int_equal(result, 0);
}

static void every_message_survives_cuts(void **state)
{
    (void)state;
    pair links = open_pair((ob_link_settings){0});
    pthread_t sender = start_thread(send_all, links.client);
    for (uint64_t i = 0, cuts = 0; i < (CUTS + 1) * MESSAGES_A_CUT; i++) {
        if (i > 0 && i % MESSAGES_A_CUT == 0) {
            cut(cuts % 2 ? links.server : links.client, cuts % 4 < 2);
            cuts++;
            EVENTUALLY(ob_link_measure(links.client).resumptions >= cuts &&
                       ob_link_measure(links.server).resumptions >= cuts);
        }
        expect_message(links.server, size_of_message(i), i);
    }
    assert_int_equal(join_thread(sender), OB_OK);
    assert_int_equal(ob_link_poll(links.server, &(size_t){0}), OB_AGAIN);
    close_pair(&links);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(new_memory_at_a_freed_address_is_what_is_sent),
        cmocka_unit_test(every_message_survives_cuts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
