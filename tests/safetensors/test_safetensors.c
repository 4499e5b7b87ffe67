#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "store/safetensors/safetensors.h"

#define TENSOR(name, dtype, shape, offsets)                                                                            \
    "\"" name "\":{\"dtype\":\"" dtype "\",\"shape\":" shape ",\"data_offsets\":" offsets "}"

static ob_status parse_text(const char *json, uint64_t data_size, ob_error *error)
{
    uint64_t length = strlen(json);
    char *bytes = malloc(8 + length);
    mempcpy(mempcpy(bytes, &length, 8), json, length);
    ob_safetensors header;
    ob_status status = ob_safetensors_parse(bytes, 8 + length, 8 + length + data_size, &header, error);
    ob_safetensors_free(&header);
    free(bytes);
    return status;
}

static void refuses_bad_headers_and_says_why(void **state)
{
    (void)state;
    static const struct {
        const char *json;
        uint64_t data_size;
        const char *cause;
    } cases[] = {
        {"", 0, "empty"},
        {"[]", 0, "not one object"},
        {"{} x", 0, "JSON is wrong"},
        {"{\"a\":", 0, "unexpected end"},
        {"{'a':1}", 0, "wrong at byte 1"},
        {"{\"a\":{\"b\":1,\"\\u0062\":2}}", 0, "'b' twice"},
        {"{\"a\":[\"\\u0000\"]}", 0, "NUL"},
        {"{\"\\ud800\":1}", 0, "surrogate"},
        {"{\"a\\u0000b\":1}", 0, "NUL"},
        {"{\"\xc0\x80\":1}", 0, "UTF-8"},
        {"{\"a\":[[[[[[[[[[[[[[[[[[1]]]]]]]]]]]]]]]]]]}", 0, "too deep"},
        {"{\"a\":1}", 0, "needs a dtype"},
        {"{\"__metadata__\":{\"a\":1}}", 0, "not a string"},
        {"{" TENSOR("a", "U8", "[1]", "[0,1]") "," TENSOR("a", "U8", "[1]", "[0,1]") "}", 1, "twice"},
        {"{" TENSOR("a", "U8", "[2]", "[0,2]") "," TENSOR("b", "U8", "[1]", "[1,2]") "}", 2, "overlaps"},
        {"{" TENSOR("a", "U8", "[1]", "[1,2]") "}", 2, "gap"},
        {"{" TENSOR("a", "U8", "[4]", "[0,4]") "}", 3, "cut off"},
        {"{" TENSOR("a", "U8", "[4]", "[0,4]") "}", 5, "after its last"},
        {"{" TENSOR("a", "Q4", "[1]", "[0,1]") "}", 1, "unknown dtype 'Q4'"},
        {"{" TENSOR("a", "F4", "[3]", "[0,2]") "}", 2, "do not match"},
        {"{" TENSOR("a", "U8", "[-1]", "[0,1]") "}", 1, "not a count"},
        {"{" TENSOR("a", "U8", "[1.0]", "[0,1]") "}", 1, "not a count"},
        {"{" TENSOR("a", "U8", "[0,18446744073709551617]", "[0,0]") "}", 0, "not a count"},
        {"{" TENSOR("a", "U8", "[0,9223372036854775808]", "[0,0]") "}", 0, "not a count"},
        {"{" TENSOR("a", "U8", "[4294967296,4294967296]", "[0,0]") "}", 0, "do not match"},
        {"{" TENSOR("a", "U8", "[1]", "[1,0]") "}", 1, "a start and an end"},
        {"{\"__metadata__\":{\"outboard.v1.type:a\":\"5 128 1 9\"}," TENSOR("a", "U8", "[1]", "[0,1]") "}", 1,
         "entry in the metadata"},
    };
    for (size_t i = 0; i < OB_COUNT(cases); i++) {
        ob_error error = {0};
        if (parse_text(cases[i].json, cases[i].data_size, &error) != OB_INVALID ||
            !strstr(error.message, cases[i].cause))
            fail_msg("%s gave '%s'", cases[i].json, error.message);
    }
}

static void refuses_more_values_than_any_header_needs(void **state)
{
    (void)state;
    enum { SIZE = 42000000 };
    char *json = malloc(SIZE + 1), *at = stpcpy(json, "{\"a\":[");
    for (; at < json + SIZE - 4; at += 2)
        at[0] = '0', at[1] = ',';
    memcpy(at, "0]}", 4);
    ob_error error;
    assert_int_equal(parse_text(json, 0, &error), OB_INVALID);
    assert_non_null(strstr(error.message, "too many entries"));
    free(json);
}

static void never_writes_what_it_would_refuse(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"a", "'a' twice"}, {"\xc0\x80", "not UTF-8"}, {"__metadata__", "cannot name"}};
    for (size_t i = 0; i < OB_COUNT(cases); i++) {
        ob_safetensors_tensor two[] = {{.name = "a", .type = {1, 8, 1}}, {.name = cases[i][0], .type = {1, 8, 1}}};
        ob_buffer bytes = {0};
        ob_error error;
        assert_int_equal(ob_safetensors_format(&(ob_safetensors){.tensors = two, .count = 2}, &bytes, &error),
                         OB_INVALID);
        assert_non_null(strstr(error.message, cases[i][1]));
        assert_int_equal(bytes.size, 0);
    }
}

