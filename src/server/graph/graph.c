/* Graphs as wholes: neighbours, executable graphs, DOT files and user objects. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/table.h"
#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/core/handles.h"
#include "server/graph/graph.h"
#include "server/profile/instrumented_graph.h"
#include "server/progress/host_call.h"

CUresult ob_serve_obGraphCreate(ob_handle handle, unsigned flags)
{
    CUgraph graph;
    CUresult result = ob_handles_is_free(handle) ? ob_driver.cuGraphCreate(&graph, flags) : CUDA_ERROR_INVALID_HANDLE;
    return result == CUDA_SUCCESS ? ob_handles_adopt(OB_HANDLE_CUgraph, handle, graph, 0) : result;
}

/* Names the neighbours that a call found, so that they die with the graph of `node`. */
static CUresult name_neighbours(CUgraphNode node, const CUgraphNode *found, size_t room, CUresult result)
{
    ob_handle graph = ob_handles_owner(ob_handles_export(OB_HANDLE_CUgraphNode, node, 0, false));
    for (size_t i = 0; result == CUDA_SUCCESS && found != NULL && i < room; i++)
        ob_handles_export(OB_HANDLE_CUgraphNode, found[i], graph, false);
    return result;
}

CUresult ob_serve_cuGraphNodeGetDependencies_v2(CUgraphNode node, CUgraphNode *found, CUgraphEdgeData *edges,
                                                size_t *count)
{
    size_t room = count != NULL ? *count : 0;
    return name_neighbours(node, found, room, ob_driver.cuGraphNodeGetDependencies_v2(node, found, edges, count));
}

CUresult ob_serve_cuGraphNodeGetDependentNodes_v2(CUgraphNode node, CUgraphNode *found, CUgraphEdgeData *edges,
                                                  size_t *count)
{
    size_t room = count != NULL ? *count : 0;
    return name_neighbours(node, found, room, ob_driver.cuGraphNodeGetDependentNodes_v2(node, found, edges, count));
}

/* For a node that the driver blames, which is in `graph` or in a graph within it. */
static ob_handle name_culprit(CUgraphNode node, ob_handle graph)
{
    ob_handle handle = ob_handles_export(OB_HANDLE_CUgraphNode, node, 0, false);
    return ob_handles_owner(handle) != 0 ? handle : ob_handles_export(OB_HANDLE_CUgraphNode, node, graph, false);
}

static bool trace_node(CUgraphNode node, ob_table *live, ob_buffer *graphs)
{
    CUgraphNodeType type;
    CUDA_MEM_ALLOC_NODE_PARAMS allocation = {0};
    CUdeviceptr freed;
    if (ob_driver.cuGraphNodeGetType(node, &type) != CUDA_SUCCESS)
        return false;
    if (type == CU_GRAPH_NODE_TYPE_GRAPH) {
        CUgraph *child = (CUgraph *)ob_buffer_extend(graphs, sizeof(CUgraph));
        return child != NULL && ob_driver.cuGraphChildGraphNodeGetGraph(node, child) == CUDA_SUCCESS;
    }
    if (type == CU_GRAPH_NODE_TYPE_MEM_ALLOC)
        return ob_driver.cuGraphMemAllocNodeGetParams(node, &allocation) == CUDA_SUCCESS &&
               (allocation.dptr == 0 || ob_table_put(live, allocation.dptr, node));
    if (type != CU_GRAPH_NODE_TYPE_MEM_FREE)
        return true;
    if (ob_driver.cuGraphMemFreeNodeGetParams(node, &freed) != CUDA_SUCCESS || ob_table_get(live, freed) == NULL)
        return false;
    ob_table_remove(live, freed);
    return true;
}

/* Follows a graph's allocations into `live`, and adds its child graphs to `graphs`. False if it frees another's. */
static bool trace_graph(CUgraph graph, ob_table *live, ob_buffer *graphs)
{
    size_t count = 0;
    if (ob_driver.cuGraphGetNodes(graph, NULL, &count) != CUDA_SUCCESS)
        return false;
    CUgraphNode *nodes = calloc(count + 1, sizeof(CUgraphNode));
    bool contained = nodes != NULL && (count == 0 || ob_driver.cuGraphGetNodes(graph, nodes, &count) == CUDA_SUCCESS);
    for (size_t i = 0; contained && i < count; i++)
        contained = trace_node(nodes[i], live, graphs);
    free(nodes);
    return contained;
}

static bool is_repeatable(CUgraph graph, cuuint64_t flags)
{
    ob_table live = {0};
    ob_buffer graphs = {0};
    bool contained = trace_graph(graph, &live, &graphs);
    for (size_t i = 0; contained && i < graphs.size / sizeof(CUgraph); i++)
        contained = trace_graph(((CUgraph *)graphs.bytes)[i], &live, &graphs);
    bool repeatable = contained && (live.count == 0 || (flags & CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH));
    ob_table_clear(&live, NULL);
    ob_buffer_free(&graphs);
    return repeatable;
}

