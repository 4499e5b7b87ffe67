/* Two replicas in one thread, with the test deciding when each diff arrives. */
#include "mirror/diff.h"
#include "mirror/packed_diff.h"
#include "mirror/replica.h"
#include "support.h"

enum { SIZE = 160 << 10, MOST_IN_FLIGHT = 1024, HOST = OB_REPLICA_HOST, DEVICE = OB_REPLICA_DEVICE };

typedef struct party {
    ob_replica *replica;
    uint8_t *memory;
    struct {
        uint8_t *bytes;
        size_t size;
    } sent[MOST_IN_FLIGHT];
    size_t sent_count, delivered;
} party;

static party parties[2];
static ob_curtain *curtain;

static ob_status enqueue(void *context, const void *diff, size_t size)
{
    party *from = context;
    size_t slot = from->sent_count++ % MOST_IN_FLIGHT;
    assert_true(from->sent_count - from->delivered <= MOST_IN_FLIGHT);
    from->sent[slot].bytes = memcpy(malloc(size), diff, size);
    from->sent[slot].size = size;
    return OB_OK;
}

static bool deliver_one(int side)
{
    party *from = &parties[side];
    if (from->delivered == from->sent_count)
        return false;
    size_t slot = from->delivered++ % MOST_IN_FLIGHT;
    assert_int_equal(ob_replica_apply(parties[!side].replica, from->sent[slot].bytes, from->sent[slot].size), OB_OK);
    free(from->sent[slot].bytes);
    return true;
}

static ob_status publish(int side)
{
    return ob_replica_publish(parties[side].replica, OB_REPLICA_NOW);
}

static void settle(void)
{
    for (int side = HOST; side <= DEVICE; side++) {
        publish(side);
        while (deliver_one(side))
            continue;
    }
}

static void share(uint32_t id, size_t offset, size_t size)
{
    for (party *p = parties; p < parties + 2; p++)
        assert_int_equal(ob_replica_add(p->replica, id, (uintptr_t)p->memory + offset, size, OB_REPLICA_BORROWED),
                         OB_OK);
}

static int set_up(void **state __attribute__((unused)))
{
    for (int side = HOST; side <= DEVICE; side++) {
        parties[side] = (party){.memory = map_zeros(SIZE, MAP_PRIVATE)};
        parties[side].replica = ob_replica_create(side, side == HOST ? curtain : NULL, enqueue, &parties[side]);
    }
    return 0;
}

static int tear_down(void **state __attribute__((unused)))
{
    for (party *p = parties; p < parties + 2; p++) {
        while (p->delivered < p->sent_count)
            free(p->sent[p->delivered++ % MOST_IN_FLIGHT].bytes);
        ob_replica_destroy(p->replica);
        munmap(p->memory, SIZE);
    }
    return 0;
}

/* Writes, publishes and delivers at random. With `owner`, each side writes only the bytes that it owns. */
static void exchange_at_random(unsigned seed, const uint8_t *owner, uint8_t *expected)
{
    for (int step = 0; step < 400; step++) {
        int side = (int)random_below(&seed, 2);
        size_t start = random_below(&seed, SIZE),
               length = 1 + random_below(&seed, (size_t)1 << random_below(&seed, 17));
        for (size_t i = start; i < ob_min(start + length, SIZE); i++)
            if (owner == NULL || owner[i] == side)
                parties[side].memory[i] = expected[i] = (uint8_t)random_below(&seed, 4);
        if (random_below(&seed, 2))
            publish((int)random_below(&seed, 2));
        for (size_t count = random_below(&seed, 4); count > 0; count--)
            deliver_one((int)random_below(&seed, 2));
    }
    settle();
}

static void writes_to_different_bytes_all_survive(void **state __attribute__((unused)))
{
    static uint8_t owner[SIZE], expected[SIZE];
    memset(expected, 0, SIZE);
    share(1, 0, 13);
    share(3, 13, 100003);
    share(2, 100016, SIZE - 100016);
    for (unsigned round = 0, seed = 1; round < 6; round++) {
        for (size_t i = 0; i < SIZE; i++)
            owner[i] = i % ((size_t)1 << round) == 0 ? (uint8_t)random_below(&seed, 2) : owner[i - 1];
        exchange_at_random(seed, owner, expected);
        assert_memory_equal(parties[HOST].memory, expected, SIZE);
        assert_memory_equal(parties[DEVICE].memory, expected, SIZE);
    }
}

