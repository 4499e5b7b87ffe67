/* A node's parameters, from the wire to the driver and back: what api/cuda/graph.api leaves to `server`. No pointer of
 * the client's reaches the driver. */
#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/core/handles.h"
#include "server/graph/graph.h"
#include "server/kernel/function.h"
#include "server/progress/host_call.h"
#include "server/transfer/pitched_copy.h"

static CUresult import_kernel(bool packed, const void *payload, size_t size, ob_graph_import *imported)
{
    CUDA_KERNEL_NODE_PARAMS_v3 *kernel = &imported->params.kernel;
    bool by_kernel = kernel->func == NULL;
    CUfunction function = by_kernel ? (CUfunction)kernel->kern : kernel->func;
    CUresult result = CUDA_SUCCESS;
    kernel->kernelParams = kernel->extra = NULL;
    if (packed) {
        void *extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, (void *)payload, CU_LAUNCH_PARAM_BUFFER_SIZE,
                         &imported->packed_size, CU_LAUNCH_PARAM_END};
        imported->packed_size = size;
        kernel->extra = memcpy(imported->extra, extra, sizeof extra);
        function = ob_call_import(ob_call_current(), OB_HANDLE_CUfunction, ob_handle_of(function));
    } else {
        result = ob_function_unpack(ob_handle_of(function), payload, size, &function, &kernel->kernelParams);
    }
    /* Beside a function the driver ignores the other two, so programs may leave anything in them. */
    void *context;
    bool has_context = ob_handles_import(OB_HANDLE_CUcontext, ob_handle_of(kernel->ctx), &context);
    kernel->func = by_kernel ? NULL : function;
    kernel->kern = by_kernel ? (CUkernel)function : NULL;
    kernel->ctx = context;
    return result == CUDA_SUCCESS && by_kernel && !has_context ? CUDA_ERROR_INVALID_CONTEXT : result;
}

static void clear_aliases(CUstreamBatchMemOpParams *operations, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (ob_graph_operation_address(&operations[i]) != NULL)
            operations[i].waitValue.alias = 0;
}

CUresult ob_graph_import_node(const ob_graph_node *node, const void *payload, size_t size, ob_graph_import *imported)
{
    if (node == NULL || (payload == NULL && size > 0) ||
        ((node->fetch | node->deliver) != 0 && node->params.type != CU_GRAPH_NODE_TYPE_MEMCPY))
        return CUDA_ERROR_INVALID_VALUE;
    imported->params = node->params;
    CUgraphNodeParams *p = &imported->params;
    CUresult result = CUDA_SUCCESS;
    if (p->type == CU_GRAPH_NODE_TYPE_KERNEL)
        result = import_kernel(node->packed, payload, size, imported);
    else if (p->type == CU_GRAPH_NODE_TYPE_MEMCPY)
        result = ob_pitched_copy_import(&p->memcpy.copyParams);
    else if (p->type == CU_GRAPH_NODE_TYPE_HOST)
        p->host.fn = ob_host_call_stand_in;
    else if (p->type == CU_GRAPH_NODE_TYPE_BATCH_MEM_OP)
        clear_aliases(p->memOp.paramArray, p->memOp.count);
    return result != CUDA_SUCCESS ? result : ob_call_current()->refusal;
}

typedef struct answer {
    ob_graph_node *node;
    void *payload;
    size_t *size;
} answer;

static CUresult give_payload(const answer *to, const void *bytes, size_t size)
{
    if (size > OB_MAX_NODE_PAYLOAD)
        return CUDA_ERROR_NOT_SUPPORTED;
    if (bytes != NULL)
        memcpy(to->payload, bytes, *to->size = size);
    return CUDA_SUCCESS;
}

static CUresult give_packed(const answer *to, void **extra)
{
    size_t size;
    const void *bytes = ob_function_find_packed(extra, &size);
    to->node->packed = true;
    return give_payload(to, bytes, size);
}

