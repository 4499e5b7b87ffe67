/* Put, get, prefetch, list and remove, and what they refuse. */
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "store/rig.h"

static void every_type_comes_back_as_it_went(void **state)
{
    ob_store *store = ((rig *)*state)->store;
    static const struct {
        ob_type type;
        const char *name;
        size_t size; /* of 7 elements */
    } kinds[] = {{{OB_TYPE_INT, 64, 1}, "int64", 56},
                 {{OB_TYPE_UINT, 4, 1}, "uint4", 4},
                 {{OB_TYPE_FLOAT, 16, 4}, "float16_x4", 56},
                 {{OB_TYPE_BFLOAT, 16, 1}, "bfloat16", 14},
                 {{OB_TYPE_COMPLEX, 128, 1}, "complex128", 112},
                 {{OB_TYPE_BOOL, 8, 1}, "bool", 7},
                 {{OB_TYPE_FLOAT8_E4M3FN, 8, 1}, "float8_e4m3fn", 7},
                 {{OB_TYPE_FLOAT8_E5M2, 8, 1}, "float8_e5m2", 7},
                 {{OB_TYPE_FLOAT6_E3M2FN, 6, 1}, "float6_e3m2fn", 6},
                 {{OB_TYPE_FLOAT4_E2M1FN, 4, 2}, "float4_e2m1fn_x2", 7}};
    float *bytes = random_floats(64, &(uint64_t){1});
    ob_tensor sent[OB_COUNT(kinds)], got[OB_COUNT(kinds)];
    for (size_t i = 0; i < OB_COUNT(kinds); i++) {
        sent[i] = vector(kinds[i].name, kinds[i].type, bytes + i, 7);
        got[i] = (ob_tensor){.name = kinds[i].name};
    }
    expect_ok(ob_store_put(store, sent, OB_COUNT(sent), NULL));
    expect_ok(ob_store_get(store, got, OB_COUNT(got), NULL));
    for (size_t i = 0; i < OB_COUNT(kinds); i++) {
        assert_string_equal(ob_type_name(got[i].type), kinds[i].name);
        assert_int_equal(ob_tensor_size(&got[i]), kinds[i].size);
        assert_int_equal((size_t)got[i].data % 64, 0);
        assert_memory_equal(got[i].data, bytes + i, kinds[i].size);
        ob_store_free(got[i].data);
    }
    free(bytes);
}

static void a_batch_of_every_size_reaches_the_callers_buffers(void **state)
{
    ob_store *store = ((rig *)*state)->store;
    static const int64_t lengths[] = {0, 1, 1000, 65536, 65537, 131071, 131072, 300000, 0, 2200001, 3, 262144};
    enum { COUNT = OB_COUNT(lengths) };
    char names[COUNT][8];
    ob_tensor sent[COUNT], got[COUNT];
    uint64_t seed = 2;
    for (size_t i = 0; i < COUNT; i++) {
        sprintf(names[i], "t%zu", i);
        sent[i] = vector(names[i], F32, random_floats((size_t)lengths[i], &seed), lengths[i]);
        got[i] = vector(names[i], F32, calloc((size_t)lengths[i] + 1, sizeof(float)), lengths[i]);
    }
    sent[1].rank = got[1].rank = 0;
    ob_store_call *put = CALL(.flags = 0), *get = CALL(.flags = 0);
    expect_ok(ob_store_put(store, sent, COUNT, put));
    expect_ok(ob_store_get(store, got, COUNT, get));
    assert_true(put->version > 0 && get->version == put->version);
    for (size_t i = 0; i < COUNT; i++) {
        assert_int_equal(memcmp(got[i].data, sent[i].data, (size_t)lengths[i] * sizeof(float)), 0);
        expect_ok(ob_store_get(store, &got[i], 1, NULL));
        expect_stored(store, NULL, names[i], sent[i].data, (size_t)lengths[i] * sizeof(float));
        free(sent[i].data);
        free(got[i].data);
    }
}

