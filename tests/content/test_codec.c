/* Packing, digests, and the rules that choose between them and plain bytes. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>

#include <cmocka.h>

#include "base/clock.h"
#include "base/compiler.h"
#include "content/cost_model.h"
#include "content/digest.h"

#define MIB OB_CONTENT_PIECE
#define GBIT 125e6

static uint8_t source[3 * MIB], packed[MIB];

/* Noise, but for every `stride`th byte, which has one of four values, as the exponents of weights do. */
static void fill(size_t stride, unsigned seed)
{
    for (size_t i = 0; i < MIB; i++)
        source[i] = (uint8_t)(rand_r(&seed) >> 8 & (stride != 0 && i % stride == stride - 1 ? 3 : 255));
}

static void every_size_comes_back(void **state)
{
    ob_codec *codec = *state;
    unsigned seed = 1;
    fill(2, seed);
    for (int round = 0; round < 100; round++) {
        size_t size = round < 4 ? MIB - (size_t)round : 1000 + (size_t)rand_r(&seed) % 20000;
        ob_packing packing = round < 4 || round % 2 ? OB_PACKING_PLANES : OB_PACKING_WHOLE;
        size_t packed_size = ob_codec_pack(codec, packing, source, size, packed);
        assert_in_range(packed_size, 1, size - 1);
        uint8_t *back = malloc(size); /* so that a sanitizer sees a write past the end */
        assert_true(ob_codec_unpack(codec, packing, packed, packed_size, back, size));
        assert_memory_equal(back, source, size);
        assert_false(ob_codec_unpack(codec, packing, packed, packed_size, back, size - 1));
        assert_false(ob_codec_unpack(codec, packing, packed, packed_size - 1, back, size));
        packed[(size_t)rand_r(&seed) % packed_size] ^= 0x55;
        ob_codec_unpack(codec, packing, packed, packed_size, back, size);
        free(back);
    }
}

static ob_packing best_by_sample(ob_codec *codec, size_t size, double *ratio)
{
    double ratios[OB_PACKING_COUNT];
    ob_codec_estimate(codec, source, size, ratios);
    ob_packing best = OB_PACKING_NONE;
    for (ob_packing each = OB_PACKING_WHOLE; each < OB_PACKING_COUNT; each++)
        best = ratios[each] < ratios[best] ? each : best;
    *ratio = ratios[best];
    return best;
}

static void the_sample_finds_the_best_packing(void **state)
{
    ob_codec *codec = *state;
    double ratio;
    fill(0, 1);
    assert_int_equal(best_by_sample(codec, MIB, &ratio), OB_PACKING_NONE);
    assert_int_equal(ob_codec_pack(codec, OB_PACKING_PLANES, source, MIB, packed), 0);
    assert_int_equal(best_by_sample(codec, 3, &ratio), OB_PACKING_NONE);
    for (size_t stride = 2; stride <= 4; stride += 2) {
        fill(stride, 1);
        double ideal = 1 - 0.75 / (double)stride;
        assert_int_equal(best_by_sample(codec, MIB, &ratio), OB_PACKING_PLANES);
        assert_true(ratio > ideal && ratio < ideal + 0.03);
        assert_true((double)ob_codec_pack(codec, OB_PACKING_PLANES, source, MIB, packed) < (ideal + 0.01) * MIB);
    }
    for (size_t i = 101; i < MIB; i++)
        source[i] = source[i - 101];
    assert_int_equal(best_by_sample(codec, MIB, &ratio), OB_PACKING_WHOLE);
}

static void digests_never_change(void **state)
{
    (void)state;
    char text[OB_DIGEST_TEXT];
    ob_digest digest = {0}, parsed;
    for (size_t i = 0; i < sizeof source; i++)
        source[i] = (uint8_t)(i % 251);
    assert_true(ob_digest_add(&digest, source, 2 * MIB + 5));
    ob_digest_format(&digest, text);
    assert_string_equal(text,
                        "c3ab3a137342007c692d7098b3ee9ca6a6b30b08ec20603b0e3f794f5a53e3c5"); /* by Python's hashlib */
    assert_true(ob_digest_parse(text, &parsed) && ob_digest_equal(&parsed, &digest));
    text[10] = 'g';
    assert_false(ob_digest_parse(text, &parsed));
}

