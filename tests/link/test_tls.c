/* TLS by itself, between two buffers. In a link, a wrong key is refused before it gets this far. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "link/tls.h"

enum { RECORD_OVERHEAD = 22, FLIGHTS = 3 };

static const char text[] = "what only the two ends may read";
static uint8_t space[2][2 * OB_TLS_SEALED_RECORD], plain[OB_TLS_RECORD];
static ob_tls_buffer up, down;
static ob_tls *client, *server;
static ob_status client_status, server_status;

static void shake_hands(uint8_t servers_last_byte)
{
    up = (ob_tls_buffer){.bytes = space[0], .capacity = sizeof space[0]};
    down = (ob_tls_buffer){.bytes = space[1], .capacity = sizeof space[1]};
    client = ob_tls_new(true, &(ob_secret){.bytes[31] = 1}, &down, &up);
    server = ob_tls_new(false, &(ob_secret){.bytes[31] = servers_last_byte}, &up, &down);
    client_status = server_status = OB_AGAIN;
    for (int i = 0; i < FLIGHTS; i++) {
        client_status = client_status == OB_AGAIN ? ob_tls_handshake(client) : client_status;
        server_status = server_status == OB_AGAIN ? ob_tls_handshake(server) : server_status;
    }
}

static int free_ends(void **state)
{
    (void)state;
    ob_tls_free(client);
    ob_tls_free(server);
    return 0;
}

/* Returns how many bytes that put on the wire. */
static size_t seal_text(void)
{
    up.start = up.end = 0;
    assert_true(ob_tls_seal(client, text, sizeof text));
    assert_null(memmem(up.bytes, up.end, text, sizeof text));
    return up.end;
}

static void another_secret_is_denied_at_both_ends(void **state)
{
    (void)state;
    shake_hands(2);
    assert_int_equal(server_status, OB_DENIED);
    assert_int_equal(client_status, OB_DENIED);
}

static void the_server_chooses_a_key_exchange_and_aes(void **state)
{
    (void)state;
    static const uint8_t x25519_share[] = {0, 51, 0, 36, 0, 29, 0, 32}, tls_1_3[] = {0, 43, 0, 2, 3, 4};
    enum { SESSION_ID_SIZE_AT = 43 };
    shake_hands(1);
    assert_int_equal(client_status, OB_OK);
    assert_int_equal(server_status, OB_OK);
    size_t hello_size = 5 + (size_t)(down.bytes[3] << 8 | down.bytes[4]);
    assert_non_null(memmem(down.bytes, hello_size, x25519_share, sizeof x25519_share));
    assert_non_null(memmem(down.bytes, hello_size, tls_1_3, sizeof tls_1_3));
    assert_memory_equal(&down.bytes[SESSION_ID_SIZE_AT + 1 + down.bytes[SESSION_ID_SIZE_AT]], "\x13\x01", 2);
}

static void a_record_may_come_a_byte_at_a_time_and_keys_change(void **state)
{
    (void)state;
    shake_hands(1);
    ob_tls_set_key_lifetime(client, 2);
    for (int i = 0; i < 100; i++) {
        size_t sealed = seal_text(), size = 0;
        assert_int_equal(sealed > sizeof text + RECORD_OVERHEAD, i > 0 && i % 2 == 0);
        for (up.end = 1; up.end < sealed; up.end++)
            assert_int_equal(ob_tls_unseal(server, plain, &size), OB_AGAIN);
        assert_int_equal(ob_tls_unseal(server, plain, &size), OB_OK);
        assert_int_equal(size, sizeof text);
        assert_memory_equal(plain, text, size);
    }
}

static void a_repeated_record_is_refused(void **state)
{
    (void)state;
    size_t size;
    shake_hands(1);
    seal_text();
    assert_int_equal(ob_tls_unseal(server, plain, &size), OB_OK);
    up.start = 0;
    assert_int_equal(ob_tls_unseal(server, plain, &size), OB_INVALID);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(another_secret_is_denied_at_both_ends, free_ends),
        cmocka_unit_test_teardown(the_server_chooses_a_key_exchange_and_aes, free_ends),
        cmocka_unit_test_teardown(a_record_may_come_a_byte_at_a_time_and_keys_change, free_ends),
        cmocka_unit_test_teardown(a_repeated_record_is_refused, free_ends),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
