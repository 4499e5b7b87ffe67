/* Host memory that kernels can reach: the worker keeps a mirror of it at the same address.
 * docs/internals/host-memory.md tells how. The caller holds the client's lock, and the functions that take a thread may
 * pause. */
#pragma once

#include "client/memory/place.h"

/* False if the range lies above the worker's address space, as an arm64 client's may above an x86-64 worker's. */
bool ob_mirror_has_room_for(const ob_thread *thread, const ob_range *range);

/* Gives the worker a mirror of a host or managed range, if it has none. */
CUresult ob_mirror_share(ob_thread *thread, ob_range *range);

/* Call before a launch, which could find in mirrored memory the address of a range that another thread is sharing. */
void ob_mirror_await_opening(const ob_thread *thread);

/* As ob_mirror_share, for memory that the driver has already, such as a __managed__ variable. Its addresses here are
 * reserved, and its first value comes from the worker. */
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

/* The driver's own managed memory comes with a mirror, which is given to its range once there is one. */
CUresult ob_mirror_allocate_managed(ob_thread *thread, size_t size, uint64_t *base, uint32_t *id);
CUresult ob_mirror_page_managed(const ob_thread *thread, ob_range *range, uint32_t id);

/* Call before a copy that will not wait chooses its way. It may give a pinned target its mirror. */
void ob_mirror_settle_target(const ob_thread *thread, ob_place *to);

/* Bracket such a copy into pinned memory that has none. The second takes what the first returned. */
bool ob_mirror_begin_download(const ob_thread *thread, const ob_range *target);
CUresult ob_mirror_end_download(ob_thread *thread, const ob_range *target, bool is_followed, CUresult result);
