/* The update rules, and trainers that work together. */
#include <math.h>
#include <pthread.h>

#include "store/rig.h"

enum { ROWS = 9000, WIDTH = 35, CELLS = ROWS * WIDTH, TRAINERS = 4, BATCH = 300, ROUNDS = 12 };
static const char *const trainers[TRAINERS] = {"ada", "bo", "cy", "di"};

/* The rule for one element, as the header states it. */
static void apply(const ob_store_update *update, float *w, float *s, float sum)
{
    volatile float g = (float)update->scale * sum, square = g * g, step = (float)update->learning_rate * g;
    *s += update->rule == OB_UPDATE_ADAGRAD ? square : 0;
    *w = update->rule == OB_UPDATE_ADD   ? *w + g
         : update->rule == OB_UPDATE_SGD ? *w - step
                                         : *w - step / (sqrtf(*s) + (float)update->epsilon);
}

/* With repeated rows summed in order, as one process would. */
static void apply_to_rows(const ob_store_update *update, float *table, float *state, const int64_t *ids, size_t count,
                          const float *gradients)
{
    float *sums = calloc(CELLS, sizeof *sums);
    bool *is_touched = calloc(ROWS, sizeof *is_touched);
    for (size_t i = 0; i < count * WIDTH; i++)
        sums[ids[i / WIDTH] * WIDTH + i % WIDTH] += gradients[i];
    for (size_t i = 0; i < count; i++) {
        for (size_t at = ids[i] * WIDTH; !is_touched[ids[i]] && at < (size_t)(ids[i] + 1) * WIDTH; at++)
            apply(update, &table[at], &state[at], sums[at]);
        is_touched[ids[i]] = true;
    }
    free(sums);
    free(is_touched);
}

static void pick_rows(int64_t *ids, size_t count, uint64_t seed)
{
    for (size_t i = 0; i < count; i++)
        ids[i] = (int64_t)(draw(&seed) % 500 * (ROWS / 500));
}

static void each_rule_gives_the_exact_result(void **state)
{
    ob_store *store = ((rig *)*state)->store;
    uint64_t seed = 6;
    float *table = random_floats(CELLS, &seed), *gradients = random_floats(CELLS, &seed);
    int64_t ids[BATCH] = {0};
    for (uint32_t rule = OB_UPDATE_ADD; rule <= OB_UPDATE_ADAGRAD; rule++) {
        const ob_store_update *update = UPDATE(rule, .learning_rate = 0.1, .epsilon = 1e-3, .scale = 0.3);
        float *sums = calloc(CELLS, sizeof *sums);
        for (int again = 0; again < 2; again++) { /* a put starts Adagrad's sums afresh */
            memset(sums, 0, CELLS * sizeof *sums);
            expect_ok(ob_store_put(store, (ob_tensor[]){matrix("w", table, ROWS, WIDTH)}, 1, NULL));
            pick_rows(ids, BATCH, rule);
            expect_ok(ob_store_send(store, (ob_tensor[]){rows_of("w", gradients, ids, BATCH, WIDTH)}, 1, update, NULL));
            apply_to_rows(update, table, sums, ids, BATCH, gradients);
            expect_ok(ob_store_send(store, (ob_tensor[]){matrix("w", gradients, ROWS, WIDTH)}, 1, update, NULL));
            for (size_t i = 0; i < CELLS; i++)
                apply(update, &table[i], &sums[i], gradients[i]);
            expect_stored(store, NULL, "w", table, CELLS * sizeof *table);
        }
        free(sums);
    }
    free(table);
    free(gradients);
}

static void integers_wrap_and_doubles_keep_their_digits(void **state)
{
    ob_store *store = ((rig *)*state)->store;
    ob_tensor both[] = {vector("n", (ob_type){OB_TYPE_INT, 16, 1}, (int16_t[]){20000, -3}, 2),
                        vector("d", (ob_type){OB_TYPE_FLOAT, 64, 1}, (double[]){1 + 0x1p-40}, 1)};
    expect_ok(ob_store_put(store, both, 2, NULL));
    expect_ok(ob_store_send(store, both, 2, UPDATE(.rule = OB_UPDATE_ADD), NULL));
    expect_stored(store, NULL, "n", (int16_t[]){-25536, -6}, 4);
    expect_stored(store, NULL, "d", (double[]){2 + 0x1p-39}, 8);
}

