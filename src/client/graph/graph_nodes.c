#include "client/graph/graph_nodes.h"

#include "client/graph/bounce.h"
#include "client/graph/graph_draft.h"
#include "client/memory/pool.h"
#include "client/model/capture.h"
#include "client/model/event.h"
#include "client/model/graph_record.h"
#include "client/model/memo.h"
#include "client/model/posting.h"
#include "client/model/ranges.h"
#include "client/session/entry.h"
#include "generated/client_calls.h"

enum { MAX_BODIES = 1 << 20, MAX_POSTED_EDGES = 4096 };

static CUresult record_bodies(ob_graph_vertex *vertex, ob_buffer *bodies, CUDA_CONDITIONAL_NODE_PARAMS *conditional)
{
    vertex->arrays = *bodies;
    *bodies = (ob_buffer){0};
    conditional->phGraph_out = (CUgraph *)vertex->arrays.bytes;
    for (size_t i = 0; i < vertex->arrays.size / sizeof(CUgraph); i++)
        if (ob_graph_record(conditional->phGraph_out[i], vertex) == NULL)
            return CUDA_ERROR_OUT_OF_MEMORY;
    return CUDA_SUCCESS;
}

/* Nodes that never run at the same time may share addresses, so the record is not taken for the whole truth. */
static CUresult record_allocation(const ob_thread *thread, ob_graph_vertex *vertex,
                                  const CUDA_MEM_ALLOC_NODE_PARAMS_v2 *allocation)
{
    ob_range *range;
    if (allocation->bytesize == 0)
        return CUDA_SUCCESS;
    CUresult result =
        ob_range_add_device(thread, allocation->dptr, allocation->bytesize, OB_RANGE_PART, NULL, &vertex->node, &range);
    if (result == CUDA_SUCCESS)
        range->device = allocation->poolProps.location.id;
    return result;
}

static void note_moved_child(ob_graph_vertex *vertex, const CUgraphNodeParams *params)
{
    bool moved =
        params->type == CU_GRAPH_NODE_TYPE_GRAPH && params->graph.ownership != CU_GRAPH_CHILD_GRAPH_OWNERSHIP_CLONE;
    ob_graph *child = moved ? ob_graph_find(params->graph.graph) : NULL;
    if (child != NULL && child->node.owner == NULL && &child->holds != ob_graph_holds(ob_graph_of(vertex))) {
        ob_holds_clear(&child->holds);
        child->is_blank = false;
        ob_registry_set_owner(&child->node, &vertex->node);
    }
}

static unsigned pageable_ends_of(const ob_graph_draft *draft)
{
    return (draft->wire.fetch != 0) | (draft->wire.deliver != 0) << 1;
}

static bool are_usual(const CUgraphEdgeData *edges, size_t count)
{
    for (size_t i = 0; edges != NULL && i < count; i++)
        if (memcmp(&edges[i], &(CUgraphEdgeData){0}, sizeof *edges) != 0)
            return false;
    return true;
}

static CUresult note_added(const ob_thread *thread, CUgraph graph, CUgraphNode node, const ob_graph_draft *draft,
                           const CUgraphEdgeData *edges, size_t count)
{
    CUresult result = ob_graph_record_vertices(graph, &node, 1);
    if (result != CUDA_SUCCESS || node == NULL)
        return result != CUDA_SUCCESS ? result : ob_session_refuse_reply(thread->session);
    ob_graph_vertex *vertex = ob_graph_find_vertex(node);
    ob_graph_note_plain_change(ob_graph_of(vertex), are_usual(edges, count) ? draft->life : 0);
    ob_graph_of(vertex)->nodes++;
    ob_graph_of(vertex)->roots += count == 0;
    vertex->has_type = true;
    vertex->type = draft->wire.params.type;
    vertex->form = draft->form;
    vertex->pageable_ends = pageable_ends_of(draft);
    note_moved_child(vertex, &draft->wire.params);
    return ob_holds_share(ob_graph_holds(ob_graph_of(vertex)), &draft->holds, vertex->node.id);
}

static bool are_distinct_nodes_of(const ob_graph *graph, const CUgraphNode *nodes, size_t count)
{
    static uint64_t list;
    list++;
    for (size_t i = 0; i < count; i++) {
        ob_graph_vertex *vertex = nodes != NULL ? ob_graph_find_vertex(nodes[i]) : NULL;
        if (vertex == NULL || ob_graph_of(vertex) != graph || vertex->listed_in == list)
            return false;
        vertex->listed_in = list;
    }
    return true;
}

