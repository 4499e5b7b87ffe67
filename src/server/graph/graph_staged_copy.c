#include "protocol/cuda/box.h"
#include "server/core/driver.h"
#include "server/graph/graph.h"
#include "server/progress/host_call.h"
#include "server/progress/mirror.h"

enum { MOST_PARTS = 5 };

void ob_staged_copy_stage(void *id)
{
    ob_host_call_stand_in(id);
}

static bool note_part(CUgraphNode part, ob_staged_copy *staged)
{
    CUgraphNodeType type;
    CUDA_HOST_NODE_PARAMS host;
    size_t earlier = 0, later = 0;
    if (ob_driver.cuGraphNodeGetType(part, &type) != CUDA_SUCCESS)
        return false;
    if (type == CU_GRAPH_NODE_TYPE_MEMCPY) {
        staged->copy = part;
        return true;
    }
    if (type == CU_GRAPH_NODE_TYPE_MEMSET) {
        if (ob_driver.cuGraphNodeGetDependencies_v2(part, NULL, NULL, &earlier) != CUDA_SUCCESS)
            return false;
        staged->marks[earlier > 0] = part;
        return ++staged->mark_count <= OB_COUNT(staged->marks);
    }
    if (type != CU_GRAPH_NODE_TYPE_HOST || ob_driver.cuGraphHostNodeGetParams(part, &host) != CUDA_SUCCESS ||
        host.fn != ob_staged_copy_stage ||
        ob_driver.cuGraphNodeGetDependentNodes_v2(part, NULL, NULL, &later) != CUDA_SUCCESS)
        return false;
    *(later > 0 ? &staged->fetch : &staged->deliver) = part;
    *(later > 0 ? &staged->fetch_id : &staged->deliver_id) = ob_handle_of(host.userData);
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
    CUDA_HOST_NODE_PARAMS host = {ob_staged_copy_stage, ob_pointer_to(id)};
    return id != 0 ? ob_driver.cuGraphAddHostNode(last, graph, before ? &before : NULL, before != NULL, &host)
                   : CUDA_SUCCESS;
}

/* Describes one memset for each bounce. */
static CUresult plan_marks(const CUDA_MEMCPY3D *copy, uint64_t fetch, uint64_t deliver,
                           CUDA_MEMSET_NODE_PARAMS marks[2], size_t *count)
{
    size_t offset = ob_bounce_mark_offset(ob_box_size(&(ob_box){.plain = *copy}));
    *count = 0;
    for (int end = 0; end < 2; end++) {
        if ((end == 0 ? fetch : deliver) == 0)
            continue;
        CUdeviceptr mark = ob_handle_of(end == 0 ? copy->srcHost : copy->dstHost) + offset;
        if (!ob_mirror_covers(mark, sizeof(uint32_t)))
            return CUDA_ERROR_INVALID_VALUE;
        marks[(*count)++] = (CUDA_MEMSET_NODE_PARAMS){
            .dst = mark, .value = 1, .elementSize = sizeof(uint32_t), .width = 1, .height = 1};
    }
    return CUDA_SUCCESS;
}

CUresult ob_staged_copy_build(const CUDA_MEMCPY_NODE_PARAMS *copy, uint64_t fetch, uint64_t deliver, CUgraph *graph)
{
    CUgraphNode first = NULL, last = NULL;
    CUcontext context = copy->copyCtx;
    *graph = NULL;
    CUresult result = context == NULL ? ob_driver.cuCtxGetCurrent(&context) : CUDA_SUCCESS;
    CUDA_MEMSET_NODE_PARAMS marks[2];
    size_t count = 0;
    if (result == CUDA_SUCCESS)
        result = plan_marks(&copy->copyParams, fetch, deliver, marks, &count);
    if (result == CUDA_SUCCESS)
        result = ob_driver.cuGraphCreate(graph, 0);
    for (size_t i = 0; result == CUDA_SUCCESS && i < count; i++) {
        CUgraphNode before = first;
        result = ob_driver.cuGraphAddMemsetNode(&first, *graph, i > 0 ? &before : NULL, i > 0, &marks[i], context);
    }
    if (result == CUDA_SUCCESS)
        result = add_stage(*graph, fetch, &first);
    if (result == CUDA_SUCCESS)
        result = ob_driver.cuGraphAddMemcpyNode(&last, *graph, first ? &first : NULL, first != NULL, &copy->copyParams,
                                                context);
    return result == CUDA_SUCCESS ? add_stage(*graph, deliver, &last) : result;
}

static CUresult change_stage(CUgraphNode node, uint64_t id)
{
    CUDA_HOST_NODE_PARAMS host = {ob_staged_copy_stage, ob_pointer_to(id)};
    return node != NULL ? ob_driver.cuGraphHostNodeSetParams(node, &host) : CUDA_SUCCESS;
}

CUresult ob_staged_copy_change(const ob_staged_copy *staged, const CUDA_MEMCPY3D *copy, uint64_t fetch,
                               uint64_t deliver)
{
    CUDA_MEMSET_NODE_PARAMS marks[2];
    size_t count;
    CUresult result = plan_marks(copy, fetch, deliver, marks, &count);
    if (result == CUDA_SUCCESS)
        result = ob_driver.cuGraphMemcpyNodeSetParams(staged->copy, copy);
    for (size_t i = 0; result == CUDA_SUCCESS && i < count; i++)
        result = ob_driver.cuGraphMemsetNodeSetParams(staged->marks[i], &marks[i]);
    if (result == CUDA_SUCCESS)
        result = change_stage(staged->fetch, fetch);
    return result == CUDA_SUCCESS ? change_stage(staged->deliver, deliver) : result;
}
