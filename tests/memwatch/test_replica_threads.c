/* A writer, a publisher and a reader that all run at once. */
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#include "mirror/replica.h"
#include "support.h"

enum { WORDS = 1 << 15, SIZE = WORDS * sizeof(uint64_t), ROUNDS = 150, NOBODY = 65534 };

static struct {
    ob_curtain *curtain;
    ob_replica *from, *to;
    _Atomic uint64_t *source, *target;
    atomic_bool stop;
    pthread_t thread;
    size_t flag;               /* which word */
    _Atomic uint64_t answered; /* the last round whose data the reader has checked */
} pair;

static ob_status apply_at_once(void *context __attribute__((unused)), const void *diff, size_t size)
{
    return ob_replica_apply(pair.to, diff, size);
}

static void connect_replicas(void)
{
    pair.source = (void *)map_zeros(SIZE, MAP_PRIVATE);
    pair.target = (void *)map_zeros(SIZE, MAP_PRIVATE);
    pair.from = ob_replica_create(OB_REPLICA_DEVICE, NULL, apply_at_once, NULL);
    pair.to = ob_replica_create(OB_REPLICA_HOST, pair.curtain, NULL, NULL);
    assert_int_equal(ob_replica_add(pair.from, 1, (uintptr_t)pair.source, SIZE, OB_REPLICA_OWN), OB_OK);
    assert_int_equal(ob_replica_add(pair.to, 1, (uintptr_t)pair.target, SIZE, OB_REPLICA_OWN), OB_OK);
    pair.stop = false;
    pair.answered = 0;
}

static void disconnect_replicas(void)
{
    pair.stop = true;
    pthread_join(pair.thread, NULL);
    ob_replica_destroy(pair.from);
    ob_replica_destroy(pair.to);
    munmap((void *)pair.source, SIZE);
    munmap((void *)pair.target, SIZE);
}

static void *write_data_then_flag(void *unused)
{
    for (uint64_t round = 1; round <= ROUNDS && !pair.stop; round++) {
        /* Downwards, so that the last words are written behind the scan. */
        for (size_t i = WORDS; i-- > 0;)
            if (i != pair.flag)
                atomic_store_explicit(&pair.source[i], round, memory_order_relaxed);
        pair.source[pair.flag] = round;
        while (pair.answered < round && !pair.stop)
            usleep(20);
    }
    return unused;
}

static size_t words_behind(uint64_t round)
{
    size_t behind = 0;
    for (size_t i = 0; i < WORDS; i++)
        behind += pair.target[i] != round;
    return behind;
}

static void a_flag_never_leaves_without_its_data(void **state __attribute__((unused)))
{
    const size_t places[] = {0, WORDS / 2, WORDS - 1};
    for (size_t place = 0; place < OB_COUNT(places); place++) {
        connect_replicas();
        pair.flag = places[place];
        pthread_create(&pair.thread, NULL, write_data_then_flag, NULL);
        size_t behind = 0;
        for (uint64_t round = 1; round <= ROUNDS; pair.answered = round++) {
            while (pair.target[pair.flag] != round)
                ob_replica_publish(pair.from, OB_REPLICA_WHEN_SETTLED);
            behind += words_behind(round);
        }
        disconnect_replicas();
        assert_int_equal(behind, 0);
    }
}

static void *publish_rounds(void *unused)
{
    for (uint64_t round = 1; round <= ROUNDS; round++) {
        for (size_t i = 0; i < WORDS; i++)
            if (i == pair.flag || i >= 8)
                atomic_store_explicit(&pair.source[i], round, memory_order_relaxed);
        ob_replica_publish(pair.from, OB_REPLICA_NOW);
        while (pair.answered < round)
            usleep(20);
    }
    return unused;
}

static void a_flag_in_front_of_its_data_is_stored_last(void **state __attribute__((unused)))
{
    connect_replicas();
    pair.flag = 0;
    pthread_create(&pair.thread, NULL, publish_rounds, NULL);
    size_t early = 0;
    for (uint64_t round = 1; round <= ROUNDS; pair.answered = round++) {
        while (pair.target[0] != round)
            continue;
        early += pair.target[WORDS - 1] != round || pair.target[WORDS / 2] != round || pair.target[8] != round;
    }
    disconnect_replicas();
    assert_int_equal(early, 0);
}

static void *publish_whole_rounds(void *unused)
{
    for (uint64_t round = 1; round <= ROUNDS; round++) {
        for (size_t i = 0; i < WORDS; i++)
            atomic_store_explicit(&pair.source[i], round, memory_order_relaxed);
        ob_replica_publish(pair.from, OB_REPLICA_NOW);
        while (pair.answered < round)
            usleep(20);
    }
    return unused;
}

static void a_flag_amid_its_data_shows_with_all_of_it(void **state __attribute__((unused)))
{
    if (pair.curtain == NULL)
        skip();
    connect_replicas();
    pthread_create(&pair.thread, NULL, publish_whole_rounds, NULL);
    size_t behind = 0;
    for (uint64_t round = 1; round <= ROUNDS; pair.answered = round++) {
        while (pair.target[WORDS / 3] != round)
            continue;
        behind += pair.target[WORDS - WORDS / 8] != round;
    }
    disconnect_replicas();
    assert_int_equal(behind, 0);
}

/* Neighbouring values differ in bytes that are not next to each other. */
static uint64_t spaced(uint8_t byte)
{
    return byte * UINT64_C(0x0100000100010001);
}

static void *count_without_pause(void *unused)
{
    for (uint8_t byte = 0; !pair.stop; byte++) {
        pair.source[0] = spaced(byte);
        /* The other bytes of this word belong to the receiving side. */
        atomic_fetch_add((_Atomic uint8_t *)&pair.target[0] + 1, 1);
        uint64_t seen = pair.target[0];
        pair.answered +=
            (seen & ~UINT64_C(0xff00)) != spaced((uint8_t)seen) || (uint8_t)(seen >> 8) != (uint8_t)(byte + 1);
    }
    return unused;
}

static void a_busy_word_arrives_whole_and_spares_its_other_bytes(void **state __attribute__((unused)))
{
    connect_replicas();
    pthread_create(&pair.thread, NULL, count_without_pause, NULL);
    for (int sent = 0; sent < ROUNDS; usleep(10))
        sent += ob_replica_publish(pair.from, OB_REPLICA_WHEN_SETTLED) == OB_OK;
    disconnect_replicas();
    assert_int_equal(pair.answered, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_flag_never_leaves_without_its_data),
        cmocka_unit_test(a_flag_in_front_of_its_data_is_stored_last),
        cmocka_unit_test(a_flag_amid_its_data_shows_with_all_of_it),
        cmocka_unit_test(a_busy_word_arrives_whole_and_spares_its_other_bytes),
    };
    int failures = cmocka_run_group_tests_name("in plain view", tests, NULL, NULL);
    pair.curtain = ob_curtain_open();
    failures += cmocka_run_group_tests_name("behind a curtain", tests, NULL, NULL);
    ob_curtain_close(pair.curtain);
    if (seteuid(NOBODY) != 0)
        return failures;
    pair.curtain = ob_curtain_open();
    failures += seteuid(getuid()) != 0;
    failures += cmocka_run_group_tests_name("behind an ordinary user's curtain", tests, NULL, NULL);
    ob_curtain_close(pair.curtain);
    return failures;
}
