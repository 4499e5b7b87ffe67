/* Building a graph from its plan. No pointer of the other worker's reaches the driver. */
#include <stdlib.h>

#include "server/core/call.h"
#include "server/graph/graph.h"
#include "server/kernel/function.h"
#include "server/move/graph_allocations.h"
#include "server/move/graph_plan.h"
#include "server/placement/graph_placement.h"
#include "server/progress/host_call.h"
#include "server/transfer/pitched_copy.h"

typedef struct position {
    CUgraph graph;
    const CUgraphNode *after;
    size_t count;
} position;

// NOLINTBEGIN(misc-no-recursion): graphs nest, as deep as a plan may
static void *payload_of(const ob_plan_node *node, size_t *size)
{
    ob_reader reader = ob_reader_over(node->payload.buffer.bytes, node->payload.buffer.size);
    return ob_get_block(&reader, size);
}

static CUresult set_attributes(CUgraphNode added, const ob_plan_node *node)
{
    CUresult result = CUDA_SUCCESS;
    for (size_t i = 0; result == CUDA_SUCCESS && i < node->attributes.buffer.size / sizeof(CUlaunchAttribute); i++) {
        const CUlaunchAttribute *wanted = (const CUlaunchAttribute *)node->attributes.buffer.bytes + i;
        CUlaunchAttributeValue found;
        memset(&found, 0, sizeof found);
        if (!ob_plan_keeps_attribute(wanted->id))
            ob_arrival_refuse();
        result = ob_driver.cuGraphKernelNodeGetAttribute(added, wanted->id, &found);
        if (result == CUDA_SUCCESS && memcmp(found.pad, wanted->value.pad, sizeof found.pad) != 0)
            result = ob_driver.cuGraphKernelNodeSetAttribute(added, wanted->id, &wanted->value);
        if (wanted->id != CU_LAUNCH_ATTRIBUTE_COOPERATIVE && wanted->id != CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
            result = CUDA_SUCCESS; /* the others are hints */
    }
    return result;
}

static CUresult add_kernel(CUgraphNode *added, position at, const ob_plan_node *node, CUcontext context)
{
    CUDA_KERNEL_NODE_PARAMS kernel = node->settings.kernel;
    bool by_kernel = kernel.func == NULL;
    ob_handle name = by_kernel ? ob_handle_of(kernel.kern) : ob_handle_of(kernel.func);
    CUfunction function = ob_arrival_import(OB_HANDLE_CUfunction, name);
    size_t size;
    void *parameters = payload_of(node, &size);
    void *extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, parameters, CU_LAUNCH_PARAM_BUFFER_SIZE, &size,
                     CU_LAUNCH_PARAM_END};
    kernel.kernelParams = NULL;
    kernel.extra = node->settings.form ? extra : NULL;
    CUresult result = node->settings.form ? CUDA_SUCCESS
                                          : ob_function_unpack(name, parameters, size, &function, &kernel.kernelParams);
    kernel.func = by_kernel ? NULL : function;
    kernel.kern = by_kernel ? (CUkernel)function : NULL;
    kernel.ctx = by_kernel ? context : NULL;
    if (result == CUDA_SUCCESS)
        result = ob_driver.cuGraphAddKernelNode_v2(added, at.graph, at.after, at.count, &kernel);
    return result == CUDA_SUCCESS ? set_attributes(*added, node) : result;
}

/* As for the program's own copies, an end in host memory must lie in a mirror. The call that this refuses is the
 * journal's last. */
static CUresult add_copy(CUgraphNode *added, position at, CUDA_MEMCPY3D copy, CUcontext context)
{
    if (ob_call_current() == NULL)
        ob_arrival_refuse();
    CUresult result = ob_pitched_copy_import(&copy);
    return result == CUDA_SUCCESS ? ob_driver.cuGraphAddMemcpyNode(added, at.graph, at.after, at.count, &copy, context)
                                  : result;
}

static CUresult add_batch(CUgraphNode *added, position at, const ob_plan_node *node, CUcontext context)
{
    size_t size;
    CUstreamBatchMemOpParams *operations = payload_of(node, &size);
    unsigned count = (unsigned)(size / sizeof *operations);
    for (unsigned i = 0; i < count; i++)
        if (ob_graph_operation_address(&operations[i]) != NULL)
            operations[i].waitValue.alias = 0;
    CUDA_BATCH_MEM_OP_NODE_PARAMS batch = {context, count, operations, node->settings.batch.flags};
    return ob_driver.cuGraphAddBatchMemOpNode(added, at.graph, at.after, at.count, &batch);
}

static CUresult add_child(CUgraphNode *added, position at, const ob_plan *plan, CUcontext context)
{
    CUgraph child = ob_plan_build(plan, context);
    CUresult result = ob_driver.cuGraphAddChildGraphNode(added, at.graph, at.after, at.count, child);
    ob_driver.cuGraphDestroy(child);
    return result;
}

static CUresult add_allocation(CUgraphNode *added, position at, const ob_plan_node *node)
{
    size_t size;
    CUDA_MEM_ALLOC_NODE_PARAMS_v2 wanted =
        ob_graph_placement_describe(node->settings.allocation.dptr, node->settings.allocation.bytesize);
    wanted.accessDescs = payload_of(node, &size);
    wanted.accessDescCount = size / sizeof *wanted.accessDescs;
    *added = ob_place_graph_allocation(at.graph, at.after, at.count, &wanted);
    return CUDA_SUCCESS;
}