static void rows_are_fetched_in_the_order_asked(void **state)
{
    ob_store *store = ((rig *)*state)->store;
    enum { ROWS = 20000, WIDTH = 33, ASKED = 9000 };
    uint64_t seed = 3;
    float *table = random_floats(ROWS * WIDTH, &seed), *into = malloc(ASKED * WIDTH * sizeof *into);
    static int64_t ids[ASKED] = {0, ROWS - 1, 0};
    for (size_t i = 3; i < ASKED; i++)
        ids[i] = (int64_t)(draw(&seed) % ROWS);
    ob_tensor tables[] = {matrix("table", table, ROWS, WIDTH), matrix("small", table, 1, WIDTH)};
    expect_ok(ob_store_put(store, tables, 2, NULL));
    ob_tensor asked[] = {rows_of("table", into, ids, ASKED, WIDTH),
                         {"table", .rows = ids + 1, .shape = {5}},
                         {"small", .rows = ids, .shape = {1}},
                         {"table", .rows = ids, .shape = {0}}};
    expect_ok(ob_store_prefetch(store, asked, OB_COUNT(asked), NULL));
    for (ob_tensor *each = asked; each < asked + OB_COUNT(asked); each++) {
        assert_int_equal(each->shape[1], WIDTH);
        for (int64_t i = 0; i < each->shape[0]; i++)
            assert_memory_equal((float *)each->data + i * WIDTH, table + each->rows[i] * WIDTH, WIDTH * sizeof *table);
        ob_store_free(each->data);
    }
    free(table);
}

static void names_are_listed_described_and_removed(void **state)
{
    ob_store *store = ((rig *)*state)->store;
    enum { COUNT = 5000 }; /* more than one frame of a list */
    static char names[COUNT][16];
    static ob_tensor sent[COUNT];
    for (int i = 0; i < COUNT; i++) {
        sprintf(names[i], "layer/%04d", COUNT - 1 - i);
        sent[i] = matrix(names[i], NULL, i, 0);
    }
    expect_ok(ob_store_put(store, sent, COUNT, NULL));
    const char *odd = "../../\xc3\xa9 \"%s\"";
    expect_ok(ob_store_put(store, &(ob_tensor){odd, "x", .type = U8}, 1, NULL));
    expect_ok(ob_store_remove(store, (const char *[]){"layer/0000"}, 1, NULL));
    ob_tensor *listed, described = {.name = odd};
    size_t count;
    expect_ok(ob_store_list(store, "layer/", &listed, &count, NULL));
    assert_int_equal(count, COUNT - 1);
    for (size_t i = 0; i < count; i++) {
        assert_string_equal(listed[i].name, names[COUNT - 2 - i]);
        assert_int_equal(listed[i].shape[0], COUNT - 2 - i);
    }
    ob_store_free(listed);
    expect_ok(ob_store_describe(store, &described, 1, NULL));
    assert_true(described.rank == 0 && described.type.bits == 8 && described.version == measure(store).version - 1);
    assert_int_equal(measure(store).tensors, COUNT);

    ob_store *other = open_store(((rig *)*state)->servers, "other");
    expect_ok(ob_store_list(other, NULL, &listed, &count, NULL));
    assert_int_equal(count, 0);
    ob_store_free(listed);
    ob_store_close(other);
}

