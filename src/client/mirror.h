/* Host memory that kernels can reach: the worker keeps a mirror of it at the same address. */
#pragma once

#include "client/ranges.h"
#include "link/link.h"

/* Gives the worker a mirror of a host range, if it has none, and sets `range->shared`. The caller holds the session's
 * lock, which this may let go of. */
CUresult ob_mirror_share(ob_thread *thread, ob_range *range);

/* The rest run without that lock. */

/* Sends what the program has changed. Called before each run of commands, and after each host function. */
void ob_mirror_publish(void);

ob_status ob_mirror_receive(ob_link *link, const ob_notice *notice);

/* Called once for each context that faults. */
void ob_mirror_explain_fault(CUresult fault);
