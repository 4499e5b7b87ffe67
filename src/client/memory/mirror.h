/* Host memory that kernels can reach: the worker keeps a mirror of it at the same address. docs/internals/memory.md
 * tells how. The caller holds the session's lock, and the functions that take a thread may pause. */
#pragma once

#include "client/model/ranges.h"
#include "link/link.h"

/* Pinned and registered ranges that have no mirror. */
extern _Atomic size_t ob_unshared_host_ranges;

/* False if the range lies above the worker's address space, as an arm64 client's may above an x86-64 worker's. */
bool ob_mirror_has_room_for(const ob_range *range);

/* Gives the worker a mirror of a host or managed range, if it has none, and sets `range->shared`. */
CUresult ob_mirror_share(ob_thread *thread, ob_range *range);

/* The same for memory that the driver has already, such as a __managed__ variable. Its addresses here are reserved,
 * and its first value comes from the worker. */
CUresult ob_mirror_adopt(ob_thread *thread, ob_range *range);

/* Fetches the last changes and ends the mirrors of `owner`, which may be null, and of all that it owns. Call before the
 * worker destroys it. */
CUresult ob_mirror_close_owned(ob_thread *thread, const ob_node *owner);

/* The same for a range that `ob_mirror_share` gave its mirror. With no work outstanding, neither end compares memory,
 * so the cost does not depend on how many other mirrors there are. */
CUresult ob_mirror_close_opened(ob_thread *thread, const ob_range *range);

/* For `range->let_go`: the memory is not touched again. */
void ob_mirror_let_go(ob_range *range);

/* The rest run without that lock. */

bool ob_mirror_exists(void);

/* Sends what the program has changed. Called before each run of commands, and after each host function. */
void ob_mirror_publish(void);

ob_status ob_mirror_receive(ob_link *link, const ob_notice *notice);

/* Called once for each context that faults. */
void ob_mirror_explain_fault(CUresult fault);
