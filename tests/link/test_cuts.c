/* A thousand cuts at seeded offsets, under traffic both ways: every message arrives once, in order and intact. */
#include "pair.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/fd.h"

enum { CUTS = 1000, CUTS_OVER_RDMA = 50, SENDERS = 2, LARGEST = 1 << 20, MOST_UNREAD = 24 };

/* Starts each message, and determines the rest of it. */
typedef struct label {
    uint32_t sender, index;
} label;

typedef struct stream {
    ob_link *from, *to;
    uint32_t sender;
    atomic_uint received;
} stream;

static uint8_t noise[2 * LARGEST];
static atomic_bool is_finishing;

/* The first sender's messages are of any size, and the second's are small. */
static struct iovec body_for(label name)
{
    uint64_t seed = (uint64_t)name.sender << 32 | name.index;
    size_t scale = name.sender == 0 ? (size_t)LARGEST >> next_random(&seed) % 3 * 4 : 2000;
    size_t size = 1 + next_random(&seed) % scale;
    return (struct iovec){noise + next_random(&seed) % LARGEST, size};
}

/* Ends with a label that has no body. */
static void *keep_sending(void *argument)
{
    stream *self = argument;
    ob_link_terms terms = {.deadline = OB_NO_DEADLINE, .sequence = (uint8_t)self->sender};
    for (label name = {self->sender, 0};; name.index++) {
        while (name.index - self->received > MOST_UNREAD)
            pause_ms(1);
        bool is_last = is_finishing;
        terms.urgent = name.index % 2;
        terms.loan = (ob_link_loan)(name.index % 3);
        terms.tag = name.index / 3 % 2;
        ob_status status = ob_link_submit(self->from, (struct iovec[]){{&name, sizeof name}, body_for(name)},
                                          is_last ? 1 : 2, terms, NULL);
        if (name.index % 4 == 0)
            ob_link_recall(self->from);
        if (is_last || status != OB_OK)
            return (void *)(intptr_t)status;
    }
}

static ob_link_place place(void *unused, uint64_t tag, size_t size)
{
    (void)unused, (void)tag;
    return (ob_link_place){malloc(size - sizeof(label)), sizeof(label)};
}

static ob_status receive(ob_link *link, uint8_t *to, size_t *size)
{
    ob_status status;
    while ((status = ob_link_poll(link, size)) == OB_AGAIN)
        ob_link_wait(link, -1);
    void *placed = ob_link_current_place(link).bytes;
    if (status == OB_OK)
        status = *size <= sizeof(label) + LARGEST ? ob_link_read(link, to, *size) : OB_INVALID;
    free(placed);
    return status;
}

static void *keep_checking(void *argument)
{
    stream *streams = argument;
    uint8_t *got = malloc(sizeof(label) + LARGEST);
    ob_status status = OB_OK;
    for (int finished = 0; finished < SENDERS && status == OB_OK;) {
        size_t size;
        label name;
        if ((status = receive(streams->to, got, &size)) != OB_OK)
            break;
        memcpy(&name, got, sizeof name);
        struct iovec body = body_for(name);
        finished += size == sizeof name;
        if (name.sender >= SENDERS || name.index != streams[name.sender].received++ ||
            (size > sizeof name &&
             (size != sizeof name + body.iov_len || memcmp(got + sizeof name, body.iov_base, body.iov_len) != 0)))
            status = OB_INVALID;
    }
    if (status != OB_OK) {
        print_error("a message was wrong or missing (%s)\n", ob_link_failure(streams->to));
        exit(EXIT_FAILURE);
    }
    free(got);
    return NULL;
}

static void every_message_survives_a_thousand_cuts(void **state)
{
    (void)state;
    const char *seed = getenv("OUTBOARD_TEST_SEED");
    fill_randomly(noise, sizeof noise, 1);
    bool is_tcp = !is_over_rdma(); /* which is tested on an emulated processor, and has no bulk lanes */
    unsigned wanted = is_tcp ? CUTS : CUTS_OVER_RDMA;
    pair links = open_relayed_pair((ob_link_settings){.bulk_lanes = 3, .key_lifetime = is_tcp ? 50 : 0});
    ob_link_set_placer(links.client, place, NULL);
    ob_link_set_placer(links.server, place, NULL);
    stream streams[2][SENDERS];
    pthread_t threads[2][SENDERS + 1];
    for (int way = 0; way < 2; way++) {
        for (uint32_t i = 0; i < SENDERS; i++) {
            streams[way][i] = (stream){way ? links.server : links.client, way ? links.client : links.server, i, 0};
            threads[way][i] = start_thread(keep_sending, &streams[way][i]);
        }
        threads[way][SENDERS] = start_thread(keep_checking, streams[way]);
    }
    EVENTUALLY(ob_link_measure(links.client).bulk_lanes == (is_tcp ? 3 : 0));
    relay_cut_randomly(links.relay, seed != NULL ? strtoull(seed, NULL, 10) : 1, wanted);
    /* A direction that carries little may take long to reach its offset, so such connections are cut as well. */
    for (unsigned made = 0, before; made < wanted; pause_ms(50)) {
        before = made;
        made = relay_count(links.relay).cuts;
        if (is_tcp && made == before && ob_link_measure(links.client).is_connected)
            relay_cut(links.relay);
    }
    relay_cut_randomly(links.relay, 0, 0);
    is_finishing = true;
    for (int i = 0; i < 2 * (SENDERS + 1); i++)
        assert_int_equal(join_thread(threads[i % 2][i / 2]), OB_OK);
    assert_int_equal(ob_link_poll(links.client, &(size_t){0}), OB_AGAIN);
    assert_int_equal(ob_link_poll(links.server, &(size_t){0}), OB_AGAIN);

    relay_counts cuts = relay_count(links.relay);
    print_message("%u cuts: %u in handshakes, %u of the main lane, %u of bulk lanes; %u and %u messages of any size\n",
                  cuts.cuts, cuts.in_handshake, cuts.of_main_lane, cuts.of_bulk_lane, streams[0][0].received,
                  streams[1][0].received);
    assert_true(cuts.cuts >= wanted);
    const unsigned kinds[] = {cuts.in_handshake,     cuts.of_main_lane,   is_tcp ? cuts.of_bulk_lane : wanted,
                              cuts.towards_client,   cuts.towards_server, streams[0][0].received,
                              streams[1][0].received};
    for (size_t i = 0; i < OB_COUNT(kinds); i++)
        assert_true(kinds[i] >= wanted / 50);
    assert_true(!is_tcp || (ob_link_measure(links.client).placed > 0 && ob_link_measure(links.server).placed > 0));
    EVENTUALLY(ob_link_measure(links.client).retained == 0 && ob_link_measure(links.server).retained == 0);
    close_pair(&links);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_message_survives_a_thousand_cuts)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