static CUresult get_kernel(CUgraphNode node, const answer *to)
{
    CUDA_KERNEL_NODE_PARAMS kernel = {0};
    CUresult result = ob_driver.cuGraphKernelNodeGetParams_v2(node, &kernel);
    if (result != CUDA_SUCCESS)
        return result;
    const void *real = kernel.func != NULL ? (void *)kernel.func : (void *)kernel.kern;
    if (!ob_handles_knows(OB_HANDLE_CUfunction, real) && !ob_handles_knows(OB_HANDLE_CUkernel, real))
        return CUDA_ERROR_INVALID_HANDLE; /* it has been unloaded */
    ob_call *call = ob_call_current();
    ob_call_export_all(call, OB_HANDLE_CUfunction, &kernel.func, sizeof(void *), 0, false);
    ob_call_export_all(call, OB_HANDLE_CUkernel, &kernel.kern, sizeof(void *), 0, false);
    ob_call_export_all(call, OB_HANDLE_CUcontext, &kernel.ctx, sizeof(void *), 0, false);
    ob_handle function = kernel.func != NULL ? ob_handle_of(kernel.func) : ob_handle_of(kernel.kern);
    result = kernel.kernelParams == NULL && kernel.extra != NULL
                 ? give_packed(to, kernel.extra)
                 : ob_function_repack(function, kernel.kernelParams, to->payload, OB_MAX_NODE_PAYLOAD, to->size);
    kernel.kernelParams = kernel.extra = NULL;
    memcpy(&to->node->params.kernel, &kernel, sizeof kernel);
    return result;
}

static CUresult get_copy(CUgraphNode node, const ob_staged_copy *staged, ob_graph_node *to)
{
    CUDA_MEMCPY3D *copy = &to->params.memcpy.copyParams;
    CUresult result = ob_driver.cuGraphMemcpyNodeGetParams(staged->copy != NULL ? staged->copy : node, copy);
    to->fetch = staged->fetch_id;
    to->deliver = staged->deliver_id;
    if (result == CUDA_SUCCESS)
        ob_pitched_copy_export(copy);
    return result;
}

static CUresult get_batch(CUgraphNode node, const answer *to)
{
    CUDA_BATCH_MEM_OP_NODE_PARAMS batch = {0};
    CUresult result = ob_driver.cuGraphBatchMemOpNodeGetParams(node, &batch);
    if (result == CUDA_SUCCESS)
        result = give_payload(to, batch.paramArray, batch.count * sizeof *batch.paramArray);
    clear_aliases(to->payload, *to->size / sizeof *batch.paramArray);
    to->node->params.memOp = (CUDA_BATCH_MEM_OP_NODE_PARAMS_v2){batch.ctx, batch.count, NULL, batch.flags};
    return result;
}

static CUresult get_allocation(CUgraphNode node, const answer *to)
{
    CUDA_MEM_ALLOC_NODE_PARAMS got = {0};
    CUresult result = ob_driver.cuGraphMemAllocNodeGetParams(node, &got);
    to->node->params.alloc = (CUDA_MEM_ALLOC_NODE_PARAMS_v2){got.poolProps, NULL, 0, got.bytesize, got.dptr};
    return result == CUDA_SUCCESS ? give_payload(to, got.accessDescs, got.accessDescCount * sizeof *got.accessDescs)
                                  : result;
}

static uint64_t describe_occupancy(CUgraphNode node)
{
    CUDA_KERNEL_NODE_PARAMS kernel = {0};
    int blocks;
    bool is_known = ob_driver.cuGraphKernelNodeGetParams_v2(node, &kernel) == CUDA_SUCCESS && kernel.func != NULL &&
                    ob_driver.cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
                        &blocks, kernel.func, (int)(kernel.blockDimX * kernel.blockDimY * kernel.blockDimZ),
                        kernel.sharedMemBytes, CU_OCCUPANCY_DEFAULT) == CUDA_SUCCESS;
    return is_known ? (uint64_t)blocks + 1 : 0;
}