static void work_is_done_only_where_it_wins(void **state)
{
    (void)state;
    const struct {
        ob_transfer_facts facts;
        double ratio;
        bool hashes, packs;
    } cases[] = {
        {{MIB, 8 * MIB, GBIT, 8, 8}, 0.67, true, true},
        {{MIB, 8 * MIB, GBIT, 1, 1}, 0.67, true, true},
        {{MIB, 8 * MIB, GBIT, 8, 8}, 0.98, true, false},
        {{MIB, 256 * MIB, 9.4 * GBIT, 8, 8}, 0.67, true, true},
        {{MIB, 256 * MIB, 9.4 * GBIT, 8, 1}, 0.67, false, false}, /* a small server could not keep up */
        {{MIB, MIB, 9.4 * GBIT, 8, 8}, 0.67, false, false},       /* nothing would hide the wait */
        {{MIB, 256 * MIB, 3e9, 8, 8}, 0.01, false, false},
        {{MIB, 256 * MIB, 0, 8, 8}, 0.67, true, true},
    };
    assert_true(ob_cost_hashing_wins(&(ob_transfer_facts){MIB, MIB, OB_SLOW_LINK, 1, 1}, 1e7)); /* a starved thread */
    for (size_t i = 0; i < OB_COUNT(cases); i++) {
        assert_int_equal(ob_cost_hashing_wins(&cases[i].facts, 1.5e9), cases[i].hashes);
        assert_int_equal(ob_cost_packing_wins(&cases[i].facts, 0.7e9, cases[i].ratio), cases[i].packs);
    }
}

/* Sends what the view asks for over a link of that rate, for as long as it asks. Returns how much that was. */
static size_t time_link(ob_link_view *view, double rate, int64_t now)
{
    size_t total = 0;
    for (size_t size; (size = ob_link_view_claim_timing(view, MIB, now)) > 0; total += size) {
        assert_int_equal(ob_link_view_claim_timing(view, MIB, now), 0);
        ob_link_meter meter = view->meter;
        ob_link_meter_add(&meter, size, (int64_t)((double)size / rate * OB_SECOND));
        ob_link_view_update(view, &meter, now);
    }
    return total;
}

static void a_link_is_timed_cheaply_and_again_later(void **state)
{
    (void)state;
    ob_link_view slow = {0}, fast = {0};
    assert_int_equal(time_link(&slow, GBIT / 100, 0), 128 << 10);
    assert_int_equal(time_link(&slow, GBIT / 100, 60 * OB_SECOND), 0);

    assert_in_range(time_link(&fast, 5e9, 0), 4 * MIB, 5 * MIB);
    assert_true(ob_link_view_rate(&fast) > 4.9e9);
    assert_int_equal(time_link(&fast, GBIT, OB_SECOND / 2), 0);
    assert_int_equal(time_link(&fast, GBIT, 2 * OB_SECOND), MIB);
    assert_true(ob_link_view_rate(&fast) < OB_FAST_LINK);
}

/* A cached piece, on a link of that rate and round trip whose receiver always finds the bytes already there. Returns
 * what was sent to time the link. */
static size_t probe_with_a_late_receiver(ob_link_view *view, double rate, int64_t round_trip, int64_t *now)
{
    size_t size = ob_link_view_claim_timing(view, MIB, *now);
    if (size == 0 || (size = ob_link_view_allow_probe(view, size, *now)) == 0)
        return 0;
    ob_link_meter meter = view->meter;
    ob_link_view_note_sending(view, size, *now);
    ob_link_meter_add(&meter, size, (int64_t)size / 5);
    *now += round_trip + (int64_t)((double)size / rate * OB_SECOND);
    ob_link_view_update(view, &meter, *now);
    return size;
}

