/* What a service with a directory saves, and what the next one finds. A crash is a copy of the directory. */
#include <fcntl.h>
#include <glob.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "store/rig.h"

enum { ROWS = 30000, WIDTH = 32, CELLS = ROWS * WIDTH, SIZE = CELLS * sizeof(float), NEVER_MS = 1 << 30 };

static float *noise;

/* Its arguments are $1 and $2. */
static bool run_script(const char *script, const char *first, const char *second)
{
    const char *arguments[] = {"sh", "-c", script, "sh", first, second, NULL};
    pid_t child;
    int status;
    assert_int_equal(posix_spawnp(&child, "sh", NULL, NULL, (char **)arguments, environ), 0);
    return waitpid(child, &status, 0) == child && status == 0;
}

/* Of the files of the first server that match. */
static size_t count_files(const char *folder, const char *pattern, uint64_t *bytes)
{
    char path[4096];
    glob_t found = {0};
    snprintf(path, sizeof path, "%s/0/owner/%s", folder, pattern);
    size_t count = glob(path, 0, NULL, &found) == 0 ? found.gl_pathc : 0;
    for (size_t i = 0; bytes != NULL && i < count; i++) {
        struct stat file;
        *bytes += stat(found.gl_pathv[i], &file) == 0 ? (uint64_t)file.st_size : 0;
    }
    globfree(&found);
    return count;
}

static rig *start(size_t servers, const char *folder, int64_t save_within_ms)
{
    return rig_start(servers, &(ob_store_service_options){.directory = folder, .save_within_ms = save_within_ms});
}

static uint64_t put_table(ob_store *store, const char *name, size_t offset, int64_t rows)
{
    ob_store_call *call = CALL(.flags = 0);
    expect_ok(ob_store_put(store, (ob_tensor[]){matrix(name, noise + offset, rows, WIDTH)}, 1, call));
    return call->version;
}

static ob_store_result add_rows(ob_store *store, int64_t first, int64_t count, ob_store_call *call)
{
    static int64_t ids[ROWS];
    for (int64_t i = 0; i < count; i++)
        ids[i] = (first + i) % ROWS;
    return ob_store_send(store, (ob_tensor[]){rows_of("table", noise, ids, count, WIDTH)}, 1,
                         UPDATE(.rule = OB_UPDATE_ADD), call);
}

static ob_store_result write_something(ob_store *store, uint64_t seed)
{
    static const char *const names[] = {"table", "other", "small"};
    size_t which = draw(&seed) % OB_COUNT(names), kind = draw(&seed) % 20;
    const char *name = names[which];
    const float *values = noise + draw(&seed) % 1000;
    ob_tensor stored = {.name = name};
    if (kind == 0 || ob_store_describe(store, &stored, 1, NULL) != OB_STORE_OK) {
        int64_t rows = which == 2 ? 3 : ROWS / 3 + (int64_t)(draw(&seed) % 100);
        return ob_store_put(store, (ob_tensor[]){matrix(name, values, rows, WIDTH)}, 1, NULL);
    }
    if (kind == 1)
        return ob_store_remove(store, &name, 1, NULL);
    int64_t ids[300];
    for (size_t i = 0; i < OB_COUNT(ids); i++)
        ids[i] = (int64_t)draw(&seed) % stored.shape[0];
    ob_tensor sent = kind == 2 ? matrix(name, values, stored.shape[0], WIDTH)
                               : rows_of(name, values, ids, (int64_t)(draw(&seed) % OB_COUNT(ids)), WIDTH);
    if (kind == 3)
        return ob_store_put(store, &sent, 1, NULL);
    return ob_store_send(store, &sent, 1, UPDATE((uint32_t)(draw(&seed) % 4), .learning_rate = 0.1), NULL);
}

/* The twin has no folder and never stops. Adagrad's sums show in the updates that follow a restart. */
static void any_writes_outlast_any_stops(void **state)
{
    rig *twin = *state;
    char *folder = make_folder();
    rig *self = start(twin->count, folder, NEVER_MS);
    uint64_t seed = twin->count, version = 0, restarts_with_changes = 0;
    for (int step = 0; step < 160; step++) {
        uint64_t chosen = draw(&seed), then = draw(&seed) % 20;
        expect_ok(write_something(self->store, chosen));
        expect_ok(write_something(twin->store, chosen));
        assert_true(measure(self->store).version > version);
        version = measure(self->store).version;
        if (then < 5) {
            expect_ok(ob_store_sync(self->store, NULL));
        } else if (then == 5) {
            expect_ok(ob_store_snapshot(self->store, NULL));
        } else if (then < 8) {
            rig_stop(self);
            restarts_with_changes += count_files(folder, "*.changes/[0-9]*", NULL) > 0;
            self = start(twin->count, folder, NEVER_MS);
            assert_true(measure(self->store).version == version && ob_store_loss(self->store) == NULL);
            expect_same(self->store, twin->store);
        }
    }
    assert_true(twin->count > 1 || restarts_with_changes > 3);
    rig_stop(self);
    remove_folder(folder);
}

