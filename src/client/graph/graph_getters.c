/* Reading a node's parameters. The worker is asked, because captures and clones make nodes that we never saw.
 * Programs go through a whole graph, so the first question brings the types and kernels of many nodes. */
#include "client/graph/graph_getters.h"

#include <stdlib.h>

#include "client/graph/graph_draft.h"
#include "client/graph/graph_node_types.h"
#include "client/memory/pool.h"
#include "client/model/device.h"
#include "client/model/function_record.h"
#include "client/model/graph_record.h"
#include "generated/client_calls.h"

typedef struct reading {
    ob_graph_node wire;
    size_t size;
    _Alignas(16) uint8_t payload[OB_MAX_NODE_PAYLOAD];
} reading;

/* What an occupancy depends on besides its arguments, when the worker is asked. Zeroes if that is in doubt. */
typedef struct circumstances {
    uint64_t life, settings, attribute_changes;
} circumstances;

static circumstances circumstances_of(ob_thread *thread)
{
    const ob_context *context = ob_thread_call_context(thread);
    return context != NULL && context->active && thread->session->waiting_threads == 0
               ? (circumstances){context->life, context->settings, ob_attribute_changes}
               : (circumstances){0};
}

/* cuDNN asks for it next. */
static void note_occupancy(const circumstances *asked, const void *wire, int blocks)
{
    ob_graph_node node;
    memcpy(&node, wire, sizeof node);
    const CUDA_KERNEL_NODE_PARAMS_v3 *kernel = &node.params.kernel;
    ob_function *function = ob_record_find(OB_HANDLE_CUfunction, kernel->func);
    if (function != NULL && function->described && asked->life != 0 && function->life == asked->life &&
        asked->attribute_changes == ob_attribute_changes)
        function->last_occupancy = (ob_occupancy){asked->life,
                                                  function->settings + asked->settings,
                                                  kernel->sharedMemBytes,
                                                  (int)(kernel->blockDimX * kernel->blockDimY * kernel->blockDimZ),
                                                  CU_OCCUPANCY_DEFAULT,
                                                  blocks};
}

static void note_description(const circumstances *asked, CUgraphNode node, ob_reader *list)
{
    size_t wire_size, size;
    uint64_t type = ob_get_word(list);
    const void *wire = ob_get_block(list, &wire_size), *payload = ob_get_block(list, &size);
    uint64_t occupancy = ob_get_word(list);
    ob_graph_vertex *vertex = ob_graph_find_vertex(node);
    if (vertex == NULL)
        return;
    vertex->has_type = true;
    vertex->type = (CUgraphNodeType)type;
    ob_buffer_free(&vertex->kernel);
    bool is_whole =
        wire != NULL && payload != NULL && wire_size == sizeof(ob_graph_node) && size <= OB_MAX_NODE_PAYLOAD;
    uint8_t *kept = is_whole ? ob_buffer_extend(&vertex->kernel, wire_size + size) : NULL;
    if (kept != NULL)
        memcpy(mempcpy(kept, wire, wire_size), payload, size);
    if (is_whole && occupancy > 0)
        note_occupancy(asked, wire, (int)(occupancy - 1));
}

static void note_descriptions(const circumstances *asked, const CUgraphNode *nodes, size_t count, uint8_t *bytes,
                              size_t size)
{
    ob_reader list = ob_reader_over(bytes, ob_min(size, OB_MAX_NODE_LIST));
    for (size_t i = 0; i < count && list.at != list.end; i++)
        note_description(asked, nodes[i], &list);
}

CUresult ob_graph_list_and_describe(ob_thread *thread, CUgraph graph, CUgraphNode *nodes, size_t *count)
{
    uint8_t *bytes = malloc(OB_MAX_NODE_LIST);
    size_t room = *count, size = 0;
    circumstances asked = circumstances_of(thread);
    CUresult result =
        bytes != NULL ? ob_call_obGraphList(thread, graph, nodes, count, &size, bytes) : CUDA_ERROR_OUT_OF_MEMORY;
    if (result == CUDA_SUCCESS && (result = ob_graph_record_vertices(graph, nodes, room)) == CUDA_SUCCESS)
        note_descriptions(&asked, nodes, ob_min(*count, room), bytes, size);
    free(bytes);
    return result;
}

static bool is_described(const ob_graph_vertex *vertex)
{
    return vertex->has_type && (vertex->type != CU_GRAPH_NODE_TYPE_KERNEL || vertex->kernel.size > 0);
}

/* Asks about `first` and the nodes around it. A failure shows when the node is asked about by itself. */
static void describe_nodes(ob_thread *thread, const ob_graph_vertex *first)
{
    ob_buffer room = {0};
    CUgraphNode *nodes =
        (CUgraphNode *)ob_buffer_extend(&room, OB_MAX_DESCRIBED_NODES * sizeof(CUgraphNode) + OB_MAX_NODE_LIST);
    if (nodes == NULL)
        return;
    size_t count = 0, size = 0;
    for (const ob_node *node = &first->node; node != NULL && count < OB_MAX_DESCRIBED_NODES / 2; node = node->previous)
        if (node->kind == OB_HANDLE_CUgraphNode && !is_described((const ob_graph_vertex *)node))
            nodes[count++] = ob_pointer_to(node->id);
    for (const ob_node *node = first->node.next; node != NULL && count < OB_MAX_DESCRIBED_NODES; node = node->next)
        if (node->kind == OB_HANDLE_CUgraphNode && !is_described((const ob_graph_vertex *)node))
            nodes[count++] = ob_pointer_to(node->id);
    uint8_t *bytes = (uint8_t *)(nodes + OB_MAX_DESCRIBED_NODES);
    circumstances asked = circumstances_of(thread);
    if (ob_call_obGraphDescribe(thread, nodes, count, &size, bytes) == CUDA_SUCCESS)
        note_descriptions(&asked, nodes, count, bytes, size);
    ob_buffer_free(&room);
}

static CUresult read_node(ob_thread *thread, CUgraphNode node, CUgraphNodeType type, const void *to, reading *read)
{
    const ob_graph_vertex *vertex = ob_graph_find_vertex(node);
    if (to == NULL || vertex == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    if (type == CU_GRAPH_NODE_TYPE_KERNEL && !is_described(vertex))
        describe_nodes(thread, vertex);
    if (type == CU_GRAPH_NODE_TYPE_KERNEL && vertex->kernel.size > 0) {
        read->size = vertex->kernel.size - sizeof read->wire;
        memcpy(&read->wire, vertex->kernel.bytes, sizeof read->wire);
        memcpy(read->payload, vertex->kernel.bytes + sizeof read->wire, read->size);
        return CUDA_SUCCESS;
    }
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
    const ob_graph_vertex *vertex = ob_graph_find_vertex(hNode);
    if (vertex != NULL && !vertex->has_type)
        describe_nodes(thread, vertex);
    if (vertex == NULL || !vertex->has_type || type == NULL)
        return ob_call_cuGraphNodeGetType(thread, hNode, type);
    *type = vertex->type;
    return CUDA_SUCCESS;
}
