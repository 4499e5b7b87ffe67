#include "client/memory/memory.h"

#include "base/clock.h"
#include "client/memory/host_memory.h"
#include "client/memory/shareable.h"
#include "client/memory/spares.h"
#include "client/model/capture.h"
#include "client/session/entry.h"
#include "generated/client_calls.h"

#define AMPLE ((size_t)1 << 30)
#define GAUGE_LIFE (10 * OB_SECOND) /* other processes use the device too */

static struct gauge {
    size_t free;
    int64_t good_until;
} gauges[OB_MAX_DEVICES];

void ob_memory_note_free(CUdevice device, size_t free)
{
    gauges[device] = (struct gauge){free, ob_now() + GAUGE_LIFE};
}

void ob_memory_note_taken(CUdevice device, size_t size)
{
    if (device < 0 || device >= OB_MAX_DEVICES)
        return;
    struct gauge *gauge = &gauges[device];
    if (gauge->free >= AMPLE && gauge->free - AMPLE < size) /* frees were not counted, so there may be more */
        gauge->good_until = 0;
    gauge->free -= ob_min(size, gauge->free);
}

bool ob_memory_is_ample(ob_thread *thread, ob_context *context)
{
    CUdevice device = context->facts.device;
    if (ob_now() >= gauges[device].good_until) {
        ob_context *target = thread->target;
        size_t free = 0;
        thread->target = context;
        ob_call_cuMemGetInfo_v2(thread, &free, &(size_t){0});
        thread->target = target;
        ob_memory_note_free(device, free);
    }
    return gauges[device].free >= AMPLE;
}

CUresult ob_memory_note(const ob_memory_facts *facts, ob_node *owner, ob_range **range)
{
    *range = NULL;
    if (facts->type == CU_MEMORYTYPE_HOST || facts->type == CU_MEMORYTYPE_UNIFIED)
        return ob_unsupported("sharing a pool of managed memory between processes");
    if (facts->type != CU_MEMORYTYPE_DEVICE || facts->size == 0)
        return CUDA_SUCCESS;
    ob_memory_note_taken(facts->device, facts->size);
    ob_context *context = ob_context_with_handle(facts->context);
    CUresult result = ob_range_add_device(facts->address, facts->size, OB_RANGE_DEVICE, context, owner, range);
    if (result == CUDA_SUCCESS)
        (*range)->device = facts->device;
    return result;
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

CUresult ob_cuMemGetInfo_v2(ob_thread *thread, size_t *free, size_t *total)
{
    ob_shareable_sweep(thread);
    const ob_context *context = thread->context;
    size_t spare = context != NULL ? ob_spares_size(context->facts.device) : 0;
    CUresult result = ob_call_cuMemGetInfo_v2(thread, free, total);
    if (result == CUDA_SUCCESS && free != NULL && context != NULL) {
        ob_memory_note_free(context->facts.device, *free);
        *free += spare;
    }
    return result;
}

static CUresult note_allocation(ob_thread *thread, CUdeviceptr address, size_t size)
{
    ob_range *range;
    ob_context *context = thread->context;
    CUresult result =
        size > 0 ? ob_range_add_device(address, size, OB_RANGE_DEVICE, context, &context->node, &range) : CUDA_SUCCESS;
    if (result != CUDA_SUCCESS)
        ob_call_cuMemFree_v2(thread, address);
    return result;
}

CUresult ob_cuMemAlloc_v2(ob_thread *thread, CUdeviceptr *dptr, size_t bytesize)
{
    ob_shareable_sweep(thread);
    CUresult result = ob_spares_allocate(thread, dptr, bytesize);
    return result == CUDA_SUCCESS ? note_allocation(thread, *dptr, bytesize) : result;
}

CUresult ob_cuMemAllocPitch_v2(ob_thread *thread, CUdeviceptr *dptr, size_t *pPitch, size_t WidthInBytes, size_t Height,
                               unsigned int ElementSizeBytes)
{
    CUresult result = ob_call_cuMemAllocPitch_v2(thread, dptr, pPitch, WidthInBytes, Height, ElementSizeBytes);
    if (result != CUDA_SUCCESS)
        return result;
    ob_memory_note_taken(thread->context->facts.device, *pPitch * Height);
    return note_allocation(thread, *dptr, *pPitch * Height);
}

/* Waited, because programs rely on the wait for the device that comes with it. */
CUresult ob_cuMemFree_v2(ob_thread *thread, CUdeviceptr dptr)
{
    ob_context *context;
    if (dptr == 0 && ob_context_usable(thread, &context) == CUDA_SUCCESS && !ob_capture_is_any_active() &&
        context->last_work <= context->synced)
        return CUDA_SUCCESS; /* which is how libraries start the context */
    const ob_range *range = ob_range_at(dptr);
    if (range != NULL && range->in_pool != 0)
        return ob_cuMemFreeAsync(thread, dptr, CU_STREAM_LEGACY);
    if (range != NULL && range->kind == OB_RANGE_MANAGED)
        return ob_host_memory_free(thread, dptr, OB_RANGE_MANAGED);
    uint64_t serial = ob_memory_serial(dptr);
    CUresult result = ob_call_cuMemFree_v2(thread, dptr);
    if (result == CUDA_SUCCESS && (range = ob_memory_with_serial(dptr, serial)) != NULL) {
        ob_spares_note_free(range->context, range->size);
        ob_memory_forget(dptr, serial);
    }
    return result;
}

CUresult ob_cuMemGetAddressRange_v2(ob_thread *thread, CUdeviceptr *pbase, size_t *psize, CUdeviceptr dptr)
{
    const ob_range *range = ob_range_at(dptr);
    if (range == NULL || range->kind == OB_RANGE_PART || range->context == NULL)
        return ob_call_cuMemGetAddressRange_v2(thread, pbase, psize, dptr);
    if (pbase != NULL)
        *pbase = range->base;
    if (psize != NULL)
        *psize = range->size;
    return CUDA_SUCCESS;
}