static void a_sparse_update_saves_only_its_rows_and_the_files_stay_bounded(void **state)
{
    (void)state;
    char *folder = make_folder();
    rig *self = start(1, folder, NEVER_MS);
    put_table(self->store, "table", 0, ROWS);
    expect_ok(ob_store_sync(self->store, NULL));
    for (int i = 0; i < 50; i++)
        expect_ok(add_rows(self->store, 7, 10, NULL));
    expect_ok(ob_store_sync(self->store, NULL));
    uint64_t bytes = 0;
    assert_int_equal(count_files(folder, "*.changes/*", &bytes), 1);
    assert_in_range(bytes, 10 * WIDTH * sizeof(float), 2000);

    for (int64_t i = 0; i < 12; i++) {
        expect_ok(add_rows(self->store, i * 1000, ROWS / 4, NULL));
        expect_ok(ob_store_sync(self->store, NULL));
    }
    for (int waited = 0; bytes = 0, count_files(folder, "*.changes/*", &bytes), bytes > SIZE; waited++) {
        assert_true(waited < PATIENCE_MS);
        expect_ok(add_rows(self->store, 0, 1, NULL));
        expect_ok(ob_store_sync(self->store, NULL));
    }
    expect_ok(ob_store_snapshot(self->store, NULL));
    assert_int_equal(count_files(folder, "*.changes/*", NULL), 0);
    rig_stop(self);
    remove_folder(folder);
}

static void a_crash_is_told_until_a_snapshot_and_no_version_comes_twice(void **state)
{
    (void)state;
    char *folder = make_folder(), *saved = make_folder(), *crashed = make_folder();
    rig *self = start(1, folder, NEVER_MS);
    uint64_t kept = put_table(self->store, "table", 0, 1);
    expect_ok(ob_store_sync(self->store, NULL));
    assert_true(run_script("cp -a \"$1\"/. \"$2\"", folder, saved));
    uint64_t lost = put_table(self->store, "table", 1, 1);
    assert_true(run_script("cp -a \"$1\"/. \"$2\"", folder, crashed));
    rig_stop(self);

    self = start(1, saved, 0);
    assert_null(ob_store_loss(self->store));
    rig_stop(self);
    for (int restart = 0; restart < 2; restart++) {
        self = start(1, crashed, 0);
        assert_non_null(strstr(ob_store_loss(self->store), "may have lost its last writes"));
        assert_int_equal(measure(self->store).version, kept);
        expect_stored(self->store, NULL, "table", noise, WIDTH * sizeof(float));
        rig_stop(self);
    }
    /* As if the clock had been set back by a day since. */
    assert_true(run_script("touch -d tomorrow \"$1\"/0/owner/*.lost", crashed, ""));
    self = start(1, crashed, 0);
    assert_true(put_table(self->store, "table", 2, 1) > lost + UINT64_C(20) * 3600 * 1000000);
    expect_ok(ob_store_snapshot(self->store, NULL));
    ob_store *later = open_store(self->servers, NULL);
    assert_null(ob_store_loss(later));
    ob_store_close(later);
    rig_stop(self);
    assert_int_equal(count_files(crashed, "*", NULL), 1);
    remove_folder(folder), remove_folder(saved), remove_folder(crashed);
}

static void a_write_that_the_disk_may_not_take_in_time_is_saved_before_its_reply(void **state)
{
    (void)state;
    char *folder = make_folder();
    rig *self = start(1, folder, 100);
    put_table(self->store, "table", 0, ROWS);
    uint64_t bytes = 0;
    assert_true(count_files(folder, "*.safetensors", &bytes) == 1 && bytes > SIZE);
    rig_stop(self);
    remove_folder(folder);
}

