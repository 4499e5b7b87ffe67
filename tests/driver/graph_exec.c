/* Executable graphs. A launch runs the nodes one after another in its stream, which every graph allows. */
#include "graph_heap.h"

const td_kind td_graph_exec_kind = {free};
uint64_t td_latest_graph_launch;

/* Appends the graph's nodes in an order that their edges allow. False if the edges make a cycle. */
static bool put_in_order(CUgraph graph, td_nodes *order) // NOLINT(misc-no-recursion): as deep as the graphs are
{
    for (size_t left = graph->nodes.count, before = 0; left > 0;) {
        if (left == before)
            return false;
        before = left;
        for (size_t i = 0; i < graph->nodes.count; i++) {
            CUgraphNode node = graph->nodes.items[i];
            bool ready = !td_nodes_contain(order, node);
            for (size_t k = 0; ready && k < node->dependencies.count; k++)
                ready = td_nodes_contain(order, node->dependencies.items[k]);
            if (!ready)
                continue;
            size_t body = 0; /* no kernel here can set a condition, so a handle is just its default value */
            if (node->params.type == CU_GRAPH_NODE_TYPE_CONDITIONAL) {
                body = node->params.conditional.handle;
                body = node->params.conditional.type == CU_GRAPH_COND_TYPE_SWITCH ? body : body == 0;
            }
            if (body < OB_COUNT(node->bodies) && node->bodies[body] != NULL && !put_in_order(node->bodies[body], order))
                return false;
            td_nodes_add(order, node);
            left--;
        }
    }
    return true;
}

