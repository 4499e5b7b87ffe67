/* The joined list of GPUs, and CUDA_VISIBLE_DEVICES. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "job/gpus.h"

static void a_joined_index_leads_to_its_server_and_back(void **state)
{
    (void)state;
    const ob_gpu_counts counts = {{2, 0, 3}};
    const ob_gpu_place wanted[] = {{0, 0}, {0, 1}, {2, 0}, {2, 1}, {2, 2}, {2, 3}};
    for (unsigned i = 0; i < OB_COUNT(wanted); i++) {
        ob_gpu_place place = ob_gpus_place(&counts, 3, i);
        assert_int_equal(place.server, wanted[i].server);
        assert_int_equal(place.index, wanted[i].index);
        assert_int_equal(ob_gpus_before(&counts, place.server) + place.index, i);
    }
    assert_int_equal(ob_gpus_before(&counts, 3), 5);
}

static void a_name_is_spelt_as_nvidia_smi_does(void **state)
{
    (void)state;
    const char *uuid = "\x01\x23\x45\x67\x89\xab\xcd\xef\xfe\xdc\xba\x98\x76\x54\x32\x10";
    assert_string_equal(ob_gpu_name_of(uuid, false).text, "GPU-01234567-89ab-cdef-fedc-ba9876543210");
    assert_string_equal(ob_gpu_name_of(uuid, true).text, "MIG-01234567-89ab-cdef-fedc-ba9876543210");
}

static void visible_devices_select_by_index_uuid_and_prefix(void **state)
{
    (void)state;
    static const ob_gpu_name names[] = {{"GPU-aa11"}, {"GPU-ab22"}, {"MIG-cc33"}, {"GPU-aa11"}};
    static const struct {
        const char *visible, *selected;
    } cases[] = {
        {"", ""},           {"2,0", "20"},         {" 1, 3,", "13"},  {"1gpu,0", "10"},       {"0,4,1", "0"},
        {"0,-1,1", "0"},    {"1,1", "11"},         {"GPU-ab22", "1"}, {"GPU-AB,0", "10"},     {"GPU-aa", "0"},
        {"1,GPU-a", "1"},   {"GPU-", ""},          {"GPU-ab223", ""}, {"MIG-c,GPU-ab", "21"}, {"ab22", ""},
        {"4294967296", ""}, {"0,1,2,3,0", "0123"},
    };
    for (size_t i = 0; i < OB_COUNT(cases); i++) {
        int selected[4];
        char digits[OB_COUNT(selected) + 1] = "";
        size_t count = ob_gpus_select(names, OB_COUNT(names), cases[i].visible, selected, OB_COUNT(selected));
        for (size_t j = 0; j < count; j++)
            digits[j] = (char)('0' + selected[j]);
        assert_string_equal(digits, cases[i].selected);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_joined_index_leads_to_its_server_and_back),
        cmocka_unit_test(a_name_is_spelt_as_nvidia_smi_does),
        cmocka_unit_test(visible_devices_select_by_index_uuid_and_prefix),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
