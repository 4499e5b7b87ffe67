#include "client/model/capture.h"

#include <stdlib.h>

#include "client/model/context.h"
#include "client/model/graph_record.h"
#include "generated/client_calls.h"

ob_capture *ob_active_captures;
static _Atomic uint64_t failures;
static uint64_t last_id; /* ours, so that beginning needs no answer */

void ob_capture_note_failure(void)
{
    failures++;
}

bool ob_capture_is_in_doubt(const ob_stream *stream)
{
    const ob_capture *capture = ob_capture_of(stream);
    return capture != NULL && capture->failures != failures;
}

void ob_capture_explain(const ob_stream *stream, CUresult result, const uint64_t *facts, size_t count)
{
    ob_capture *capture = ob_capture_of(stream);
    if (capture == NULL || result != CUDA_SUCCESS)
        return;
    for (size_t i = 0; i < count; i++)
        if (facts[i] == 0)
            return;
    capture->form = ob_hash(capture->form, facts, count * sizeof *facts);
    capture->unexplained--;
    capture->nodes++;
}

static CUresult note_begun(const ob_thread *thread, ob_stream *stream, CUgraph handle, bool owns_graph)
{
    ob_graph *graph = ob_graph_record(handle, NULL);
    ob_capture *capture = graph != NULL ? malloc(sizeof *capture) : NULL;
    if (capture == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    graph->is_blank |= owns_graph;
    stream->capture = ++last_id;
    *capture = (ob_capture){.next = ob_active_captures,
                            .id = stream->capture,
                            .origin = stream->handle,
                            .graph = handle,
                            .owns_graph = owns_graph,
                            .failures = failures,
                            .thread = thread->id,
                            .form = stream->node.id};
    ob_active_captures = capture;
    return CUDA_SUCCESS;
}

void ob_capture_forget_begun_in(CUstream origin)
{
    ob_capture **at = &ob_active_captures;
    while (*at != NULL && (*at)->origin != origin)
        at = &(*at)->next;
    ob_capture *ended = *at;
    if (ended == NULL)
        return;
    *at = ended->next;
    ob_graph_note_change(ob_graph_find(ended->graph));
    if (ended->owns_graph)
        ob_record_remove(OB_HANDLE_CUgraph, ended->graph);
    free(ended);
}

static CUresult begin(ob_thread *thread, CUstream handle, CUgraph into, const CUgraphNode *dependencies,
                      const CUgraphEdgeData *edges, size_t count, CUstreamCaptureMode mode)
{
    ob_stream *stream;
    CUresult result = ob_stream_resolve(thread, handle, &stream);
    if (result != CUDA_SUCCESS)
        return result;
    ob_graph *given = ob_graph_find(into);
    ob_handle graph = into != NULL ? ob_handle_of(into) : ob_session_pick_handle(thread->session);
    bool is_blank = into == NULL || (given != NULL && given->is_blank && ob_graph_form(given) != 0);
    bool sure = is_blank && count == 0 && edges == NULL && !ob_capture_includes(stream) &&
                stream->handle != CU_STREAM_LEGACY && (unsigned)mode <= CU_STREAM_CAPTURE_MODE_RELAXED;
    result = ob_submit_obCaptureBegin(thread, ob_post_if(sure), stream->handle, mode, into, dependencies, edges, count,
                                      graph);
    return result == CUDA_SUCCESS ? note_begun(thread, stream, ob_pointer_to(graph), into == NULL) : result;
}

CUresult ob_cuStreamBeginCaptureToGraph(ob_thread *thread, CUstream hStream, CUgraph hGraph,
                                        const CUgraphNode *dependencies, const CUgraphEdgeData *dependencyData,
                                        size_t numDependencies, CUstreamCaptureMode mode)
{
    if (ob_graph_find(hGraph) == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    return begin(thread, hStream, hGraph, dependencies, dependencyData, numDependencies, mode);
}

CUresult ob_cuStreamBeginCapture_v2(ob_thread *thread, CUstream hStream, CUstreamCaptureMode mode)
{
    return begin(thread, hStream, NULL, NULL, NULL, 0, mode);
}

static bool is_one_chain(const ob_capture *capture)
{
    const ob_graph *graph = ob_graph_find(capture->graph);
    return capture->unexplained == 0 && graph != NULL && graph->is_blank;
}

/* Graphs that were captured alike have the same form, so what is known of one holds for the next. */
static void note_ended(ob_capture *capture, const ob_context *context, bool keeps_graph)
{
    const ob_capture ended = *capture;
    bool is_chain = keeps_graph && is_one_chain(capture);
    capture->owns_graph &= !keeps_graph;
    ob_capture_forget_begun_in(capture->origin);
    if (!is_chain)
        return;
    ob_graph *graph = ob_graph_find(ended.graph);
    if (ended.form != 0)
        graph->form = ended.form;
    graph->is_plain = !ended.is_odd;
    graph->life = context->life;
    graph->nodes = ended.nodes;
    graph->roots = ended.nodes > 0;
}

CUresult ob_cuStreamEndCapture(ob_thread *thread, CUstream hStream, CUgraph *phGraph)
{
    ob_stream *stream;
    CUresult result = ob_stream_find(thread, hStream, &stream);
    if (result != CUDA_SUCCESS)
        return result;
    ob_capture *capture = ob_capture_of(stream);
    bool sure = capture != NULL && capture->origin == stream->handle && capture->thread == thread->id &&
                phGraph != NULL && is_one_chain(capture) && stream->context->fault == CUDA_SUCCESS;
    ob_how how = ob_stream_how(stream, sure);
    int ended = how == OB_POST;
    result = ob_submit_obCaptureEnd(thread, how, stream->handle, phGraph != NULL, &ended);
    capture = ob_capture_of(stream);
    if (phGraph != NULL)
        *phGraph = result == CUDA_SUCCESS && capture != NULL ? capture->graph : NULL;
    if (capture != NULL && ended)
        note_ended(capture, stream->context, result == CUDA_SUCCESS && phGraph != NULL);
    return result;
}

typedef struct capture_info {
    CUstreamCaptureStatus status;
    cuuint64_t id;
    CUgraph graph;
    size_t count;
    ob_handle *nodes;
    CUgraphEdgeData *edges;
} capture_info;

static CUresult ask_driver(ob_thread *thread, ob_stream *stream, bool nodes, bool edges, capture_info *info)
{
    if (nodes || edges) {
        ob_buffer_reset(&stream->capture_info);
        size_t size = OB_MAX_CAPTURE_EDGES * (sizeof *info->nodes + sizeof *info->edges);
        ob_handle *room = (ob_handle *)ob_buffer_extend(&stream->capture_info, size);
        if (room == NULL)
            return CUDA_ERROR_OUT_OF_MEMORY;
        info->nodes = nodes ? room : NULL;
        info->edges = edges ? (CUgraphEdgeData *)(room + OB_MAX_CAPTURE_EDGES) : NULL;
    }
    uint64_t failed = failures;
    CUresult result = ob_call_obCaptureInfo(thread, stream->handle, &info->status, &info->graph, &info->count,
                                            info->nodes, info->edges);
    if (result == CUDA_SUCCESS && nodes && info->count > OB_MAX_CAPTURE_EDGES)
        return ob_session_refuse_reply(thread->session);
    ob_capture *capture = ob_capture_of(stream);
    if (result != CUDA_SUCCESS || info->status != CU_STREAM_CAPTURE_STATUS_ACTIVE || capture == NULL)
        return result;
    capture->failures = failed;
    info->id = capture->id;
    return ob_graph_record_vertices(info->graph, (CUgraphNode *)info->nodes, ob_min(info->count, OB_MAX_CAPTURE_EDGES));
}

CUresult ob_cuStreamGetCaptureInfo_v3(ob_thread *thread, CUstream hStream, CUstreamCaptureStatus *captureStatus_out,
                                      cuuint64_t *id_out, CUgraph *graph_out, const CUgraphNode **dependencies_out,
                                      const CUgraphEdgeData **edgeData_out, size_t *numDependencies_out)
{
    ob_stream *stream;
    CUresult result = ob_stream_resolve_unheld(thread, hStream, &stream);
    if (result != CUDA_SUCCESS || captureStatus_out == NULL || (edgeData_out != NULL && dependencies_out == NULL))
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_INVALID_VALUE;

    const ob_capture *capture = ob_capture_of(stream);
    capture_info info = {.status = CU_STREAM_CAPTURE_STATUS_NONE};
    bool wants_nodes = capture != NULL && (dependencies_out != NULL || numDependencies_out != NULL);
    if (wants_nodes || ob_stream_how(stream, true) == OB_WAIT)
        result = ask_driver(thread, stream, dependencies_out != NULL, edgeData_out != NULL, &info);
    else if (capture != NULL)
        info = (capture_info){.status = CU_STREAM_CAPTURE_STATUS_ACTIVE, .id = capture->id, .graph = capture->graph};
    if (result != CUDA_SUCCESS)
        return result;

    *captureStatus_out = info.status;
    if (info.status != CU_STREAM_CAPTURE_STATUS_ACTIVE)
        return CUDA_SUCCESS;
    if (id_out != NULL)
        *id_out = info.id;
    if (graph_out != NULL)
        *graph_out = info.graph;
    if (dependencies_out != NULL)
        *dependencies_out = (const CUgraphNode *)info.nodes;
    if (edgeData_out != NULL)
        *edgeData_out = info.edges;
    if (numDependencies_out != NULL)
        *numDependencies_out = info.count;
    return CUDA_SUCCESS;
}

CUresult ob_cuThreadExchangeStreamCaptureMode(ob_thread *thread, CUstreamCaptureMode *mode)
{
    if (mode == NULL || (unsigned)*mode > CU_STREAM_CAPTURE_MODE_RELAXED)
        return CUDA_ERROR_INVALID_VALUE;
    CUstreamCaptureMode previous = thread->capture_mode;
    thread->capture_mode = *mode;
    *mode = previous;
    return CUDA_SUCCESS;
}
