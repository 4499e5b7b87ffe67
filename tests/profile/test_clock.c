/* A worker's times come out near the true ones, however its clock is set and however it drifts. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>

#include <cmocka.h>

#include "base/clock.h"
#include "client/profile/clock.h"

#define ONE_WAY (10 * OB_MILLISECOND)

static int64_t skew, parts_per_million;

static int64_t there(int64_t here)
{
    return here + skew + here / 1000000 * parts_per_million;
}

static void sample(ob_worker_clock *clock, int64_t asked, int64_t queued_up, int64_t queued_down)
{
    int64_t arrived = asked + ONE_WAY + queued_up;
    ob_worker_clock_sample(clock, asked, there(arrived), arrived + ONE_WAY + queued_down);
}

static int64_t error_at(ob_worker_clock *clock, int64_t here)
{
    int64_t start = there(here), end = start + 5;
    ob_worker_clock_translate(clock, &start, &end);
    assert_int_equal(end - start, 5);
    return llabs(start - here);
}

static void follows_drift_over_a_link_that_is_mostly_queued(void **unused)
{
    (void)unused;
    unsigned seed = 1;
    for (parts_per_million = -80; parts_per_million <= 80; parts_per_million += 80) {
        skew = 1000 * OB_SECOND * parts_per_million + 1000000 * OB_SECOND;
        ob_worker_clock clock = {0};
        sample(&clock, OB_SECOND, 0, 0);
        for (int64_t now = 2 * OB_SECOND, i = 0; now < 600 * OB_SECOND; now += 100 * OB_MILLISECOND, i++) {
            int64_t up = rand_r(&seed) % (50 * OB_MILLISECOND), down = rand_r(&seed) % (5 * OB_MILLISECOND);
            sample(&clock, now, i % 10 == 0 ? 0 : up, i % 10 == 5 ? 0 : down);
            assert_in_range(error_at(&clock, now), 0, 250 * OB_MICROSECOND);
        }
    }
}

static void a_correction_makes_no_work_overlap(void **unused)
{
    (void)unused;
    parts_per_million = 0;
    ob_worker_clock clock = {0};
    sample(&clock, OB_SECOND, 0, 8 * OB_MILLISECOND); /* which makes work look 4 ms late */
    assert_int_equal(error_at(&clock, OB_SECOND), 4 * OB_MILLISECOND);
    sample(&clock, OB_SECOND + 20 * OB_MILLISECOND, 0, 0);
    int64_t last_end = 0, now = OB_SECOND + 10;
    for (int i = 0; i < 10000; i++, now += 3 * OB_MICROSECOND) {
        int64_t start = there(now), end = start + 2 * OB_MICROSECOND;
        ob_worker_clock_translate(&clock, &start, &end);
        assert_true(start >= last_end);
        last_end = end;
    }
    assert_int_equal(error_at(&clock, now), 0);
}

static void starts_over_when_a_machine_has_slept(void **unused)
{
    (void)unused;
    parts_per_million = 0;
    ob_worker_clock clock = {0};
    for (int64_t now = OB_SECOND; now <= 3 * OB_SECOND; now += OB_SECOND) {
        skew += now == 2 * OB_SECOND ? 3600 * OB_SECOND : -7200 * OB_SECOND;
        sample(&clock, now, 0, 0);
        assert_int_equal(error_at(&clock, now), 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(follows_drift_over_a_link_that_is_mostly_queued),
                                       cmocka_unit_test(a_correction_makes_no_work_overlap),
                                       cmocka_unit_test(starts_over_when_a_machine_has_slept)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
