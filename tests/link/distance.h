/* Makes loopback look like a distant path to the link, by changing what the kernel says of it. OUTBOARD_TEST_DISTANT
 * turns that on for a whole program. */
#pragma once

#include <stdatomic.h>

typedef struct pretended_path {
    atomic_uint round_trip_us; /* 0: nothing is pretended */
    atomic_uint bytes_a_second, retransmitted;
    atomic_bool refuses_bbr;
    atomic_uint requests_for_bbr; /* they never reach the kernel, which need not have it */
} pretended_path;

extern pretended_path test_path;
