/* Peers that share the link's version, but speak an earlier or a later format of the library or of the store. */
#include <string.h>

#include "link/pair.h"
#include "store/connection.h"
#include "store/handshake.h"

typedef struct stranger {
    uint32_t introduction[16];
    size_t size;
    ob_link *link;
} stranger;

static void introduce(void *context, ob_link *link)
{
    stranger *self = context;
    self->link = link;
    send_bytes(link, self->introduction, self->size);
}

static void expect_advice_from_hub(uint32_t format, size_t introduction_size, const char *advice)
{
    stranger peer = {{format}, introduction_size, NULL};
    ob_secret key;
    ob_address address;
    ob_link_acceptor *acceptor;
    assert_true(ob_secret_derive(&(ob_secret){"outboard library key"}, &test_key, sizeof test_key, &key));
    assert_true(ob_address_parse("127.0.0.1", 0, &address));
    assert_int_equal(ob_link_acceptor_start(&address, &key, &(ob_link_settings){0}, introduce, &peer, &acceptor, NULL),
                     OB_OK);
    ob_hub *hub;
    ob_endpoint *endpoint;
    assert_int_equal(ob_hub_create(&test_key, sizeof test_key, &hub), OB_RESULT_OK);
    assert_int_equal(ob_hub_connect(hub, ob_address_format(&address).text, OB_FOREVER, &endpoint), OB_RESULT_REFUSED);
    assert_non_null(strstr(ob_last_error(), advice));
    ob_hub_destroy(hub);
    ob_link_acceptor_stop(acceptor);
    ob_link_close(peer.link);
}

static void a_hub_says_which_end_to_upgrade(void **state)
{
    (void)state;
    expect_advice_from_hub(0, 24, "upgrade Outboard there");
    expect_advice_from_hub(0, 8, "upgrade Outboard there");
    expect_advice_from_hub(99, 24, "upgrade Outboard here");
    expect_advice_from_hub(99, 64, "upgrade Outboard here");
}

static void expect_advice_from_store(uint64_t format, const char *advice)
{
    ob_store_service *service;
    ob_key key = {.secret = test_key};
    ob_key_text digits = ob_key_format(&key.secret);
    ob_store_service_options options = {sizeof options, .key = digits.text};
    assert_int_equal(ob_store_service_start(&options, &service), OB_STORE_OK);
    ob_address address;
    ob_store_connection connection = {0};
    assert_true(ob_address_parse(ob_store_service_address(service), 0, &address));
    assert_true(ob_connection_open(&connection, ob_handshake_dial(&address, &key, 0, &(ob_failure){0})));

    ob_buffer hello = {0};
    assert_true(ob_header_begin(&hello, &(ob_params){.number = format, .shard = {0, 1}}, NULL) &&
                ob_header_add(&hello, &(ob_item){.name = "default"}));
    ob_header_seal(&hello, OB_OPCODE_HELLO, 1, 0);
    assert_true(ob_connection_send(&connection, hello.bytes, hello.size) && ob_connection_next(&connection));
    assert_int_equal(connection.frame.kind, OB_STORE_REFUSED);
    assert_non_null(strstr(connection.header.text, advice));

    ob_connection_close(&connection);
    ob_buffer_free(&hello);
    ob_store_service_destroy(service);
}

static void a_store_says_which_end_to_upgrade(void **state)
{
    (void)state;
    expect_advice_from_store(OB_STORE_FORMAT - 1, "upgrade Outboard on the client");
    expect_advice_from_store(OB_STORE_FORMAT + 1, "upgrade Outboard on the server");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_hub_says_which_end_to_upgrade),
        cmocka_unit_test(a_store_says_which_end_to_upgrade),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