static void a_late_receiver_does_not_make_a_link_fast(void **state)
{
    (void)state;
    ob_link_view slow = {0}, fast = {0};
    int64_t now = OB_SECOND;
    size_t probed = 0;
    for (int piece = 0; piece < 1000; piece++, now += 5 * OB_MILLISECOND)
        probed += probe_with_a_late_receiver(&slow, GBIT, 0, &now);
    assert_int_equal(probed, 3 * (128 << 10));
    for (int piece = 0; piece < 64; piece++) {
        ob_link_meter meter = slow.meter;
        ob_link_view_note_sending(&slow, MIB, now);
        ob_link_meter_add(&meter, MIB, MIB / 5);
        ob_link_view_update(&slow, &meter, now += (int64_t)(MIB / GBIT * OB_SECOND));
        assert_true(ob_link_view_rate(&slow) <= OB_SLOW_LINK);
    }

    for (int piece = 0; piece < 5; piece++)
        probe_with_a_late_receiver(&fast, 5e9, OB_MILLISECOND / 5, &now);
    assert_true(ob_link_view_rate(&fast) > OB_FAST_LINK);
}

/* Sends an upload of 16 pieces, each packed to 200 kB unless it is part of a trial. Returns how many were. */
static int upload_packable(ob_link_view *view, double rate, int64_t *now)
{
    enum { PIECES = 16, PACKED = 200000, DELAY_OF_A_BODY = 150 * OB_MICROSECOND };
    int tried = 0;
    while (tried < PIECES && ob_link_view_claim_trial(view, MIB, PIECES * MIB, *now))
        tried++;
    for (int sent = 0, burst; sent < PIECES; sent += burst, *now += OB_MILLISECOND) {
        burst = sent < tried ? tried : 1;
        size_t size = sent < tried ? (size_t)tried * MIB : PACKED;
        int64_t time = DELAY_OF_A_BODY + (int64_t)((double)size / rate * OB_SECOND);
        ob_link_meter meter = view->meter;
        ob_link_view_note_sending(view, size, *now);
        ob_link_meter_add(&meter, size, time);
        ob_link_view_update(view, &meter, *now += time);
    }
    return tried;
}

static void packing_does_not_hide_a_fast_link(void **state)
{
    (void)state;
    enum { UPLOADS = 1000 };
    ob_link_view fast = {0}, middling = {0}, slow = {0};
    int64_t now = OB_SECOND;
    for (int i = 0; i < 3; i++)
        upload_packable(&fast, 5e9, &now);
    assert_true(ob_link_view_rate(&fast) > OB_FAST_LINK);
    for (int i = 0; i < 2; i++)
        upload_packable(&fast, GBIT / 10, &now);
    assert_true(ob_link_view_rate(&fast) <= OB_SLOW_LINK);

    int trials = 0;
    for (int i = 0; i < UPLOADS; i++) {
        trials += upload_packable(&middling, 10 * GBIT, &now) > 0;
        assert_int_equal(upload_packable(&slow, GBIT, &now), 0);
    }
    assert_in_range(trials, 1, 15);
    assert_true(ob_link_view_rate(&middling) < OB_FAST_LINK);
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
        cmocka_unit_test(every_size_comes_back),
        cmocka_unit_test(the_sample_finds_the_best_packing),
        cmocka_unit_test(digests_never_change),
        cmocka_unit_test(work_is_done_only_where_it_wins),
        cmocka_unit_test(packing_does_not_hide_a_fast_link),
        cmocka_unit_test(a_link_is_timed_cheaply_and_again_later),
        cmocka_unit_test(a_late_receiver_does_not_make_a_link_fast),
    };
    return cmocka_run_group_tests(tests, borrow, give_back);
}
