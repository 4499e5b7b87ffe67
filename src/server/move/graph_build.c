/* Building a graph from its plan. No pointer of the other worker's reaches the driver. */
#include <stdlib.h>

#include "server/core/call.h"
#include "server/graph/graph.h"
#include "server/kernel/function.h"
#include "server/move/graph_plan.h"
#include "server/progress/host_call.h"
#include "server/transfer/pitched_copy.h"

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

static CUresult add_kernel(CUgraphNode *added, CUgraph graph, const ob_plan_node *node, CUcontext context)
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
        result = ob_driver.cuGraphAddKernelNode_v2(added, graph, NULL, 0, &kernel);
    return result == CUDA_SUCCESS ? set_attributes(*added, node) : result;
}

/* As for the program's own copies, an end in host memory must lie in a mirror. The call that this refuses is the
 * journal's last. */
static CUresult add_copy(CUgraphNode *added, CUgraph graph, CUDA_MEMCPY3D copy, CUcontext context)
{
    if (ob_call_current() == NULL)
        ob_arrival_refuse();
    CUresult result = ob_pitched_copy_import(&copy);
    return result == CUDA_SUCCESS ? ob_driver.cuGraphAddMemcpyNode(added, graph, NULL, 0, &copy, context) : result;
}

static CUresult add_batch(CUgraphNode *added, CUgraph graph, const ob_plan_node *node, CUcontext context)
{
    size_t size;
    CUstreamBatchMemOpParams *operations = payload_of(node, &size);
    unsigned count = (unsigned)(size / sizeof *operations);
    for (unsigned i = 0; i < count; i++)
        if (ob_graph_operation_address(&operations[i]) != NULL)
            operations[i].waitValue.alias = 0;
    CUDA_BATCH_MEM_OP_NODE_PARAMS batch = {context, count, operations, node->settings.batch.flags};
    return ob_driver.cuGraphAddBatchMemOpNode(added, graph, NULL, 0, &batch);
}

static CUresult add_child(CUgraphNode *added, CUgraph graph, const ob_plan *plan, CUcontext context)
{
    CUgraph child = ob_plan_build(plan, context);
    CUresult result = ob_driver.cuGraphAddChildGraphNode(added, graph, NULL, 0, child);
    ob_driver.cuGraphDestroy(child);
    return result;
}

static CUresult add_node(CUgraphNode *added, CUgraph graph, const ob_plan_node *node, CUcontext context)
{
    const ob_node_settings *settings = &node->settings;
    CUDA_HOST_NODE_PARAMS host = {settings->form ? ob_staged_copy_stage : ob_host_call_stand_in,
                                  settings->host.userData};
    switch (settings->type) {
    case CU_GRAPH_NODE_TYPE_EMPTY:
        return ob_driver.cuGraphAddEmptyNode(added, graph, NULL, 0);
    case CU_GRAPH_NODE_TYPE_GRAPH:
        return add_child(added, graph, node->child, context);
    case CU_GRAPH_NODE_TYPE_KERNEL:
        return add_kernel(added, graph, node, context);
    case CU_GRAPH_NODE_TYPE_MEMCPY:
        return add_copy(added, graph, settings->copy, context);
    case CU_GRAPH_NODE_TYPE_MEMSET:
        return ob_driver.cuGraphAddMemsetNode(added, graph, NULL, 0, &settings->fill, context);
    case CU_GRAPH_NODE_TYPE_HOST:
        return ob_driver.cuGraphAddHostNode(added, graph, NULL, 0, &host);
    case CU_GRAPH_NODE_TYPE_WAIT_EVENT:
        return ob_driver.cuGraphAddEventWaitNode(added, graph, NULL, 0,
                                                 ob_arrival_import(OB_HANDLE_CUevent, ob_handle_of(settings->event)));
    case CU_GRAPH_NODE_TYPE_EVENT_RECORD:
        return ob_driver.cuGraphAddEventRecordNode(added, graph, NULL, 0,
                                                   ob_arrival_import(OB_HANDLE_CUevent, ob_handle_of(settings->event)));
    case CU_GRAPH_NODE_TYPE_BATCH_MEM_OP:
        return add_batch(added, graph, node, context);
    default:
        ob_arrival_refuse();
    }
}

/* Edges come last, since a node may have been made to follow a later one. */
CUgraph ob_plan_build(const ob_plan *plan, CUcontext context)
{
    static const char *const types[] = {"a graph's kernel node", "a graph's copy node", "a graph's memset node"};
    CUgraph graph;
    ob_arrival_must(ob_driver.cuGraphCreate(&graph, 0), "a graph");
    CUgraphNode *added = ob_arrival_allocate(plan->count, sizeof(CUgraphNode));
    for (size_t i = 0; i < plan->count; i++) {
        uint32_t type = plan->nodes[i].settings.type;
        ob_arrival_must(add_node(&added[i], graph, &plan->nodes[i], context),
                        type < OB_COUNT(types) ? types[type] : "a graph's node");
    }
    for (size_t i = 0; i < plan->count; i++) {
        const ob_buffer *edges = &plan->nodes[i].edges.buffer;
        for (size_t j = 0; j < edges->size / sizeof(ob_plan_edge); j++) {
            const ob_plan_edge *each = (const ob_plan_edge *)edges->bytes + j;
            if (each->from >= plan->count)
                ob_arrival_refuse();
            bool is_plain = memcmp(&each->data, &(CUgraphEdgeData){0}, sizeof each->data) == 0;
            ob_arrival_must(ob_driver.cuGraphAddDependencies_v2(graph, &added[each->from], &added[i],
                                                                is_plain ? NULL : &each->data, 1),
                            "a graph's edge");
        }
    }
    free(added);
    return graph;
}
// NOLINTEND(misc-no-recursion)
