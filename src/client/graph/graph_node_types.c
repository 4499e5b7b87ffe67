#include "client/graph/graph_node_types.h"

#include <string.h>

#include "client/graph/graph_nodes.h"
#include "generated/client_calls.h"

/* Fills in `params` and returns it; or null for a null argument. */
static CUgraphNodeParams *generalize(CUgraphNodeParams *params, CUgraphNodeType type, const void *given, size_t size,
                                     CUcontext context)
{
    memset(params, 0, sizeof *params);
    params->type = type;
    if (type == CU_GRAPH_NODE_TYPE_MEMCPY)
        params->memcpy.copyCtx = context;
    if (type == CU_GRAPH_NODE_TYPE_MEMSET)
        params->memset.ctx = context;
    if (given != NULL)
        memcpy(ob_graph_typed_part(params, type), given, size);
    return given != NULL || size == 0 ? params : NULL;
}

CUresult ob_graph_add_typed(ob_thread *thread, CUgraphNode *added, CUgraph graph, const CUgraphNode *dependencies,
                            size_t count, CUgraphNodeType type, const void *given, size_t size, CUcontext context)
{
    CUgraphNodeParams room, *params = generalize(&room, type, given, size, context);
    return ob_graph_add(thread, added, graph, dependencies, NULL, count, params, true);
}

CUresult ob_graph_set_typed(ob_thread *thread, CUgraphNode node, CUgraphNodeType type, const void *given, size_t size)
{
    CUgraphNodeParams room;
    return ob_graph_set(thread, node, generalize(&room, type, given, size, NULL), true);
}

CUresult ob_graph_set_typed_in_exec(ob_thread *thread, CUgraphExec exec, CUgraphNode node, CUgraphNodeType type,
                                    const void *given, size_t size, CUcontext context)
{
    CUgraphNodeParams room;
    return ob_graph_set_in_exec(thread, exec, node, generalize(&room, type, given, size, context), true);
}

CUresult ob_cuGraphAddMemAllocNode(ob_thread *thread, CUgraphNode *added, CUgraph graph,
                                   const CUgraphNode *dependencies, size_t count, CUDA_MEM_ALLOC_NODE_PARAMS *given)
{
    CUgraphNodeParams room, *params = generalize(&room, CU_GRAPH_NODE_TYPE_MEM_ALLOC, given, sizeof *given, NULL);
    CUresult result = ob_graph_add(thread, added, graph, dependencies, NULL, count, params, true);
    if (result == CUDA_SUCCESS && given != NULL)
        given->dptr = params->alloc.dptr;
    return result;
}