CUresult cuGraphConditionalHandleCreate(CUgraphConditionalHandle *handle, CUgraph graph, CUcontext context,
                                        unsigned value, unsigned flags)
{
    TD_ENTER();
    TD_TRY(td_context_resolve(&context));
    TD_VALID(handle != NULL && td_object_is(graph, &td_graph_kind));
    *handle = value;
    return flags == CU_GRAPH_COND_ASSIGN_DEFAULT ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *result, CUgraph graph, unsigned long long flags)
{
    TD_ENTER_CONTEXT(context);
    TD_VALID(result != NULL && td_object_is(graph, &td_graph_kind));
    TD_VALID(flags < 2ULL * CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY);
    td_nodes order = {0};
    bool acyclic = put_in_order(graph, &order);
    td_nodes_clear(&order);
    TD_VALID(acyclic);
    CUgraphExec exec = *result = td_object_create(&td_graph_exec_kind, sizeof *exec, context);
    exec->graph = td_graph_clone(graph, exec);
    exec->flags = flags & ~(cuuint64_t)CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD;
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithParams(CUgraphExec *exec, CUgraph graph, CUDA_GRAPH_INSTANTIATE_PARAMS *parameters)
{
    TD_VALID(parameters != NULL);
    CUresult result = cuGraphInstantiateWithFlags(exec, graph, parameters->flags);
    parameters->hErrNode_out = NULL;
    parameters->result_out = result == CUDA_SUCCESS ? CUDA_GRAPH_INSTANTIATE_SUCCESS : CUDA_GRAPH_INSTANTIATE_ERROR;
    return result;
}

CUresult cuGraphInstantiate_v2(CUgraphExec *exec, CUgraph graph, CUgraphNode *culprit, char *log, size_t size)
{
    if (culprit != NULL)
        *culprit = NULL;
    if (log != NULL && size > 0)
        log[0] = '\0';
    return cuGraphInstantiateWithFlags(exec, graph, 0);
}

CUresult cuGraphExecGetFlags(CUgraphExec exec, cuuint64_t *flags)
{
    TD_ENTER();
    TD_VALID(td_object_is(exec, &td_graph_exec_kind) && flags != NULL);
    *flags = exec->flags;
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec exec)
{
    TD_ENTER();
    TD_VALID(td_object_is(exec, &td_graph_exec_kind));
    td_object_destroy(exec);
    return CUDA_SUCCESS;
}

CUresult td_graph_update(CUgraph graph, CUgraph source, CUgraphExecUpdateResultInfo *info) // NOLINT(misc-no-recursion)
{
    *info = (CUgraphExecUpdateResultInfo){.result = CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED};
    TD_REQUIRE(graph->nodes.count == source->nodes.count, CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE);
    for (size_t i = 0; i < graph->nodes.count; i++) {
        CUgraphNode to = graph->nodes.items[i], from = info->errorNode = source->nodes.items[i];
        if (to->params.type != from->params.type)
            info->result = CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED;
        TD_REQUIRE(to->params.type == from->params.type && to->dependencies.count == from->dependencies.count,
                   CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE);
    }
    for (size_t i = 0; i < graph->nodes.count; i++) {
        CUgraphNode to = graph->nodes.items[i], from = source->nodes.items[i];
        for (size_t k = 0; k < OB_COUNT(to->bodies) && to->bodies[k] != NULL && from->bodies[k] != NULL; k++)
            TD_TRY(td_graph_update(to->bodies[k], from->bodies[k], info));
        free(to->work);
        to->work = td_work_clone(from->work);
        to->params = from->params;
    }
    td_graph_copy_references(graph, source);
    td_graph_heap_share(graph, source);
    *info = (CUgraphExecUpdateResultInfo){.result = CU_GRAPH_EXEC_UPDATE_SUCCESS};
    return CUDA_SUCCESS;
}

CUresult cuGraphExecUpdate_v2(CUgraphExec exec, CUgraph graph, CUgraphExecUpdateResultInfo *info)
{
    TD_ENTER();
    TD_VALID(td_object_is(exec, &td_graph_exec_kind) && td_object_is(graph, &td_graph_kind) && info != NULL);
    return td_graph_update(exec->graph, graph, info);
}

CUresult cuGraphUpload(CUgraphExec exec, CUstream handle)
{
    TD_ENTER_STREAM(stream, handle);
    TD_VALID(td_object_is(exec, &td_graph_exec_kind));
    return td_stream_submit(stream, td_work_create(CU_GRAPH_NODE_TYPE_EMPTY, NULL, 0));
}

static CUresult queue_node(CUgraphNode node, CUstream stream, td_point after)
{
    CUgraphNodeType type = node->params.type;
    CUevent event = node->params.eventRecord.event;
    if (type != CU_GRAPH_NODE_TYPE_EVENT_RECORD && type != CU_GRAPH_NODE_TYPE_WAIT_EVENT)
        return node->disabled ? CUDA_SUCCESS : td_stream_submit_after(stream, td_work_clone(node->work), after);
    CUstream handle = stream == stream->context->legacy_stream ? CU_STREAM_LEGACY : stream;
    td_unlock();
    CUresult result =
        type == CU_GRAPH_NODE_TYPE_EVENT_RECORD ? cuEventRecord(event, handle) : cuStreamWaitEvent(handle, event, 0);
    td_lock();
    return result;
}

CUresult cuGraphLaunch(CUgraphExec exec, CUstream handle)
{
    TD_ENTER_STREAM(stream, handle);
    TD_VALID(td_object_is(exec, &td_graph_exec_kind));
    TD_TRY(td_capture_refuse(stream));
    td_latest_graph_launch = td_next_id();
    td_nodes order = {0};
    put_in_order(exec->graph, &order);
    CUresult result = CUDA_SUCCESS;
    for (size_t i = 0; result == CUDA_SUCCESS && i < order.count; i++) {
        result = queue_node(order.items[i], stream, exec->last_launch);
        if (!td_object_is(exec, &td_graph_exec_kind)) /* queueing may give up the lock */
            result = CUDA_ERROR_INVALID_VALUE;
    }
    td_nodes_clear(&order);
    if (result == CUDA_SUCCESS)
        exec->last_launch = td_stream_end(stream);
    return result;
}