/* Kernels launch a device graph by the driver's own handle, so that is its name. */
static ob_handle name_exec(CUgraphExec exec, cuuint64_t flags)
{
    ob_handle context = ob_call_current()->context;
    if (!(flags & CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH))
        return ob_handles_export(OB_HANDLE_CUgraphExec, exec, context, true);
    CUresult result = ob_handles_adopt(OB_HANDLE_CUgraphExec, ob_handle_of(exec), exec, context);
    return result == CUDA_SUCCESS ? ob_handle_of(exec) : 0;
}

CUresult ob_serve_obGraphInstantiate(ob_instantiation *outcome, ob_handle graph, unsigned form, cuuint64_t flags,
                                     CUstream upload_stream, char *log)
{
    CUgraph real = ob_call_import(ob_call_current(), OB_HANDLE_CUgraph, graph);
    if (real == NULL || outcome == NULL || (form == OB_INSTANTIATE_WITH_LOG && (log == NULL || flags != 0)))
        return CUDA_ERROR_INVALID_VALUE;
    CUgraphExec exec;
    CUDA_GRAPH_INSTANTIATE_PARAMS params = {.flags = flags};
    if (flags & CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD)
        params.hUploadStream = upload_stream;
    CUresult result;
    if (form == OB_INSTANTIATE_WITH_LOG)
        result = ob_driver.cuGraphInstantiate_v2(&exec, real, &params.hErrNode_out, log, OB_MAX_GRAPH_LOG);
    else if (form == OB_INSTANTIATE_WITH_PARAMS)
        result = ob_driver.cuGraphInstantiateWithParams(&exec, real, &params);
    else
        result = ob_driver.cuGraphInstantiateWithFlags(&exec, real, flags);
    outcome->error_node = name_culprit(params.hErrNode_out, graph);
    outcome->result = params.result_out;
    if (result != CUDA_SUCCESS)
        return result;
    outcome->repeatable = is_repeatable(real, flags);
    ob_instrumented_graph_prepare(exec, real, flags);
    if ((outcome->exec = name_exec(exec, flags)) != 0)
        return CUDA_SUCCESS;
    ob_driver.cuGraphExecDestroy(exec);
    return CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult ob_serve_obGraphUpdate(CUgraphExec exec, ob_handle graph, CUgraphExecUpdateResultInfo *info)
{
    CUgraph real = ob_call_import(ob_call_current(), OB_HANDLE_CUgraph, graph);
    if (real == NULL || info == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result = ob_driver.cuGraphExecUpdate_v2(exec, real, info);
    info->errorNode = ob_pointer_to(name_culprit(info->errorNode, graph));
    info->errorFromNode = ob_pointer_to(name_culprit(info->errorFromNode, graph));
    return result;
}

/* The driver writes only to a path, so it gets one that leads to memory. */
CUresult ob_serve_obGraphDot(CUgraph graph, unsigned flags, uint64_t offset, size_t *size, void *text)
{
    if (size == NULL || text == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    int file = memfd_create("graph.dot", MFD_CLOEXEC);
    if (file < 0)
        return CUDA_ERROR_OPERATING_SYSTEM;
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    CUresult result = ob_driver.cuGraphDebugDotPrint(graph, path, flags);
    ssize_t got = result == CUDA_SUCCESS ? pread(file, text, OB_DOT_PIECE, (off_t)offset) : 0;
    close(file);
    *size = got > 0 ? (size_t)got : 0;
    return got < 0 ? CUDA_ERROR_OPERATING_SYSTEM : result;
}

static void destroy_user_object(void *argument)
{
    ob_user_object object = *(ob_user_object *)argument;
    free(argument);
    ob_handles_remove(object.handle);
    ob_host_call_run(object.destructor, CUDA_SUCCESS, NULL, 0);
}

CUresult ob_serve_obUserObjectCreate(ob_handle *object, uint64_t id, unsigned references, unsigned flags)
{
    ob_user_object *kept = object != NULL ? malloc(sizeof *kept) : NULL;
    if (kept == NULL)
        return object != NULL ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_INVALID_VALUE;
    *kept = (ob_user_object){0, id};
    CUuserObject real;
    CUresult result = ob_driver.cuUserObjectCreate(&real, kept, destroy_user_object, references, flags);
    if (result != CUDA_SUCCESS) {
        free(kept);
        return result;
    }
    *object = kept->handle = ob_handles_export(OB_HANDLE_CUuserObject, real, 0, true);
    return *object != 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}