static void bad_input_changes_nothing(void **state)
{
    ob_store *store = ((rig *)*state)->store;
    float values[] = {1, 2, 3, 4, 5, 6}, other[6] = {0};
    ob_tensor good = matrix("w", other, 3, 2);
    expect_ok(ob_store_put(store, (ob_tensor[]){matrix("w", values, 3, 2), vector("n", U8, values, 2)}, 2, NULL));
    ob_store_usage before = measure(store);
    char long_name[OB_STORE_MAX_NAME + 2] = {0};
    memset(long_name, 'n', OB_STORE_MAX_NAME + 1);
    const struct {
        ob_tensor tensor;
        ob_store_result result;
        const char *words;
    } cases[] = {
        {matrix("nobody", other, 3, 2), OB_STORE_NOT_FOUND, "no tensor named \"nobody\""},
        {matrix("w", other, 2, 3), OB_STORE_MISMATCH, "\"w\" is float32[3, 2], but the tensor given is float32[2, 3]"},
        {vector("n", F32, other, 2), OB_STORE_MISMATCH, "is uint8[2], but the tensor given is float32[2]"},
        {rows_of("w", other, (int64_t[]){0, 3}, 2, 2), OB_STORE_OUT_OF_RANGE, "has 3 rows, so no row 3"},
        {rows_of("w", other, (int64_t[]){-1}, 1, 2), OB_STORE_OUT_OF_RANGE, "no row -1"},
        {rows_of("w", other, (int64_t[]){0}, 1, 3), OB_STORE_MISMATCH, "the rows given are float32[1, 3]"},
        {rows_of("w", other, (int64_t[]){0}, OB_STORE_MAX_ROWS + 1, 2), OB_STORE_INVALID, "limit"},
        {matrix("", other, 3, 2), OB_STORE_INVALID, "empty"},
        {matrix("a\nb", other, 3, 2), OB_STORE_INVALID, "\"a?b\" has a control character"},
        {matrix("\xc0\xaf", other, 3, 2), OB_STORE_INVALID, "not UTF-8"},
        {matrix("\xed\xa0\x80", other, 3, 2), OB_STORE_INVALID, "not UTF-8"},
        {matrix("\xf4\x90\x80\x80", other, 3, 2), OB_STORE_INVALID, "not UTF-8"},
        {matrix("\xe2\x82", other, 3, 2), OB_STORE_INVALID, "not UTF-8"},
        {matrix("\x80", other, 3, 2), OB_STORE_INVALID, "not UTF-8"},
        {matrix("\xc2\x9b", other, 3, 2), OB_STORE_INVALID, "not UTF-8"},
        {matrix("\x7f", other, 3, 2), OB_STORE_INVALID, "not UTF-8"},
        {matrix(long_name, other, 3, 2), OB_STORE_INVALID, "limit of 1024 bytes"},
        {matrix("w", other, -3, 2), OB_STORE_INVALID, "negative"},
        {matrix("w", other, INT64_MAX, INT64_MAX), OB_STORE_INVALID, "64 TiB"},
        {vector("w", (ob_type){99, 8, 1}, other, 1), OB_STORE_INVALID, "unknown type"},
        {{"w", other, .type = F32, .rank = OB_TENSOR_MAX_RANK + 1}, OB_STORE_INVALID, "dimensions"},
        {{"w", other, .type = F32, .device = {8, 0}}, OB_STORE_UNSUPPORTED, "DLPack type 8"},
        {{"w", other, .type = F32, .device = {OB_DEVICE_CUDA, 0}}, OB_STORE_DEVICE, "not loaded CUDA"},
    };
    for (size_t i = 0; i < OB_COUNT(cases); i++) {
        ob_tensor bad = cases[i].tensor;
        expect_failure(ob_store_send(store, (ob_tensor[]){good, bad}, 2, NULL, NULL), cases[i].result, cases[i].words);
        expect_failure((bad.rows != NULL ? ob_store_prefetch : ob_store_get)(store, &bad, 1, NULL), cases[i].result,
                       cases[i].words);
    }
    ob_tensor fresh = matrix("fresh", other, 3, 2), asked[] = {{.name = "w"}, {.name = "nobody"}};
    expect_failure(ob_store_get(store, asked, 2, NULL), OB_STORE_NOT_FOUND, "nobody");
    assert_null(asked[0].data);
    expect_failure(ob_store_put(store, (ob_tensor[]){fresh, good, good}, 3, NULL), OB_STORE_INVALID, "\"w\" twice");
    expect_failure(ob_store_put(store, (ob_tensor[]){matrix("__metadata__", other, 1, 1)}, 1, NULL), OB_STORE_INVALID,
                   "choose another");
    expect_failure(ob_store_put(store, (ob_tensor[]){matrix("w", NULL, 3, 2)}, 1, NULL), OB_STORE_INVALID, "no data");
    expect_failure(ob_store_put(store, &good, OB_STORE_MAX_BATCH + 1, NULL), OB_STORE_INVALID, "limit");
    expect_failure(ob_store_remove(store, (const char *[]){"w", "nobody"}, 2, NULL), OB_STORE_NOT_FOUND, "nobody");
    expect_failure(
        ob_store_send(store, (ob_tensor[]){vector("n", U8, other, 2)}, 1, UPDATE(.rule = OB_UPDATE_SGD), NULL),
        OB_STORE_UNSUPPORTED, "is uint8");
    expect_failure(ob_store_send(store, &good, 1, UPDATE(OB_UPDATE_SGD, .learning_rate = __builtin_nan("")), NULL),
                   OB_STORE_INVALID, "finite");
    expect_failure(ob_store_send(store, &good, 1, NULL, CALL(.flags = OB_CALL_IN_ROUND)), OB_STORE_INVALID, "join");
    expect_failure(ob_store_get(store, &good, 1, &(ob_store_call){0}), OB_STORE_INVALID, "struct_size");
    expect_failure(ob_store_snapshot(store, NULL), OB_STORE_UNSUPPORTED, "--store-dir");
    ob_store_usage after = measure(store);
    assert_memory_equal(&before, &after, sizeof after);
    expect_stored(store, NULL, "w", values, sizeof values);
}