static void racing_writes_leave_both_sides_alike(void **state __attribute__((unused)))
{
    static uint8_t last_written[SIZE];
    share(1, 0, SIZE);
    for (unsigned seed = 1; seed <= 6; seed++) {
        exchange_at_random(seed, NULL, last_written);
        assert_memory_equal(parties[HOST].memory, parties[DEVICE].memory, SIZE);
    }
}

/* Lines are stored in the order of the diff. */
static size_t last_line_sent(void)
{
    const party *host = &parties[HOST];
    size_t slot = (host->sent_count - 1) % MOST_IN_FLIGHT, last = SIZE;
    ob_diff_reader reader;
    assert_true(ob_diff_open(&reader, host->sent[slot].bytes, host->sent[slot].size, &(ob_diff_header){0}));
    for (ob_diff_line line; ob_diff_next(&reader, &line);)
        last = line.index;
    return last;
}

static void a_flag_goes_last_wherever_its_data_begins_and_ends(void **state __attribute__((unused)))
{
    enum { DATA = 8 * OB_LINE_BYTES, WORD = sizeof(uint64_t) };
    share(1, 0, SIZE);
    uint8_t *memory = parties[HOST].memory;
    for (size_t start = DATA; start < DATA + OB_LINE_BYTES; start += WORD)
        for (size_t end = start + 3 * (size_t)WORD; end <= start + 4 * (size_t)OB_LINE_BYTES; end += WORD) {
            const size_t flags[] = {0, DATA - OB_LINE_BYTES, end, SIZE - WORD};
            for (size_t i = 0; i < OB_COUNT(flags); i++) {
                for (size_t at = start; at < end; at++)
                    memory[at]++;
                memory[flags[i]]++;
                assert_int_equal(publish(HOST), OB_OK);
                assert_int_equal(last_line_sent(), flags[i] / OB_LINE_BYTES);
                settle();
            }
        }
}

static void the_host_wins_only_when_diffs_cross(void **state __attribute__((unused)))
{
    share(1, 0, SIZE);
    memcpy(parties[HOST].memory, "h", 1);
    memcpy(parties[DEVICE].memory, "dd", 2);
    publish(DEVICE);
    settle();
    assert_string_equal(parties[HOST].memory, "hd");
    assert_string_equal(parties[DEVICE].memory, "hd");
    parties[DEVICE].memory[0] = 'e';
    settle();
    assert_string_equal(parties[HOST].memory, "ed");
}

static void applied_bytes_are_not_sent_back(void **state __attribute__((unused)))
{
    share(1, 0, SIZE);
    for (int side = HOST; side <= DEVICE; side++) {
        memset(parties[side].memory + 5000, 1 + side, 900);
        assert_int_equal(publish(side), OB_OK);
        assert_true(deliver_one(side));
        assert_int_equal(publish(!side), OB_AGAIN);
        assert_int_equal(publish(side), OB_AGAIN);
    }
}

static void neighbours_are_neither_changed_nor_sent(void **state __attribute__((unused)))
{
    memset(parties[HOST].memory, 'N', 64);
    memcpy(parties[HOST].memory + 13, "abcde", 5);
    share(1, 13, 5);
    publish(HOST);
    assert_null(memchr(parties[HOST].sent[0].bytes, 'N', parties[HOST].sent[0].size));
    settle();
    assert_memory_equal(parties[DEVICE].memory + 12, "\0abcde", 7);
    memset(parties[DEVICE].memory, 'x', 64);
    settle();
    assert_memory_equal(parties[HOST].memory + 12, "NxxxxxN", 7);
}

static void a_diff_for_freed_memory_is_ignored(void **state __attribute__((unused)))
{
    share(1, 0, 64);
    parties[DEVICE].memory[0] = 1;
    publish(DEVICE);
    ob_replica_remove(parties[HOST].replica, 1);
    assert_int_equal(ob_replica_add(parties[HOST].replica, 2, (uintptr_t)parties[HOST].memory, 64, OB_REPLICA_OWN),
                     OB_OK);
    assert_true(deliver_one(DEVICE));
    assert_int_equal(parties[HOST].memory[0], 0);
}

static void borrowed_memory_may_be_unmapped(void **state __attribute__((unused)))
{
    share(1, 0, SIZE);
    parties[DEVICE].memory[0] = 1;
    publish(DEVICE);
    munmap(parties[HOST].memory, SIZE / 2);
    assert_int_equal(publish(HOST), OB_AGAIN);
    assert_true(deliver_one(DEVICE));
}

