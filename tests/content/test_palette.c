/* Arrays with few distinct values: they come back exactly, in about as many bits as they hold. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>

#include <cmocka.h>

#include "base/compiler.h"
#include "content/cost_model.h"
#include "content/palette.h"

#define MIB OB_CONTENT_PIECE

static uint8_t source[MIB], packed[MIB];
static ob_palette work;

typedef struct array {
    unsigned width, levels;
    unsigned colors; /* each has `levels` values of its own */
    size_t plane;    /* elements of one color in a row */
    unsigned step;   /* the most that a level differs from the last of its color; zero for no order */
} array;

static void fill(const array *shape, unsigned seed)
{
    unsigned levels[3] = {0};
    for (size_t i = 0; i < MIB / shape->width; i++) {
        unsigned color = i / shape->plane % shape->colors, random = (unsigned)rand_r(&seed) >> 4;
        unsigned step = shape->step > 0 ? shape->levels + random % (2 * shape->step + 1) - shape->step : random;
        levels[color] = (levels[color] + step) % shape->levels;
        double wide = (levels[color] - 0.37 * shape->levels + 0.3 * color) / 57.3;
        float narrow = (float)wide;
        uint16_t half = (uint16_t)(0x3000 + 15 * levels[color] + 5 * color);
        memcpy(source + i * shape->width,
               shape->width == 8   ? (void *)&wide
               : shape->width == 4 ? (void *)&narrow
                                   : &half,
               shape->width);
    }
}

/* As an upload on a slow link would. */
static size_t round_trip(ob_codec *codec, size_t size, ob_packing *packing)
{
    size_t packed_size = size;
    *packing = ob_cost_pack(codec, &(ob_transfer_facts){size, size, 1e4, 1, 1}, source, packed, &packed_size);
    if (*packing == OB_PACKING_NONE)
        return size;
    uint8_t *back = malloc(size); /* so that a sanitizer sees a write past the end */
    assert_true(ob_codec_unpack(codec, *packing, packed, packed_size, back, size));
    assert_memory_equal(back, source, size);
    assert_false(ob_codec_unpack(codec, *packing, packed, packed_size, back, size - 1));
    assert_false(ob_codec_unpack(codec, *packing, packed, packed_size - 1, back, size));
    free(back);
    return packed_size;
}

static void an_array_takes_the_bits_that_it_holds(void **state)
{
    const struct {
        array shape;
        double bits;
    } cases[] = {
        {{4, 256, 3, 224 * 224, 0}, 8.2},  {{4, 256, 3, 224 * 224, 15}, 5.3},
        {{2, 256, 3, 224 * 224, 15}, 5.3}, {{8, 256, 3, 224 * 224, 15}, 5.5},
        {{4, 256, 3, 1, 15}, 5.7},         {{4, 256, 3, 32 * 32, 15}, 5.9},
        {{8, 10, 1, 1, 0}, 3.6},           {{4, 2, 1, 1, 0}, 1.4},
        {{4, 1000, 1, 1, 0}, 10.7},
    };
    for (size_t i = 0; i < OB_COUNT(cases); i++) {
        ob_packing packing;
        fill(&cases[i].shape, 1);
        double bits = 8.0 * cases[i].shape.width * (double)round_trip(*state, MIB, &packing) / MIB;
        if (packing != OB_PACKING_PALETTE || bits > cases[i].bits)
            fail_msg("case %zu takes %.2f bits, in packing %d", i, bits, packing);
    }
}

static void a_misleading_sample_costs_no_bytes(void **state)
{
    unsigned seed = 1;
    ob_packing packing;
    fill(&(array){4, 100, 1, 1, 0}, seed);
    for (size_t i = 0; i < MIB; i++)
        if (i % (MIB / 4) >= 4096)
            source[i] = (uint8_t)(rand_r(&seed) >> 8 & (i % 4 == 3 ? 3 : 255));
    double ratios[OB_PACKING_COUNT];
    ob_codec_estimate(*state, source, MIB, ratios);
    assert_true(ratios[OB_PACKING_PALETTE] < 0.3);
    assert_in_range(round_trip(*state, MIB, &packing), 1, MIB * 0.95);
    assert_int_not_equal(packing, OB_PACKING_PALETTE);
}

/* Whatever the width is taken to be, and with the values that floats compare wrongly: NaNs and both zeroes. */
static void any_array_comes_back(void **state)
{
    (void)state;
    static const uint64_t odd[] = {0, UINT64_C(1) << 63, UINT64_C(1) << 31, UINT64_MAX, UINT64_MAX - 1, 0x7fc00001};
    unsigned seed = 1;
    for (unsigned round = 0; round < 60; round++) {
        array shape = {2U << rand_r(&seed) % 3, 1 + rand_r(&seed) % (round % 2 ? 300 : 4000), 1 + rand_r(&seed) % 3,
                       1 + rand_r(&seed) % (round % 3 ? 3 : 20000), rand_r(&seed) % 4};
        fill(&shape, round);
        size_t size = round < 6 ? MIB - round : (size_t)rand_r(&seed) % (round < 20 ? 20 : 200000);
        memcpy(source + size / 16 * 8, odd, sizeof odd);
        unsigned width = round % 4 == 3 ? 2 : shape.width;
        assert_true(ob_palette_split(&work, width, source, size, SIZE_MAX));
        uint8_t *back = malloc(ob_max(size, 1));
        assert_true(ob_palette_join(&work, width, back, size));
        assert_memory_equal(back, source, size);
        for (ob_palette_stream each = 0; each < OB_PALETTE_STREAMS; each++) {
            work.sizes[each]++;
            assert_false(ob_palette_join(&work, width, back, size));
            if (--work.sizes[each] == 0)
                continue;
            work.sizes[each]--;
            assert_false(ob_palette_join(&work, width, back, size));
            work.sizes[each]++;
        }
        work.streams[OB_PALETTE_DIRECTORY][rand_r(&seed) % 8] ^= (uint8_t)(1 << rand_r(&seed) % 8);
        ob_palette_join(&work, width, back, size);
        free(back);
    }
}

static void a_rank_outside_its_palette_is_refused(void **state)
{
    (void)state;
    fill(&(array){4, 10, 1, 1, 0}, 1);
    assert_true(ob_palette_split(&work, 4, source, 4000, SIZE_MAX));
    work.streams[OB_PALETTE_LOW][999] = 10;
    assert_false(ob_palette_join(&work, 4, packed, 4000));
}

static int borrow(void **state)
{
    return (*state = ob_codec_borrow()) == NULL;
}

static int give_back(void **state)
{
    ob_codec_return(*state);
    return 0;
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_array_takes_the_bits_that_it_holds),
        cmocka_unit_test(a_misleading_sample_costs_no_bytes),
        cmocka_unit_test(any_array_comes_back),
        cmocka_unit_test(a_rank_outside_its_palette_is_refused),
    };
    return cmocka_run_group_tests(tests, borrow, give_back);
}