/* The saver hangs in opening a pipe, which stands where its next file goes. */
static void a_disk_that_stalls_stops_the_replies(void **state)
{
    (void)state;
    enum { WITHIN_MS = 200 };
    char *folder = make_folder();
    rig *self = start(1, folder, WITHIN_MS);
    put_table(self->store, "table", 0, 1);
    expect_ok(ob_store_sync(self->store, NULL));
    assert_true(run_script("mkfifo \"$(echo \"$1\"/0/owner/*.safetensors).draft\"", folder, ""));
    ob_store *second = open_store(self->servers, NULL), *reader = open_store(self->servers, NULL);
    ob_tensor one = matrix("one", noise, 1, 1), two = matrix("two", noise, 1, 1);
    ob_store_call *early = CALL(.flags = OB_CALL_ASYNCHRONOUS), *late = CALL(.flags = OB_CALL_ASYNCHRONOUS);
    uint64_t saved = measure(reader).version;
    expect_ok(ob_store_put(self->store, &one, 1, early));
    expect_ok(ob_store_wait(reader, saved, PATIENCE_MS, NULL));
    ob_store_operation_wait(early->operation, 1000);
    usleep(WITHIN_MS * 1000);
    expect_ok(ob_store_put(second, &two, 1, late));
    expect_ok(ob_store_wait(reader, saved + 1, PATIENCE_MS, NULL)); /* readers are not held up */
    assert_int_equal(ob_store_operation_wait(late->operation, 100), OB_STORE_TIMED_OUT);
    assert_true(run_script("cat \"$1\"/0/owner/*.draft > /dev/null", folder, ""));
    ob_store_operation_finish(early->operation);
    expect_ok(ob_store_operation_finish(late->operation));
    ob_store_close(second), ob_store_close(reader);
    rig_stop(self);
    remove_folder(folder);
}

static void a_space_that_cannot_be_saved_takes_only_removals(void **state)
{
    rig *twin = *state;
    char *folder = make_folder();
    rig *self = start(1, folder, NEVER_MS);
    put_table(self->store, "table", 0, ROWS), put_table(twin->store, "table", 0, ROWS);
    expect_ok(ob_store_sync(self->store, NULL));
    struct rlimit usual;
    getrlimit(RLIMIT_FSIZE, &usual);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){SIZE / 10, usual.rlim_max}); /* a write fails as on a full disk */
    expect_ok(add_rows(self->store, 5, 100, NULL)), expect_ok(add_rows(twin->store, 5, 100, NULL));
    put_table(self->store, "too large", 0, ROWS / 2);
    expect_failure(ob_store_sync(self->store, NULL), OB_STORE_DISK, "File too large");
    expect_failure(add_rows(self->store, 0, 1, NULL), OB_STORE_DISK, "takes no writes until it can be saved");
    expect_ok(ob_store_remove(self->store, (const char *[]){"too large"}, 1, NULL));
    expect_ok(add_rows(self->store, 50, 100, NULL)), expect_ok(add_rows(twin->store, 50, 100, NULL));
    rig_stop(self);

    self = start(1, folder, 1);
    expect_same(self->store, twin->store);
    ob_tensor large = matrix("large", noise, ROWS / 2, WIDTH);
    expect_failure(ob_store_put(self->store, &large, 1, NULL), OB_STORE_UNSAVED, "not yet on its disk");
    setrlimit(RLIMIT_FSIZE, &usual);
    rig_stop(self);
    self = start(1, folder, 0);
    expect_stored(self->store, NULL, "large", noise, SIZE / 2);
    rig_stop(self);
    remove_folder(folder);
}

/* There is room for the table and for one update of it, but not for the copy that a pin would keep. */
static void saving_never_makes_a_write_fail_for_memory(void **state)
{
    (void)state;
    char *folder = make_folder();
    rig *self = rig_start(
        1, &(ob_store_service_options){.directory = folder, .limit = 2 * SIZE + SIZE / 4, .save_within_ms = NEVER_MS});
    ob_store *saver = open_store(self->servers, NULL);
    ob_tensor table = matrix("table", noise, ROWS, WIDTH);
    put_table(self->store, "table", 0, ROWS);
    for (int i = 0; i < 10; i++) {
        ob_store_call *sync = CALL(.flags = OB_CALL_ASYNCHRONOUS);
        expect_ok(ob_store_sync(saver, sync));
        do {
            expect_ok(i % 2 == 0 ? ob_store_put(self->store, &table, 1, NULL)
                                 : ob_store_send(self->store, &table, 1, UPDATE(.rule = OB_UPDATE_ADD), NULL));
        } while (ob_store_operation_wait(sync->operation, OB_NO_WAIT) != OB_STORE_OK);
        expect_ok(ob_store_operation_finish(sync->operation));
    }
    ob_store_close(saver);
    rig_stop(self);
    remove_folder(folder);
}

