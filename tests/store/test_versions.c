/* What readers see while writers work, and what that costs in memory. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

#include "store/rig.h"

enum { ROWS = 9000, WIDTH = 32, CELLS = ROWS * WIDTH, SIZE = CELLS * sizeof(float) }; /* large enough to be split */

typedef struct view {
    ob_store_pin *pin;
    float *table; /* null: absent */
} view;

static void expect_view(ob_store *store, const view *seen, uint64_t *seed)
{
    int64_t ids[64];
    float got[OB_COUNT(ids)][WIDTH];
    for (size_t i = 0; i < OB_COUNT(ids); i++)
        ids[i] = (int64_t)(draw(seed) % 200 * (ROWS / 200));
    ob_tensor asked = rows_of("table", *got, ids, OB_COUNT(ids), WIDTH);
    expect_failure(ob_store_prefetch(store, &asked, 1, CALL(.pin = seen->pin)),
                   seen->table != NULL ? OB_STORE_OK : OB_STORE_NOT_FOUND, "table");
    for (size_t i = 0; seen->table != NULL && i < OB_COUNT(ids); i++)
        assert_memory_equal(got[i], seen->table + ids[i] * WIDTH, sizeof got[i]);
    if (seen->table != NULL && draw(seed) % 8 == 0)
        expect_stored(store, seen->pin, "table", seen->table, SIZE);
}

static void write_something(ob_store *store, view *newest, const float *noise, uint64_t *seed)
{
    uint64_t choice = draw(seed) % 32;
    const float *values = noise + draw(seed) % 1000;
    if (newest->table == NULL || choice == 0) {
        newest->table = memcpy(realloc(newest->table, SIZE), values, SIZE);
        expect_ok(ob_store_put(store, (ob_tensor[]){matrix("table", values, ROWS, WIDTH)}, 1, NULL));
    } else if (choice == 1) {
        free(newest->table);
        newest->table = NULL;
        expect_ok(ob_store_remove(store, (const char *[]){"table"}, 1, NULL));
    } else if (choice == 2) {
        for (size_t i = 0; i < CELLS; i++)
            newest->table[i] += values[i];
        expect_ok(ob_store_send(store, (ob_tensor[]){matrix("table", values, ROWS, WIDTH)}, 1,
                                UPDATE(.rule = OB_UPDATE_ADD), NULL));
    } else {
        int64_t ids[40], count = (int64_t)(draw(seed) % OB_COUNT(ids));
        for (int64_t i = 0; i < count; i++) {
            ids[i] = (int64_t)(draw(seed) % 200 * (ROWS / 200));
            memcpy(newest->table + ids[i] * WIDTH, values + i * WIDTH, WIDTH * sizeof(float));
        }
        expect_ok(ob_store_put(store, (ob_tensor[]){rows_of("table", values, ids, count, WIDTH)}, 1, NULL));
    }
}

static void each_pin_sees_its_version_whatever_follows(void **state)
{
    ob_store *store = ((rig *)*state)->store;
    uint64_t seed = 4;
    float *noise = random_floats(CELLS + 1000, &seed);
    view newest = {0}, pinned[5] = {0};
    expect_ok(ob_store_put(store, NULL, 0, NULL));
    uint64_t start = measure(store).version;
    for (uint64_t step = 0; step < 150; step++) {
        write_something(store, &newest, noise, &seed);
        view *changed = &pinned[draw(&seed) % OB_COUNT(pinned)];
        if (changed->pin != NULL && draw(&seed) % 2 == 0) {
            ob_store_pin_release(changed->pin);
            free(changed->table);
            *changed = (view){0};
        } else if (changed->pin == NULL) {
            expect_ok(ob_store_pin_newest(store, &changed->pin));
            assert_int_equal(ob_store_pin_version(changed->pin), start + step + 1);
            changed->table = newest.table != NULL ? memcpy(malloc(SIZE), newest.table, SIZE) : NULL;
        }
        expect_view(store, &newest, &seed);
        for (view *each = pinned; each < pinned + OB_COUNT(pinned); each++) {
            if (each->pin != NULL)
                expect_view(store, each, &seed);
        }
    }
    for (view *each = pinned; each < pinned + OB_COUNT(pinned); each++) {
        ob_store_pin_release(each->pin);
        free(each->table);
    }
    assert_true(measure(store).bytes < (newest.table != NULL ? SIZE + 4096 : 1));
    free(newest.table);
    free(noise);
}

static void a_sparse_update_never_copies_its_table(void **state)
{
    rig *self = rig_start(1, &(ob_store_service_options){.limit = SIZE + SIZE / 10});
    float *table = random_floats(CELLS, &(uint64_t){5});
    expect_ok(ob_store_put(self->store, (ob_tensor[]){matrix("table", table, ROWS, WIDTH)}, 1, NULL));
    uint64_t alone = measure(self->store).bytes;
    ob_store *reader = open_store(self->servers, NULL);
    ob_store_pin *pin;
    expect_ok(ob_store_pin_newest(reader, &pin));
    for (int64_t step = 0; step < 500; step++)
        expect_ok(ob_store_send(self->store, (ob_tensor[]){rows_of("table", table, (int64_t[]){step % 100}, 1, WIDTH)},
                                1, UPDATE(OB_UPDATE_SGD, .learning_rate = 1), NULL));
    assert_in_range(measure(self->store).bytes - alone, 100 * WIDTH * sizeof(float), 150 * WIDTH * sizeof(float));
    expect_stored(reader, pin, "table", table, SIZE);
    ob_store_close(reader); /* with its pin */
    for (int waited = 0; measure(self->store).bytes != alone; waited++) {
        assert_true(waited < PATIENCE_MS);
        usleep(1000);
    }
    free(table);
    rig_stop(self);
    (void)state;
}

