/* Host memory that kernels can reach: the worker keeps a mirror of it at the same address. docs/internals/memory.md
 * tells how. The caller holds the client's lock, and the functions that take a thread may pause. */
#pragma once

#include "client/model/ranges.h"

/* False if the range lies above the worker's address space, as an arm64 client's may above an x86-64 worker's. */
bool ob_mirror_has_room_for(const ob_thread *thread, const ob_range *range);

/* Gives the worker a mirror of a host or managed range, if it has none. */
CUresult ob_mirror_share(ob_thread *thread, ob_range *range);

/* The same for memory that the driver has already, such as a __managed__ variable. Its addresses here are reserved,
 * and its first value comes from the worker. */
CUresult ob_mirror_adopt(ob_thread *thread, ob_range *range);

/* Fetches the last changes and ends the mirrors of `owner`, which may be null, and of all that it owns. Call before the
 * worker destroys it. */
CUresult ob_mirror_close_owned(ob_thread *thread, const ob_node *owner);

/* The same for a range that `ob_mirror_share` gave its mirror. With no work outstanding, neither end compares memory,
 * so the cost does not depend on how many other mirrors there are. */
CUresult ob_mirror_close_opened(ob_thread *thread, ob_range *range);

/* Takes its mirror from a range, and returns the id. Both ends still keep the memory alike, but no kernel may use it
 * until the mirror is given to another range at the same addresses, or dropped. */
uint32_t ob_mirror_set_aside(const ob_thread *thread, ob_range *range);
void ob_mirror_give(const ob_thread *thread, ob_range *range, uint32_t id);
void ob_mirror_drop(ob_thread *thread, ob_context *context, uint32_t id);

/* Waits until no other session than that of this call uses the range, and ends their mirrors of it. */
void ob_mirror_recall(ob_thread *thread, ob_range *range);

/* For `range->let_go`: the memory is not touched again. */
void ob_mirror_let_go(ob_range *range);

/* The rest run without that lock. */

/* Sends what the program has changed. Called before each run of commands, and after each host function. */
void ob_mirror_publish(ob_session *session);

ob_status ob_mirror_receive(ob_session *session, const ob_notice *notice);
