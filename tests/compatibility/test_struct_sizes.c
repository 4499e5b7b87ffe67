/* Every public struct that begins with its size, as programs of the first release and of later ones pass it. */
#include <outboard/memory_events.h>
#include <outboard/store.h>
#include <stdlib.h>
#include <string.h>

#include "library/peers.h"

#define KEY "00112233445566778899aabbccddeeff00112233445566778899aabbccddeeff"

enum { LATER_FIELDS = 24 };

typedef enum direction { GIVEN, FILLED } direction;

static peers ends;
static ob_store_service *service;
static ob_store *store;
static ob_memory_cache *cache;
static float number = 1;
static const ob_tensor scalar = {"x", &number, .type = {OB_TYPE_FLOAT, 32, 1}};

/* In a block of just that size, so that ASan sees any access beyond it. */
static uint8_t *resized(const void *model, size_t model_size, size_t size)
{
    uint8_t *copy = calloc(size, 1);
    memcpy(copy, model, ob_min(model_size, size));
    memcpy(copy, &size, sizeof size);
    return copy;
}

static void try_sizes(size_t first_size, direction way, bool (*is_taken)(void *), const void *model, size_t size)
{
    uint8_t *first = resized(model, size, first_size), *unset = resized(model, size, first_size);
    uint8_t *later = resized(model, size, size + LATER_FIELDS), *used = resized(model, size, size + LATER_FIELDS);
    memset(unset, 0, sizeof size);
    used[size + LATER_FIELDS - 1] = 1;
    assert_true(is_taken(first));
    assert_true(is_taken(later));
    assert_false(is_taken(unset));
    assert_int_equal(is_taken(used), way == FILLED); /* a wish that cannot be met is refused, never ignored */
    assert_int_equal(used[size + LATER_FIELDS - 1], way == GIVEN);
    assert_memory_equal(first, &first_size, sizeof size);
    assert_memory_equal(later, &(size_t){size + LATER_FIELDS}, sizeof size);
    free(first);
    free(unset);
    free(later);
    free(used);
}

/* The number is the struct's size in the release that brought it. Never change one. */
#define TRY_SIZES(type, first_size, way, is_taken, ...)                                                                \
    try_sizes(first_size, way, is_taken, &(type){sizeof(type), __VA_ARGS__}, sizeof(type))

static bool sends(void *message)
{
    return ob_endpoint_send(ends.client, message, PATIENCE_MS, NULL) == OB_RESULT_OK;
}

static bool receives(void *message)
{
    OK(send_payload(ends.server, "four", 4, PATIENCE_MS));
    return ob_endpoint_receive(ends.client, PATIENCE_MS, message) == OB_RESULT_OK &&
           ((ob_incoming *)message)->payload_size == 4;
}

static void the_links_structs_can_grow(void **state)
{
    (void)state;
    ends = open_peers(NULL, NULL, false);
    TRY_SIZES(ob_outgoing, 56, GIVEN, sends, .channel = 1);
    TRY_SIZES(ob_incoming, 64, FILLED, receives, .id = 0);
    close_peers(&ends);
}

static bool starts(void *options)
{
    ob_store_service *another;
    bool started = ob_store_service_start(options, &another) == OB_STORE_OK;
    if (started)
        ob_store_service_destroy(another);
    return started;
}

static bool opens(void *options)
{
    ob_store *another;
    bool opened = ob_store_open(options, &another) == OB_STORE_OK;
    if (opened)
        ob_store_close(another);
    return opened;
}

static bool puts_scalar(void *call)
{
    return ob_store_put(store, &scalar, 1, call) == OB_STORE_OK && ((ob_store_call *)call)->version > 0;
}

static bool updates(void *update)
{
    return ob_store_send(store, &scalar, 1, update, NULL) == OB_STORE_OK;
}

static bool measures(void *usage)
{
    return ob_store_measure(store, usage) == OB_STORE_OK && ((ob_store_usage *)usage)->tensors == 1;
}

static void the_stores_structs_can_grow(void **state)
{
    (void)state;
    OK(ob_store_service_start(&(ob_store_service_options){sizeof(ob_store_service_options), .key = KEY}, &service));
    const char *address = ob_store_service_address(service);
    OK(ob_store_open(&(ob_store_options){sizeof(ob_store_options), .servers = address, .key = KEY}, &store));
    TRY_SIZES(ob_store_service_options, 96, GIVEN, starts, .key = KEY);
    TRY_SIZES(ob_store_options, 56, GIVEN, opens, .servers = address, .key = KEY);
    TRY_SIZES(ob_store_call, 48, GIVEN, puts_scalar, .flags = 0);
    TRY_SIZES(ob_store_update, 40, GIVEN, updates, .rule = OB_UPDATE_ADD);
    TRY_SIZES(ob_store_usage, 40, FILLED, measures, .version = 0);
    ob_store_close(store);
    ob_store_service_destroy(service);
}

static void *register_pages(void *context, void *address, size_t size)
{
    (void)context, (void)size;
    return address;
}

static void deregister(void *context, void *handle)
{
    (void)context, (void)handle;
}

static bool creates(void *options)
{
    ob_memory_cache *made = ob_memory_cache_create(options);
    if (made == NULL)
        return false;
    ob_memory_cache_destroy(cache);
    cache = made;
    return true;
}

static bool counts(void *figures)
{
    return ob_memory_cache_count(cache, figures) && ((ob_memory_cache_counts *)figures)->misses == 1;
}

static void the_caches_structs_can_grow(void **state)
{
    (void)state;
    TRY_SIZES(ob_memory_cache_options, 48, GIVEN, creates, .register_pages = register_pages, .deregister = deregister);
    ob_memory_cache_release(cache, ob_memory_cache_acquire(cache, &number, sizeof number));
    TRY_SIZES(ob_memory_cache_counts, 40, FILLED, counts, .hits = 0);
    ob_memory_cache_destroy(cache);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_links_structs_can_grow),
        cmocka_unit_test(the_stores_structs_can_grow),
        cmocka_unit_test(the_caches_structs_can_grow),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