CUresult ob_serve_obGraphDescribe(const CUgraphNode *nodes, size_t count, size_t *size, uint8_t *list)
{
    const size_t most_for_one = 4 * OB_WORD + sizeof(ob_graph_node) + OB_MAX_NODE_PAYLOAD;
    uint8_t *at = list, *payload = ob_call_scratch(ob_call_current(), NULL, OB_MAX_NODE_PAYLOAD);
    CUgraphNodeType type;
    for (size_t i = 0; payload != NULL && i < count && *size + most_for_one <= OB_MAX_NODE_LIST &&
                       ob_serve_cuGraphNodeGetType(nodes[i], &type) == CUDA_SUCCESS;
         i++) {
        ob_graph_node node;
        size_t payload_size = 0;
        memset(&node, 0, sizeof node);
        bool is_known = type == CU_GRAPH_NODE_TYPE_KERNEL &&
                        get_kernel(nodes[i], &(answer){&node, payload, &payload_size}) == CUDA_SUCCESS;
        ob_put_word(&at, type);
        ob_put_block(&at, is_known ? &node : NULL, sizeof node);
        ob_put_block(&at, is_known ? payload : NULL, payload_size);
        ob_put_word(&at, is_known && count <= OB_FEW_NODES ? describe_occupancy(nodes[i]) : 0);
        memset(payload, 0, payload_size);
        *size = (size_t)(at - list);
    }
    return CUDA_SUCCESS;
}

CUresult ob_serve_obGraphList(CUgraph graph, CUgraphNode *nodes, size_t *count, size_t *size, uint8_t *list)
{
    size_t room = *count;
    CUresult result = ob_driver.cuGraphGetNodes(graph, nodes, count);
    return result == CUDA_SUCCESS ? ob_serve_obGraphDescribe(nodes, ob_min(*count, room), size, list) : result;
}

CUresult ob_serve_obGraphGet(ob_handle handle, CUgraphNodeType type, ob_graph_node *node, size_t *size, void *payload)
{
    CUgraphNode real = ob_call_import(ob_call_current(), OB_HANDLE_CUgraphNode, handle);
    ob_staged_copy staged;
    if (real == NULL || node == NULL || size == NULL || payload == NULL ||
        (ob_staged_copy_find(real, &staged) && type != CU_GRAPH_NODE_TYPE_MEMCPY))
        return CUDA_ERROR_INVALID_VALUE;
    const answer to = {node, payload, size};
    CUgraphNodeParams *p = &node->params;
    CUresult result;
    p->type = type;
    switch (type) {
    case CU_GRAPH_NODE_TYPE_KERNEL:
        return get_kernel(real, &to);
    case CU_GRAPH_NODE_TYPE_MEMCPY:
        return get_copy(real, &staged, node);
    case CU_GRAPH_NODE_TYPE_MEMSET:
        return ob_driver.cuGraphMemsetNodeGetParams(real, (CUDA_MEMSET_NODE_PARAMS *)&p->memset);
    case CU_GRAPH_NODE_TYPE_HOST:
        result = ob_driver.cuGraphHostNodeGetParams(real, (CUDA_HOST_NODE_PARAMS *)&p->host);
        p->host.fn = NULL;
        return result;
    case CU_GRAPH_NODE_TYPE_GRAPH:
        if ((result = ob_driver.cuGraphChildGraphNodeGetGraph(real, &p->graph.graph)) == CUDA_SUCCESS)
            ob_handles_export(OB_HANDLE_CUgraph, p->graph.graph, handle, false); /* so that it dies with the node */
        return result;
    case CU_GRAPH_NODE_TYPE_WAIT_EVENT:
        return ob_driver.cuGraphEventWaitNodeGetEvent(real, &p->eventWait.event);
    case CU_GRAPH_NODE_TYPE_EVENT_RECORD:
        return ob_driver.cuGraphEventRecordNodeGetEvent(real, &p->eventRecord.event);
    case CU_GRAPH_NODE_TYPE_BATCH_MEM_OP:
        return get_batch(real, &to);
    case CU_GRAPH_NODE_TYPE_MEM_ALLOC:
        return get_allocation(real, &to);
    case CU_GRAPH_NODE_TYPE_MEM_FREE:
        return ob_driver.cuGraphMemFreeNodeGetParams(real, &p->free.dptr);
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult ob_serve_obGraphAttribute(CUgraphNode node, int sets, CUlaunchAttribute *attribute)
{
    if (attribute == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    return sets ? ob_driver.cuGraphKernelNodeSetAttribute(node, attribute->id, &attribute->value)
                : ob_driver.cuGraphKernelNodeGetAttribute(node, attribute->id, &attribute->value);
}
