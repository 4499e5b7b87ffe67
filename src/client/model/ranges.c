#include "client/model/ranges.h"

#include <stdlib.h>

#include "base/sorted.h"
#include "client/session/records.h"
#include "client/session/window.h"

_Atomic size_t ob_ranges_on_client;

static ob_sorted by_end;
static uint64_t last_serial;
static ob_range *last_found; /* one call often asks for an address several times */

ob_range *ob_range_from(uint64_t address)
{
    return ob_sorted_above(&by_end, address);
}

ob_range *ob_range_at(uint64_t address)
{
    if (last_found != NULL && address - last_found->base < last_found->size)
        return last_found;
    ob_range *range = ob_range_from(address);
    return range != NULL && range->base <= address ? last_found = range : NULL;
}

static void unlist_range(ob_node *node)
{
    ob_range *range = (ob_range *)node;
    if (range->size > 0) /* else it was never listed */
        ob_sorted_remove(&by_end, range->base + range->size);
    last_found = NULL;
    if (range->let_go != NULL)
        range->let_go(range);
    ob_ranges_on_client -= ob_range_is_on_client(range);
}

static const ob_record_hooks range_hooks = {.removed = unlist_range};

void ob_range_remove(ob_range *range)
{
    if (!ob_record_is_removed(&range->node))
        ob_registry_remove(&ob_records, &range->node);
}

ob_range *ob_range_add(const ob_thread *thread, uint64_t base, size_t size, ob_range_kind kind, ob_context *context,
                       ob_node *owner)
{
    for (ob_range *stale; (stale = ob_range_from(base)) != NULL && stale->base < base + size;)
        ob_range_remove(stale);
    if (base + size <= base)
        return NULL;
    ob_range *range = ob_record_ensure(OB_RECORD_RANGE, base, sizeof *range, owner, &range_hooks);
    if (range == NULL)
        return NULL;
    if (!ob_sorted_add(&by_end, base + size, range)) {
        ob_range_remove(range);
        return NULL;
    }
    range->base = base;
    range->size = size;
    range->kind = kind;
    range->session = thread->session;
    ob_ranges_on_client += ob_range_is_on_client(range);
    range->context = ob_context_root(context);
    range->device = context != NULL ? context->facts.device : 0;
    range->serial = ++last_serial;
    return range;
}

CUresult ob_range_add_device(const ob_thread *thread, uint64_t base, size_t size, ob_range_kind kind,
                             ob_context *context, ob_node *owner, ob_range **range)
{
    *range =
        ob_window_claim(thread->session, base, size) ? ob_range_add(thread, base, size, kind, context, owner) : NULL;
    return *range != NULL ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

bool ob_ranges_cover(const ob_thread *thread, uint64_t address, size_t size)
{
    for (;;) {
        const ob_range *range = ob_range_at(address);
        if (range == NULL ||
            !(ob_range_is_on_client(range) ? ob_range_has_mirror(thread, range) : range->session == thread->session))
            return false;
        if (ob_range_holds(range, address, size))
            return true;
        if (range->kind == OB_RANGE_DEVICE || range->context != NULL) /* only mappings join up */
            return false;
        size -= range->base + range->size - address;
        address = range->base + range->size;
    }
}

uint64_t ob_memory_serial(CUdeviceptr base)
{
    const ob_range *range = ob_range_at(base);
    return range != NULL && range->base == base ? range->serial : 0;
}

ob_range *ob_memory_with_serial(CUdeviceptr base, uint64_t serial)
{
    ob_range *range = ob_range_at(base);
    return range != NULL && range->serial == serial ? range : NULL;
}

void ob_memory_forget(CUdeviceptr base, uint64_t serial)
{
    ob_range *range = ob_memory_with_serial(base, serial);
    if (range != NULL)
        ob_range_remove(range);
}
