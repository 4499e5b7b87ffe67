/* The rate of one direction of a link, in bytes a second. It is timed where the bytes arrive: from a small message to
 * the end of the large one that was sent right behind it. That needs no common clock, and leaves out both the round
 * trip and the sender's pauses. A receiver that was kept waiting for a processor finds the bytes already there, and so
 * reports too high a rate; the sender's own clock, which can only err the other way, bounds that. The caller locks. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Beyond 10 Gbit/s, copying is what takes the time, and bytes are best left alone. */
#define OB_FAST_LINK 1.4e9

/* A link of 1 Gbit/s or less is never taken for faster than this, however busy its ends are. */
#define OB_SLOW_LINK 3e8

enum { OB_MIN_TIMED = 64 << 10 };

/* The receiver's. It crosses the wire. */
typedef struct ob_link_meter {
    double bytes, seconds; /* in which older timings fade */
    uint64_t total;        /* of all the bytes timed */
} ob_link_meter;

void ob_link_meter_add(ob_link_meter *meter, size_t bytes, int64_t nanoseconds);

/* The sender's. */
typedef struct ob_link_view {
    ob_link_meter meter;
    int64_t changed;
    bool awaits_timing;

    uint64_t sent, sent_when_idle;
    int64_t busy_since;
    double proven; /* the best rate from an idle link to a report, round trip and all */

    unsigned probes;
    int64_t probed_at;

    size_t left_of_trial;
    int64_t tried_at, between_trials;
} ob_link_view;

/* Call just before sending bytes that the receiver times and then reports at once. A sender that never calls this
 * believes the receiver. */
void ob_link_view_note_sending(ob_link_view *view, size_t size, int64_t now);

void ob_link_view_update(ob_link_view *view, const ob_link_meter *reported, int64_t now);

/* Zero before the first timing. Below OB_FAST_LINK until enough bytes say otherwise. */
double ob_link_view_rate(const ob_link_view *view);

/* How many bytes to send for the sake of a timing, of the `size` at hand; usually none. The caller must send them,
 * or call the next function. */
size_t ob_link_view_claim_timing(ob_link_view *view, size_t size, int64_t now);

/* For claimed bytes that turn out not to be needed, as when the cache has them: how many the caller must send all the
 * same. Unless the link has proved fast, that is little or nothing. */
size_t ob_link_view_allow_probe(ob_link_view *view, size_t claimed, int64_t now);

/* Whether this piece of an upload of `total` bytes is part of a *trial*, and so must be timed as it is, neither hashed
 * nor packed. Those make bodies small and ends busy, so that a fast link would never show its rate. */
bool ob_link_view_claim_trial(ob_link_view *view, size_t size, size_t total, int64_t now);
