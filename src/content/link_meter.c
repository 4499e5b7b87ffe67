#include "content/link_meter.h"

#include <float.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/compiler.h"

#define HORIZON 32e6 /* bytes after which an earlier timing counts for little */
#define ENOUGH 4e6   /* bytes that settle a rate */
#define SHARE_FOR_TIMING 0.005
#define PROOF_OF_SPEED 2e8
#define BEYOND_PROOF 4 /* how far above the proven rate the receiver is believed */
#define BETWEEN_PROBES (10 * OB_SECOND)

#define WORTH_A_TRIAL 4e8
#define FIRST_BETWEEN_TRIALS (20 * OB_MILLISECOND)

enum { FIRST_TIMING = 128 << 10, EARLY_PROBES = 3, TRIAL = 8 << 20 };

void ob_link_meter_add(ob_link_meter *meter, size_t bytes, int64_t nanoseconds)
{
    if (bytes < OB_MIN_TIMED)
        return;
    double kept = HORIZON / (HORIZON + (double)bytes);
    meter->bytes = meter->bytes * kept + (double)bytes;
    meter->seconds = meter->seconds * kept + (double)(nanoseconds + 1) / OB_SECOND;
    meter->total += bytes;
}

void ob_link_view_note_sending(ob_link_view *view, size_t size, int64_t now)
{
    if (size < OB_MIN_TIMED)
        return;
    if (view->sent == view->meter.total) {
        view->sent_when_idle = view->sent;
        view->busy_since = now;
    }
    view->sent += size;
}

void ob_link_view_update(ob_link_view *view, const ob_link_meter *reported, int64_t now)
{
    if (!(reported->total > view->meter.total && reported->bytes > 0 && reported->seconds > 0))
        return;
    view->meter = *reported;
    view->changed = now;
    view->awaits_timing = false;
    if (reported->total > view->sent || now <= view->busy_since)
        return;
    double shown = (double)(reported->total - view->sent_when_idle) * OB_SECOND / (double)(now - view->busy_since);
    if (shown > view->proven)
        view->proven = shown;
}

/* Zero but in tests, which must not depend on how busy their machine is. */
static double pretended_rate(void)
{
    static _Atomic int64_t rate = -1;
    if (rate < 0) {
        const char *text = getenv("OUTBOARD_TEST_LINK_RATE");
        rate = text != NULL ? llabs(strtoll(text, NULL, 10)) : 0;
    }
    return (double)rate;
}

static double highest_credible_rate(const ob_link_view *view)
{
    if (view->meter.bytes < ENOUGH)
        return OB_SLOW_LINK;
    if (view->sent == 0)
        return DBL_MAX;
    return view->proven < PROOF_OF_SPEED ? OB_SLOW_LINK : view->proven * BEYOND_PROOF;
}

double ob_link_view_rate(const ob_link_view *view)
{
    if (pretended_rate() > 0)
        return pretended_rate();
    double rate = view->meter.bytes > 0 ? view->meter.bytes / view->meter.seconds : 0,
           most = highest_credible_rate(view);
    if (view->proven >= OB_FAST_LINK && rate > OB_SLOW_LINK && rate < view->proven)
        rate = view->proven;
    return rate < most ? rate : most;
}

size_t ob_link_view_claim_timing(ob_link_view *view, size_t size, int64_t now)
{
    if (view->awaits_timing || size < OB_MIN_TIMED || pretended_rate() > 0)
        return 0;
    double rate = ob_link_view_rate(view), age = (double)(now - view->changed) / OB_SECOND;
    view->awaits_timing = rate == 0 || (view->meter.bytes < ENOUGH && rate >= OB_SLOW_LINK) ||
                          (age > 1 && age * SHARE_FOR_TIMING > (double)size / rate);
    if (!view->awaits_timing)
        return 0;
    return rate == 0 ? ob_min(size, FIRST_TIMING) : size;
}

size_t ob_link_view_allow_probe(ob_link_view *view, size_t claimed, int64_t now)
{
    if (view->proven >= PROOF_OF_SPEED)
        return claimed;
    if (view->probes >= EARLY_PROBES && now - view->probed_at < BETWEEN_PROBES) {
        view->awaits_timing = false;
        return 0;
    }
    view->probes++;
    view->probed_at = now;
    return ob_min(claimed, FIRST_TIMING);
}

/* On a link that is just what it seemed, each trial waits twice as long as the one before. */
bool ob_link_view_claim_trial(ob_link_view *view, size_t size, size_t total, int64_t now)
{
    double rate = ob_link_view_rate(view);
    if (total < TRIAL || rate <= OB_SLOW_LINK || rate >= OB_FAST_LINK || view->proven < WORTH_A_TRIAL ||
        pretended_rate() > 0)
        return false;
    if (view->left_of_trial == 0) {
        if (now - view->tried_at < view->between_trials)
            return false;
        view->left_of_trial = TRIAL;
        view->tried_at = now;
        view->between_trials = view->between_trials > 0 ? 2 * view->between_trials : FIRST_BETWEEN_TRIALS;
    }
    view->left_of_trial -= ob_min(size, view->left_of_trial);
    return true;
}
