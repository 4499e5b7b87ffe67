/* Graphs as wholes: their life, their lists of nodes, and their edges. */
#include <stdio.h>

#include "client/graph/bounce.h"
#include "client/graph/graph_getters.h"
#include "client/model/capture.h"
#include "client/model/graph_record.h"
#include "client/model/posting.h"
#include "client/session/records.h"
#include "generated/client_calls.h"

CUresult ob_cuGraphCreate(ob_thread *thread, CUgraph *phGraph, unsigned int flags)
{
    CUresult result = phGraph != NULL ? ob_records_check_room() : CUDA_ERROR_INVALID_VALUE;
    if (result != CUDA_SUCCESS)
        return result;
    ob_handle handle = ob_session_pick_handle(thread->session);
    result = ob_submit_obGraphCreate(thread, ob_post_if(flags == 0), handle, flags);
    ob_graph *graph = result == CUDA_SUCCESS ? ob_graph_record(ob_pointer_to(handle), NULL) : NULL;
    if (graph == NULL)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_OUT_OF_MEMORY;
    graph->is_blank = graph->is_plain = true;
    *phGraph = ob_pointer_to(handle);
    return CUDA_SUCCESS;
}

CUresult ob_cuGraphClone(ob_thread *thread, CUgraph *phGraphClone, CUgraph originalGraph)
{
    ob_graph *original = ob_graph_find(originalGraph);
    if (original == NULL || phGraphClone == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    ob_handle name = 0;
    ob_how how = ob_post_if(ob_graph_is_plain(original, 0) && thread->context != NULL && thread->context->active &&
                            thread->context->fault == CUDA_SUCCESS);
    CUresult result = how == OB_POST ? ob_name_next(thread, &name) : CUDA_SUCCESS;
    CUgraph made = ob_pointer_to(name);
    if (result == CUDA_SUCCESS)
        result = ob_submit_cuGraphClone(thread, how, &made, originalGraph);
    if (result != CUDA_SUCCESS || ob_record_is_removed(&original->node))
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_INVALID_VALUE;
    ob_graph *clone = ob_graph_record(made, NULL);
    if (clone == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    clone->is_plain = ob_graph_is_plain(original, 0);
    clone->life = original->life;
    clone->nodes = original->nodes;
    clone->roots = original->roots;
    *phGraphClone = made;
    return ob_holds_share(&clone->holds, ob_graph_holds(original), clone->node.id);
}

CUresult ob_cuGraphDestroy(ob_thread *thread, CUgraph hGraph)
{
    const ob_graph *graph = ob_graph_find(hGraph);
    if (graph == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    ob_how how = ob_post_if(graph->node.owner == NULL && !ob_capture_is_any_active());
    CUresult result = ob_submit_cuGraphDestroy(thread, how, hGraph);
    if (result == CUDA_SUCCESS)
        ob_record_remove(OB_HANDLE_CUgraph, hGraph);
    ob_holds_sweep(thread);
    return result;
}

CUresult ob_cuGraphDestroyNode(ob_thread *thread, CUgraphNode hNode)
{
    CUresult result =
        ob_graph_find_vertex(hNode) ? ob_call_cuGraphDestroyNode(thread, hNode) : CUDA_ERROR_INVALID_VALUE;
    const ob_graph_vertex *vertex = ob_graph_find_vertex(hNode);
    if (result == CUDA_SUCCESS && vertex != NULL) {
        ob_graph_note_change(ob_graph_of(vertex));
        ob_holds_drop_node(ob_graph_holds(ob_graph_of(vertex)), vertex->node.id);
        ob_record_remove(OB_HANDLE_CUgraphNode, hNode);
    }
    return result;
}

/* Records the nodes that a call has listed, if it succeeded. */
static CUresult note_listed(CUgraph graph, const CUgraphNode *nodes, const size_t *count, CUresult result)
{
    return result == CUDA_SUCCESS && count != NULL ? ob_graph_record_vertices(graph, nodes, *count) : result;
}

CUresult ob_cuGraphNodeFindInClone(ob_thread *thread, CUgraphNode *phNode, CUgraphNode hOriginalNode,
                                   CUgraph hClonedGraph)
{
    CUresult result = ob_call_cuGraphNodeFindInClone(thread, phNode, hOriginalNode, hClonedGraph);
    return note_listed(hClonedGraph, phNode, &(size_t){1}, result);
}

typedef CUresult (*node_lister)(ob_thread *, CUgraph, CUgraphNode *, size_t *);

/* Frameworks count the nodes or roots of each graph that they capture. Other graphs' counts are kept by their form. */
static CUresult list_nodes(ob_thread *thread, node_lister list, CUgraph handle, CUgraphNode *nodes, size_t *count)
{
    enum { MAX_COUNTS = 1 << 16 };
    static ob_table counts; /* each plus one */
    ob_graph *graph = ob_graph_find(handle);
    if (graph == NULL || count == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    if (nodes == NULL && ob_graph_is_plain(graph, 0)) {
        *count = list == ob_call_cuGraphGetNodes ? graph->nodes : graph->roots;
        return CUDA_SUCCESS;
    }
    uint64_t form = nodes == NULL ? ob_graph_form(graph) : 0, key = ob_hash(form, &list, sizeof list);
    size_t room = *count, known = form != 0 ? ob_handle_of(ob_table_get(&counts, key)) : 0;
    if (known > 0) {
        *count = known - 1;
        return CUDA_SUCCESS;
    }
    CUresult result = list(thread, handle, nodes, count);
    if (counts.count >= MAX_COUNTS)
        ob_table_clear(&counts, NULL);
    if (result == CUDA_SUCCESS && form != 0)
        ob_table_put(&counts, key, ob_pointer_to(*count + 1));
    return note_listed(handle, nodes, &room, result);
}

CUresult ob_cuGraphGetNodes(ob_thread *thread, CUgraph hGraph, CUgraphNode *nodes, size_t *numNodes)
{
    if (nodes != NULL && numNodes != NULL && *numNodes - 1 < OB_FEW_NODES && ob_graph_find(hGraph) != NULL)
        return ob_graph_list_and_describe(thread, hGraph, nodes, numNodes);
    return list_nodes(thread, ob_call_cuGraphGetNodes, hGraph, nodes, numNodes);
}

CUresult ob_cuGraphGetRootNodes(ob_thread *thread, CUgraph hGraph, CUgraphNode *rootNodes, size_t *numRootNodes)
{
    return list_nodes(thread, ob_call_cuGraphGetRootNodes, hGraph, rootNodes, numRootNodes);
}

CUresult ob_cuGraphGetEdges_v2(ob_thread *thread, CUgraph hGraph, CUgraphNode *from, CUgraphNode *to,
                               CUgraphEdgeData *edgeData, size_t *numEdges)
{
    size_t room = numEdges != NULL ? *numEdges : 0;
    CUresult result = ob_call_cuGraphGetEdges_v2(thread, hGraph, from, to, edgeData, numEdges);
    return note_listed(hGraph, to, &room, note_listed(hGraph, from, &room, result));
}

typedef CUresult (*neighbour_lister)(ob_thread *, CUgraphNode, CUgraphNode *, CUgraphEdgeData *, size_t *);

static CUresult list_neighbours(ob_thread *thread, neighbour_lister list, CUgraphNode node, CUgraphNode *nodes,
                                CUgraphEdgeData *edges, size_t *count)
{
    const ob_graph_vertex *vertex = ob_graph_find_vertex(node);
    if (vertex == NULL || count == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    CUgraph graph = ob_pointer_to(ob_graph_of(vertex)->node.id);
    size_t room = *count;
    return note_listed(graph, nodes, &room, list(thread, node, nodes, edges, count));
}

CUresult ob_cuGraphNodeGetDependencies_v2(ob_thread *thread, CUgraphNode hNode, CUgraphNode *nodes,
                                          CUgraphEdgeData *edgeData, size_t *count)
{
    return list_neighbours(thread, ob_call_cuGraphNodeGetDependencies_v2, hNode, nodes, edgeData, count);
}

CUresult ob_cuGraphNodeGetDependentNodes_v2(ob_thread *thread, CUgraphNode hNode, CUgraphNode *nodes,
                                            CUgraphEdgeData *edgeData, size_t *count)
{
    return list_neighbours(thread, ob_call_cuGraphNodeGetDependentNodes_v2, hNode, nodes, edgeData, count);
}

/* After a failure too: the driver may have changed some of the edges. */
static CUresult note_new_edges(CUgraph graph, CUresult result)
{
    ob_graph_note_change(ob_graph_find(graph));
    return result;
}

CUresult ob_cuGraphAddDependencies_v2(ob_thread *thread, CUgraph hGraph, const CUgraphNode *from, const CUgraphNode *to,
                                      const CUgraphEdgeData *edgeData, size_t count)
{
    return note_new_edges(hGraph, ob_call_cuGraphAddDependencies_v2(thread, hGraph, from, to, edgeData, count));
}

CUresult ob_cuGraphRemoveDependencies_v2(ob_thread *thread, CUgraph hGraph, const CUgraphNode *from,
                                         const CUgraphNode *to, const CUgraphEdgeData *edgeData, size_t count)
{
    return note_new_edges(hGraph, ob_call_cuGraphRemoveDependencies_v2(thread, hGraph, from, to, edgeData, count));
}

CUresult ob_cuGraphConditionalHandleCreate(ob_thread *thread, CUgraphConditionalHandle *pHandle_out, CUgraph hGraph,
                                           CUcontext ctx, unsigned int defaultLaunchValue, unsigned int flags)
{
    CUresult result =
        ob_call_cuGraphConditionalHandleCreate(thread, pHandle_out, hGraph, ctx, defaultLaunchValue, flags);
    ob_graph_note_change(ob_graph_find(hGraph));
    return result;
}

static CUresult fetch_dot(ob_thread *thread, CUgraph graph, unsigned flags, ob_buffer *text)
{
    for (size_t size = OB_DOT_PIECE; size == OB_DOT_PIECE;) {
        size_t offset = text->size;
        uint8_t *piece = ob_buffer_extend(text, OB_DOT_PIECE);
        CUresult result =
            piece != NULL ? ob_call_obGraphDot(thread, graph, flags, offset, &size, piece) : CUDA_ERROR_OUT_OF_MEMORY;
        if (result != CUDA_SUCCESS)
            return result;
        text->size = offset + ob_min(size, OB_DOT_PIECE);
    }
    return CUDA_SUCCESS;
}

static bool write_file(const char *path, const ob_buffer *text)
{
    FILE *file = fopen(path, "we");
    if (file == NULL)
        return false;
    bool written = fwrite(text->bytes, 1, text->size, file) == text->size;
    return fclose(file) == 0 && written;
}

CUresult ob_cuGraphDebugDotPrint(ob_thread *thread, CUgraph hGraph, const char *path, unsigned int flags)
{
    ob_buffer text = {0};
    CUresult result = path != NULL ? fetch_dot(thread, hGraph, flags, &text) : CUDA_ERROR_INVALID_VALUE;
    ob_pause(); /* the path may be a pipe */
    if (result == CUDA_SUCCESS && !write_file(path, &text))
        result = CUDA_ERROR_OPERATING_SYSTEM;
    ob_resume();
    ob_buffer_free(&text);
    return result;
}
