/* Adding and changing nodes. Where the function for one type could judge differently from the general one, the driver
 * gets the call that the program made. */
#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/core/handles.h"
#include "server/graph/graph.h"
#include "server/memory/graph_memory.h"

/* Each type's newest struct begins with its older one. */
#define KERNEL_OF(p) ((const CUDA_KERNEL_NODE_PARAMS *)&(p)->kernel)
#define FILL_OF(p) ((const CUDA_MEMSET_NODE_PARAMS *)&(p)->memset)

typedef struct position {
    CUgraph graph;
    const CUgraphNode *after;
    const CUgraphEdgeData *edges;
    size_t count;
} position;

static CUresult add_plain(CUgraphNode *added, const position *at, CUgraphNodeParams *p, bool typed)
{
    typed &= at->edges == NULL;
    if (typed && p->type == CU_GRAPH_NODE_TYPE_KERNEL)
        return ob_driver.cuGraphAddKernelNode_v2(added, at->graph, at->after, at->count, KERNEL_OF(p));
    if (typed && p->type == CU_GRAPH_NODE_TYPE_MEMCPY)
        return ob_driver.cuGraphAddMemcpyNode(added, at->graph, at->after, at->count, &p->memcpy.copyParams,
                                              p->memcpy.copyCtx);
    if (typed && p->type == CU_GRAPH_NODE_TYPE_MEMSET)
        return ob_driver.cuGraphAddMemsetNode(added, at->graph, at->after, at->count, FILL_OF(p), p->memset.ctx);
    return ob_driver.cuGraphAddNode_v2(added, at->graph, at->after, at->edges, at->count, p);
}

static CUresult add(CUgraphNode *added, const position *at, const ob_graph_node *node, CUgraphNodeParams *p)
{
    if ((node->fetch | node->deliver) == 0)
        return add_plain(added, at, p, node->typed);
    CUgraphNodeParams child = {.type = CU_GRAPH_NODE_TYPE_GRAPH};
    CUresult result = ob_staged_copy_build(&p->memcpy, node->fetch, node->deliver, &child.graph.graph);
    CUgraph built = child.graph.graph;
    if (result == CUDA_SUCCESS)
        result = add_plain(added, at, &child, false);
    if (built != NULL)
        ob_driver.cuGraphDestroy(built);
    return result;
}

/* A child graph that was moved into `node` now dies with it. */
static void note_moved_child(ob_handle node, const CUgraphNodeParams *p)
{
    if (p->type == CU_GRAPH_NODE_TYPE_GRAPH && p->graph.ownership != CU_GRAPH_CHILD_GRAPH_OWNERSHIP_CLONE)
        ob_handles_export(OB_HANDLE_CUgraph, p->graph.graph, node, false);
}

CUresult ob_serve_obGraphAdd(ob_handle *added, ob_handle graph, const CUgraphNode *dependencies,
                             const CUgraphEdgeData *edges, size_t count, const ob_graph_node *node, const void *payload,
                             size_t size, CUdeviceptr *address, ob_handle *bodies, unsigned body_count)
{
    ob_call *call = ob_call_current();
    position at = {ob_call_import(call, OB_HANDLE_CUgraph, graph), dependencies, edges, count};
    ob_graph_import imported;
    CUgraphNodeParams *p = &imported.params;
    CUresult result = ob_graph_import_node(node, payload, size, &imported);
    if (result != CUDA_SUCCESS)
        return result;
    if (added == NULL || address == NULL || (bodies == NULL && body_count > 0) || (dependencies == NULL && count > 0) ||
        body_count != (p->type == CU_GRAPH_NODE_TYPE_CONDITIONAL ? p->conditional.size : 0))
        return CUDA_ERROR_INVALID_VALUE;
    const CUgraphNodeParams given = *p;
    CUgraphNode real;
    if ((result = add(&real, &at, node, p)) != CUDA_SUCCESS)
        return result;
    if ((*added = ob_handles_export(OB_HANDLE_CUgraphNode, real, graph, true)) == 0)
        return CUDA_ERROR_OUT_OF_MEMORY;
    note_moved_child(*added, &given);
    *address = p->type == CU_GRAPH_NODE_TYPE_MEM_ALLOC ? p->alloc.dptr : 0;
    if (*address != 0 && !ob_graph_memory_note(*address, p->alloc.bytesize))
        return CUDA_ERROR_OUT_OF_MEMORY;
    for (unsigned i = 0; i < body_count; i++)
        if ((bodies[i] = ob_handles_export(OB_HANDLE_CUgraph, p->conditional.phGraph_out[i], *added, true)) == 0)
            return CUDA_ERROR_OUT_OF_MEMORY;
    return CUDA_SUCCESS;
}

