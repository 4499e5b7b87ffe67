/* The service inside a program: handlers, threads, shutdown and snapshots. */
#include <fcntl.h>
#include <glob.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "store/rig.h"

static ob_store_result keep_sum(void *sum, ob_store_request *request, const ob_tensor *tensors, size_t count,
                                const ob_store_update *update)
{
    if (update == NULL)
        return OB_STORE_PASS;
    if (count != 1 || tensors->rows == NULL)
        return ob_store_request_fail(request, OB_STORE_UNSUPPORTED, "rows only");
    *(double *)sum += update->learning_rate * (double)tensors->rows[0] * *(float *)tensors->data;
    return OB_STORE_OK;
}

static ob_store_result make_up(void *context, ob_store_request *request, const ob_tensor *wanted)
{
    (void)context;
    const char *space = ob_store_request_space(request);
    float doubled[8];
    for (int64_t i = 0; wanted->rows != NULL && i < wanted->shape[0]; i++)
        doubled[i] = 2 * (float)wanted->rows[i];
    if (strcmp(wanted->name, "silent") == 0)
        return OB_STORE_OK;
    if (strcmp(wanted->name, "made up") != 0)
        return OB_STORE_PASS;
    ob_tensor value =
        wanted->rows != NULL ? matrix("", doubled, wanted->shape[0], 1) : vector("", U8, space, (int64_t)strlen(space));
    return ob_store_request_answer(request, &value);
}

static void handlers_answer_refuse_or_pass(void **state)
{
    (void)state;
    double sum = 0;
    rig *self = rig_start(1, &(ob_store_service_options){
                                 .on_send = keep_sum, .on_get = make_up, .on_prefetch = make_up, .context = &sum});
    ob_store *store = self->store;
    expect_ok(ob_store_service_wait_ready(self->services[0], PATIENCE_MS));
    assert_int_equal(ob_store_service_port(self->services[0]), strtol(strchr(self->servers, ':') + 1, NULL, 10));
    ob_tensor stored = matrix("stored", (float[]){5}, 1, 1),
              row = rows_of("stored", (float[]){3}, (int64_t[]){7}, 1, 1);
    expect_ok(ob_store_put(store, &stored, 1, NULL));
    expect_ok(ob_store_send(store, &row, 1, UPDATE(OB_UPDATE_SGD, .learning_rate = 2), NULL));
    assert_true(sum == 42);
    expect_failure(ob_store_send(store, &stored, 1, UPDATE(.rule = OB_UPDATE_ADD), NULL), OB_STORE_UNSUPPORTED,
                   "rows only");
    expect_stored(store, NULL, "made up", "default", strlen("default"));
    float got[3];
    ob_tensor asked[] = {rows_of("made up", got, (int64_t[]){4, 1000000}, 2, 1),
                         rows_of("stored", got + 2, (int64_t[]){0}, 1, 1)};
    expect_ok(ob_store_prefetch(store, asked, 2, NULL));
    assert_memory_equal(got, ((float[]){8, 2000000, 5}), sizeof got);
    expect_failure(ob_store_get(store, &(ob_tensor){.name = "silent"}, 1, NULL), OB_STORE_MISMATCH, "did not answer");
    expect_failure(ob_store_get(store, (ob_tensor[]){matrix("made up", got, 1, 1)}, 1, NULL), OB_STORE_MISMATCH,
                   "uint8[7]");
    rig_stop(self);
}

typedef struct turnstile {
    sem_t entered, may_leave;
    atomic_int inside, most;
} turnstile;

static ob_store_result linger(void *context, ob_store_request *request, const ob_tensor *wanted)
{
    (void)request, (void)wanted;
    turnstile *gate = context;
    int inside = ++gate->inside;
    if (inside > gate->most)
        gate->most = inside;
    sem_post(&gate->entered);
    sem_wait(&gate->may_leave);
    gate->inside--;
    return OB_STORE_PASS;
}

static void thread_counts_bound_each_kind_of_request(void **state)
{
    (void)state;
    enum { CLIENTS = 4, THREADS = 2 };
    turnstile gate = {0};
    sem_init(&gate.entered, 0, 0);
    sem_init(&gate.may_leave, 0, 0);
    rig *self = rig_start(
        1, &(ob_store_service_options){
               .get_threads = THREADS, .send_threads = 1, .prefetch_threads = 1, .on_get = linger, .context = &gate});
    ob_store *clients[CLIENTS];
    ob_store_call calls[CLIENTS];
    float got[CLIENTS];
    ob_tensor asked[CLIENTS];
    for (size_t i = 0; i < CLIENTS; i++) {
        asked[i] = matrix("x", &got[i], 1, 1);
        calls[i] = *CALL(.flags = OB_CALL_ASYNCHRONOUS);
        expect_ok(ob_store_get(clients[i] = open_store(self->servers, NULL), &asked[i], 1, &calls[i]));
    }
    for (size_t i = 0; i < THREADS; i++)
        sem_wait(&gate.entered);
    expect_ok(ob_store_put(self->store, (ob_tensor[]){matrix("x", (float[]){9}, 1, 1)}, 1, NULL));
    expect_ok(ob_store_prefetch(self->store, (ob_tensor[]){rows_of("x", got, (int64_t[]){0}, 1, 1)}, 1, NULL));
    assert_int_equal(ob_store_operation_wait(calls[0].operation, 30), OB_STORE_TIMED_OUT);
    for (size_t i = 0; i < CLIENTS; i++)
        sem_post(&gate.may_leave);
    for (size_t i = 0; i < CLIENTS; i++) {
        expect_ok(ob_store_operation_finish(calls[i].operation));
        assert_true(got[i] == 9);
        ob_store_close(clients[i]);
    }
    assert_int_equal(gate.most, THREADS);
    rig_stop(self);
}