static double value_of(uint16_t bits, int fraction_bits)
{
    int top = (1 << (15 - fraction_bits)) - 1, exponent = (bits & 0x7fff) >> fraction_bits;
    int fraction = bits & ((1 << fraction_bits) - 1);
    double size = exponent == top ? (fraction != 0 ? NAN : INFINITY)
                  : exponent == 0 ? ldexp(fraction, 1 - top / 2 - fraction_bits)
                                  : ldexp(fraction + (1 << fraction_bits), exponent - top / 2 - fraction_bits);
    return bits & 0x8000 ? -size : size;
}

/* To the nearest, and to even between two. */
static double rounded(double value, int fraction_bits)
{
    int bias = (1 << (14 - fraction_bits)) - 1, exponent;
    frexp(value, &exponent);
    double unit = ldexp(1, (exponent - 1 > 1 - bias ? exponent - 1 : 1 - bias) - fraction_bits);
    double nearest = isfinite(value) ? nearbyint(value / unit) * unit : value;
    return fabs(nearest) >= ldexp(2, bias) ? copysign(INFINITY, value) : nearest;
}

static void every_16_bit_float_is_rounded_rightly(void **state)
{
    ob_store *store = ((rig *)*state)->store;
    static uint16_t weights[1 << 16], steps[1 << 16], got[1 << 16];
    uint64_t seed = 7;
    for (int pass = 0; pass < 4; pass++) {
        ob_type type = {pass % 2 == 0 ? OB_TYPE_FLOAT : OB_TYPE_BFLOAT, 16, 1};
        int fraction_bits = pass % 2 == 0 ? 10 : 7;
        for (size_t i = 0; i < OB_COUNT(weights); i++) {
            weights[i] = (uint16_t)i;
            steps[i] = (uint16_t)(pass < 2 ? draw(&seed) : i - draw(&seed) % (12U << fraction_bits));
        }
        expect_ok(ob_store_put(store, (ob_tensor[]){vector("w", type, weights, 1 << 16)}, 1, NULL));
        expect_ok(ob_store_send(store, (ob_tensor[]){vector("w", type, steps, 1 << 16)}, 1,
                                UPDATE(OB_UPDATE_SGD, .learning_rate = 0.5), NULL));
        expect_ok(ob_store_get(store, (ob_tensor[]){vector("w", type, got, 1 << 16)}, 1, NULL));
        for (size_t i = 0; i < OB_COUNT(weights); i++) {
            volatile float step = 0.5F * (float)value_of(steps[i], fraction_bits);
            double wanted = rounded((float)value_of(weights[i], fraction_bits) - step, fraction_bits);
            assert_true(isnan(wanted) ? isnan(value_of(got[i], fraction_bits))
                                      : value_of(got[i], fraction_bits) == wanted);
        }
    }
}

typedef struct trainer {
    pthread_t thread;
    ob_store *store;
    size_t index;
    unsigned faults;
} trainer;

static const ob_store_update adagrad = {sizeof adagrad, OB_UPDATE_ADAGRAD, 0, 0.05, 1e-8, 1.0 / TRAINERS};

/* It depends on the weights, so a stale or torn read would show. */
static float gradient_of(float weight, size_t index)
{
    return weight - (float)(index % 7) / 7;
}

static void *train_in_rounds(void *argument)
{
    trainer *self = argument;
    int64_t ids[BATCH] = {0};
    float rows[BATCH * WIDTH] = {0};
    ob_tensor batch = rows_of("table", rows, ids, BATCH, WIDTH);
    self->faults += ob_store_join(self->store, trainers, TRAINERS, self->index) != OB_STORE_OK;
    ob_store_usage start = {.struct_size = sizeof start};
    self->faults += ob_store_measure(self->store, &start) != OB_STORE_OK;
    for (uint64_t round = 0; round < ROUNDS && self->faults == 0; round++) {
        pick_rows(ids, BATCH, round * TRAINERS + self->index);
        self->faults += ob_store_prefetch(self->store, &batch, 1, NULL) != OB_STORE_OK;
        for (size_t i = 0; i < OB_COUNT(rows); i++)
            rows[i] = gradient_of(rows[i], self->index * OB_COUNT(rows) + i);
        ob_store_call *barrier = CALL(.flags = 0);
        self->faults +=
            ob_store_send(self->store, &batch, 1, &adagrad, CALL(.flags = OB_CALL_IN_ROUND)) != OB_STORE_OK ||
            ob_store_barrier(self->store, PATIENCE_MS, barrier) != OB_STORE_OK ||
            barrier->version != start.version + round + 1;
    }
    return NULL;
}

