#include "server/driver.h"
#include "server/graph.h"
#include "server/host_call.h"

enum { MOST_PARTS = 3 };

/* Its address tells these host nodes from the program's own. */
static void stage(void *id)
{
    ob_host_call_stand_in(id);
}

static bool note_part(CUgraphNode part, ob_staged_copy *staged)
{
    CUgraphNodeType type;
    CUDA_HOST_NODE_PARAMS host;
    size_t earlier = 0;
    if (ob_driver.cuGraphNodeGetType(part, &type) != CUDA_SUCCESS)
        return false;
    if (type == CU_GRAPH_NODE_TYPE_MEMCPY) {
        staged->copy = part;
        return true;
    }
    if (type != CU_GRAPH_NODE_TYPE_HOST || ob_driver.cuGraphHostNodeGetParams(part, &host) != CUDA_SUCCESS ||
        host.fn != stage || ob_driver.cuGraphNodeGetDependencies_v2(part, NULL, NULL, &earlier) != CUDA_SUCCESS)
        return false;
    *(earlier == 0 ? &staged->fetch : &staged->deliver) = part;
    *(earlier == 0 ? &staged->fetch_id : &staged->deliver_id) = ob_handle_of(host.userData);
    return true;
}

bool ob_staged_copy_find(CUgraphNode node, ob_staged_copy *staged)
{
    CUgraphNodeType type;
    CUgraph graph;
    CUgraphNode parts[MOST_PARTS];
    size_t count = MOST_PARTS;
    *staged = (ob_staged_copy){0};
    if (ob_driver.cuGraphNodeGetType(node, &type) != CUDA_SUCCESS || type != CU_GRAPH_NODE_TYPE_GRAPH ||
        ob_driver.cuGraphChildGraphNodeGetGraph(node, &graph) != CUDA_SUCCESS ||
        ob_driver.cuGraphGetNodes(graph, parts, &count) != CUDA_SUCCESS)
        return false;
    ob_staged_copy found = {0};
    for (size_t i = 0; i < ob_min(count, MOST_PARTS); i++)
        if (!note_part(parts[i], &found))
            return false;
    if (found.copy == NULL || (found.fetch == NULL && found.deliver == NULL))
        return false;
    *staged = found;
    return true;
}

static CUresult add_stage(CUgraph graph, uint64_t id, CUgraphNode *last)
{
    CUgraphNode before = *last;
    CUDA_HOST_NODE_PARAMS host = {stage, ob_pointer_to(id)};
    return id != 0 ? ob_driver.cuGraphAddHostNode(last, graph, before ? &before : NULL, before != NULL, &host)
                   : CUDA_SUCCESS;
}

CUresult ob_staged_copy_build(const CUDA_MEMCPY_NODE_PARAMS *copy, uint64_t fetch, uint64_t deliver, CUgraph *graph)
{
    CUgraphNode first = NULL, last = NULL;
    CUcontext context = copy->copyCtx;
    *graph = NULL;
    CUresult result = context == NULL ? ob_driver.cuCtxGetCurrent(&context) : CUDA_SUCCESS;
    if (result == CUDA_SUCCESS)
        result = ob_driver.cuGraphCreate(graph, 0);
    if (result == CUDA_SUCCESS)
        result = add_stage(*graph, fetch, &first);
    if (result == CUDA_SUCCESS)
        result = ob_driver.cuGraphAddMemcpyNode(&last, *graph, first ? &first : NULL, first != NULL, &copy->copyParams,
                                                context);
    return result == CUDA_SUCCESS ? add_stage(*graph, deliver, &last) : result;
}

static CUresult change_stage(CUgraphNode node, uint64_t id)
{
    CUDA_HOST_NODE_PARAMS host = {stage, ob_pointer_to(id)};
    return node != NULL ? ob_driver.cuGraphHostNodeSetParams(node, &host) : CUDA_SUCCESS;
}

CUresult ob_staged_copy_change(const ob_staged_copy *staged, const CUDA_MEMCPY3D *copy, uint64_t fetch,
                               uint64_t deliver)
{
    CUresult result = ob_driver.cuGraphMemcpyNodeSetParams(staged->copy, copy);
    if (result == CUDA_SUCCESS)
        result = change_stage(staged->fetch, fetch);
    return result == CUDA_SUCCESS ? change_stage(staged->deliver, deliver) : result;
}
