/* Executable graphs: making, updating and launching them. */
#include <stdio.h>

#include "client/graph/bounce.h"
#include "client/model/capture.h"
#include "client/model/context.h"
#include "client/model/graph_record.h"
#include "client/model/host_call.h"
#include "client/model/memo.h"
#include "client/model/posting.h"
#include "client/model/remembered.h"
#include "client/session/entry.h"
#include "client/session/tickets.h"
#include "generated/client_calls.h"

/* Names the instantiation of any plain graph in this way; zero if this is not one, or memory may be short. May pause.
 */
static uint64_t hash_instantiation(ob_thread *thread, CUgraph handle, ob_instantiate_form form, cuuint64_t flags)
{
    const cuuint64_t harmless =
        CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH | CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY;
    ob_graph *graph = ob_graph_find(handle);
    if ((flags & ~harmless) != 0 || !graph->is_plain || !ob_may_load_ahead(thread, thread->context) ||
        ob_record_is_removed(&graph->node) || !ob_graph_is_plain(graph, thread->context->life))
        return 0;
    uint64_t facts[] = {thread->context->life, form, flags, graph->nodes == 0};
    return ob_hash(OB_OP_obGraphInstantiate, facts, sizeof facts);
}

/* `params` brings the flags and the stream, and takes the details of the outcome. */
static CUresult instantiate(ob_thread *thread, CUgraphExec *handle, CUgraph graph, ob_instantiate_form form,
                            CUDA_GRAPH_INSTANTIATE_PARAMS *params, char *log)
{
    if (handle == NULL || ob_graph_find(graph) == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    bool uploads = form == OB_INSTANTIATE_WITH_PARAMS && (params->flags & CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD);
    ob_instantiation outcome = {.result = CUDA_GRAPH_INSTANTIATE_ERROR};
    uint64_t like = hash_instantiation(thread, graph, form, params->flags);
    ob_context *context = thread->context != NULL && thread->context->active ? thread->context : NULL;
    uint64_t plain_form = like != 0 ? ob_graph_find(graph)->form : 0, life = like != 0 ? thread->context->life : 0;
    ob_how how = ob_memo_how(thread, like);
    CUresult result = how == OB_POST ? ob_name_next(thread, &outcome.exec) : CUDA_SUCCESS;
    if (result == CUDA_SUCCESS)
        result = ob_submit_obGraphInstantiate(thread, how, &outcome, ob_handle_of(graph), form, params->flags,
                                              uploads ? params->hUploadStream : CU_STREAM_LEGACY, log);
    if (ob_memo_note(thread, like, result) == CUDA_SUCCESS && how == OB_POST)
        outcome = (ob_instantiation){outcome.exec, 0, CUDA_GRAPH_INSTANTIATE_SUCCESS, true};
    params->hErrNode_out = ob_pointer_to(outcome.error_node);
    params->result_out = outcome.result;
    CUresult recorded = ob_graph_record_vertices(graph, &params->hErrNode_out, 1);
    if (result != CUDA_SUCCESS || recorded != CUDA_SUCCESS)
        return result != CUDA_SUCCESS ? result : recorded;

    ob_graph_exec *exec = ob_graph_record_exec(outcome.exec, (ob_node *)context);
    if (exec == NULL || ob_holds_share(&exec->holds, ob_graph_holds(ob_graph_find(graph)), 0) != CUDA_SUCCESS)
        return CUDA_ERROR_OUT_OF_MEMORY;
    exec->repeatable = outcome.repeatable;
    exec->flags = params->flags;
    exec->launched_in = life;
    exec->source = like != 0 ? ob_handle_of(graph) : 0;
    exec->source_form = plain_form;
    *handle = ob_pointer_to(outcome.exec);
    if (uploads)
        ob_stream_note_work_by_handle(thread, params->hUploadStream);
    return CUDA_SUCCESS;
}

CUresult ob_cuGraphInstantiateWithParams(ob_thread *thread, CUgraphExec *phGraphExec, CUgraph hGraph,
                                         CUDA_GRAPH_INSTANTIATE_PARAMS *instantiateParams)
{
    if (instantiateParams == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    return instantiate(thread, phGraphExec, hGraph, OB_INSTANTIATE_WITH_PARAMS, instantiateParams, NULL);
}

CUresult ob_cuGraphInstantiateWithFlags(ob_thread *thread, CUgraphExec *phGraphExec, CUgraph hGraph,
                                        unsigned long long flags)
{
    CUDA_GRAPH_INSTANTIATE_PARAMS params = {.flags = flags};
    return instantiate(thread, phGraphExec, hGraph, OB_INSTANTIATE_WITH_FLAGS, &params, NULL);
}

CUresult ob_cuGraphInstantiate_v2(ob_thread *thread, CUgraphExec *phGraphExec, CUgraph hGraph, CUgraphNode *phErrorNode,
                                  char *logBuffer, size_t bufferSize)
{
    CUDA_GRAPH_INSTANTIATE_PARAMS params = {0};
    char log[OB_MAX_GRAPH_LOG] = "";
    CUresult result = instantiate(thread, phGraphExec, hGraph, OB_INSTANTIATE_WITH_LOG, &params, log);
    if (phErrorNode != NULL)
        *phErrorNode = params.hErrNode_out;
    if (logBuffer != NULL && bufferSize > 0)
        snprintf(logBuffer, bufferSize, "%.*s", (int)sizeof log, log);
    return result;
}

static bool has_faulted(const ob_graph_exec *exec)
{
    const ob_context *context = (const ob_context *)exec->node.owner;
    return context != NULL && context->fault != CUDA_SUCCESS;
}

CUresult ob_cuGraphExecDestroy(ob_thread *thread, CUgraphExec hGraphExec)
{
    const ob_graph_exec *exec = ob_graph_find_exec(hGraphExec);
    if (exec == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    uint64_t serial = exec->serial;
    ob_how how = ob_post_if(!ob_capture_is_any_active() && !has_faulted(exec));
    CUresult result = ob_submit_cuGraphExecDestroy(thread, how, hGraphExec);
    if (result == CUDA_SUCCESS && (exec = ob_graph_find_exec(hGraphExec)) != NULL && exec->serial == serial)
        ob_record_remove(OB_HANDLE_CUgraphExec, hGraphExec);
    ob_holds_sweep(thread);
    return result;
}

static CUresult take_over_holds(CUgraphExec exec_handle, CUgraph graph_handle)
{
    ob_graph_exec *exec = ob_graph_find_exec(exec_handle);
    ob_graph *graph = ob_graph_find(graph_handle);
    if (exec == NULL || graph == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    ob_holds_clear(&exec->holds);
    return ob_holds_share(&exec->holds, ob_graph_holds(graph), graph->node.id); /* the driver pairs the nodes */
}

CUresult ob_cuGraphExecUpdate_v2(ob_thread *thread, CUgraphExec hGraphExec, CUgraph hGraph,
                                 CUgraphExecUpdateResultInfo *resultInfo)
{
    if (resultInfo == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    *resultInfo = (CUgraphExecUpdateResultInfo){.result = CU_GRAPH_EXEC_UPDATE_ERROR};
    const ob_graph_exec *exec = ob_graph_find_exec(hGraphExec);
    ob_graph *graph = ob_graph_find(hGraph);
    if (exec == NULL || graph == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    uint64_t form = ob_graph_form(graph);
    /* Any executable graph takes a plain graph of the form that it was made from, once one has. */
    bool keeps_form = exec->source != 0 && exec->source_form == form && ob_graph_is_plain(graph, exec->launched_in);
    uint64_t facts[] = {keeps_form ? 0 : exec->serial, keeps_form ? 0 : form};
    uint64_t update = ob_hash(OB_OP_obGraphUpdate, facts, sizeof facts);
    bool sure = form != 0 && exec->repeatable && graph->node.owner == NULL && !has_faulted(exec) &&
                ob_memo_is_proven(thread, update);
    CUresult result = ob_submit_obGraphUpdate(thread, ob_post_if(sure), hGraphExec, graph->node.id, resultInfo);
    if (result != CUDA_SUCCESS) {
        ob_graph_record_vertices(hGraph, (CUgraphNode[]){resultInfo->errorNode, resultInfo->errorFromNode}, 2);
        return result;
    }
    resultInfo->result = CU_GRAPH_EXEC_UPDATE_SUCCESS;
    ob_memo_prove(thread, update);
    result = take_over_holds(hGraphExec, hGraph);
    ob_holds_sweep(thread);
    return result;
}

CUresult ob_cuGraphExecUpdate(ob_thread *thread, CUgraphExec hGraphExec, CUgraph hGraph, CUgraphNode *hErrorNode_out,
                              CUgraphExecUpdateResult *updateResult_out)
{
    CUgraphExecUpdateResultInfo info;
    CUresult result = ob_cuGraphExecUpdate_v2(thread, hGraphExec, hGraph, &info);
    if (hErrorNode_out != NULL)
        *hErrorNode_out = info.errorNode;
    if (updateResult_out != NULL)
        *updateResult_out = info.result;
    return result;
}

CUresult ob_cuGraphNodeSetEnabled(ob_thread *thread, CUgraphExec hGraphExec, CUgraphNode hNode, unsigned int isEnabled)
{
    const ob_graph_exec *exec = ob_graph_find_exec(hGraphExec);
    const ob_graph_vertex *vertex = ob_graph_find_vertex(hNode);
    if (exec == NULL || vertex == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    if (!isEnabled)
        ob_holds_heed_marks();
    uint64_t facts[] = {exec->serial, ob_handle_of(hNode), vertex->attributes, isEnabled};
    uint64_t change = ob_hash(OB_OP_cuGraphNodeSetEnabled, facts, sizeof facts);
    ob_how how = ob_post_if(!has_faulted(exec) && ob_memo_is_proven(thread, change));
    CUresult result = ob_submit_cuGraphNodeSetEnabled(thread, how, hGraphExec, hNode, isEnabled);
    if (result == CUDA_SUCCESS)
        ob_memo_prove(thread, change);
    return result;
}

/* Until the ticket is done, the launch may run host calls: so they must last, and they may write host memory. */
static CUresult hold_for_launch(const ob_thread *thread, const ob_graph_exec *exec, const ob_stream *stream,
                                ob_ticket *ticket)
{
    ob_ticket_terms terms = {.context = stream->context, .pending = &ob_model_of(thread)->host_functions_pending};
    CUresult result = ob_ticket_issue(thread, &terms, ticket);
    return result == CUDA_SUCCESS ? ob_holds_keep_until(&exec->holds, *ticket) : result;
}

static CUresult hold_for_capture(const ob_graph_exec *exec, const ob_capture *capture)
{
    ob_graph *graph = ob_graph_find(capture->graph);
    return graph != NULL ? ob_holds_share(ob_graph_holds(graph), &exec->holds, 0) : CUDA_SUCCESS;
}

CUresult ob_cuGraphLaunch(ob_thread *thread, CUgraphExec hGraph, CUstream hStream)
{
    ob_holds_sweep(thread);
    ob_stream *stream;
    CUresult result = ob_stream_resolve(thread, hStream, &stream);
    ob_graph_exec *exec = ob_graph_find_exec(hGraph);
    if (ob_unlikely(result != CUDA_SUCCESS || exec == NULL))
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_INVALID_VALUE;

    const ob_capture *capture = ob_capture_of(stream);
    uint64_t life = stream->context->life;
    bool sure =
        exec->repeatable && exec->launched_in == life && capture == NULL && !ob_model_of(thread)->launches_block;
    ob_ticket ticket = 0;
    if (ob_unlikely(ob_holds_any(&exec->holds)))
        result = capture != NULL ? hold_for_capture(exec, capture) : hold_for_launch(thread, exec, stream, &ticket);
    if (ob_likely(result == CUDA_SUCCESS))
        result = ob_submit_cuGraphLaunch(thread, ob_stream_how(stream, sure), hGraph, stream->handle);
    if (result == CUDA_SUCCESS && ticket != 0)
        result = ob_submit_obStreamMark(thread, OB_POST, stream->handle, ticket);
    if (!sure && result == CUDA_SUCCESS && capture == NULL && (exec = ob_graph_find_exec(hGraph)) != NULL)
        exec->launched_in = life;
    return ob_stream_note_work(stream, ticket, result);
}

CUresult ob_cuGraphUpload(ob_thread *thread, CUgraphExec hGraphExec, CUstream hStream)
{
    ob_stream *stream;
    CUresult result = ob_stream_resolve(thread, hStream, &stream);
    if (result != CUDA_SUCCESS)
        return result;
    const ob_graph_exec *exec = ob_graph_find_exec(hGraphExec);
    bool sure =
        exec != NULL && exec->source != 0 && exec->launched_in == stream->context->life && !ob_capture_includes(stream);
    result = ob_submit_cuGraphUpload(thread, ob_stream_how(stream, sure), hGraphExec, stream->handle);
    return ob_stream_note_work(stream, 0, result);
}

CUresult ob_cuGraphExecGetFlags(ob_thread *thread, CUgraphExec hGraphExec, cuuint64_t *flags)
{
    const ob_graph_exec *exec = ob_graph_find_exec(hGraphExec);
    /* The driver leaves some of the other flags out of its answer. */
    if (exec == NULL || flags == NULL ||
        (exec->flags & ~(cuuint64_t)CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH) != 0)
        return ob_recall_cuGraphExecGetFlags(thread, exec != NULL ? exec->serial : 0, hGraphExec, flags);
    *flags = exec->flags;
    return CUDA_SUCCESS;
}
