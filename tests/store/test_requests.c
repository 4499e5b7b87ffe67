/* Streams of requests with bytes changed or cut off, fed to a service of this process; and stale clients. */
#include "library/library.h"
#include "library/wrap.h"
#include "link/state.h"
#include "store/client/handle.h"
#include "store/rig.h"
#include "store/service/client.h"

static void add_request(ob_buffer *stream, ob_opcode opcode, ob_params params, const ob_item *item, const void *payload,
                        size_t size)
{
    ob_buffer request = {0};
    assert_true(ob_header_begin(&request, &params, NULL) && (item == NULL || ob_header_add(&request, item)));
    ob_header_seal(&request, opcode, stream->size + 1, size);
    uint8_t *end = mempcpy(ob_buffer_extend(stream, request.size + size), request.bytes, request.size);
    if (size > 0)
        memcpy(end, payload, size);
    ob_buffer_free(&request);
}

/* Makes four versions, and leaves one tensor. */
static ob_buffer make_stream(void)
{
    static const int64_t payload[8] = {1, 3};
    const ob_item table = {"t", OB_ITEM_SPEC, .spec = {F32, 2, {4, 4}}}, name = {.name = "t"};
    const ob_item rows = {"t", OB_ITEM_SPEC | OB_ITEM_ROWS, 2, .spec = {F32, 2, {2, 4}}};
    const ob_rule rule = {OB_UPDATE_ADAGRAD, 0.1, 1e-3, 1};
    ob_buffer stream = {0};
    add_request(&stream, OB_OPCODE_HELLO, (ob_params){OB_STORE_FORMAT, .shard = {0, 1}}, &name, NULL, 0);
    add_request(&stream, OB_OPCODE_PUT, (ob_params){0}, &table, payload, 64);
    add_request(&stream, OB_OPCODE_PIN, (ob_params){.number = 1}, NULL, NULL, 0);
    add_request(&stream, OB_OPCODE_WAIT, (ob_params){.number = 2, .timeout_ms = -1}, NULL, NULL, 0);
    add_request(&stream, OB_OPCODE_SEND, (ob_params){.rule = rule}, &rows, payload, 48);
    add_request(&stream, OB_OPCODE_GET, (ob_params){.pin = 1}, &table, NULL, 0);
    add_request(&stream, OB_OPCODE_PREFETCH, (ob_params){0}, &rows, payload, 16);
    add_request(&stream, OB_OPCODE_JOIN, (ob_params){0}, &name, NULL, 0);
    add_request(&stream, OB_OPCODE_SEND, (ob_params){.flags = OB_PARAM_IN_ROUND, .rule = rule}, &table, payload, 64);
    add_request(&stream, OB_OPCODE_BARRIER, (ob_params){0}, NULL, NULL, 0);
    add_request(&stream, OB_OPCODE_LIST, (ob_params){0}, NULL, NULL, 0);
    add_request(&stream, OB_OPCODE_UNPIN, (ob_params){.pin = 1}, NULL, NULL, 0);
    add_request(&stream, OB_OPCODE_PUT, (ob_params){.flags = OB_PARAM_PREPARE}, &rows, payload, 48);
    add_request(&stream, OB_OPCODE_LOCK, (ob_params){0}, NULL, NULL, 0);
    add_request(&stream, OB_OPCODE_COMMIT, (ob_params){.number = 1}, NULL, NULL, 0);
    add_request(&stream, OB_OPCODE_SHARE, (ob_params){.number = OB_ACCESS_READ}, &name, NULL, 0);
    return stream;
}

static const ob_transport no_transport = {.is_always_armed = true};

ob_status real_submit(ob_link *link, const struct iovec *parts, size_t count, ob_link_terms terms,
                      uint64_t *number) __asm__("__real_ob_link_submit");
ob_status drop_replies(ob_link *link, const struct iovec *parts, size_t count, ob_link_terms terms,
                       uint64_t *number) __asm__("__wrap_ob_link_submit");

ob_status drop_replies(ob_link *link, const struct iovec *parts, size_t count, ob_link_terms terms, uint64_t *number)
{
    *number = 1;
    return link->transport == &no_transport ? OB_OK : real_submit(link, parts, count, terms, number);
}

/* One with no wire, on which the bytes have arrived and nothing more will. A real one would take a handshake. */
static ob_endpoint *make_fed_endpoint(const uint8_t *bytes, size_t size)
{
    ob_link *link = ob_link_new(&no_transport, &(ob_link_settings){0});
    ob_frame_header header = {.size = (uint32_t)(sizeof(ob_envelope) + size), .kind = OB_FRAME_MESSAGE, .number = 1};
    ob_frame *frame = ob_frame_new(&link->pool, header, header.size);
    memcpy(mempcpy(frame->body, &(ob_envelope){0}, sizeof(ob_envelope)), bytes, size);
    assert_null(ob_inbox_add(link, frame, &(bool){false}));
    ob_link_stop(link, "fed");
    return ob_endpoint_wrap(link);
}

