/* A graph belongs to one server. These nodes hold kernels or ordinals, which must be put in its terms. */
#include <pthread.h>
#include <stdlib.h>

#include "base/table.h"
#include "router/library.h"
#include "router/memory.h"

static ob_route route_to(const void *handle)
{
    ob_route route = OB_ROUTE_ANYWHERE;
    ob_route_handle(&route, handle);
    return route;
}

/* A node without a context of its own runs in the current one, which must then be the graph's server's. */
static void route_kernel(ob_route *route, CUfunction *function, CUkernel *kernel, CUcontext context)
{
    if (*function != NULL) {
        *function = ob_route_kernel(route, *function);
    } else if (kernel != NULL) {
        ob_route_handle(route, context != NULL ? context : ob_current_context);
        *kernel = ob_route_kernel(route, *kernel);
    }
}

static const CUDA_KERNEL_NODE_PARAMS_v1 *route_v1(ob_route *route, const CUDA_KERNEL_NODE_PARAMS_v1 *given,
                                                  CUDA_KERNEL_NODE_PARAMS_v1 *copy)
{
    if (given == NULL)
        return NULL;
    *copy = *given;
    route_kernel(route, &copy->func, NULL, NULL);
    return copy;
}

static const CUDA_KERNEL_NODE_PARAMS *route_v2(ob_route *route, const CUDA_KERNEL_NODE_PARAMS *given,
                                               CUDA_KERNEL_NODE_PARAMS *copy)
{
    if (given == NULL)
        return NULL;
    *copy = *given;
    route_kernel(route, &copy->func, &copy->kern, copy->ctx);
    return copy;
}

