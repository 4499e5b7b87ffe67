/* usage: store_work STEP...
 * A client of the store. Its tensors are all at one generation, which each write raises by one, and which can be read
 * from every element. It prints "writing N" before a write, "wrote N", "saved N" or "read N" for what the store has
 * acknowledged, and "failed RESULT because WHY". */
#include <inttypes.h>
#include <outboard/store.h>

#include "steps.h"

enum { TENSORS = 2, FEW = 4, MANY = 80 << 10, BULK = 640 << 10 };

static ob_store *store;
static int64_t generation; /* 0 in an empty space */
static int64_t values[BULK];

static ob_tensor part(size_t index, int64_t rows)
{
    static const char *const names[] = {"few", "many", "bulk", "table"};
    return (ob_tensor){names[index], values, .type = {OB_TYPE_INT, 64, 1}, .rank = 1, .shape = {rows}};
}

static bool succeeds(ob_store_result result)
{
    if (result != OB_STORE_OK)
        printf("failed %d because %s\n", result, ob_last_error());
    return result == OB_STORE_OK;
}

static void require(bool condition, const char *what)
{
    if (!condition) {
        printf("wrong %s at generation %" PRId64 "\n", what, generation);
        exit(EXIT_WRONG);
    }
}

static void expect_whole(const ob_tensor *got, int64_t rows, int64_t base)
{
    require(got->shape[0] == rows, "shape");
    for (int64_t i = 0; i < rows; i++)
        require(((const int64_t *)got->data)[i] == base + i, got->name);
}

static bool open_store(void)
{
    return succeeds(ob_store_open(NULL, &store));
}

static ob_store_result read_all(ob_store_call *call, int64_t *found)
{
    ob_tensor got[TENSORS] = {{.name = "few"}, {.name = "many"}};
    ob_store_result result = ob_store_get(store, got, TENSORS, call);
    if (result == OB_STORE_OK) {
        *found = *(const int64_t *)got[0].data;
        expect_whole(&got[0], FEW, *found);
        expect_whole(&got[1], MANY, *found);
    }
    ob_store_free(got[0].data);
    ob_store_free(got[1].data);
    return result;
}

static bool get(void)
{
    ob_store_result result = read_all(NULL, &generation);
    if (result == OB_STORE_NOT_FOUND)
        generation = 0;
    else if (result != OB_STORE_OK)
        return succeeds(result);
    printf("read %" PRId64 "\n", generation);
    return true;
}

static void prepare_write(int64_t base, int64_t step)
{
    for (int64_t i = 0; i < MANY; i++)
        values[i] = base + i * step;
    printf("writing %" PRId64 "\n", generation + 1);
}

static bool note_written(ob_store_result result)
{
    result = result == OB_STORE_UNSAVED ? OB_STORE_OK : result;
    if (result == OB_STORE_OK)
        printf("wrote %" PRId64 "\n", ++generation);
    return succeeds(result);
}

static bool put(void)
{
    prepare_write(generation + 1, 1);
    return note_written(ob_store_put(store, (ob_tensor[]){part(0, FEW), part(1, MANY)}, TENSORS, NULL));
}

/* By rows to one tensor, and whole to the other. */
static ob_store_result send_ones(uint32_t flags)
{
    ob_tensor ones[TENSORS] = {part(0, FEW), part(1, MANY)};
    ones[0].rows = (const int64_t[FEW]){3, 1, 0, 2};
    prepare_write(1, 0);
    return ob_store_send(store, ones, TENSORS, &(ob_store_update){sizeof(ob_store_update), .rule = OB_UPDATE_ADD},
                         &(ob_store_call){sizeof(ob_store_call), .flags = flags});
}

static bool send(void)
{
    return note_written(send_ones(0));
}

