/* Graphs. A launch runs the nodes one after another in its stream, which every graph allows. */
#include "stream.h"

bool td_nodes_contain(const td_nodes *nodes, CUgraphNode node)
{
    for (size_t i = nodes->count; i > 0; i--)
        if (nodes->items[i - 1] == node)
            return true;
    return false;
}

void td_nodes_add(td_nodes *nodes, CUgraphNode node)
{
    nodes->items = td_grow(nodes->items, nodes->count + 1, sizeof(CUgraphNode));
    nodes->items[nodes->count++] = node;
}

void td_nodes_merge(td_nodes *nodes, const td_nodes *more)
{
    for (size_t i = 0; i < more->count; i++)
        if (!td_nodes_contain(nodes, more->items[i]))
            td_nodes_add(nodes, more->items[i]);
}

void td_nodes_clear(td_nodes *nodes)
{
    free(nodes->items);
    *nodes = (td_nodes){0};
}

static void release_graph(void *object)
{
    td_nodes_clear(&((CUgraph)object)->nodes);
    free(object);
}

static void release_node(void *object)
{
    CUgraphNode node = object;
    td_nodes_clear(&node->dependencies);
    free(node->work);
    free(node);
}

static void release_exec(void *object)
{
    CUgraphExec exec = object;
    for (size_t i = 0; i < exec->step_count; i++)
        free(exec->steps[i]);
    free(exec->steps);
    free(exec);
}

const td_kind td_graph_kind = {release_graph}, td_node_kind = {release_node}, td_graph_exec_kind = {release_exec};

CUgraph td_graph_create(void)
{
    return td_object_create(&td_graph_kind, sizeof(struct CUgraph_st), NULL);
}

CUgraphNode td_graph_add(CUgraph graph, td_work *work, const td_nodes *dependencies)
{
    CUgraphNode node = td_object_create(&td_node_kind, sizeof *node, graph);
    node->work = work;
    td_nodes_merge(&node->dependencies, dependencies);
    td_nodes_add(&graph->nodes, node);
    return node;
}

CUresult cuGraphCreate(CUgraph *graph, unsigned flags)
{
    TD_ENTER();
    TD_VALID(graph != NULL && flags == 0);
    *graph = td_graph_create();
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph)
{
    TD_ENTER();
    TD_VALID(td_object_is(graph, &td_graph_kind));
    td_object_destroy(graph);
    return CUDA_SUCCESS;
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count)
{
    TD_ENTER();
    TD_VALID(td_object_is(graph, &td_graph_kind) && count != NULL);
    for (size_t i = 0; nodes != NULL && i < *count; i++)
        nodes[i] = i < graph->nodes.count ? graph->nodes.items[i] : NULL;
    *count = nodes != NULL ? ob_min(*count, graph->nodes.count) : graph->nodes.count;
    return CUDA_SUCCESS;
}

CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType *type)
{
    TD_ENTER();
    TD_VALID(td_object_is(node, &td_node_kind) && type != NULL);
    *type = node->work->type;
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *result, CUgraph graph, unsigned long long flags)
{
    TD_ENTER_CONTEXT(context);
    TD_VALID(result != NULL && td_object_is(graph, &td_graph_kind));
    TD_VALID(flags < 2ULL * CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY);
    CUgraphExec exec = td_object_create(&td_graph_exec_kind, sizeof *exec, context);
    exec->steps = td_allocate(graph->nodes.count * sizeof(td_work *));
    /* A node can only depend on earlier ones, so the order of creation will do. */
    for (size_t i = 0; i < graph->nodes.count; i++)
        exec->steps[exec->step_count++] = td_work_clone(graph->nodes.items[i]->work);
    *result = exec;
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

CUresult cuGraphExecDestroy(CUgraphExec exec)
{
    TD_ENTER();
    TD_VALID(td_object_is(exec, &td_graph_exec_kind));
    td_object_destroy(exec);
    return CUDA_SUCCESS;
}

CUresult cuGraphUpload(CUgraphExec exec, CUstream handle)
{
    TD_ENTER_STREAM(stream, handle);
    TD_VALID(td_object_is(exec, &td_graph_exec_kind));
    return td_stream_submit(stream, td_work_create(CU_GRAPH_NODE_TYPE_EMPTY, NULL, 0));
}

CUresult cuGraphLaunch(CUgraphExec exec, CUstream handle)
{
    TD_ENTER_STREAM(stream, handle);
    TD_VALID(td_object_is(exec, &td_graph_exec_kind));
    TD_TRY(td_capture_refuse(stream));
    for (size_t i = 0; i < exec->step_count; i++) {
        TD_TRY(td_stream_submit_after(stream, td_work_clone(exec->steps[i]), exec->last_launch));
        TD_VALID(td_object_is(exec, &td_graph_exec_kind)); /* a full queue gives up the lock */
    }
    exec->last_launch = td_stream_end(stream);
    return CUDA_SUCCESS;
}