/* Names the addition of a node of this family; zero if there is nothing to go by. A graph within another, or one that
 * is being captured, has rules of its own. */
static uint64_t hash_addition(CUgraph handle, const CUgraphNode *dependencies, const CUgraphEdgeData *edges,
                              size_t count, const ob_graph_draft *draft)
{
    ob_graph *graph = ob_graph_find(handle);
    if (draft->family == 0 || graph == NULL || graph->node.owner != NULL || ob_graph_form(graph) == 0 ||
        count > MAX_POSTED_EDGES || !are_usual(edges, count) || !are_distinct_nodes_of(graph, dependencies, count) ||
        (draft->wire.params.type == CU_GRAPH_NODE_TYPE_GRAPH && draft->wire.params.graph.graph == handle))
        return 0;
    return ob_hash(draft->family, &(uint64_t[]){OB_OP_obGraphAdd, edges != NULL}, 2 * sizeof(uint64_t));
}

CUresult ob_graph_add(ob_thread *thread, CUgraphNode *added, CUgraph graph, const CUgraphNode *dependencies,
                      const CUgraphEdgeData *edges, size_t count, CUgraphNodeParams *params, bool typed)
{
    if (added == NULL || params == NULL || ob_graph_find(graph) == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    unsigned body_count = params->type == CU_GRAPH_NODE_TYPE_CONDITIONAL ? params->conditional.size : 0;
    if (body_count > MAX_BODIES)
        return CUDA_ERROR_INVALID_VALUE;
    ob_buffer bodies = {0};
    if (body_count > 0 && ob_buffer_extend(&bodies, body_count * sizeof(CUgraph)) == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;

    ob_graph_draft draft = {.wire = {.params = *params, .typed = typed}};
    ob_handle handle = 0;
    CUdeviceptr address = 0;
    CUresult result = ob_graph_draft_complete(thread, &draft);
    uint64_t addition = result == CUDA_SUCCESS ? hash_addition(graph, dependencies, edges, count, &draft) : 0;
    ob_how how = ob_memo_how(thread, addition);
    if (how == OB_POST)
        result = ob_name_next(thread, &handle);
    if (result == CUDA_SUCCESS)
        result =
            ob_submit_obGraphAdd(thread, how, &handle, ob_handle_of(graph), dependencies, edges, count, &draft.wire,
                                 draft.payload, draft.size, &address, (ob_handle *)bodies.bytes, body_count);
    ob_memo_note(thread, addition, result);
    CUgraphNode node = ob_pointer_to(handle);
    if (result == CUDA_SUCCESS)
        result = note_added(thread, graph, node, &draft, edges, count);
    if (result == CUDA_SUCCESS && params->type == CU_GRAPH_NODE_TYPE_CONDITIONAL)
        result = record_bodies(ob_graph_find_vertex(node), &bodies, &params->conditional);
    if (result == CUDA_SUCCESS && params->type == CU_GRAPH_NODE_TYPE_MEM_ALLOC) {
        params->alloc.dptr = address;
        result = ob_pool_is_for_host(&params->alloc.poolProps)
                     ? ob_pool_stand_in_for_node(thread, &params->alloc)
                     : record_allocation(thread, ob_graph_find_vertex(node), &params->alloc);
    }
    if (result == CUDA_SUCCESS)
        *added = node;
    ob_holds_clear(&draft.holds);
    ob_buffer_free(&bodies);
    return result;
}

/* Whether the node of a plain graph is to have the form that it was made with, in `exec` if that is not null. */
static bool keeps_its_form(const ob_graph_exec *exec, const ob_graph_vertex *vertex, const ob_graph_draft *draft)
{
    ob_graph *graph = ob_graph_of(vertex);
    return draft->life != 0 && draft->family != 0 && vertex->form == draft->form &&
           ob_graph_is_plain(graph, draft->life) &&
           (exec == NULL || (exec->source == graph->node.id && exec->source_form == graph->form));
}

/* Names a change of this form to this node, or to any of its family if the form stays; zero if there is nothing to go
 * by. */
static uint64_t hash_change(CUgraphExec exec_handle, CUgraphNode node, const ob_graph_draft *draft)
{
    const ob_graph_exec *exec = ob_graph_find_exec(exec_handle);
    const ob_graph_vertex *vertex = ob_graph_find_vertex(node);
    if (draft->form == 0 || vertex == NULL || (exec == NULL) != (exec_handle == NULL))
        return 0;
    if (exec == NULL && draft->wire.params.type == CU_GRAPH_NODE_TYPE_GRAPH)
        return 0;
    if (keeps_its_form(exec, vertex, draft))
        return ob_hash(draft->family, &(uint64_t[]){OB_OP_obGraphSet, exec != NULL}, 2 * sizeof(uint64_t));
    uint64_t facts[] = {exec != NULL ? exec->serial : 0, vertex->node.id, vertex->attributes, draft->form};
    return ob_hash(OB_OP_obGraphSet, facts, sizeof facts);
}

static CUresult note_set(CUgraphExec exec_handle, CUgraphNode node, const ob_graph_draft *draft)
{
    ob_graph_exec *exec = ob_graph_find_exec(exec_handle);
    ob_graph_vertex *vertex = ob_graph_find_vertex(node);
    if (vertex == NULL || (exec == NULL) != (exec_handle == NULL))
        return CUDA_ERROR_INVALID_VALUE;
    if (exec == NULL) {
        ob_graph_of(vertex)->is_plain &= draft->life == ob_graph_of(vertex)->life;
        ob_graph_note_form(vertex, draft->form);
        ob_buffer_free(&vertex->kernel);
        bool is_rebuilt = vertex->pageable_ends != pageable_ends_of(draft);
        vertex->pageable_ends = pageable_ends_of(draft);
        vertex->attributes += is_rebuilt;
        if (draft->form == 0 || is_rebuilt)
            ob_graph_note_change(ob_graph_of(vertex));
        if (draft->wire.params.type == CU_GRAPH_NODE_TYPE_GRAPH) {
            ob_registry_remove_owned(&ob_records, &vertex->node);
            ob_graph_note_change(ob_graph_of(vertex));
            note_moved_child(vertex, &draft->wire.params);
        }
    }
    ob_holds *holds = exec != NULL ? &exec->holds : ob_graph_holds(ob_graph_of(vertex));
    ob_holds_drop_node(holds, vertex->node.id);
    return ob_holds_share(holds, &draft->holds, vertex->node.id);
}

static CUresult set(ob_thread *thread, CUgraphExec exec, CUgraphNode node, const CUgraphNodeParams *params, bool typed)
{
    if (params == NULL || ob_graph_find_vertex(node) == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    ob_graph_draft draft = {.wire = {.params = *params, .typed = typed}};
    CUresult result = ob_graph_draft_complete(thread, &draft);
    if (result == CUDA_SUCCESS) {
        uint64_t change = hash_change(exec, node, &draft);
        ob_how how = ob_memo_how(thread, change);
        result = ob_submit_obGraphSet(thread, how, exec, ob_handle_of(node), &draft.wire, draft.payload, draft.size);
        if (how == OB_WAIT)
            ob_memo_note(thread, change, result);
        if (result == CUDA_ERROR_NOT_SUPPORTED && params->type == CU_GRAPH_NODE_TYPE_MEMCPY)
            ob_unsupported("changing whether a copy node's end is pageable memory, in a graph with memory nodes,");
    }
    if (result == CUDA_SUCCESS)
        result = note_set(exec, node, &draft);
    ob_holds_clear(&draft.holds);
    ob_holds_sweep(thread);
    return result;
}

CUresult ob_graph_set(ob_thread *thread, CUgraphNode node, const CUgraphNodeParams *params, bool typed)
{
    return set(thread, NULL, node, params, typed);
}

CUresult ob_graph_set_in_exec(ob_thread *thread, CUgraphExec exec, CUgraphNode node, const CUgraphNodeParams *params,
                              bool typed)
{
    return ob_graph_find_exec(exec) != NULL ? set(thread, exec, node, params, typed) : CUDA_ERROR_INVALID_VALUE;
}

/* Hands `holds` to the graph that a capture was building, if `result` says that it took the node. */
static CUresult note_captured(CUgraph handle, ob_holds *holds, CUresult result)
{
    ob_graph *graph = ob_graph_find(handle);
    if (result == CUDA_SUCCESS && graph != NULL)
        result = ob_holds_share(ob_graph_holds(graph), holds, 0);
    ob_holds_clear(holds);
    return result;
}

CUresult ob_graph_capture_copy(ob_thread *thread, ob_stream *stream, const CUDA_MEMCPY3D *copy)
{
    CUgraph graph = ob_capture_of(stream)->graph;
    CUstream handle = stream->handle;
    ob_context *context = stream->context;
    ob_graph_draft draft = {.wire = {.params.type = CU_GRAPH_NODE_TYPE_MEMCPY, .typed = true}};
    draft.wire.params.memcpy.copyCtx = ob_pointer_to(context->node.id);
    draft.wire.params.memcpy.copyParams = *copy;
    CUresult result = ob_graph_draft_complete(thread, &draft);
    thread->target = context;
    if (result == CUDA_SUCCESS)
        result = ob_call_obGraphCaptureCopy(thread, handle, &draft.wire);
    return ob_stream_note_work(stream, 0, note_captured(graph, &draft.holds, result));
}

CUresult ob_graph_capture_host_function(ob_thread *thread, ob_stream *stream, CUhostFn function, void *data)
{
    CUgraph graph = ob_capture_of(stream)->graph;
    ob_holds holds = {0};
    uint64_t id;
    CUresult result = ob_holds_add_host(thread, &holds, function, data, &id);
    if (result == CUDA_SUCCESS)
        result = ob_submit_obHostCall(thread, ob_stream_how(stream, true), stream->handle, id, false);
    result = note_captured(graph, &holds, result);
    ob_capture_explain(stream, result, &(uint64_t){OB_OP_obHostCall + 1}, 1);
    return ob_stream_note_work(stream, 0, result);
}

static CUresult note_new_attributes(CUgraphNode node, bool is_priority, CUresult result)
{
    ob_graph_vertex *vertex = ob_graph_find_vertex(node);
    if (vertex != NULL) {
        vertex->attributes++;
        ob_graph_note_plain_change(ob_graph_of(vertex), is_priority ? ob_graph_of(vertex)->life : 0);
    }
    return result;
}

/* Any kernel takes a priority that one has taken. Zero if there is nothing to go by. */
static uint64_t hash_priority(CUgraphNode node, int priority)
{
    const ob_graph_vertex *vertex = ob_graph_find_vertex(node);
    if (vertex == NULL || !vertex->has_type || vertex->type != CU_GRAPH_NODE_TYPE_KERNEL ||
        !ob_graph_is_plain(ob_graph_of(vertex), 0))
        return 0;
    uint64_t facts[] = {ob_graph_of(vertex)->life, (uint64_t)priority};
    return ob_hash(OB_OP_obGraphAttribute, facts, sizeof facts);
}

CUresult ob_cuGraphKernelNodeSetAttribute(ob_thread *thread, CUgraphNode hNode, CUkernelNodeAttrID attr,
                                          const CUkernelNodeAttrValue *value)
{
    if (value == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    CUlaunchAttribute attribute = {.id = attr, .value = *value};
    const CUevent *event = ob_launch_attribute_event(&attribute);
    if (event != NULL)
        ob_event_note_foreign_record(*event, true);
    bool is_priority = attr == CU_LAUNCH_ATTRIBUTE_PRIORITY;
    uint64_t setting = is_priority ? hash_priority(hNode, value->priority) : 0;
    CUresult result = ob_submit_obGraphAttribute(thread, ob_memo_how(thread, setting), hNode, true, &attribute);
    ob_memo_note(thread, setting, result);
    /* The driver returns the node's name on the device through this constant argument. */
    CUgraphDeviceNode on_device = attribute.value.deviceUpdatableKernelNode.devNode;
    if (attr == CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE &&
        on_device != value->deviceUpdatableKernelNode.devNode)
        ((CUkernelNodeAttrValue *)value)->deviceUpdatableKernelNode.devNode = on_device;
    return note_new_attributes(hNode, is_priority, result);
}

CUresult ob_cuGraphKernelNodeCopyAttributes(ob_thread *thread, CUgraphNode dst, CUgraphNode src)
{
    return note_new_attributes(dst, false, ob_call_cuGraphKernelNodeCopyAttributes(thread, dst, src));
}
