/* The driver cannot change a node's type, so a new node takes over the edges and the name of the old. */
#include <stdlib.h>

#include "server/core/driver.h"
#include "server/core/handles.h"
#include "server/graph/graph.h"

/* The driver lets no node of such a graph be destroyed. */
static CUresult refuse_memory_nodes(CUgraph graph)
{
    size_t count = 0;
    CUresult result = ob_driver.cuGraphGetNodes(graph, NULL, &count);
    CUgraphNode *nodes = calloc(count + 1, sizeof(CUgraphNode));
    if (result == CUDA_SUCCESS)
        result = nodes != NULL ? ob_driver.cuGraphGetNodes(graph, nodes, &count) : CUDA_ERROR_OUT_OF_MEMORY;
    for (size_t i = 0; result == CUDA_SUCCESS && i < count; i++) {
        CUgraphNodeType type;
        if ((result = ob_driver.cuGraphNodeGetType(nodes[i], &type)) == CUDA_SUCCESS &&
            (type == CU_GRAPH_NODE_TYPE_MEM_ALLOC || type == CU_GRAPH_NODE_TYPE_MEM_FREE))
            result = CUDA_ERROR_NOT_SUPPORTED;
    }
    free(nodes);
    return result;
}

static CUresult copy_edges(CUgraph graph, CUgraphNode old, CUgraphNode new, bool incoming)
{
    __typeof__(ob_driver.cuGraphNodeGetDependencies_v2) list =
        incoming ? ob_driver.cuGraphNodeGetDependencies_v2 : ob_driver.cuGraphNodeGetDependentNodes_v2;
    size_t count = 0;
    CUresult result = list(old, NULL, NULL, &count);
    if (result != CUDA_SUCCESS || count == 0)
        return result;
    CUgraphNode *others = calloc(count, sizeof(CUgraphNode));
    CUgraphEdgeData *edges = calloc(count, sizeof *edges);
    result = others != NULL && edges != NULL ? list(old, others, edges, &count) : CUDA_ERROR_OUT_OF_MEMORY;
    for (size_t i = 0; result == CUDA_SUCCESS && i < count; i++) {
        bool is_plain = memcmp(&edges[i], &(CUgraphEdgeData){0}, sizeof *edges) == 0;
        result = ob_driver.cuGraphAddDependencies_v2(graph, incoming ? &others[i] : &new, incoming ? &new : &others[i],
                                                     is_plain ? NULL : &edges[i], 1);
    }
    free(others);
    free(edges);
    return result;
}

CUresult ob_graph_rebuild_node(ob_handle handle, CUresult (*add)(CUgraphNode *added, CUgraph graph, void *argument),
                               void *argument)
{
    ob_handle owner = ob_handles_owner(handle);
    void *graph, *old;
    if (owner == 0 || !ob_handles_import(OB_HANDLE_CUgraph, owner, &graph) ||
        !ob_handles_import(OB_HANDLE_CUgraphNode, handle, &old))
        return CUDA_ERROR_INVALID_VALUE;
    CUgraphNode new;
    CUresult result = refuse_memory_nodes(graph);
    if (result != CUDA_SUCCESS || (result = add(&new, graph, argument)) != CUDA_SUCCESS)
        return result;
    if ((result = copy_edges(graph, old, new, true)) != CUDA_SUCCESS ||
        (result = copy_edges(graph, old, new, false)) != CUDA_SUCCESS ||
        (result = ob_driver.cuGraphDestroyNode(old)) != CUDA_SUCCESS) {
        ob_driver.cuGraphDestroyNode(new);
        return result;
    }
    ob_handles_remove(handle);
    return ob_handles_adopt(OB_HANDLE_CUgraphNode, handle, new, owner);
}