static CUresult add_node(CUgraphNode *added, position at, const ob_plan_node *node, CUcontext context)
{
    const ob_node_settings *settings = &node->settings;
    CUDA_HOST_NODE_PARAMS host = {settings->form ? ob_staged_copy_stage : ob_host_call_stand_in,
                                  settings->host.userData};
    switch (settings->type) {
    case CU_GRAPH_NODE_TYPE_EMPTY:
        return ob_driver.cuGraphAddEmptyNode(added, at.graph, at.after, at.count);
    case CU_GRAPH_NODE_TYPE_GRAPH:
        return add_child(added, at, node->child, context);
    case CU_GRAPH_NODE_TYPE_KERNEL:
        return add_kernel(added, at, node, context);
    case CU_GRAPH_NODE_TYPE_MEMCPY:
        return add_copy(added, at, settings->copy, context);
    case CU_GRAPH_NODE_TYPE_MEMSET:
        return ob_driver.cuGraphAddMemsetNode(added, at.graph, at.after, at.count, &settings->fill, context);
    case CU_GRAPH_NODE_TYPE_HOST:
        return ob_driver.cuGraphAddHostNode(added, at.graph, at.after, at.count, &host);
    case CU_GRAPH_NODE_TYPE_WAIT_EVENT:
        return ob_driver.cuGraphAddEventWaitNode(added, at.graph, at.after, at.count,
                                                 ob_arrival_import(OB_HANDLE_CUevent, ob_handle_of(settings->event)));
    case CU_GRAPH_NODE_TYPE_EVENT_RECORD:
        return ob_driver.cuGraphAddEventRecordNode(added, at.graph, at.after, at.count,
                                                   ob_arrival_import(OB_HANDLE_CUevent, ob_handle_of(settings->event)));
    case CU_GRAPH_NODE_TYPE_BATCH_MEM_OP:
        return add_batch(added, at, node, context);
    case CU_GRAPH_NODE_TYPE_MEM_ALLOC:
        return add_allocation(added, at, node);
    case CU_GRAPH_NODE_TYPE_MEM_FREE:
        ob_graph_allocations_revive_orphan(settings->freed);
        return ob_driver.cuGraphAddMemFreeNode(added, at.graph, at.after, at.count, settings->freed);
    default:
        ob_arrival_refuse();
    }
}

static const ob_plan_edge *edges_of(const ob_plan_node *node, size_t *count)
{
    *count = node->edges.buffer.size / sizeof(ob_plan_edge);
    return (const ob_plan_edge *)node->edges.buffer.bytes;
}

static bool is_plain(const ob_plan_edge *edge)
{
    return memcmp(&edge->data, &(CUgraphEdgeData){0}, sizeof edge->data) == 0;
}

/* What an allocation may reuse depends on the edges so far. So each comes as early as it can, in its node's order. */
static size_t add_with_edges(CUgraph graph, const ob_plan *plan, size_t index, CUgraphNode *added, CUcontext context)
{
    static const char *const types[] = {"a graph's kernel node", "a graph's copy node", "a graph's memset node"};
    size_t count, given = 0;
    const ob_plan_edge *edges = edges_of(&plan->nodes[index], &count);
    CUgraphNode *after = ob_arrival_allocate(count, sizeof(CUgraphNode));
    for (; given < count && edges[given].from < index && is_plain(&edges[given]); given++)
        after[given] = added[edges[given].from];
    uint32_t type = plan->nodes[index].settings.type;
    ob_arrival_must(add_node(&added[index], (position){graph, after, given}, &plan->nodes[index], context),
                    type < OB_COUNT(types) ? types[type] : "a graph's node");
    free(after);
    return given;
}

/* Adds a node's edges from number `next` on, for as long as they come from the first `made` nodes. */
static size_t add_edges(CUgraph graph, const ob_plan *plan, size_t index, size_t next, const CUgraphNode *added,
                        size_t made)
{
    size_t count;
    const ob_plan_edge *edges = edges_of(&plan->nodes[index], &count);
    for (; next < count && edges[next].from < made; next++)
        ob_arrival_must(ob_driver.cuGraphAddDependencies_v2(graph, &added[edges[next].from], &added[index],
                                                            is_plain(&edges[next]) ? NULL : &edges[next].data, 1),
                        "a graph's edge");
    if (next < count && made == plan->count)
        ob_arrival_refuse();
    return next;
}

/* A node may have been made to follow a later one. */
CUgraph ob_plan_build(const ob_plan *plan, CUcontext context)
{
    CUgraph graph;
    ob_arrival_must(ob_driver.cuGraphCreate(&graph, 0), "a graph");
    CUgraphNode *added = ob_arrival_allocate(plan->count, sizeof(CUgraphNode));
    size_t *edges_added = ob_arrival_allocate(plan->count, sizeof *edges_added);
    for (size_t i = 0; i < plan->count; i++)
        edges_added[i] = add_edges(graph, plan, i, add_with_edges(graph, plan, i, added, context), added, i);
    for (size_t i = 0; i < plan->count; i++)
        add_edges(graph, plan, i, edges_added[i], added, plan->count);
    free(edges_added);
    free(added);
    ob_graph_allocations_revive(graph, plan);
    return graph;
}
// NOLINTEND(misc-no-recursion)