static ob_store_result shut_down(void *service, ob_store_request *request, const ob_tensor *wanted)
{
    (void)request, (void)wanted;
    ob_store_service_shutdown(*(ob_store_service **)service);
    return OB_STORE_PASS;
}

static void a_shutdown_wakes_every_waiter(void **state)
{
    (void)state;
    ob_store_service *service;
    rig *self = rig_start(1, &(ob_store_service_options){.on_get = shut_down, .context = &service});
    service = self->services[0];
    ob_store *waiter = open_store(self->servers, NULL);
    ob_store_call *wait = CALL(.flags = OB_CALL_ASYNCHRONOUS), *barrier = CALL(.flags = OB_CALL_ASYNCHRONOUS);
    expect_ok(ob_store_join(waiter, (const char *[]){"here", "away"}, 2, 0));
    expect_ok(ob_store_wait(waiter, 0, OB_FOREVER, wait));
    expect_ok(ob_store_barrier(waiter, OB_FOREVER, barrier));
    measure(waiter);
    assert_int_equal(ob_store_service_wait(service, 1), OB_STORE_TIMED_OUT);
    expect_failure(ob_store_get(self->store, &(ob_tensor){.name = "x"}, 1, NULL), OB_STORE_CLOSED, "has ended");
    expect_ok(ob_store_service_wait(service, OB_FOREVER));
    expect_failure(ob_store_operation_finish(wait->operation), OB_STORE_CLOSED, "has ended");
    expect_failure(ob_store_operation_finish(barrier->operation), OB_STORE_CLOSED, "has ended");
    expect_failure(ob_store_service_wait_ready(service, OB_FOREVER), OB_STORE_CLOSED, "shut down");
    ob_store_close(waiter);
    rig_stop(self);
}

enum { ROWS = 9000, WIDTH = 32, CELLS = ROWS * WIDTH };

static void train(ob_store *store, const float *values, int64_t row)
{
    ob_tensor both[] = {rows_of("table", values, (int64_t[]){row, ROWS - 1}, 2, WIDTH), matrix("bias", values, 1, 3)};
    expect_ok(ob_store_send(store, both, 2, UPDATE(OB_UPDATE_ADAGRAD, .learning_rate = 0.1), NULL));
}

static void training_goes_on_from_a_snapshot_as_if_it_had_not_stopped(void **state)
{
    rig *unbroken = *state;
    char *folder = make_folder();
    const ob_store_service_options options = {.directory = folder};
    rig *self = rig_start(unbroken->count, &options);
    float *values = random_floats(CELLS, &(uint64_t){9});
    ob_tensor model[] = {matrix("table", values, ROWS, WIDTH),
                         matrix("bias", values, 1, 3),
                         matrix("empty", NULL, 0, 2),
                         vector("../\"odd\"", (ob_type){OB_TYPE_FLOAT6_E2M3FN, 6, 1}, values, 5),
                         {"scalar", values, .type = F32}};
    ob_store_pin *old;
    rig *both[] = {self, unbroken};
    for (rig **each = both; each < both + OB_COUNT(both); each++) {
        expect_ok(ob_store_put((*each)->store, model, OB_COUNT(model), NULL));
        expect_ok(ob_store_pin_newest((*each)->store, &old)); /* so that what is saved has a patch */
        train((*each)->store, values, 5);
    }
    uint64_t version = measure(self->store).version;
    ob_store_call *saving = CALL(.flags = OB_CALL_ASYNCHRONOUS);
    expect_ok(ob_store_snapshot(self->store, saving));
    train(self->store, values + 1, 5), train(unbroken->store, values + 1, 5);
    expect_ok(ob_store_operation_finish(saving->operation));
    assert_int_equal(saving->version, version);
    rig_stop(self);

    self = rig_start(unbroken->count, &options);
    expect_same(self->store, unbroken->store);
    train(self->store, values + 2, 5);
    train(unbroken->store, values + 2, 5);
    expect_same(self->store, unbroken->store);
    rig_stop(self);
    remove_folder(folder);
    free(values);
}