#define DEFINE_KERNEL_NODE_CALLS(suffix, type, translate)                                                              \
    CUresult ob_router_cuGraphAddKernelNode##suffix(CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies, \
                                                    size_t count, const type *params)                                  \
    {                                                                                                                  \
        type copy;                                                                                                     \
        ob_route route = route_to(graph);                                                                              \
        params = translate(&route, params, &copy);                                                                     \
        return OB_ROUTE_CALL(&route, cuGraphAddKernelNode##suffix, node, graph, dependencies, count, params);          \
    }                                                                                                                  \
    CUresult ob_router_cuGraphKernelNodeSetParams##suffix(CUgraphNode node, const type *params)                        \
    {                                                                                                                  \
        type copy;                                                                                                     \
        ob_route route = route_to(node);                                                                               \
        params = translate(&route, params, &copy);                                                                     \
        return OB_ROUTE_CALL(&route, cuGraphKernelNodeSetParams##suffix, node, params);                                \
    }                                                                                                                  \
    CUresult ob_router_cuGraphExecKernelNodeSetParams##suffix(CUgraphExec graph, CUgraphNode node, const type *params) \
    {                                                                                                                  \
        type copy;                                                                                                     \
        ob_route route = route_to(graph);                                                                              \
        params = translate(&route, params, &copy);                                                                     \
        return OB_ROUTE_CALL(&route, cuGraphExecKernelNodeSetParams##suffix, graph, node, params);                     \
    }

DEFINE_KERNEL_NODE_CALLS(, CUDA_KERNEL_NODE_PARAMS_v1, route_v1)
DEFINE_KERNEL_NODE_CALLS(_v2, CUDA_KERNEL_NODE_PARAMS, route_v2)

typedef struct draft {
    ob_route route;
    CUgraphNodeParams copy, *params; /* null for null */
    CUmemAccessDesc *accesses;
} draft;

static void begin(draft *node, const void *owner, const CUgraphNodeParams *given)
{
    *node = (draft){.route = route_to(owner)};
    if (given == NULL)
        return;
    CUgraphNodeParams *p = node->params = &node->copy;
    *p = *given;
    if (p->type == CU_GRAPH_NODE_TYPE_KERNEL)
        route_kernel(&node->route, &p->kernel.func, &p->kernel.kern, p->kernel.ctx);
    if (p->type == CU_GRAPH_NODE_TYPE_MEM_ALLOC) {
        ob_route_location(&node->route, &p->alloc.poolProps.location);
        p->alloc.accessDescs = node->accesses =
            ob_route_accesses(&node->route, p->alloc.accessDescs, p->alloc.accessDescCount);
    }
}

/* Passes on what the driver wrote into the copy, unless `given` is null. */
static CUresult end(draft *node, CUgraphNodeParams *given, CUresult result)
{
    free(node->accesses);
    if (result != CUDA_SUCCESS || given == NULL)
        return result;
    if (given->type == CU_GRAPH_NODE_TYPE_CONDITIONAL)
        given->conditional.phGraph_out = node->copy.conditional.phGraph_out;
    if (given->type == CU_GRAPH_NODE_TYPE_MEM_ALLOC)
        given->alloc.dptr = node->copy.alloc.dptr;
    return CUDA_SUCCESS;
}

CUresult ob_router_cuGraphAddNode_v2(CUgraphNode *added, CUgraph graph, const CUgraphNode *dependencies,
                                     const CUgraphEdgeData *edges, size_t count, CUgraphNodeParams *params)
{
    draft node;
    begin(&node, graph, params);
    return end(&node, params,
               OB_ROUTE_CALL(&node.route, cuGraphAddNode_v2, added, graph, dependencies, edges, count, node.params));
}

CUresult ob_router_cuGraphAddNode(CUgraphNode *added, CUgraph graph, const CUgraphNode *dependencies, size_t count,
                                  CUgraphNodeParams *params)
{
    return ob_router_cuGraphAddNode_v2(added, graph, dependencies, NULL, count, params);
}

CUresult ob_router_cuGraphNodeSetParams(CUgraphNode changed, CUgraphNodeParams *params)
{
    draft node;
    begin(&node, changed, params);
    return end(&node, NULL, OB_ROUTE_CALL(&node.route, cuGraphNodeSetParams, changed, node.params));
}

CUresult ob_router_cuGraphExecNodeSetParams(CUgraphExec graph, CUgraphNode changed, CUgraphNodeParams *params)
{
    draft node;
    begin(&node, graph, params);
    return end(&node, NULL, OB_ROUTE_CALL(&node.route, cuGraphExecNodeSetParams, graph, changed, node.params));
}

CUresult ob_router_cuGraphAddMemAllocNode(CUgraphNode *added, CUgraph graph, const CUgraphNode *dependencies,
                                          size_t count, CUDA_MEM_ALLOC_NODE_PARAMS *params)
{
    if (params == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    CUgraphNodeParams general = {
        .type = CU_GRAPH_NODE_TYPE_MEM_ALLOC,
        .alloc = {params->poolProps, params->accessDescs, params->accessDescCount, params->bytesize, 0}};
    CUresult result = ob_router_cuGraphAddNode(added, graph, dependencies, count, &general);
    if (result == CUDA_SUCCESS)
        params->dptr = general.alloc.dptr;
    return result;
}

/* The program may keep the list. A node's never changes, and nodes are few, so each is kept for good. */
static const CUmemAccessDesc *joined_accesses(CUgraphNode node, const CUmemAccessDesc *own, size_t count)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static ob_table lists;
    pthread_mutex_lock(&lock);
    CUmemAccessDesc *list = ob_table_get(&lists, ob_handle_of(node));
    if (list == NULL && (list = calloc(count, sizeof *list)) != NULL) {
        for (size_t i = 0; i < count; i++)
            list[i] = (CUmemAccessDesc){ob_location_joined(ob_server_of(node), own[i].location), own[i].flags};
        if (!ob_table_put(&lists, ob_handle_of(node), list)) {
            free(list);
            list = NULL;
        }
    }
    pthread_mutex_unlock(&lock);
    return list;
}

CUresult ob_router_cuGraphMemAllocNodeGetParams(CUgraphNode node, CUDA_MEM_ALLOC_NODE_PARAMS *params)
{
    ob_route route = route_to(node);
    CUresult result = OB_ROUTE_CALL(&route, cuGraphMemAllocNodeGetParams, node, params);
    if (result != CUDA_SUCCESS)
        return result;
    params->poolProps.location = ob_location_joined(route.server, params->poolProps.location);
    if (params->accessDescCount == 0)
        return CUDA_SUCCESS;
    params->accessDescs = joined_accesses(node, params->accessDescs, params->accessDescCount);
    return params->accessDescs != NULL ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}
