#include "store/rig.h"

#include <ftw.h>
#include <stdio.h>

void expect_result(ob_store_result got, ob_store_result wanted, const char *words, const char *file, int line)
{
    if (got == wanted && (got == OB_STORE_OK || strstr(ob_last_error(), words) != NULL))
        return;
    print_error("result %d (%s), but wanted %d (%s)\n", got, got != OB_STORE_OK ? ob_last_error() : "", wanted, words);
    _fail(file, line);
}

ob_store_service *start_service(const ob_store_service_options *options)
{
    ob_store_service_options own = options != NULL ? *options : (ob_store_service_options){0};
    own.struct_size = sizeof own;
    own.key = RIG_KEY;
    ob_store_service *service = NULL;
    expect_ok(ob_store_service_start(&own, &service));
    return service;
}

ob_store *open_store(const char *servers, const char *space)
{
    ob_store *store = NULL;
    ob_store_options options = {sizeof options, servers, RIG_KEY, .space = space, .timeout_ms = PATIENCE_MS};
    expect_ok(ob_store_open(&options, &store));
    return store;
}

rig *rig_start(size_t count, const ob_store_service_options *options)
{
    rig *self = calloc(1, sizeof *self);
    for (size_t length = 0; self->count < count; self->count++) {
        ob_store_service_options own = options != NULL ? *options : (ob_store_service_options){0};
        char directory[4096];
        if (own.directory != NULL) {
            snprintf(directory, sizeof directory, "%s/%zu", own.directory, self->count);
            own.directory = directory;
        }
        ob_store_service *service = self->services[self->count] = start_service(&own);
        length +=
            (size_t)sprintf(self->servers + length, "%s%s", length > 0 ? "," : "", ob_store_service_address(service));
    }
    self->store = open_store(self->servers, NULL);
    return self;
}

void rig_stop(rig *self)
{
    ob_store_close(self->store);
    for (size_t i = 0; i < self->count; i++) {
        ob_store_service_destroy(self->services[i]);
        if (self->relays[i] != NULL)
            relay_stop(self->relays[i]);
    }
    free(self);
}

const char *rig_relay(rig *self)
{
    for (size_t i = 0, length = 0; i < self->count; i++) {
        ob_address target, own;
        assert_true(ob_address_parse(ob_store_service_address(self->services[i]), 0, &target));
        self->relays[i] = relay_start(&target, &own);
        length += (size_t)sprintf(self->relayed + length, "%s127.0.0.1:%u", i > 0 ? "," : "", own.port);
    }
    return self->relayed;
}

void rig_cut_randomly(rig *self, unsigned cuts)
{
    for (size_t i = 0; i < self->count; i++)
        relay_cut_randomly(self->relays[i], i + 1, cuts);
}

unsigned rig_count_cuts(rig *self)
{
    unsigned cuts = 0;
    for (size_t i = 0; i < self->count; i++)
        cuts += relay_count(self->relays[i]).cuts;
    return cuts;
}

int with_one_server(void **state)
{
    *state = rig_start(1, NULL);
    return 0;
}

int with_three_servers(void **state)
{
    *state = rig_start(3, NULL);
    return 0;
}

int stop_servers(void **state)
{
    rig_stop(*state);
    return 0;
}

ob_tensor vector(const char *name, ob_type type, const void *data, int64_t length)
{
    return (ob_tensor){name, (void *)data, .type = type, .rank = 1, .shape = {length}};
}

ob_tensor matrix(const char *name, const float *data, int64_t rows, int64_t columns)
{
    return rows_of(name, data, NULL, rows, columns);
}

ob_tensor rows_of(const char *name, const float *data, const int64_t *ids, int64_t count, int64_t columns)
{
    return (ob_tensor){name, (void *)data, ids, .type = F32, .rank = 2, .shape = {count, columns}};
}

uint64_t draw(uint64_t *seed)
{
    *seed = *seed * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return *seed >> 33;
}

float *random_floats(size_t count, uint64_t *seed)
{
    float *values = malloc((count + 1) * sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = (float)draw(seed) * 0x1p-30F - 1;
    return values;
}

ob_store_usage measure(ob_store *store)
{
    ob_store_usage usage = {.struct_size = sizeof usage};
    expect_ok(ob_store_measure(store, &usage));
    return usage;
}

void expect_stored(ob_store *store, const ob_store_pin *pin, const char *name, const void *bytes, size_t size)
{
    ob_tensor got = {.name = name};
    expect_ok(ob_store_get(store, &got, 1, CALL(.pin = pin)));
    assert_int_equal(ob_tensor_size(&got), size);
    assert_true(size == 0 || memcmp(got.data, bytes, size) == 0);
    ob_store_free(got.data);
}

void expect_same(ob_store *a, ob_store *b)
{
    ob_tensor *listed[2];
    size_t counts[2];
    expect_ok(ob_store_list(a, NULL, &listed[0], &counts[0], NULL));
    expect_ok(ob_store_list(b, NULL, &listed[1], &counts[1], NULL));
    assert_int_equal(counts[0], counts[1]);
    for (size_t i = 0; i < counts[0]; i++) {
        assert_string_equal(listed[0][i].name, listed[1][i].name);
        listed[1][i].name = listed[0][i].name;
        listed[1][i].version = listed[0][i].version;
        assert_memory_equal(&listed[0][i], &listed[1][i], sizeof(ob_tensor));
        expect_ok(ob_store_get(a, &listed[0][i], 1, NULL));
        expect_stored(b, NULL, listed[0][i].name, listed[0][i].data, ob_tensor_size(&listed[0][i]));
        ob_store_free(listed[0][i].data);
    }
    ob_store_free(listed[0]);
    ob_store_free(listed[1]);
}

char *make_folder(void)
{
    const char *parent = getenv("TMPDIR");
    char *path;
    assert_true(asprintf(&path, "%s/outboard-store-XXXXXX", parent != NULL ? parent : "/tmp") > 0);
    assert_non_null(mkdtemp(path));
    return path;
}

static int remove_entry(const char *path, const struct stat *file, int kind, struct FTW *place)
{
    (void)file, (void)kind, (void)place;
    return remove(path);
}

void remove_folder(char *path)
{
    assert_int_equal(nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS), 0);
    free(path);
}