static void a_wait_ends_with_the_next_version_or_its_time(void **state)
{
    rig *self = *state;
    ob_store *waiter = open_store(self->servers, NULL);
    assert_int_equal(ob_store_wait(waiter, 0, OB_NO_WAIT, NULL), OB_STORE_AGAIN);
    expect_failure(ob_store_wait(waiter, 0, 10, NULL), OB_STORE_TIMED_OUT, "no version after 0");
    ob_store_call *next = CALL(.flags = OB_CALL_ASYNCHRONOUS), *never = CALL(.flags = OB_CALL_ASYNCHRONOUS);
    expect_ok(ob_store_wait(waiter, 0, OB_FOREVER, next));
    expect_ok(ob_store_wait(waiter, INT64_MAX, OB_FOREVER, never));
    assert_int_equal(measure(waiter).version, 0); /* neither holds it up */
    expect_ok(ob_store_put(self->store, (ob_tensor[]){vector("x", U8, "x", 1)}, 1, NULL));
    expect_ok(ob_store_operation_finish(next->operation));
    assert_int_equal(next->version, measure(waiter).version);
    ob_store_shutdown(waiter);
    expect_failure(ob_store_operation_finish(never->operation), OB_STORE_CLOSED, "shut down");
    ob_store_close(waiter);
}

enum { PUBLICATIONS = 8, PUBLISHERS = 2, READERS = 2 };
static const int64_t lengths[] = {CELLS, 1000, 3, 50000};
static const char *const names[] = {"embedding", "bias", "scale", "head"};

typedef struct participant {
    pthread_t thread;
    ob_store *store;
    atomic_int *publishing;
    float first_value;
    unsigned reads, faults;
} participant;

static void *publish(void *argument)
{
    participant *self = argument;
    float *values = malloc(SIZE);
    for (int step = 0; step < PUBLICATIONS; step++) {
        ob_tensor model[OB_COUNT(names)];
        for (size_t i = 0; i < CELLS; i++)
            values[i] = self->first_value + (float)step;
        for (size_t i = 0; i < OB_COUNT(names); i++)
            model[i] = vector(names[i], F32, values, lengths[i] - step % 2); /* shapes change too */
        self->faults += ob_store_put(self->store, model, OB_COUNT(model), NULL) != OB_STORE_OK;
    }
    free(values);
    --*self->publishing;
    return NULL;
}

static void *fetch(void *argument)
{
    participant *self = argument;
    self->faults += ob_store_wait(self->store, 0, PATIENCE_MS, NULL) != OB_STORE_OK;
    for (bool is_last = false; !is_last && self->faults == 0; self->reads++) {
        is_last = *self->publishing == 0;
        ob_tensor model[OB_COUNT(names)];
        for (size_t i = 0; i < OB_COUNT(names); i++)
            model[i] = (ob_tensor){.name = names[i]};
        self->faults += ob_store_get(self->store, model, OB_COUNT(model), NULL) != OB_STORE_OK;
        for (size_t i = 0; self->faults == 0 && i < OB_COUNT(names); i++) {
            for (int64_t j = 0; j < model[i].shape[0]; j++)
                self->faults += ((float *)model[i].data)[j] != *(float *)model[0].data;
        }
        for (size_t i = 0; i < OB_COUNT(names); i++)
            ob_store_free(model[i].data);
    }
    return NULL;
}

static void no_reader_sees_a_mix_while_links_are_cut(void **state)
{
    rig *self = *state;
    const char *servers = rig_relay(self);
    atomic_int publishing = PUBLISHERS, alone = 1;
    publish(&(participant){.store = self->store, &alone, .first_value = -100});
    uint64_t start = measure(self->store).version;
    participant all[PUBLISHERS + READERS];
    for (size_t i = 0; i < OB_COUNT(all); i++)
        all[i] = (participant){.store = open_store(servers, NULL), &publishing, .first_value = 100 * (float)i};
    rig_cut_randomly(self, 6);
    for (size_t i = 0; i < OB_COUNT(all); i++)
        assert_int_equal(pthread_create(&all[i].thread, NULL, i < PUBLISHERS ? publish : fetch, &all[i]), 0);
    for (size_t i = 0; i < OB_COUNT(all); i++)
        pthread_join(all[i].thread, NULL);
    for (size_t i = 0; i < OB_COUNT(all); i++) {
        assert_true(all[i].faults == 0 && (i < PUBLISHERS || all[i].reads > 0));
        ob_store_close(all[i].store);
    }
    assert_true(rig_count_cuts(self) > 0);
    assert_int_equal(measure(self->store).version, start + PUBLISHERS * PUBLICATIONS);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_BOTH(each_pin_sees_its_version_whatever_follows),
        cmocka_unit_test(a_sparse_update_never_copies_its_table),
        ON_BOTH(a_wait_ends_with_the_next_version_or_its_time),
        ON_BOTH(no_reader_sees_a_mix_while_links_are_cut),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
