#include "client/memory/memory.h"

#include "client/memory/host_memory.h"
#include "client/memory/pool_carving.h"
#include "client/memory/shareable.h"
#include "client/memory/virtual_memory.h"
#include "client/model/backlog.h"
#include "client/model/capture.h"
#include "client/model/device.h"
#include "client/model/headroom.h"
#include "client/model/memo.h"
#include "client/model/spares.h"
#include "client/session/entry.h"
#include "generated/client_calls.h"

enum { PITCH_STEP = 512 };

CUresult ob_memory_note(ob_thread *thread, const ob_memory_facts *facts, ob_node *owner, ob_range **range)
{
    *range = NULL;
    if (facts->type == CU_MEMORYTYPE_HOST || facts->type == CU_MEMORYTYPE_UNIFIED)
        return ob_unsupported("sharing a pool of managed memory between processes");
    if (facts->type != CU_MEMORYTYPE_DEVICE || facts->size == 0)
        return CUDA_SUCCESS;
    CUdevice device = ob_device_from_wire(thread->session, facts->device);
    ob_device_note_taken(device, facts->size);
    ob_context *context = ob_context_with_handle(facts->context);
    CUresult result = ob_range_add_device(thread, facts->address, facts->size, OB_RANGE_DEVICE, context, owner, range);
    if (result == CUDA_SUCCESS)
        (*range)->device = device;
    return result;
}

CUresult ob_cuMemGetInfo_v2(ob_thread *thread, size_t *free, size_t *total)
{
    ob_shareable_sweep(thread);
    const ob_context *context = thread->context;
    size_t spare = context != NULL ? ob_spares_size(thread, context->facts.device) : 0;
    CUresult result = ob_call_cuMemGetInfo_v2(thread, free, total);
    if (result == CUDA_SUCCESS && free != NULL && context != NULL) {
        ob_device_note_free(context->facts.device, *free);
        *free += spare;
    }
    return result;
}

static CUresult note_allocation(ob_thread *thread, CUdeviceptr address, size_t size)
{
    ob_range *range;
    ob_context *context = thread->context;
    CUresult result = size > 0
                          ? ob_range_add_device(thread, address, size, OB_RANGE_DEVICE, context, &context->node, &range)
                          : CUDA_SUCCESS;
    if (result != CUDA_SUCCESS)
        ob_submit_cuMemFree_v2(thread, OB_WAIT, address);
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
    uint64_t name = ob_memo_name(thread, OB_OP_cuMemAllocPitch_v2), row[] = {WidthInBytes, ElementSizeBytes};
    uint64_t proof = ob_hash(name, row, sizeof row);
    size_t pitch = ob_align_up(WidthInBytes, PITCH_STEP), size;
    bool is_known = name != 0 && pPitch != NULL && Height > 0 && !__builtin_mul_overflow(pitch, Height, &size) &&
                    ob_memo_is_proven(thread, proof);
    CUresult result = is_known
                          ? ob_cuMemAlloc_v2(thread, dptr, size)
                          : ob_call_cuMemAllocPitch_v2(thread, dptr, pPitch, WidthInBytes, Height, ElementSizeBytes);
    if (result == CUDA_SUCCESS && is_known)
        *pPitch = pitch;
    if (result != CUDA_SUCCESS || is_known || pPitch == NULL)
        return result;
    if (name != 0 && *pPitch == pitch && pitch > 0)
        ob_memo_prove(thread, proof);
    ob_device_note_taken(thread->context->facts.device, *pPitch * Height);
    return note_allocation(thread, *dptr, *pPitch * Height);
}

/* Programs rely on the wait for the device that comes with a free, so there must be nothing left to wait for. */
static bool may_free_late(ob_thread *thread, const ob_range *range, CUdeviceptr address)
{
    const ob_model *model = ob_model_of(thread);
    ob_context *context;
    if (range == NULL || range->base != address || range->kind != OB_RANGE_DEVICE || range->opens > 0 ||
        ob_context_usable(thread, &context) != CUDA_SUCCESS || range->node.owner != &context->node ||
        ob_capture_is_any_active() || model->shares_memory || !ob_headroom_is_little(range->device, range->size))
        return false;
    bool has_waited = model->last_free.life == context->life && model->last_free.work == ob_stream_latest_work() &&
                      thread->session->waiting_threads == 0;
    return has_waited || ob_backlog_is_clear(thread, NULL);
}

CUresult ob_cuMemFree_v2(ob_thread *thread, CUdeviceptr dptr)
{
    ob_context *context;
    if (dptr == 0 && ob_context_usable(thread, &context) == CUDA_SUCCESS && !ob_capture_is_any_active())
        return CUDA_SUCCESS; /* which is how libraries start the context */
    if (ob_arenas_hold(dptr))
        return ob_carved_free_now(thread, dptr);
    const ob_range *range = ob_range_at(dptr);
    if (range != NULL && range->in_pool != 0)
        return ob_cuMemFreeAsync(thread, dptr, CU_STREAM_LEGACY);
    if (range != NULL && range->kind == OB_RANGE_MANAGED)
        return ob_host_memory_free(thread, dptr, OB_RANGE_MANAGED);
    uint64_t serial = ob_memory_serial(dptr), work = ob_stream_latest_work();
    ob_how how = ob_post_if(may_free_late(thread, range, dptr));
    CUresult result = ob_submit_cuMemFree_v2(thread, how, dptr);
    if (result != CUDA_SUCCESS || (range = ob_memory_with_serial(dptr, serial)) == NULL)
        return result;
    if (how == OB_WAIT && range->context != NULL && range->size >= OB_GRANULE) { /* a smaller one's may not wait */
        ob_model_of(thread)->last_free.life = range->context->life;
        ob_model_of(thread)->last_free.work = work;
    }
    ob_memory_forget(dptr, serial);
    return CUDA_SUCCESS;
}

CUresult ob_cuMemGetAddressRange_v2(ob_thread *thread, CUdeviceptr *pbase, size_t *psize, CUdeviceptr dptr)
{
    const ob_range *range = ob_range_at(dptr);
    ob_context *context;
    bool is_mapping = range != NULL && range->kind == OB_RANGE_PART && ob_mappings_overlap(dptr, 1) &&
                      ob_context_usable(thread, &context) == CUDA_SUCCESS;
    if (!is_mapping &&
        (range == NULL || range->kind == OB_RANGE_PART || (range->context == NULL && range->arena == NULL)))
        return ob_call_cuMemGetAddressRange_v2(thread, pbase, psize, ob_carved_address_for_driver(thread, dptr));
    if (pbase != NULL)
        *pbase = range->base;
    if (psize != NULL)
        *psize = range->size;
    return CUDA_SUCCESS;
}
