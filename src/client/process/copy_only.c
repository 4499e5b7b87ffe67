/* For the plug-ins, whose pinned memory would otherwise get mirrors from stale addresses in kernels' parameters. */
#include "client/memory/escape.h"
#include "client/session/entry.h"

/* Says that no kernel will ever use this allocation of pinned memory. Does nothing for a part of one. */
OB_EXPORT void outboard_note_copy_only(const void *base, size_t size)
{
    if (ob_enter(OB_OP_cuMemHostAlloc) == NULL)
        return;
    ob_lock();
    ob_range *range = ob_range_at(ob_handle_of(base));
    if (range != NULL && range->kind == OB_RANGE_PINNED && range->base == ob_handle_of(base) && range->size == size)
        ob_escape_forget(range);
    ob_unlock();
}