static void a_full_store_refuses_and_can_be_emptied(void **state)
{
    enum { LIMIT = 3 << 20, PART = 1 << 20 };
    rig *self = rig_start(((rig *)*state)->count, &(ob_store_service_options){.limit = LIMIT});
    int64_t part = PART * (int64_t)self->count;
    uint8_t *bytes = calloc(4, (size_t)part);
    expect_ok(ob_store_put(self->store, (ob_tensor[]){vector("a", U8, bytes, 2 * part)}, 1, NULL));
    ob_store_usage before = measure(self->store);
    ob_tensor more[] = {vector("small", U8, bytes, 1), vector("b", U8, bytes, part), vector("c", U8, bytes, 4 * part)};
    expect_failure(ob_store_put(self->store, more, 2, NULL), OB_STORE_FULL, "--store-limit");
    expect_failure(ob_store_put(self->store, more + 2, 1, NULL), OB_STORE_FULL, "--store-limit");
    ob_store_usage after = measure(self->store);
    assert_memory_equal(&before, &after, sizeof after);
    expect_ok(ob_store_remove(self->store, (const char *[]){"a"}, 1, NULL));
    assert_int_equal(measure(self->store).bytes, 0);
    expect_ok(ob_store_put(self->store, more, 2, NULL));
    free(bytes);
    rig_stop(self);
}

static void asynchronous_calls_take_effect_in_order(void **state)
{
    ob_store *store = ((rig *)*state)->store;
    enum { STEPS = 150 };
    static float sent[STEPS], got[STEPS];
    static ob_tensor tensors[2 * STEPS];
    static ob_store_call calls[2 * STEPS];
    ob_store_call *wait = CALL(.flags = OB_CALL_ASYNCHRONOUS);
    expect_ok(ob_store_put(store, NULL, 0, NULL));
    uint64_t start = measure(store).version;
    expect_ok(ob_store_wait(store, start + STEPS - 1, OB_FOREVER, wait));
    assert_int_equal(ob_store_operation_wait(wait->operation, OB_NO_WAIT), OB_STORE_AGAIN);
    for (size_t i = 0; i < 2 * STEPS; i++) {
        bool puts = i % 2 == 0;
        if (puts)
            sent[i / 2] = (float)i;
        tensors[i] = vector("x", F32, puts ? &sent[i / 2] : &got[i / 2], 1);
        calls[i] = *CALL(.flags = OB_CALL_ASYNCHRONOUS);
        expect_ok(puts ? ob_store_put(store, &tensors[i], 1, &calls[i])
                       : ob_store_get(store, &tensors[i], 1, &calls[i]));
    }
    expect_stored(store, NULL, "x", &sent[STEPS - 1], sizeof(float));
    for (size_t i = 2 * STEPS; i-- > 0;) {
        uint64_t done, total;
        expect_ok(ob_store_operation_wait(calls[i].operation, PATIENCE_MS));
        ob_store_operation_progress(calls[i].operation, &done, &total);
        assert_true(done == sizeof(float) && total == sizeof(float));
        expect_ok(ob_store_operation_finish(calls[i].operation));
        assert_int_equal(calls[i].version, start + i / 2 + 1);
    }
    assert_memory_equal(got, sent, sizeof sent);
    expect_ok(ob_store_operation_finish(wait->operation));
    assert_int_equal(wait->version, start + STEPS);
}

