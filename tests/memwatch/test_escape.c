/* An address of pinned or registered memory is found at every offset of data of every size, and nothing else is. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "client/memory/escape.h"

#define DEVICE_ADDRESS UINT64_C(0x410000200000)

/* The first has addresses with two different upper halves, and the second with two different sixth bytes. */
static ob_range ranges[] = {{.base = 0x40a7ffff0000, .size = 1 << 20, .kind = OB_RANGE_PINNED},
                            {.base = 0x55ffffff0000, .size = 1 << 20, .kind = OB_RANGE_REGISTERED}};
static const size_t long_sizes[] = {135, 136, 1000, 4096, 4097};
static ob_session session;

static int watch_ranges(void **unused)
{
    (void)unused;
    return ob_escape_watch(&ranges[0]) && ob_escape_watch(&ranges[1]) ? 0 : -1;
}

/* Of just that size, so that the sanitizers see a read past its end. */
static uint8_t *make_parameters(size_t size)
{
    const uint64_t usual[] = {DEVICE_ADDRESS, 0, 64, UINT64_MAX, 0x4000000040000000 /* two floats */};
    uint8_t *bytes = malloc(size);
    assert_non_null(bytes);
    for (size_t at = 0; at < size; at++)
        bytes[at] = ((const uint8_t *)usual)[at % sizeof usual];
    return bytes;
}

static void expect_found_at_every_offset(size_t size, const ob_range *range, uint64_t address)
{
    for (size_t at = 0; at + sizeof address <= size; at++) {
        uint8_t *bytes = make_parameters(size);
        memcpy(bytes + at, &address, sizeof address);
        ob_buffer bases = {0};
        assert_true(ob_escape_is_possible(bytes, size));
        assert_true(ob_escape_find(&session, bytes, size, false, &bases));
        assert_int_equal(bases.size, sizeof range->base);
        assert_memory_equal(bases.bytes, &range->base, sizeof range->base);
        ob_buffer_free(&bases);
        free(bytes);
    }
}

static void finds_either_end_of_a_range_anywhere(void **unused)
{
    (void)unused;
    enum { SHORT_SIZES = 64 };
    for (size_t i = 0; i < SHORT_SIZES + OB_COUNT(long_sizes); i++) {
        size_t size = i < SHORT_SIZES ? sizeof(uint64_t) + i : long_sizes[i - SHORT_SIZES];
        for (const ob_range *range = ranges; range < ranges + OB_COUNT(ranges); range++) {
            expect_found_at_every_offset(size, range, range->base);
            expect_found_at_every_offset(size, range, range->base + range->size);
        }
    }
}

static void rules_out_usual_parameters_at_a_glance(void **unused)
{
    (void)unused;
    for (size_t size = 1; size <= 4096; size++) {
        uint8_t *bytes = make_parameters(size);
        assert_false(ob_escape_is_possible(bytes, size));
        free(bytes);
    }
}

enum { LONG_SIZE = (20 << 20) + 24, PIECE = 260 << 10 };

/* As a lane does: pieces that begin anywhere, of which some are left out. */
static void *preview_most_pieces(void *bytes)
{
    for (size_t at = 3; at < LONG_SIZE; at += PIECE)
        if (at / PIECE % 5 != 4)
            ob_escape_preview((const uint8_t *)bytes + at, ob_min(PIECE, LONG_SIZE - at));
    return NULL;
}

static void finds_an_address_whoever_searches_its_part(void **unused)
{
    (void)unused;
    const size_t offsets[] = {0, (32 << 10) - 3, PIECE, 4 * PIECE + 1, 5 * PIECE - 4, (2 << 20) - 1, LONG_SIZE - 8};
    uint8_t *bytes = malloc(LONG_SIZE);
    assert_non_null(bytes);
    memset(bytes, 0x55, LONG_SIZE);
    for (size_t i = 0; i < 2 * OB_COUNT(offsets); i++) {
        bool previews_first = i % 2 == 0;
        memcpy(bytes + offsets[i / 2], &ranges[0].base, sizeof(uint64_t));
        ob_buffer bases = {0};
        ob_escape_search search = {&session, bytes, LONG_SIZE, .bases = &bases};
        ob_escape_offer(&search);
        pthread_t lane;
        assert_int_equal(pthread_create(&lane, NULL, preview_most_pieces, bytes), 0);
        if (previews_first) {
            pthread_join(lane, NULL);
            assert_true(search.previewed > LONG_SIZE / 2);
        }
        assert_true(ob_escape_finish(&search));
        assert_int_equal(bases.size, sizeof(uint64_t));
        assert_memory_equal(bases.bytes, &ranges[0].base, sizeof(uint64_t));
        if (!previews_first)
            pthread_join(lane, NULL);
        ob_buffer_free(&bases);
        memset(bytes + offsets[i / 2], 0x55, sizeof(uint64_t));
    }
    free(bytes);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(finds_either_end_of_a_range_anywhere),
                                       cmocka_unit_test(finds_an_address_whoever_searches_its_part),
                                       cmocka_unit_test(rules_out_usual_parameters_at_a_glance)};
    return cmocka_run_group_tests(tests, watch_ranges, NULL);
}