static void keeps_sizes_that_a_double_cannot_hold(void **state)
{
    (void)state;
    const char *json = "{" TENSOR("a", "U8", "[9007199254740993]", "[0,9007199254740993]") "}  ";
    assert_int_equal(parse_text(json, 9007199254740993, NULL), OB_OK);
    assert_int_equal(parse_text(json, 9007199254740992, NULL), OB_INVALID);
}

static const char data[] = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
static const int64_t three[] = {3}, two_by_three[] = {2, 3}, none[] = {4, 0};
static ob_safetensors_tensor tensors[] = {
    {.name = "bytes", .type = {1, 8, 1}, .ndim = 1, .shape = three, .data = data},
    {.name = "../\"caf\xc3\xa9\"\n", .type = {4, 16, 1}, .ndim = 2, .shape = two_by_three, .data = data + 1},
    {.name = "scalar", .type = {2, 64, 1}, .data = data + 2},
    {.name = "empty", .type = {2, 32, 1}, .ndim = 2, .shape = none},
    {.name = "complex128", .type = {5, 128, 1}, .ndim = 1, .shape = three, .data = data + 3},
    {.name = "odd fp4", .type = {17, 4, 1}, .ndim = 1, .shape = three, .data = data + 4},
};
static ob_safetensors sample = {tensors, OB_COUNT(tensors), &(ob_safetensors_note){"format", "pt"}, 1, NULL};

static void reads_back_what_it_wrote(void **state)
{
    (void)state;
    int fd = memfd_create("tensors", 0);
    ob_safetensors read;
    assert_int_equal(ob_safetensors_write(fd, &sample, NULL), OB_OK);
    assert_int_equal(ob_safetensors_read(fd, "tensors", &read, NULL), OB_OK);
    assert_int_equal(read.metadata_count, 1);
    assert_string_equal(ob_safetensors_metadata(&read, "format"), "pt");
    size_t matched = 0;
    for (const ob_safetensors_tensor *got = read.tensors; got < read.tensors + read.count; got++) {
        for (const ob_safetensors_tensor *put = tensors; put < tensors + OB_COUNT(tensors); put++) {
            if (strcmp(got->name, put->name) != 0)
                continue;
            char bytes[sizeof data];
            assert_memory_equal(&got->type, &put->type, sizeof got->type);
            assert_int_equal(got->ndim, put->ndim);
            assert_memory_equal(got->shape, put->shape, got->ndim * sizeof(int64_t));
            assert_int_equal(got->offset * 8 % got->type.bits, 0);
            assert_int_equal(ob_safetensors_read_tensor(fd, got, bytes, NULL), OB_OK);
            assert_memory_equal(bytes, put->data, put->size);
            matched++;
        }
    }
    assert_int_equal(matched, OB_COUNT(tensors));
    ob_safetensors_free(&read);

    for (off_t size = lseek(fd, 0, SEEK_END) - 1; size >= 0; size--) {
        assert_int_equal(ftruncate(fd, size), 0);
        assert_int_equal(ob_safetensors_read(fd, "tensors", &read, NULL), OB_INVALID);
        ob_safetensors_free(&read);
    }
    close(fd);
}

static void a_damaged_header_never_points_outside_the_file(void **state)
{
    (void)state;
    ob_buffer good = {0};
    assert_int_equal(ob_safetensors_format(&sample, &good, NULL), OB_OK);
    uint64_t file_size = good.size;
    for (size_t i = 0; i < OB_COUNT(tensors); i++)
        file_size += tensors[i].size;
    uint8_t *bytes = malloc(good.size);
    unsigned seed = 1, accepted = 0;
    for (int round = 0; round < 5000; round++) {
        static const char likely[] = "0123456789-,:[]{}\"\\ e";
        memcpy(bytes, good.bytes, good.size);
        for (int change = rand_r(&seed) % 3; change >= 0; change--)
            bytes[rand_r(&seed) % good.size] = round % 4 == 0 ? rand_r(&seed) : likely[rand_r(&seed) % sizeof likely];
        ob_safetensors header;
        if (ob_safetensors_parse(bytes, good.size, file_size, &header, NULL) == OB_OK) {
            accepted++;
            for (size_t i = 0; i < header.count; i++)
                assert_in_range(header.tensors[i].size, 0, file_size - header.tensors[i].offset);
        }
        ob_safetensors_free(&header);
    }
    assert_in_range(accepted, 1, 2500);
    free(bytes);
    ob_buffer_free(&good);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(refuses_bad_headers_and_says_why),
        cmocka_unit_test(refuses_more_values_than_any_header_needs),
        cmocka_unit_test(never_writes_what_it_would_refuse),
        cmocka_unit_test(keeps_sizes_that_a_double_cannot_hold),
        cmocka_unit_test(reads_back_what_it_wrote),
        cmocka_unit_test(a_damaged_header_never_points_outside_the_file),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
