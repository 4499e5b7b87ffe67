#include "client/graph/graph_draft.h"

#include "client/graph/bounce.h"
#include "client/kernel/launch.h"
#include "client/kernel/library.h"
#include "client/memory/host_memory.h"
#include "client/memory/place.h"
#include "client/memory/pool.h"
#include "client/model/device.h"
#include "client/model/event.h"
#include "client/model/function.h"
#include "client/model/graph_record.h"
#include "client/session/entry.h"
#include "protocol/cuda/box.h"

/* Once a form or a family is zero it stays so. */
static void mix_into(uint64_t *hash, const void *bytes, size_t size)
{
    *hash = *hash != 0 ? ob_hash(*hash, bytes, size) : 0;
}

static void mix_bytes(ob_graph_draft *draft, const void *bytes, size_t size)
{
    mix_into(&draft->form, bytes, size);
    mix_into(&draft->family, bytes, size);
}

#define WORDS(...) (const uint64_t[]){__VA_ARGS__}, sizeof((const uint64_t[]){__VA_ARGS__})
#define MIX(draft, ...) mix_bytes(draft, WORDS(__VA_ARGS__))

/* For sizes and functions, which count in the family only if they are not `checked`. */
#define MIX_UNLESS(checked, draft, ...)                                                                                \
    ((checked) ? mix_into(&(draft)->form, WORDS(__VA_ARGS__)) : MIX(draft, __VA_ARGS__))

static void mix_context(ob_graph_draft *draft, const ob_thread *thread, CUcontext handle)
{
    ob_context *context;
    if (ob_context_resolve(thread, handle, &context) == CUDA_SUCCESS && context->fault == CUDA_SUCCESS)
        MIX(draft, context->life);
    else if (handle != NULL || thread->context != NULL) /* having none is a form too */
        draft->form = 0;
    if (context != thread->context)
        draft->life = 0;
}

/* For memory that the worker is to reach by its own address. */
static CUresult reach(ob_thread *thread, ob_graph_draft *draft, uint64_t address, size_t size)
{
    ob_place place;
    if (ob_place_find(thread, address, size, &place) != CUDA_SUCCESS || place.kind == OB_PLACE_PAGEABLE)
        return CUDA_ERROR_INVALID_VALUE;
    uint64_t form = ob_place_form(&place);
    if (form != 0)
        MIX(draft, form);
    else
        draft->form = 0;
    if (form != 0 && !ob_place_is_host(&place) &&
        (thread->context == NULL || place.range->device != thread->context->facts.device))
        draft->life = 0;
    return ob_place_share(thread, &place);
}

