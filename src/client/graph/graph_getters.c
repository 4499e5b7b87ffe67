/* Reading a node's parameters. The worker is always asked, because captures and clones make nodes that we never saw. */
#include "client/graph/graph_draft.h"
#include "client/graph/graph_node_types.h"
#include "client/memory/pool.h"
#include "client/model/device.h"
#include "client/model/function.h"
#include "client/model/graph_record.h"
#include "generated/client_calls.h"

typedef struct reading {
    ob_graph_node wire;
    size_t size;
    _Alignas(16) uint8_t payload[OB_MAX_NODE_PAYLOAD];
} reading;

static CUresult read_node(ob_thread *thread, CUgraphNode node, CUgraphNodeType type, const void *to, reading *read)
{
    if (to == NULL || ob_graph_find_vertex(node) == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result = ob_call_obGraphGet(thread, ob_handle_of(node), type, &read->wire, &read->size, read->payload);
    return result == CUDA_SUCCESS && read->size > sizeof read->payload ? ob_session_refuse_reply(thread->session)
                                                                       : result;
}

/* Copies the payload to the node's own memory, with `more` bytes after it at `*after`. Asking again gives the same
 * place, so earlier answers stay good until the node is changed. Null when that fails. */
static void *keep_payload(CUgraphNode node, const reading *read, size_t more, void ***after)
{
    ob_graph_vertex *vertex = ob_graph_find_vertex(node);
    if (vertex == NULL)
        return NULL;
    size_t padded = ob_align_up(read->size, sizeof(void *));
    vertex->arrays.size = 0;
    uint8_t *kept = ob_buffer_extend(&vertex->arrays, padded + more);
    if (kept != NULL && after != NULL)
        *after = (void **)(kept + padded);
    return kept != NULL ? memcpy(kept, read->payload, read->size) : NULL;
}

static CUresult keep_packed(CUgraphNode node, const reading *read, CUDA_KERNEL_NODE_PARAMS_v3 *kernel)
{
    enum { EXTRA_WORDS = 5 };
    void *bytes = keep_payload(node, read, EXTRA_WORDS * sizeof(void *) + sizeof read->size, &kernel->extra);
    if (bytes == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    void *size = memcpy(kernel->extra + EXTRA_WORDS, &read->size, sizeof read->size);
    void *extra[EXTRA_WORDS] = {CU_LAUNCH_PARAM_BUFFER_POINTER, bytes, CU_LAUNCH_PARAM_BUFFER_SIZE, size,
                                CU_LAUNCH_PARAM_END};
    memcpy(kernel->extra, extra, sizeof extra);
    return CUDA_SUCCESS;
}

static CUresult keep_parameters(ob_thread *thread, CUgraphNode node, const reading *read,
                                CUDA_KERNEL_NODE_PARAMS_v3 *kernel)
{
    ob_function *function;
    thread->target = ob_context_with_handle(ob_handle_of(kernel->ctx));
    CUresult result = ob_function_resolve(thread, kernel->func ? kernel->func : (CUfunction)kernel->kern, &function);
    if (result != CUDA_SUCCESS || function->parameter_count == 0)
        return result;
    if (function->parameters_size != read->size)
        return ob_session_refuse_reply(thread->session);
    uint8_t *bytes = keep_payload(node, read, function->parameter_count * sizeof(void *), &kernel->kernelParams);
    if (bytes == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    for (unsigned i = 0; i < function->parameter_count; i++)
        kernel->kernelParams[i] = bytes + function->parameters[i].offset;
    return CUDA_SUCCESS;
}

/* Turns what the worker sent into what the program would have given. */
static CUresult restore_for_program(ob_thread *thread, CUgraphNode node, CUgraphNodeType type, reading *read)
{
    CUgraphNodeParams *p = &read->wire.params;
    const ob_hold *hold;
    switch (type) {
    case CU_GRAPH_NODE_TYPE_KERNEL:
        p->kernel.kernelParams = p->kernel.extra = NULL;
        return read->wire.packed ? keep_packed(node, read, &p->kernel)
                                 : keep_parameters(thread, node, read, &p->kernel);
    case CU_GRAPH_NODE_TYPE_MEMCPY:
        return ob_graph_draft_restore_copy(&read->wire);
    case CU_GRAPH_NODE_TYPE_HOST:
        if ((hold = ob_hold_with_id(ob_handle_of(p->host.userData))) == NULL)
            return CUDA_ERROR_INVALID_VALUE;
        p->host = (CUDA_HOST_NODE_PARAMS_v2){hold->host.fn, hold->host.userData};
        return CUDA_SUCCESS;
    case CU_GRAPH_NODE_TYPE_GRAPH:
        return ob_graph_record(p->graph.graph, ob_graph_find_vertex(node)) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
    case CU_GRAPH_NODE_TYPE_BATCH_MEM_OP:
        p->memOp.count = read->size / sizeof *p->memOp.paramArray;
        p->memOp.paramArray = keep_payload(node, read, 0, NULL);
        return p->memOp.paramArray != NULL ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
    case CU_GRAPH_NODE_TYPE_MEM_FREE:
        p->free.dptr = ob_pool_address_for_program(p->free.dptr);
        return CUDA_SUCCESS;
    case CU_GRAPH_NODE_TYPE_MEM_ALLOC:
        p->alloc.dptr = ob_pool_address_for_program(p->alloc.dptr);
        p->alloc.accessDescCount = read->size / sizeof *p->alloc.accessDescs;
        ob_locations_from_wire(thread->session, &p->alloc.poolProps.location, 1, sizeof(CUmemLocation), 0);
        ob_locations_from_wire(thread->session, read->payload, read->size, sizeof(CUmemAccessDesc),
                               offsetof(CUmemAccessDesc, location));
        p->alloc.accessDescs = read->size > 0 ? keep_payload(node, read, 0, NULL) : NULL;
        return p->alloc.accessDescs != NULL || read->size == 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
    default:
        return CUDA_SUCCESS;
    }
}

CUresult ob_graph_get_typed(ob_thread *thread, CUgraphNode node, CUgraphNodeType type, void *to, size_t size)
{
    ob_buffer room = {0}; /* too large for the stack of a small thread */
    reading *read = (reading *)ob_buffer_extend(&room, sizeof *read);
    CUresult result = read != NULL ? read_node(thread, node, type, to, read) : CUDA_ERROR_OUT_OF_MEMORY;
    if (result == CUDA_SUCCESS)
        result = restore_for_program(thread, node, type, read);
    if (result == CUDA_SUCCESS)
        memcpy(to, ob_graph_typed_part(&read->wire.params, type), size);
    ob_buffer_free(&room);
    return result;
}

CUresult ob_cuGraphKernelNodeGetAttribute(ob_thread *thread, CUgraphNode hNode, CUkernelNodeAttrID attr,
                                          CUkernelNodeAttrValue *value_out)
{
    if (value_out == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    CUlaunchAttribute attribute = {.id = attr, .value = *value_out};
    CUevent *event = ob_launch_attribute_event(&attribute);
    if (event != NULL)
        *event = NULL; /* the worker would check it */
    CUresult result = ob_submit_obGraphAttribute(thread, OB_WAIT, hNode, false, &attribute);
    if (result == CUDA_SUCCESS)
        *value_out = attribute.value;
    return result;
}

CUresult ob_cuGraphNodeGetType(ob_thread *thread, CUgraphNode hNode, CUgraphNodeType *type)
{
    ob_graph_vertex *vertex = ob_graph_find_vertex(hNode);
    if (vertex != NULL && vertex->has_type && type != NULL) {
        *type = vertex->type;
        return CUDA_SUCCESS;
    }
    CUresult result = ob_call_cuGraphNodeGetType(thread, hNode, type);
    if (result == CUDA_SUCCESS && vertex != NULL && type != NULL) {
        vertex->has_type = true;
        vertex->type = *type;
    }
    return result;
}