static void damaged_diffs_never_write_outside_the_range(void **state __attribute__((unused)))
{
    enum { START = 77, LENGTH = 300 };
    static const uint8_t zeros[SIZE];
    share(1, START, LENGTH);
    memset(parties[HOST].memory + START, 0xee, LENGTH);
    publish(HOST);
    size_t refused = 0, whole = parties[HOST].sent[0].size;
    unsigned seed = 1;
    for (uint64_t number = 1; number <= 20000; number++) {
        size_t size =
            number % 4 ? whole : sizeof(ob_diff_header) + 1 + random_below(&seed, whole - sizeof(ob_diff_header));
        uint8_t *damaged = memcpy(malloc(size), parties[HOST].sent[0].bytes, size);
        damaged[random_below(&seed, size)] ^= (uint8_t)(1U << random_below(&seed, 8));
        memcpy(damaged, &(ob_diff_header){.number = number}, sizeof(ob_diff_header));
        refused += ob_replica_apply(parties[DEVICE].replica, damaged, size) == OB_INVALID;
        free(damaged);
    }
    assert_in_range(refused, 4000, 19000);
    assert_memory_equal(parties[DEVICE].memory, zeros, START);
    assert_memory_equal(parties[DEVICE].memory + START + LENGTH, zeros, SIZE - START - LENGTH);
    assert_int_equal(ob_replica_apply(parties[DEVICE].replica, parties[HOST].sent[0].bytes, whole), OB_INVALID);
    assert_int_equal(ob_replica_apply(parties[DEVICE].replica, zeros, 3), OB_INVALID);
}

/* Dense and sparse changes to words of few values, in diffs of every size up to the largest. */
static void a_packed_diff_unpacks_to_itself(void **state __attribute__((unused)))
{
    unsigned seed = 5;
    for (uint64_t most_gap = 1, packed_count = 0; most_gap <= 4; most_gap *= 2, packed_count = 0) {
        ob_diff_writer writer = {0};
        for (ob_diff_line line = {.range = 1}; line.index < 80000 * most_gap;
             line.index += 1 + random_below(&seed, most_gap)) {
            line.mask = UINT64_MAX >> random_below(&seed, 16 * most_gap);
            for (size_t i = 0; i < OB_LINE_WORDS; i++)
                line.value.words[i] = random_below(&seed, 9) * 0x123456789abcdef;
            assert_true(ob_diff_append(&writer, &line));
        }
        for (ob_diff *diff = writer.first; diff != NULL; diff = diff->next) {
            ob_buffer packed = {0}, again = {0}, cut = {0};
            diff->header = (ob_diff_header){.number = 7};
            if (ob_diff_pack(diff->bytes, diff->size, 1e6, &packed)) {
                packed_count++;
                assert_in_range(packed.size, 1, diff->size / 2);
                assert_int_equal(ob_diff_unpack(packed.bytes, packed.size, &again), OB_OK);
                assert_int_equal(again.size, diff->size);
                assert_memory_equal(again.bytes, diff->bytes, diff->size);
                assert_int_equal(ob_diff_unpack(packed.bytes, random_below(&seed, packed.size), &cut), OB_INVALID);
            }
            ob_buffer_free(&packed), ob_buffer_free(&again), ob_buffer_free(&cut);
        }
        assert_in_range(packed_count, 4, 10);
        ob_diff_free_list(writer.first);
    }
}

int main(void)
{
#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)
    const struct CMUnitTest tests[] = {
        TEST(writes_to_different_bytes_all_survive),
        TEST(racing_writes_leave_both_sides_alike),
        TEST(the_host_wins_only_when_diffs_cross),
        TEST(applied_bytes_are_not_sent_back),
        TEST(neighbours_are_neither_changed_nor_sent),
        TEST(a_diff_for_freed_memory_is_ignored),
        TEST(borrowed_memory_may_be_unmapped),
        TEST(damaged_diffs_never_write_outside_the_range),
        TEST(a_flag_goes_last_wherever_its_data_begins_and_ends),
    };
    const struct CMUnitTest packing[] = {cmocka_unit_test(a_packed_diff_unpacks_to_itself)};
    int failures = cmocka_run_group_tests_name("packing", packing, NULL, NULL);
    failures += cmocka_run_group_tests_name("in plain view", tests, NULL, NULL);
    curtain = ob_curtain_open();
    if (curtain != NULL)
        failures += cmocka_run_group_tests_name("behind a curtain", tests, NULL, NULL);
    ob_curtain_close(curtain);
    return failures;
}