static CUresult complete_kernel(ob_thread *thread, ob_graph_draft *draft, CUDA_KERNEL_NODE_PARAMS_v3 *kernel)
{
    CUkernel *handle = kernel->func != NULL ? (CUkernel *)&kernel->func : &kernel->kern;
    CUcontext context = kernel->func != NULL ? NULL : kernel->ctx;
    if (*handle == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    ob_function *function;
    bool packed;
    CUresult result = context != NULL ? ob_context_resolve(thread, context, &thread->target) : CUDA_SUCCESS;
    const ob_context *runs_in = context != NULL ? thread->target : kernel->func == NULL ? thread->current : NULL;
    if (result == CUDA_SUCCESS && runs_in != NULL && runs_in->session != thread->session)
        result = ob_unsupported_between_servers("a graph with nodes");
    if (result == CUDA_SUCCESS)
        result = ob_kernel_copy_here(thread, handle);
    if (result == CUDA_SUCCESS)
        result = ob_function_resolve(thread, (CUfunction)*handle, &function);
    thread->target = NULL;
    if (result == CUDA_SUCCESS)
        result = ob_function_pack(thread, function, kernel->kernelParams, kernel->extra, &draft->payload, &draft->size,
                                  &packed);
    if (result != CUDA_SUCCESS)
        return result;
    draft->wire.packed = packed;
    kernel->kernelParams = kernel->extra = NULL;
    mix_context(draft, thread, context);
    ob_launch_shape shape = {{kernel->gridDimX, kernel->gridDimY, kernel->gridDimZ},
                             {kernel->blockDimX, kernel->blockDimY, kernel->blockDimZ},
                             kernel->sharedMemBytes,
                             OB_LAUNCH_PLAIN,
                             packed};
    bool is_plain = draft->life != 0 && ob_launch_is_plain(&shape, draft->size, function, thread->context);
    if (!is_plain)
        draft->life = 0;
    MIX(draft, packed, kernel->func == NULL, function->node.id == ob_handle_of(*handle));
    MIX_UNLESS(is_plain, draft, function->node.id, function->settings, draft->size, ob_hash(0, &shape, sizeof shape));
    return ob_host_memory_scan(thread, draft->payload, draft->size);
}

static bool is_one_row(const ob_box *box)
{
    return box->height == 1 && box->depth == 1 && box->width <= INT32_MAX;
}

/* Replaces a pageable `end` of `box` by a bounce, whose host call is then `*id`. */
static CUresult complete_end(ob_thread *thread, ob_graph_draft *draft, ob_box *box, ob_box_end *end, uint64_t *id)
{
    bool is_linear =
        end->type == CU_MEMORYTYPE_HOST || end->type == CU_MEMORYTYPE_DEVICE || end->type == CU_MEMORYTYPE_UNIFIED;
    if (!is_linear || ob_box_is_empty(box) || end->context != NULL) {
        draft->form = 0;
        return CUDA_SUCCESS;
    }
    MIX(draft, end->type, end->x, end->y, end->z, end->pitch == 0, end->height);
    MIX_UNLESS(is_one_row(box) && end->x == 0 && (end->pitch == 0 || end->pitch == box->width), draft, end->pitch,
               box->width);
    ob_box_end whole = *end;
    ob_box_specify(box, &whole);
    ob_place place;
    if (ob_place_find(thread, ob_box_start(&whole), ob_box_span(box, &whole), &place) != CUDA_SUCCESS)
        return CUDA_ERROR_INVALID_VALUE;
    if (place.kind != OB_PLACE_PAGEABLE || end->type == CU_MEMORYTYPE_DEVICE)
        return reach(thread, draft, place.address, ob_box_span(box, &whole));

    bool has_rows = box->height > 1 || box->depth > 1;
    if ((has_rows && whole.pitch < box->width) || (box->depth > 1 && whole.height < box->height))
        return CUDA_ERROR_INVALID_VALUE;
    draft->family = draft->life = 0;
    const ob_hold *hold;
    CUresult result = ob_holds_add_bounce(thread, &draft->holds, box, end == &box->from, &hold);
    if (result == CUDA_SUCCESS) {
        *id = hold->id;
        *end = (ob_box_end){
            .type = CU_MEMORYTYPE_HOST, .host = ob_handle_of(hold->bounce), .pitch = box->width, .height = box->height};
    }
    return result;
}

static CUresult complete_copy(ob_thread *thread, ob_graph_draft *draft, CUDA_MEMCPY_NODE_PARAMS *node)
{
    ob_box box = {.plain = node->copyParams};
    mix_context(draft, thread, node->copyCtx);
    MIX(draft, node->flags, node->reserved, box.height, box.depth, box.plain.srcLOD, box.plain.dstLOD);
    CUresult result = complete_end(thread, draft, &box, &box.from, &draft->wire.fetch);
    if (result == CUDA_SUCCESS)
        result = complete_end(thread, draft, &box, &box.to, &draft->wire.deliver);
    node->copyParams = box.plain;
    return result;
}

CUresult ob_graph_draft_restore_copy(ob_graph_node *wire)
{
    const ob_hold *from = ob_hold_with_id(wire->fetch), *to = ob_hold_with_id(wire->deliver);
    if ((from == NULL) != (wire->fetch == 0) || (to == NULL) != (wire->deliver == 0))
        return CUDA_ERROR_INVALID_VALUE;
    ob_box box = {.plain = wire->params.memcpy.copyParams};
    if (from != NULL)
        box.from = from->box.from;
    if (to != NULL)
        box.to = to->box.to;
    wire->params.memcpy.copyParams = box.plain;
    return CUDA_SUCCESS;
}

static CUresult complete_fill(ob_thread *thread, ob_graph_draft *draft, const CUDA_MEMSET_NODE_PARAMS_v2 *fill)
{
    if (fill->elementSize == 0 || fill->width == 0 || fill->height == 0) {
        draft->form = 0;
        return CUDA_SUCCESS;
    }
    mix_context(draft, thread, fill->ctx);
    bool value_fits = fill->elementSize >= sizeof fill->value || fill->value >> 8 * fill->elementSize == 0;
    size_t row = ob_array_size(fill->width, fill->elementSize);
    MIX(draft, fill->pitch == 0, fill->elementSize, fill->height, value_fits);
    MIX_UNLESS(fill->height == 1 && row <= INT32_MAX && (fill->pitch == 0 || fill->pitch == row), draft, fill->pitch,
               fill->width);
    return reach(thread, draft, fill->dst, row + ob_box_product(fill->height - 1, fill->pitch));
}

static CUresult complete_host(ob_thread *thread, ob_graph_draft *draft, CUDA_HOST_NODE_PARAMS_v2 *host)
{
    uint64_t id = 0;
    CUresult result = host->fn != NULL ? ob_holds_add_host(thread, &draft->holds, host->fn, host->userData, &id)
                                       : CUDA_ERROR_INVALID_VALUE;
    *host = (CUDA_HOST_NODE_PARAMS_v2){NULL, ob_pointer_to(id)};
    return result;
}

static CUresult complete_child(ob_graph_draft *draft, const CUDA_CHILD_GRAPH_NODE_PARAMS *child)
{
    ob_graph *graph = ob_graph_find(child->graph);
    if (graph == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    draft->form = child->ownership == CU_GRAPH_CHILD_GRAPH_OWNERSHIP_CLONE ? ob_graph_form(graph) : 0;
    if (!ob_graph_is_plain(graph, draft->life))
        draft->life = 0;
    if (draft->life == 0)
        draft->family = 0;
    return ob_holds_share(&draft->holds, ob_graph_holds(graph), 0);
}

static CUresult complete_event(ob_graph_draft *draft, CUevent handle, bool records)
{
    const ob_event *event = ob_record_find(OB_HANDLE_CUevent, handle);
    draft->life = 0;
    if (event != NULL)
        MIX(draft, event->context->life, event->flags);
    else
        draft->form = 0;
    if (records)
        ob_event_note_foreign_record(handle, true);
    return CUDA_SUCCESS;
}

static CUresult check_array(const void *array, size_t count, size_t element_size)
{
    bool fits = ob_array_size(count, element_size) <= OB_MAX_NODE_PAYLOAD;
    return fits && (array != NULL || count == 0) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static CUresult complete_batch(ob_thread *thread, ob_graph_draft *draft, const CUDA_BATCH_MEM_OP_NODE_PARAMS_v2 *batch)
{
    CUresult result = check_array(batch->paramArray, batch->count, sizeof *batch->paramArray);
    mix_context(draft, thread, batch->ctx);
    draft->life = 0;
    MIX(draft, batch->flags);
    for (unsigned i = 0; result == CUDA_SUCCESS && i < batch->count; i++) {
        CUstreamBatchMemOpParams *operation = &batch->paramArray[i];
        const CUdeviceptr *address = ob_graph_operation_address(operation);
        bool is_wide = operation->operation == CU_STREAM_MEM_OP_WAIT_VALUE_64 ||
                       operation->operation == CU_STREAM_MEM_OP_WRITE_VALUE_64;
        if (operation->operation == CU_STREAM_MEM_OP_WAIT_VALUE_32 ||
            operation->operation == CU_STREAM_MEM_OP_WAIT_VALUE_64)
            ob_model_of(thread)->graphs_wait_for_values = true;
        MIX(draft, operation->operation, address != NULL ? operation->waitValue.flags : operation->memoryBarrier.flags);
        if (address != NULL)
            result = reach(thread, draft, *address, is_wide ? sizeof(uint64_t) : sizeof(uint32_t));
    }
    return result;
}

static CUresult complete_allocation(ob_thread *thread, ob_graph_draft *draft, CUDA_MEM_ALLOC_NODE_PARAMS_v2 *node)
{
    draft->form = 0;
    ob_locations_to_wire(thread->session, &node->poolProps.location, 1, sizeof(CUmemLocation), 0);
    CUresult result = check_array(node->accessDescs, node->accessDescCount, sizeof *node->accessDescs);
    size_t size = node->accessDescCount * sizeof *node->accessDescs;
    if (result != CUDA_SUCCESS || size == 0)
        return result;
    ob_buffer_reset(&thread->scratch);
    uint8_t *accesses = ob_buffer_extend(&thread->scratch, size);
    if (accesses == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    node->accessDescs = memcpy(accesses, node->accessDescs, size);
    ob_locations_to_wire(thread->session, accesses, size, sizeof(CUmemAccessDesc), offsetof(CUmemAccessDesc, location));
    return CUDA_SUCCESS;
}

/* The driver insists that the bytes past the first `used` of the union be zero. */
static CUresult mix_unused(ob_graph_draft *draft, size_t used, CUresult result)
{
    const CUgraphNodeParams *params = &draft->wire.params;
    mix_bytes(draft, params, offsetof(CUgraphNodeParams, reserved1));
    used += offsetof(CUgraphNodeParams, reserved1);
    mix_bytes(draft, (const uint8_t *)params + used, sizeof *params - used);
    return result;
}

static CUresult complete(ob_thread *thread, ob_graph_draft *draft)
{
    CUgraphNodeParams *p = &draft->wire.params;
    switch (p->type) {
    case CU_GRAPH_NODE_TYPE_EMPTY:
        return mix_unused(draft, 0, CUDA_SUCCESS);
    case CU_GRAPH_NODE_TYPE_KERNEL:
        return mix_unused(draft, sizeof p->kernel, complete_kernel(thread, draft, &p->kernel));
    case CU_GRAPH_NODE_TYPE_MEMCPY:
        return mix_unused(draft, sizeof p->memcpy, complete_copy(thread, draft, &p->memcpy));
    case CU_GRAPH_NODE_TYPE_MEMSET:
        return mix_unused(draft, sizeof p->memset, complete_fill(thread, draft, &p->memset));
    case CU_GRAPH_NODE_TYPE_HOST:
        return mix_unused(draft, sizeof p->host, complete_host(thread, draft, &p->host));
    case CU_GRAPH_NODE_TYPE_GRAPH:
        return mix_unused(draft, sizeof p->graph, complete_child(draft, &p->graph));
    case CU_GRAPH_NODE_TYPE_WAIT_EVENT:
        return mix_unused(draft, sizeof p->eventWait, complete_event(draft, p->eventWait.event, false));
    case CU_GRAPH_NODE_TYPE_EVENT_RECORD:
        return mix_unused(draft, sizeof p->eventRecord, complete_event(draft, p->eventRecord.event, true));
    case CU_GRAPH_NODE_TYPE_BATCH_MEM_OP:
        return mix_unused(draft, sizeof p->memOp, complete_batch(thread, draft, &p->memOp));
    case CU_GRAPH_NODE_TYPE_EXT_SEMAS_SIGNAL:
    case CU_GRAPH_NODE_TYPE_EXT_SEMAS_WAIT:
        return ob_unsupported("a graph node for external semaphores");
    case CU_GRAPH_NODE_TYPE_MEM_ALLOC:
        return complete_allocation(thread, draft, &p->alloc);
    case CU_GRAPH_NODE_TYPE_MEM_FREE:
        draft->form = 0;
        p->free.dptr = ob_pool_address_for_driver(p->free.dptr);
        return CUDA_SUCCESS;
    default:
        draft->form = 0;
        return CUDA_SUCCESS;
    }
}

CUresult ob_graph_draft_complete(ob_thread *thread, ob_graph_draft *draft)
{
    draft->form = draft->family = 1 + draft->wire.typed;
    draft->life = thread->context != NULL ? thread->context->life : 0;
    CUresult result = complete(thread, draft);
    ob_context *context;
    if (draft->form == 0 || ob_context_usable(thread, &context) != CUDA_SUCCESS)
        draft->family = draft->life = 0;
    mix_into(&draft->family, WORDS(thread->context != NULL ? thread->context->life : 0));
    return result;
}