static char *find_only_file(const char *folder)
{
    char pattern[4096];
    glob_t found;
    snprintf(pattern, sizeof pattern, "%s/*/owner/*.safetensors*", folder);
    assert_true(glob(pattern, 0, NULL, &found) == 0 && found.gl_pathc == 1);
    char *path = strdup(found.gl_pathv[0]);
    globfree(&found);
    return path;
}

static void expect_no_start(const char *folder, uint64_t limit, ob_store_result result, const char *words)
{
    char directory[4096];
    snprintf(directory, sizeof directory, "%s/0", folder);
    ob_store_service *service = start_service(&(ob_store_service_options){.directory = directory, .limit = limit});
    expect_failure(ob_store_service_wait_ready(service, PATIENCE_MS), result, words);
    ob_store_options options = {sizeof options, ob_store_service_address(service), .key = RIG_KEY};
    expect_failure(ob_store_open(&options, &(ob_store *){0}), result, words);
    ob_store_close(open_store(options.servers, "another"));
    ob_store_service_destroy(service);
}

static void a_full_disk_or_a_bad_file_harms_no_snapshot(void **state)
{
    (void)state;
    char *folder = make_folder();
    rig *self = rig_start(1, &(ob_store_service_options){.directory = folder});
    static float values[100000];
    expect_ok(ob_store_put(self->store, (ob_tensor[]){vector("x", F32, values, 1000)}, 1, NULL));
    expect_ok(ob_store_snapshot(self->store, NULL));
    struct rlimit usual;
    getrlimit(RLIMIT_FSIZE, &usual);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){sizeof values / 2, usual.rlim_max}); /* a write fails as on a full disk */
    expect_ok(ob_store_put(self->store, (ob_tensor[]){vector("x", F32, values, OB_COUNT(values))}, 1, NULL));
    ob_store_result result = ob_store_snapshot(self->store, NULL);
    expect_failure(result, OB_STORE_DISK, "File too large");
    expect_stored(self->store, NULL, "x", values, sizeof values);
    rig_stop(self);
    setrlimit(RLIMIT_FSIZE, &usual);
    char *path = find_only_file(folder);
    self = rig_start(1, &(ob_store_service_options){.directory = folder});
    assert_non_null(ob_store_loss(self->store));
    expect_stored(self->store, NULL, "x", values, 4000);
    rig_stop(self);

    expect_no_start(folder, 2000, OB_STORE_FULL, "--store-limit");
    expect_no_start(folder, 4000, OB_STORE_FULL, "--store-limit");
    char start[200];
    int fd = open(path, O_RDWR);
    assert_int_equal(read(fd, start, sizeof start), sizeof start);
    off_t format = (char *)memmem(start, sizeof start, "store\":\"1 ", 10) - start + 8;
    assert_int_equal(pwrite(fd, "2", 1, format), 1);
    expect_no_start(folder, 0, OB_STORE_DISK, "a later Outboard wrote it");
    assert_true(pwrite(fd, "1", 1, format) == 1 && ftruncate(fd, 3000) == 0);
    expect_no_start(folder, 0, OB_STORE_DISK, strrchr(path, '/'));
    assert_int_equal(lseek(fd, 0, SEEK_END), 3000);
    close(fd);
    free(path);
    remove_folder(folder);
}

static void servers_that_hold_different_puts_say_so(void **state)
{
    (void)state;
    char *folder = make_folder(), first[4096], second[4096];
    const ob_store_service_options options = {.directory = folder};
    rig *self = rig_start(2, &options);
    ob_tensor table = matrix("table", random_floats(CELLS, &(uint64_t){10}), ROWS, WIDTH);
    expect_ok(ob_store_put(self->store, &table, 1, NULL));
    expect_ok(ob_store_snapshot(self->store, NULL));
    rig_stop(self);
    snprintf(first, sizeof first, "%s/1", folder);
    snprintf(second, sizeof second, "%s/lost", folder);
    assert_int_equal(rename(first, second), 0);
    self = rig_start(2, &options);
    expect_failure(ob_store_get(self->store, &table, 1, NULL), OB_STORE_CONFLICT, "do not hold the same puts");
    expect_ok(ob_store_put(self->store, &table, 1, NULL));
    expect_stored(self->store, NULL, "table", table.data, CELLS * sizeof(float));
    rig_stop(self);
    remove_folder(folder);
    free(table.data);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(handlers_answer_refuse_or_pass),
        cmocka_unit_test(thread_counts_bound_each_kind_of_request),
        cmocka_unit_test(a_shutdown_wakes_every_waiter),
        ON_BOTH(training_goes_on_from_a_snapshot_as_if_it_had_not_stopped),
        cmocka_unit_test(a_full_disk_or_a_bad_file_harms_no_snapshot),
        cmocka_unit_test(servers_that_hold_different_puts_say_so),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