CUresult ob_serve_obGraphCaptureCopy(CUstream stream, const ob_graph_node *node)
{
    ob_graph_import imported;
    CUresult result = ob_graph_import_node(node, NULL, 0, &imported);
    if (result != CUDA_SUCCESS || node->params.type != CU_GRAPH_NODE_TYPE_MEMCPY)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_INVALID_VALUE;
    CUstreamCaptureStatus status;
    position at = {0};
    result = ob_driver.cuStreamGetCaptureInfo_v3(stream, &status, NULL, &at.graph, &at.after, &at.edges, &at.count);
    if (result != CUDA_SUCCESS || status != CU_STREAM_CAPTURE_STATUS_ACTIVE)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    at.edges = NULL; /* only a kernel can start before the one that it follows has finished */
    CUgraphNode added;
    result = add(&added, &at, node, &imported.params);
    return result == CUDA_SUCCESS ? ob_driver.cuStreamUpdateCaptureDependencies_v2(stream, &added, NULL, 1,
                                                                                   CU_STREAM_SET_CAPTURE_DEPENDENCIES)
                                  : result;
}

static CUresult set_in_graph(CUgraphNode node, CUgraphNodeParams *p, bool typed)
{
    if (typed && p->type == CU_GRAPH_NODE_TYPE_KERNEL)
        return ob_driver.cuGraphKernelNodeSetParams_v2(node, KERNEL_OF(p));
    if (typed && p->type == CU_GRAPH_NODE_TYPE_MEMCPY)
        return ob_driver.cuGraphMemcpyNodeSetParams(node, &p->memcpy.copyParams);
    if (typed && p->type == CU_GRAPH_NODE_TYPE_MEMSET)
        return ob_driver.cuGraphMemsetNodeSetParams(node, FILL_OF(p));
    return ob_driver.cuGraphNodeSetParams(node, p);
}

static CUresult set_in_exec(CUgraphExec exec, CUgraphNode node, CUgraphNodeParams *p, bool typed)
{
    if (typed && p->type == CU_GRAPH_NODE_TYPE_KERNEL)
        return ob_driver.cuGraphExecKernelNodeSetParams_v2(exec, node, KERNEL_OF(p));
    if (typed && p->type == CU_GRAPH_NODE_TYPE_MEMCPY)
        return ob_driver.cuGraphExecMemcpyNodeSetParams(exec, node, &p->memcpy.copyParams, p->memcpy.copyCtx);
    if (typed && p->type == CU_GRAPH_NODE_TYPE_MEMSET)
        return ob_driver.cuGraphExecMemsetNodeSetParams(exec, node, FILL_OF(p), p->memset.ctx);
    if (typed && p->type == CU_GRAPH_NODE_TYPE_GRAPH)
        return ob_driver.cuGraphExecChildGraphNodeSetParams(exec, node, p->graph.graph);
    return ob_driver.cuGraphExecNodeSetParams(exec, node, p);
}

typedef struct new_copy {
    const ob_graph_node *node;
    CUgraphNodeParams *params;
} new_copy;

static CUresult add_new_copy(CUgraphNode *added, CUgraph graph, void *argument)
{
    const new_copy *copy = argument;
    if (copy->params->memcpy.copyCtx == NULL)
        ob_driver.cuCtxGetCurrent(&copy->params->memcpy.copyCtx);
    return add(added, &(position){.graph = graph}, copy->node, copy->params);
}