static void run_trainers(rig *self, void *(*train)(void *))
{
    const char *servers = rig_relay(self);
    trainer all[TRAINERS];
    for (size_t i = 0; i < TRAINERS; i++)
        all[i] = (trainer){.store = open_store(servers, NULL), .index = i};
    rig_cut_randomly(self, 10);
    for (size_t i = 0; i < TRAINERS; i++)
        assert_int_equal(pthread_create(&all[i].thread, NULL, train, &all[i]), 0);
    for (size_t i = 0; i < TRAINERS; i++)
        pthread_join(all[i].thread, NULL);
    for (size_t i = 0; i < TRAINERS; i++) {
        assert_int_equal(all[i].faults, 0);
        ob_store_close(all[i].store);
    }
    assert_true(rig_count_cuts(self) > 0);
}

static void rounds_equal_one_process_while_links_are_cut(void **state)
{
    rig *self = *state;
    float *table = random_floats(CELLS, &(uint64_t){8}), *sums = calloc(CELLS, sizeof *sums);
    expect_ok(ob_store_put(self->store, (ob_tensor[]){matrix("table", table, ROWS, WIDTH)}, 1, NULL));
    run_trainers(self, train_in_rounds);
    static int64_t ids[TRAINERS * BATCH];
    static float gradients[TRAINERS * BATCH * WIDTH];
    for (uint64_t round = 0; round < ROUNDS; round++) {
        for (size_t i = 0; i < TRAINERS; i++)
            pick_rows(ids + i * BATCH, BATCH, round * TRAINERS + i);
        for (size_t i = 0; i < OB_COUNT(gradients); i++)
            gradients[i] = gradient_of(table[ids[i / WIDTH] * WIDTH + i % WIDTH], i);
        apply_to_rows(&adagrad, table, sums, ids, OB_COUNT(ids), gradients);
    }
    expect_stored(self->store, NULL, "table", table, CELLS * sizeof *table);
    free(table);
    free(sums);
}

enum { COUNTERS = 4000, ADDITIONS = 60 };
static int32_t counts[COUNTERS];
static const ob_type i32 = {OB_TYPE_INT, 32, 1};

static void *count_up(void *argument)
{
    trainer *self = argument;
    for (int i = 0; i < ADDITIONS; i++)
        self->faults += ob_store_send(self->store, (ob_tensor[]){vector("counts", i32, counts, COUNTERS)}, 1,
                                      UPDATE(.rule = OB_UPDATE_ADD), NULL) != OB_STORE_OK;
    return NULL;
}

static void each_asynchronous_send_applies_once_while_links_are_cut(void **state)
{
    rig *self = *state;
    for (size_t i = 0; i < COUNTERS; i++)
        counts[i] = 1;
    expect_ok(ob_store_put(self->store, (ob_tensor[]){vector("counts", i32, counts, COUNTERS)}, 1, NULL));
    run_trainers(self, count_up);
    for (size_t i = 0; i < COUNTERS; i++)
        counts[i] = 1 + TRAINERS * ADDITIONS;
    expect_stored(self->store, NULL, "counts", counts, sizeof counts);
}

static void send_in_round(ob_store *store, float value, double scale)
{
    ob_tensor tensors[] = {matrix("a", &value, 1, 1), matrix("b", &value, 1, 1), matrix("c", &value, 1, 1),
                           rows_of("d", &value, (int64_t[]){0}, 1, 1), matrix("d", &value, 1, 1)};
    expect_ok(ob_store_send(store, tensors, OB_COUNT(tensors), UPDATE(OB_UPDATE_ADD, .scale = scale),
                            CALL(.flags = OB_CALL_IN_ROUND)));
}

static void expect_total(ob_store *store, float total)
{
    for (const char *const *name = (const char *[]){"a", "b", "c", NULL}; *name != NULL; name++)
        expect_stored(store, NULL, *name, &total, sizeof total);
    expect_stored(store, NULL, "d", (float[]){2 * total}, sizeof total);
}