static void a_forked_child_leaves_the_handle_alone(void **state)
{
    ob_store *store = ((rig *)*state)->store;
    ob_tensor tensor = vector("x", U8, "x", 1);
    pid_t child = fork();
    if (child == 0) {
        bool is_refused = ob_store_put(store, &tensor, 1, NULL) == OB_STORE_CLOSED;
        ob_store_close(store);
        _exit(!is_refused);
    }
    int status;
    assert_true(waitpid(child, &status, 0) == child && status == 0);
    expect_ok(ob_store_put(store, &tensor, 1, NULL));
}

static void a_wrong_key_address_or_list_is_explained(void **state)
{
    rig *self = *state;
    const char *first = ob_store_service_address(self->services[0]);
    char twice[100], wrong_key[] = RIG_KEY;
    wrong_key[0] = 'f';
    sprintf(twice, "%s,%s", first, first);
    expect_ok(ob_store_put(self->store, (ob_tensor[]){vector("x", U8, "x", 1)}, 1, NULL));
    const struct {
        ob_store_options options;
        ob_store_result result;
        const char *words;
    } cases[] = {{{.servers = self->servers, .key = wrong_key}, OB_STORE_REFUSED, "key"},
                 {{.servers = self->servers, .key = "secret"}, OB_STORE_INVALID, "hexadecimal"},
                 {{.servers = "127.0.0.1:1,,", .key = RIG_KEY}, OB_STORE_INVALID, "not a server's address"},
                 {{.servers = first, .key = RIG_KEY}, OB_STORE_CONFLICT, "number 1 of 3"},
                 {{.servers = twice, .key = RIG_KEY, .space = "new"}, OB_STORE_INVALID, "one server"},
                 {{.servers = first, .key = RIG_KEY, .owner = "alice"}, OB_STORE_DENIED, "shared no space"}};
    for (size_t i = 0; i < OB_COUNT(cases); i++) {
        ob_store_options options = cases[i].options;
        options.struct_size = sizeof options;
        expect_failure(ob_store_open(&options, &(ob_store *){0}), cases[i].result, cases[i].words);
    }
}

static void a_matrix_of_fp4_is_the_same_paired_or_not(void **state)
{
    ob_store *store = ((rig *)*state)->store;
    char got[7] = "";
    ob_tensor singles = {"x", "abcdef", .type = {OB_TYPE_FLOAT4_E2M1FN, 4, 1}, .rank = 2, .shape = {2, 6}};
    ob_tensor pairs = {"x", got, .type = {OB_TYPE_FLOAT4_E2M1FN, 4, 2}, .rank = 2, .shape = {2, 3}};
    expect_ok(ob_store_put(store, &singles, 1, NULL));
    expect_ok(ob_store_get(store, &pairs, 1, NULL));
    assert_string_equal(got, "abcdef");
    pairs.shape[1] = 6;
    expect_failure(ob_store_get(store, &pairs, 1, NULL), OB_STORE_MISMATCH, "float4_e2m1fn[2, 6]");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_BOTH(every_type_comes_back_as_it_went),
        ON_BOTH(a_batch_of_every_size_reaches_the_callers_buffers),
        ON_BOTH(rows_are_fetched_in_the_order_asked),
        ON_BOTH(names_are_listed_described_and_removed),
        ON_BOTH(bad_input_changes_nothing),
        ON_BOTH(a_full_store_refuses_and_can_be_emptied),
        ON_BOTH(asynchronous_calls_take_effect_in_order),
        ON_ONE(a_forked_child_leaves_the_handle_alone),
        ON_THREE(a_wrong_key_address_or_list_is_explained),
        ON_BOTH(a_matrix_of_fp4_is_the_same_paired_or_not),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