static bool train(void)
{
    static bool has_joined;
    ob_store_result result = has_joined ? OB_STORE_OK : ob_store_join(store, (const char *[]){"alone"}, 1, 0);
    if ((has_joined = result == OB_STORE_OK))
        result = send_ones(OB_CALL_IN_ROUND);
    return note_written(result == OB_STORE_OK ? ob_store_barrier(store, OB_FOREVER, NULL) : result);
}

static bool send_past_pin(void)
{
    ob_store_pin *pin;
    ob_store_result result = ob_store_pin_newest(store, &pin);
    if (result != OB_STORE_OK)
        return succeeds(result);
    int64_t pinned = 0;
    bool is_read = send() && succeeds(read_all(&(ob_store_call){sizeof(ob_store_call), .pin = pin}, &pinned));
    require(!is_read || pinned == generation - 1, "pinned version");
    ob_store_pin_release(pin);
    return is_read;
}

static bool prefetch(void)
{
    ob_tensor rows = part(1, 2);
    rows.rows = (const int64_t[]){MANY - 1, 5};
    ob_store_call call = {sizeof call, .flags = OB_CALL_ASYNCHRONOUS};
    ob_store_result result = ob_store_prefetch(store, &rows, 1, &call);
    if (result == OB_STORE_OK)
        result = ob_store_operation_finish(call.operation);
    require(result != OB_STORE_OK || (values[0] == generation + MANY - 1 && values[1] == generation + 5), "rows");
    return succeeds(result);
}

static bool list(void)
{
    ob_tensor *listed = NULL;
    size_t count;
    ob_store_result result = ob_store_list(store, "ma", &listed, &count, NULL);
    require(result != OB_STORE_OK || (count == 1 && listed->shape[0] == MANY), "listing");
    ob_store_free(listed);
    return succeeds(result);
}

/* Enough to open the bulk lanes. */
static bool pass_bulk(void)
{
    for (int64_t i = 0; i < BULK; i++)
        values[i] = i;
    ob_tensor bulk = part(2, BULK);
    ob_store_result result = ob_store_put(store, &bulk, 1, NULL);
    memset(values, 0, sizeof values);
    if (result != OB_STORE_OK || (result = ob_store_get(store, &bulk, 1, NULL)) != OB_STORE_OK)
        return succeeds(result);
    expect_whole(&bulk, BULK, 0);
    return succeeds(ob_store_remove(store, &bulk.name, 1, NULL));
}

/* Makes the space large enough for its changes to be saved in files of their own. */
static bool change_table(void)
{
    ob_tensor table = part(3, BULK), row = part(3, 1);
    row.rows = (const int64_t[]){5};
    ob_store_result result = ob_store_describe(store, &(ob_tensor){.name = table.name}, 1, NULL);
    if (result == OB_STORE_OK || result == OB_STORE_NOT_FOUND)
        result = ob_store_put(store, result == OB_STORE_OK ? &row : &table, 1, NULL);
    return succeeds(result);
}

static bool share(void)
{
    return succeeds(ob_store_share(store, "*", OB_ACCESS_READ));
}

static bool note_saved(ob_store_result result)
{
    if (result == OB_STORE_OK)
        printf("saved %" PRId64 "\n", generation);
    return succeeds(result);
}

static bool snapshot(void)
{
    return note_saved(ob_store_snapshot(store, NULL));
}

static bool sync_store(void)
{
    return note_saved(ob_store_sync(store, NULL));
}

int main(int count, char **arguments)
{
    (void)count;
    static const step steps[] = {{"open", open_store},
                                 {"get", get},
                                 {"put", put},
                                 {"send", send},
                                 {"round", train},
                                 {"list", list},
                                 {"pin", send_past_pin},
                                 {"bulk", pass_bulk},
                                 {"prefetch", prefetch},
                                 {"share", share},
                                 {"snapshot", snapshot},
                                 {"sync", sync_store},
                                 {"table", change_table},
                                 {0}};
    int status = take_steps(steps, arguments + 1);
    ob_store_close(store);
    return status;
}