static void changes_that_are_damaged_or_missing_keep_the_space_shut(void **state)
{
    (void)state;
    char *folder = make_folder(), directory[4096];
    rig *self = start(1, folder, NEVER_MS);
    put_table(self->store, "table", 0, ROWS);
    for (int i = 0; i < 2; i++) {
        expect_ok(ob_store_sync(self->store, NULL));
        expect_ok(add_rows(self->store, i, 1, NULL));
    }
    rig_stop(self);
    static const char *const cases[][2] = {
        {"truncate -s -1 \"$1\"", "cut off or damaged"},
        {"printf '\\2' | dd status=none conv=notrunc bs=1 seek=24 of=\"$1\"", "a later Outboard"},
        {"rm \"$1\"", "the files before it end"}};
    for (size_t i = 0; i < OB_COUNT(cases); i++) {
        assert_true(run_script("sh -c \"$2\" sh \"$1\"/0/owner/*.changes/*", folder, cases[i][0]));
        snprintf(directory, sizeof directory, "%s/0", folder);
        ob_store_service *service = start_service(&(ob_store_service_options){.directory = directory});
        ob_store_options options = {sizeof options, ob_store_service_address(service), .key = RIG_KEY};
        expect_failure(ob_store_open(&options, &(ob_store *){0}), OB_STORE_DISK, cases[i][1]);
        ob_store_service_destroy(service);
    }
    remove_folder(folder);
}

static void a_put_that_one_server_lost_is_never_read_as_a_mix(void **state)
{
    (void)state;
    char *folder = make_folder(), *earlier = make_folder();
    rig *self = start(2, folder, NEVER_MS);
    put_table(self->store, "table", 0, ROWS), put_table(self->store, "other", 0, ROWS);
    expect_ok(ob_store_snapshot(self->store, NULL));
    rig_stop(self);
    assert_true(run_script("cp -a \"$1\"/1 \"$2\"", folder, earlier));
    self = start(2, folder, NEVER_MS);
    uint64_t torn = put_table(self->store, "table", 1, ROWS);
    /* It was saved before the reply. Compaction may be replacing the first file by the second just now. */
    assert_true(count_files(folder, "*.changes/[0-9]*", NULL) == 1 ||
                count_files(folder, "*.changes/whole.safetensors", NULL) == 1);
    put_table(self->store, "table", 1, ROWS), put_table(self->store, "table", 1, ROWS);
    rig_stop(self);
    assert_true(run_script("rm -r \"$1\"/1 && mv \"$2\"/1 \"$1\"", folder, earlier));

    for (int restart = 0; restart < 2; restart++) {
        self = start(2, folder, NEVER_MS);
        ob_store_call *get = CALL(.flags = 0);
        ob_tensor small = {.name = "small"};
        uint64_t version = put_table(self->store, "small", 0, 1);
        expect_ok(ob_store_get(self->store, &small, 1, get));
        assert_true(version > torn && get->version == version && small.version == version);
        ob_store_free(small.data);
        expect_failure(ob_store_get(self->store, &(ob_tensor){.name = "table"}, 1, NULL), OB_STORE_CONFLICT,
                       "different puts of \"table\"");
        expect_stored(self->store, NULL, "other", noise, SIZE);
        rig_stop(self);
    }
    /* The snapshot that was asked for is still there to go back to. */
    assert_true(run_script("rm -r \"$1\"/*/owner/*.changes", folder, ""));
    self = start(2, folder, NEVER_MS);
    expect_stored(self->store, NULL, "table", noise, SIZE);
    rig_stop(self);
    remove_folder(folder), remove_folder(earlier);
}

int main(void)
{
    signal(SIGXFSZ, SIG_IGN);
    noise = random_floats(CELLS + 1000, &(uint64_t){12});
    const struct CMUnitTest tests[] = {
        ON_BOTH(any_writes_outlast_any_stops),
        cmocka_unit_test(a_sparse_update_saves_only_its_rows_and_the_files_stay_bounded),
        cmocka_unit_test(a_crash_is_told_until_a_snapshot_and_no_version_comes_twice),
        cmocka_unit_test(a_write_that_the_disk_may_not_take_in_time_is_saved_before_its_reply),
        cmocka_unit_test(a_disk_that_stalls_stops_the_replies),
        ON_ONE(a_space_that_cannot_be_saved_takes_only_removals),
        cmocka_unit_test(saving_never_makes_a_write_fail_for_memory),
        cmocka_unit_test(changes_that_are_damaged_or_missing_keep_the_space_shut),
        cmocka_unit_test(a_put_that_one_server_lost_is_never_read_as_a_mix),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
