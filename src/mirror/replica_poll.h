/* How often a party looks for changes that no call announces, such as a flag that the other is spinning on. */
#pragma once

#include <unistd.h>

#include "base/clock.h"
#include "mirror/replica.h"

/* `last_change` is when either party last changed something. A lively exchange is polled every 50 us, a quiet one every
 * 2 ms, and looking never takes more than a fifth of a core. */
static inline void ob_replica_nap(int64_t last_change, int64_t last_look_took)
{
    size_t quiet_for = (size_t)(ob_now() - last_change);
    size_t nap = ob_min(ob_max(quiet_for / 8, 50 * OB_MICROSECOND), 2 * OB_MILLISECOND);
    usleep((useconds_t)(ob_max(nap, 4 * (size_t)last_look_took) / OB_MICROSECOND));
}