/* cuda.h refuses an executable graph a change in its operands' mappings, so only a graph's node is rebuilt. */
static CUresult change_staging(CUgraphExec exec, ob_handle handle, CUgraphNode real, const ob_graph_node *node,
                               CUgraphNodeParams *p)
{
    CUgraphNodeType type;
    if (exec != NULL || ob_serve_cuGraphNodeGetType(real, &type) != CUDA_SUCCESS || type != CU_GRAPH_NODE_TYPE_MEMCPY)
        return CUDA_ERROR_INVALID_VALUE;
    return ob_graph_rebuild_node(handle, add_new_copy, &(new_copy){node, p});
}

static CUresult set_staged(CUgraphExec exec, CUgraphNode real, const ob_staged_copy *staged, const ob_graph_node *node,
                           const CUDA_MEMCPY_NODE_PARAMS *copy)
{
    if (exec == NULL)
        return ob_staged_copy_change(staged, &copy->copyParams, node->fetch, node->deliver);
    CUgraph built;
    CUresult result = ob_staged_copy_build(copy, node->fetch, node->deliver, &built);
    if (result == CUDA_SUCCESS)
        result = ob_driver.cuGraphExecChildGraphNodeSetParams(exec, real, built);
    if (built != NULL)
        ob_driver.cuGraphDestroy(built);
    return result;
}

CUresult ob_serve_obGraphSet(CUgraphExec exec, ob_handle handle, const ob_graph_node *node, const void *payload,
                             size_t size)
{
    CUgraphNode real = ob_call_import(ob_call_current(), OB_HANDLE_CUgraphNode, handle);
    ob_graph_import imported;
    CUgraphNodeParams *p = &imported.params;
    CUresult result = ob_graph_import_node(node, payload, size, &imported);
    if (result != CUDA_SUCCESS)
        return result;
    ob_staged_copy staged;
    if (p->type == CU_GRAPH_NODE_TYPE_MEMCPY && (ob_staged_copy_find(real, &staged) || (node->fetch | node->deliver))) {
        bool alike = (staged.fetch != NULL) == (node->fetch != 0) && (staged.deliver != NULL) == (node->deliver != 0);
        return alike ? set_staged(exec, real, &staged, node, &p->memcpy) : change_staging(exec, handle, real, node, p);
    }
    if (exec != NULL)
        return set_in_exec(exec, real, p, node->typed);
    if ((result = set_in_graph(real, p, node->typed)) == CUDA_SUCCESS && p->type == CU_GRAPH_NODE_TYPE_GRAPH) {
        ob_handles_remove_owned(handle);
        note_moved_child(handle, p);
    }
    return result;
}

CUresult ob_serve_cuGraphNodeGetType(CUgraphNode hNode, CUgraphNodeType *type)
{
    ob_staged_copy staged;
    CUresult result = ob_driver.cuGraphNodeGetType(hNode, type);
    if (result == CUDA_SUCCESS && *type == CU_GRAPH_NODE_TYPE_GRAPH && ob_staged_copy_find(hNode, &staged))
        *type = CU_GRAPH_NODE_TYPE_MEMCPY;
    return result;
}

CUresult ob_serve_cuGraphNodeSetEnabled(CUgraphExec hGraphExec, CUgraphNode hNode, unsigned int isEnabled)
{
    ob_staged_copy staged;
    CUresult result = ob_driver.cuGraphNodeSetEnabled(
        hGraphExec, ob_staged_copy_find(hNode, &staged) ? staged.copy : hNode, isEnabled);
    for (size_t i = 0; result == CUDA_SUCCESS && i < staged.mark_count; i++)
        result = ob_driver.cuGraphNodeSetEnabled(hGraphExec, staged.marks[i], isEnabled);
    return result;
}

CUresult ob_serve_cuGraphNodeGetEnabled(CUgraphExec hGraphExec, CUgraphNode hNode, unsigned int *isEnabled)
{
    ob_staged_copy staged;
    return ob_driver.cuGraphNodeGetEnabled(hGraphExec, ob_staged_copy_find(hNode, &staged) ? staged.copy : hNode,
                                           isEnabled);
}