/* How many versions it makes. All memory must be given back. */
static uint64_t feed(const uint8_t *bytes, size_t size)
{
    ob_store_service *service =
        ob_service_new(&(ob_store_service_options){.limit = 1 << 20}, -1, NULL, &(ob_failure){0});
    assert_true(
        ob_service_admit(service, make_fed_endpoint(bytes, size), &(ob_key_identity){OB_STORE_OWNER, "tester"}, -1));
    ob_service_await_threads(service);
    ob_space *space = LIST_FIRST(&service->spaces);
    uint64_t version = space != NULL && space->version > 0 ? space->version - space->least_version + 1 : 0;
    if (space != NULL) {
        assert_true(LIST_EMPTY(&space->pins) && LIST_EMPTY(&space->layered) && space->group == NULL);
        ob_space_clear(space);
    }
    assert_int_equal(service->quota.used, 0);
    ob_store_service_destroy(service);
    return version;
}

static void a_request_that_is_cut_off_has_no_effect(void **state)
{
    (void)state;
    ob_buffer stream = make_stream();
    uint64_t version = 0;
    for (size_t size = 0, end = 0; size <= stream.size; size++) {
        uint64_t next = feed(stream.bytes, size);
        assert_true(next == version || (next == version + 1 && size == end));
        version = next;
        if (size == end && size < stream.size) {
            const ob_store_frame *frame = (const ob_store_frame *)(stream.bytes + end);
            end += sizeof *frame + frame->header_size + frame->payload_size;
        }
    }
    assert_int_equal(version, 4);
    ob_buffer_free(&stream);
}

static void changed_bytes_do_no_harm(void **state)
{
    (void)state;
    ob_buffer stream = make_stream();
    uint8_t *changed = malloc(stream.size);
    uint64_t seed = 11, stopped_early = 0;
    for (int attempt = 0; attempt < 4000; attempt++) {
        memcpy(changed, stream.bytes, stream.size);
        for (uint64_t left = 1 + draw(&seed) % 6; left > 0; left--) {
            bool is_small = draw(&seed) % 2 == 0; /* a small number where a field starts gets furthest */
            size_t at = draw(&seed) % stream.size & (is_small ? ~(size_t)3 : SIZE_MAX);
            changed[at] = (uint8_t)(draw(&seed) % (is_small ? OB_OPCODE_END : 256));
        }
        stopped_early += feed(changed, stream.size) < 4;
    }
    assert_in_range(stopped_early, 400, 3960);
    free(changed);
    ob_buffer_free(&stream);
}

/* As if the link of the handle that was opened last had been cut a minute ago. */
static void make_stale(ob_store_service *service)
{
    pthread_mutex_lock(&service->lock);
    LIST_FIRST(&service->clients)->connection.endpoint->cut_since = ob_now() - 60 * OB_SECOND;
    pthread_mutex_unlock(&service->lock);
}

static void a_stale_client_is_evicted_only_when_it_is_in_the_way(void **state)
{
    (void)state;
    static float values[1000];
    ob_tensor table = vector("x", F32, values, OB_COUNT(values));
    rig *self = rig_start(1, &(ob_store_service_options){.limit = 2 * sizeof values + 2000});
    ob_store *idle = open_store(self->servers, NULL);
    make_stale(self->services[0]);
    ob_store *pinning = open_store(self->servers, NULL);
    expect_ok(ob_store_put(self->store, &table, 1, NULL));
    expect_ok(ob_store_pin_newest(pinning, &(ob_store_pin *){0}));
    expect_ok(ob_store_put(self->store, &table, 1, NULL));
    expect_failure(ob_store_put(self->store, &table, 1, NULL), OB_STORE_FULL, "release pins");
    make_stale(self->services[0]);
    expect_ok(ob_store_put(self->store, &table, 1, NULL));
    expect_failure(ob_store_put(pinning, NULL, 0, NULL), OB_STORE_CLOSED, "has ended");

    ob_evict_over_client_limit(self->services[0], 3, 3);
    measure(idle);
    ob_evict_over_client_limit(self->services[0], 3, 1);
    expect_failure(ob_store_put(idle, NULL, 0, NULL), OB_STORE_CLOSED, "has ended");
    measure(self->store);
    ob_store_close(idle), ob_store_close(pinning);
    rig_stop(self);
}

static void a_stale_client_does_not_keep_the_commit_lock(void **state)
{
    rig *self = *state;
    ob_store *stale = open_store(self->servers, NULL);
    assert_true(ob_operation_ask_first(&(ob_operation){.store = stale}, OB_OPCODE_LOCK, &(ob_params){0}, NULL));
    make_stale(self->services[0]);
    expect_ok(ob_store_put(self->store, NULL, 0, NULL));
    ob_store_close(stale);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_request_that_is_cut_off_has_no_effect),
        cmocka_unit_test(changed_bytes_do_no_harm),
        cmocka_unit_test(a_stale_client_is_evicted_only_when_it_is_in_the_way),
        ON_THREE(a_stale_client_does_not_keep_the_commit_lock),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
