#include "pair.h"

#include <string.h>

#include "link/core/address.h"

static void reads_addresses_as_people_write_them(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"gpu", "gpu:7"},
        {"gpu:80", "gpu:80"},
        {" Gpu-1.lab:65535\r\n", "Gpu-1.lab:65535"},
        {"TCP://10.0.0.1:0", "10.0.0.1:0"},
        {"::1", "[::1]:7"},
        {"[::1]", "[::1]:7"},
        {"[fe80::1%eth0]:80", "[fe80::1%eth0]:80"},
        {":80", ":80"},
        {"80", ":80"},
    };
    for (size_t i = 0; i < OB_COUNT(cases); i++) {
        ob_address address;
        assert_true(ob_address_parse(cases[i][0], 7, &address));
        assert_string_equal(ob_address_format(&address).text, cases[i][1]);
    }
}

static void refuses_what_is_no_address(void **state)
{
    (void)state;
    char too_long[OB_MAX_HOST + 1] = {0};
    memset(too_long, 'a', OB_MAX_HOST);
    const char *const cases[] = {"",      "gpu:",  "gpu:65536", "gpu:-1",  "gpu:8x",   "gpu:99999999999999999999999",
                                 "a,b",   "a b",   "[::1",      "[::1]80", "[gpu]:80", "http://gpu",
                                 "a:1:2", "$(id)", too_long};
    for (size_t i = 0; i < OB_COUNT(cases); i++) {
        if (ob_address_parse(cases[i], 7, &(ob_address){0}))
            fail_msg("accepted \"%s\"", cases[i]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reads_addresses_as_people_write_them),
        cmocka_unit_test(refuses_what_is_no_address),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