static void meet(ob_store *first, ob_store *second, ob_store_result result, const char *words)
{
    ob_store_call *call = CALL(.flags = OB_CALL_ASYNCHRONOUS);
    expect_ok(ob_store_barrier(first, PATIENCE_MS, call));
    expect_failure(ob_store_barrier(second, PATIENCE_MS, NULL), result, words);
    expect_failure(ob_store_operation_finish(call->operation), result, words);
}

static void a_late_or_dead_trainer_is_named_and_its_round_dropped(void **state)
{
    rig *self = *state;
    ob_store *ada = self->store, *bo = open_store(self->servers, NULL), *cy = open_store(self->servers, NULL);
    for (const char *const *name = (const char *[]){"a", "b", "c", "d", NULL}; *name != NULL; name++)
        expect_ok(ob_store_put(ada, (ob_tensor[]){matrix(*name, (float[]){0}, 1, 1)}, 1, NULL));
    expect_failure(ob_store_barrier(ada, 0, NULL), OB_STORE_INVALID, "has not joined");
    expect_ok(ob_store_join(ada, trainers, 2, 0));
    expect_failure(ob_store_barrier(ada, 1, NULL), OB_STORE_TRAINER, "trainer \"bo\" has not joined");
    expect_failure(ob_store_join(bo, trainers, 2, 0), OB_STORE_CONFLICT, "\"ada\" has joined already");
    expect_failure(ob_store_join(bo, trainers, 3, 1), OB_STORE_CONFLICT, "same list");
    expect_failure(ob_store_join(bo, (const char *[]){"x", "x"}, 2, 1), OB_STORE_INVALID, "two trainers");
    expect_ok(ob_store_join(bo, trainers, 2, 1));

    send_in_round(ada, 100, 1);
    expect_failure(ob_store_barrier(ada, 20, NULL), OB_STORE_TRAINER, "trainer \"bo\" is late");
    send_in_round(bo, 100, 1);
    expect_failure(ob_store_barrier(bo, PATIENCE_MS, NULL), OB_STORE_TRAINER, "trainer \"bo\" is late");
    send_in_round(ada, 100, 1);
    send_in_round(bo, 100, 2);
    meet(ada, bo, OB_STORE_MISMATCH, "different rules");
    send_in_round(ada, 1, 1);
    send_in_round(bo, 2, 1);
    expect_total(ada, 0);
    meet(ada, bo, OB_STORE_OK, "");
    expect_total(ada, 3);

    ob_store_call *forever = CALL(.flags = OB_CALL_ASYNCHRONOUS);
    send_in_round(ada, 100, 1);
    send_in_round(bo, 100, 1);
    expect_ok(ob_store_barrier(ada, OB_FOREVER, forever));
    ob_store_close(bo);
    expect_failure(ob_store_operation_finish(forever->operation), OB_STORE_TRAINER, "trainer \"bo\" has died");
    const char *survivors[] = {"ada", "cy"};
    expect_ok(ob_store_join(ada, survivors, 2, 0));
    expect_ok(ob_store_join(cy, survivors, 2, 1));
    send_in_round(cy, 4, 1);
    meet(ada, cy, OB_STORE_OK, "");
    expect_total(cy, 7);
    ob_store_close(cy);
}

static void a_trainer_that_is_cut_off_is_named(void **state)
{
    rig *self = *state;
    ob_store *bo = open_store(rig_relay(self), NULL);
    expect_ok(ob_store_join(bo, trainers, 2, 1));
    expect_ok(ob_store_join(self->store, trainers, 2, 0));
    relay_stall(self->relays[0], true);
    relay_cut(self->relays[0]);
    expect_failure(ob_store_barrier(self->store, OB_FOREVER, NULL), OB_STORE_TRAINER, "\"bo\" has lost its connection");
    relay_stall(self->relays[0], false);
    expect_failure(ob_store_barrier(bo, OB_FOREVER, NULL), OB_STORE_TRAINER, "\"bo\" has lost its connection");
    meet(self->store, bo, OB_STORE_OK, "");
    ob_store_close(bo);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_BOTH(each_rule_gives_the_exact_result),
        ON_ONE(integers_wrap_and_doubles_keep_their_digits),
        ON_ONE(every_16_bit_float_is_rounded_rightly),
        ON_BOTH(rounds_equal_one_process_while_links_are_cut),
        ON_BOTH(each_asynchronous_send_applies_once_while_links_are_cut),
        ON_BOTH(a_late_or_dead_trainer_is_named_and_its_round_dropped),
        ON_ONE(a_trainer_that_is_cut_off_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
