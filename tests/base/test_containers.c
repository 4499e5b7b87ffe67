/* Tables, sorted maps, registries and doorbells. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>

#include <cmocka.h>

#include "base/clock.h"
#include "base/doorbell.h"
#include "base/registry.h"
#include "base/sorted.h"
#include "base/thread.h"

static void a_table_agrees_with_an_array(void **state)
{
    (void)state;
    enum { KEYS = 700, STEPS = 200000 };
    static int values[STEPS];
    static void *model[KEYS];
    ob_table table = {0};
    unsigned seed = 1;
    size_t count = 0;
    for (int step = 0; step < STEPS; step++) {
        size_t i = (size_t)rand_r(&seed) % KEYS;
        uint64_t key = (i + 1) * 16;
        assert_ptr_equal(ob_table_get(&table, key), model[i]);
        count -= model[i] != NULL;
        model[i] = rand_r(&seed) % 2 ? &values[step] : NULL;
        count += model[i] != NULL;
        if (model[i] != NULL)
            assert_true(ob_table_put(&table, key, model[i]));
        else
            ob_table_remove(&table, key);
        assert_int_equal(table.count, count);
    }
    assert_null(ob_table_get(&table, 0));
    ob_table_clear(&table, NULL);
}

static bool take_if_marked(void *mark, const void *wanted)
{
    if (*(int *)mark != *(const int *)wanted)
        return false;
    *(int *)mark = -1;
    return true;
}

/* Random keys collide, so removals move entries about. */
static void a_sweep_takes_what_it_is_told_to_and_no_more(void **state)
{
    (void)state;
    enum { KEYS = 500, MARKS = 3 };
    static uint64_t keys[KEYS];
    static int marks[KEYS];
    ob_table table = {0};
    for (int i = 0; i < KEYS; i++) {
        marks[i] = i % MARKS;
        assert_true(ob_table_put(&table, keys[i] = ob_hash(1, &i, sizeof i), &marks[i]));
    }
    for (int mark = 0; mark < MARKS; mark++) {
        ob_table_sweep(&table, take_if_marked, &mark);
        for (int i = 0; i < KEYS; i++) {
            assert_int_equal(marks[i], i % MARKS > mark ? i % MARKS : -1);
            assert_ptr_equal(ob_table_get(&table, keys[i]), i % MARKS > mark ? &marks[i] : NULL);
        }
    }
    assert_int_equal(table.count, 0);
    ob_table_clear(&table, NULL);
}

static void a_sorted_map_agrees_with_an_array(void **state)
{
    (void)state;
    enum { KEYS = 3000, STEPS = 20000, TIDES = 4 };
    static bool has[KEYS];
    ob_sorted map = {0};
    unsigned seed = 1;
    for (int step = 0; step < TIDES * STEPS; step++) {
        size_t key = 1 + (size_t)rand_r(&seed) % (KEYS - 1), asked = (size_t)rand_r(&seed) % KEYS, above = asked + 1;
        bool is_rising = step / STEPS % 2 == 0;
        if (is_rising && !has[key])
            assert_true(ob_sorted_add(&map, key, &has[key]));
        else if (!is_rising && has[key])
            ob_sorted_remove(&map, key);
        has[key] = is_rising;
        while (above < KEYS && !has[above])
            above++;
        assert_ptr_equal(ob_sorted_above(&map, asked), above < KEYS ? &has[above] : NULL);
    }
    for (bool *left; (left = ob_sorted_above(&map, 0)) != NULL;)
        ob_sorted_remove(&map, (uint64_t)(left - has));
    assert_int_equal(map.index.size, 0);
    ob_buffer_free(&map.index);
}

static void a_walk_visits_what_a_node_owns_and_nothing_else(void **state)
{
    (void)state;
    enum { NODES = 15 }; /* a binary tree, in which n owns 2n and 2n + 1 */
    ob_node nodes[NODES + 1];
    ob_registry registry = {0};
    for (size_t id = 1; id <= NODES; id++) {
        nodes[id] = (ob_node){.id = id};
        assert_true(ob_registry_add(&registry, &nodes[id], id > 1 ? &nodes[id / 2] : NULL));
    }
    unsigned visited = 0;
    for (const ob_node *node = &nodes[3]; node != NULL; node = ob_registry_next_within(&nodes[3], node))
        visited += 1U << node->id;
    assert_int_equal(visited, 1U << 3 | 3U << 6 | 15U << 12);
    ob_table_clear(&registry.nodes, NULL);
}

static uint64_t last_released;

static void release_from_the_bottom(ob_node *node)
{
    assert_int_equal(node->id, last_released - 1);
    last_released = node->id;
}

static void removing_an_owner_removes_a_chain_of_any_depth(void **state)
{
    (void)state;
    enum { DEPTH = 300000 };
    static ob_node chain[DEPTH];
    ob_registry registry = {0};
    for (size_t i = 0; i < DEPTH; i++) {
        chain[i] = (ob_node){.id = i + 1, .release = release_from_the_bottom};
        assert_true(ob_registry_add(&registry, &chain[i], i > 0 ? &chain[i - 1] : NULL));
    }
    last_released = DEPTH + 1;
    ob_registry_remove(&registry, &chain[1]);
    assert_int_equal(last_released, 2);
    assert_int_equal(registry.nodes.count, 1);
    assert_ptr_equal(ob_registry_find(&registry, 1), &chain[0]);
    assert_null(chain[0].first_owned);
    ob_table_clear(&registry.nodes, NULL);
}

enum { RALLIES = 20000 };
static _Atomic int ball;
static ob_doorbell doorbell;

static bool ball_is_at(void *position)
{
    return ball == *(int *)position;
}

/* Sleeps without spinning, so that every turn depends on a wake-up. */
static bool play_from(int position)
{
    for (; position < RALLIES; position += 2) {
        if (!ob_doorbell_sleep(&doorbell, ball_is_at, &position, 20 * OB_SECOND))
            return false;
        ball++;
        ob_doorbell_ring(&doorbell);
    }
    return true;
}

static void *play_second(void *unused)
{
    play_from(1);
    return unused;
}

static void a_doorbell_loses_no_wake_up(void **state)
{
    (void)state;
    int64_t started = ob_now();
    assert_true(ob_thread_start("partner", play_second, NULL));
    assert_true(play_from(0));
    assert_true(ob_now() - started < 20 * OB_SECOND); /* a lost one ends in the timeout, with the ball there */
    assert_false(ob_doorbell_sleep(&doorbell, ball_is_at, &(int){-1}, OB_MILLISECOND));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_table_agrees_with_an_array),
        cmocka_unit_test(a_sweep_takes_what_it_is_told_to_and_no_more),
        cmocka_unit_test(a_sorted_map_agrees_with_an_array),
        cmocka_unit_test(a_walk_visits_what_a_node_owns_and_nothing_else),
        cmocka_unit_test(removing_an_owner_removes_a_chain_of_any_depth),
        cmocka_unit_test(a_doorbell_loses_no_wake_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
