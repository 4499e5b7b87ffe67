/* Stream capture, and the calls that it forbids. */
#include "stream.h"

struct td_capture {
    td_capture *next;
    uint64_t id;
    CUstream origin;
    CUgraph graph;
    CUstreamCaptureMode mode;
    pthread_t thread;
    bool invalid, lent; /* a lent graph is the program's */
};

static td_capture *captures;
static _Thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

static td_capture *find(uint64_t id)
{
    td_capture *capture = captures;
    while (capture != NULL && capture->id != id)
        capture = capture->next;
    return capture;
}

static CUresult invalidate(td_capture *capture, CUresult reason)
{
    capture->invalid = true;
    return reason;
}

/* A capturing stream that the legacy stream, if `stream` is that, would have to follow. */
static CUstream implicitly_ordered(CUstream stream)
{
    if (captures == NULL || stream != stream->context->legacy_stream)
        return NULL;
    CUstream other = LIST_FIRST(&stream->context->streams);
    while (other != NULL && (other->capture == NULL || !td_streams_ordered(stream, other)))
        other = LIST_NEXT(other, in_context);
    return other;
}

CUresult td_capture_refuse(CUstream stream)
{
    if (stream->capture != NULL)
        return invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    CUstream other = implicitly_ordered(stream);
    return other != NULL ? invalidate(other->capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) : CUDA_SUCCESS;
}

CUresult td_capture_refuse_context(CUcontext context)
{
    CUresult result = CUDA_SUCCESS;
    for (td_capture *capture = captures; capture != NULL; capture = capture->next)
        if (capture->origin->context == context && !capture->origin->is_scratch)
            result = invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    return result;
}

CUresult td_capture_refuse_unsafe(void)
{
    CUresult result = CUDA_SUCCESS;
    if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED)
        return result;
    for (td_capture *capture = captures; capture != NULL; capture = capture->next) {
        bool own = pthread_equal(capture->thread, pthread_self()) && capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED;
        if (own || (thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL && capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL))
            result = invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
    return result;
}

CUresult td_capture_refuse_event(uint64_t capture_id)
{
    td_capture *capture = find(capture_id);
    return capture != NULL ? invalidate(capture, CUDA_ERROR_CAPTURED_EVENT) : CUDA_ERROR_INVALID_VALUE;
}

CUresult td_capture_add(CUstream stream, td_work *work)
{
    if (stream->capture->invalid) {
        free(work);
        return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    }
    CUgraphNode node = td_graph_add(stream->capture->graph, work, &stream->capture_tails);
    td_nodes_clear(&stream->capture_tails);
    td_nodes_add(&stream->capture_tails, node);
    return CUDA_SUCCESS;
}

CUresult td_capture_mark(CUstream stream, uint64_t *capture_id, td_nodes *nodes)
{
    TD_REQUIRE(!stream->capture->invalid, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    *capture_id = stream->capture->id;
    td_nodes_clear(nodes);
    td_nodes_merge(nodes, &stream->capture_tails);
    return CUDA_SUCCESS;
}

CUresult td_capture_join(CUstream stream, uint64_t capture_id, const td_nodes *nodes)
{
    if (capture_id == 0)
        return invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    td_capture *capture = find(capture_id);
    TD_VALID(capture != NULL);
    TD_REQUIRE(!capture->invalid, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    if (stream == stream->context->legacy_stream)
        return invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    if (stream->capture != NULL && stream->capture != capture)
        return invalidate(capture, invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_MERGE));
    stream->capture = capture;
    td_nodes_merge(&stream->capture_tails, nodes);
    return CUDA_SUCCESS;
}

static void detach(CUstream stream)
{
    stream->capture = NULL;
    td_nodes_clear(&stream->capture_tails);
}

static void close_capture(td_capture *capture)
{
    CUstream stream;
    LIST_FOREACH (stream, &capture->origin->context->streams, in_context)
        if (stream->capture == capture)
            detach(stream);
    td_capture **link = &captures;
    while (*link != capture)
        link = &(*link)->next;
    *link = capture->next;
    free(capture);
}

void td_capture_leave(CUstream stream)
{
    if (stream->capture != NULL && stream->capture->origin == stream) {
        if (!stream->capture->lent)
            td_object_destroy(stream->capture->graph);
        close_capture(stream->capture);
    }
    detach(stream);
}

CUresult cuStreamBeginCapture_v2(CUstream handle, CUstreamCaptureMode mode)
{
    TD_ENTER_STREAM(stream, handle);
    TD_VALID((unsigned)mode <= CU_STREAM_CAPTURE_MODE_RELAXED);
    TD_REQUIRE(stream != stream->context->legacy_stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    TD_REQUIRE(stream->capture == NULL, CUDA_ERROR_ILLEGAL_STATE);
    td_capture *capture = td_allocate(sizeof *capture);
    *capture = (td_capture){captures, td_next_id(), stream, td_graph_create(), mode, pthread_self(), false, false};
    captures = stream->capture = capture;
    return CUDA_SUCCESS;
}

CUresult cuStreamUpdateCaptureDependencies_v2(CUstream handle, CUgraphNode *nodes, const CUgraphEdgeData *edges,
                                              size_t count, unsigned flags)
{
    (void)edges;
    TD_ENTER_STREAM(stream, handle);
    TD_REQUIRE(stream->capture != NULL, CUDA_ERROR_ILLEGAL_STATE);
    TD_VALID(flags <= CU_STREAM_SET_CAPTURE_DEPENDENCIES);
    td_nodes given;
    TD_TRY(td_graph_take_nodes(stream->capture->graph, nodes, count, &given));
    if (flags == CU_STREAM_SET_CAPTURE_DEPENDENCIES)
        td_nodes_clear(&stream->capture_tails);
    td_nodes_merge(&stream->capture_tails, &given);
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCaptureToGraph(CUstream handle, CUgraph graph, const CUgraphNode *nodes,
                                     const CUgraphEdgeData *edges, size_t count, CUstreamCaptureMode mode)
{
    (void)edges;
    td_nodes given;
    {
        TD_ENTER();
        TD_TRY(td_graph_take_nodes(graph, nodes, count, &given));
    }
    TD_TRY(cuStreamBeginCapture_v2(handle, mode));
    TD_ENTER_STREAM(stream, handle);
    td_object_destroy(stream->capture->graph);
    stream->capture->graph = graph;
    stream->capture->lent = true;
    td_nodes_merge(&stream->capture_tails, &given);
    return CUDA_SUCCESS;
}

/* Whether the origin's end follows every node. Captured nodes are in the order of their dependencies. */
static bool all_joined(const td_capture *capture)
{
    const td_nodes *nodes = &capture->graph->nodes;
    td_nodes frontier = {0};
    td_nodes_merge(&frontier, &capture->origin->capture_tails);
    size_t left = nodes->count;
    for (; left > 0 && td_nodes_contain(&frontier, nodes->items[left - 1]); left--)
        td_nodes_merge(&frontier, &nodes->items[left - 1]->dependencies);
    td_nodes_clear(&frontier);
    return left == 0;
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph *graph)
{
    TD_ENTER_STREAM(stream, handle);
    td_capture *capture = stream->capture;
    if (graph != NULL)
        *graph = NULL;
    TD_REQUIRE(capture != NULL, CUDA_ERROR_ILLEGAL_STATE);
    if (capture->origin != stream)
        return invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    CUresult result = CUDA_SUCCESS;
    if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED && !pthread_equal(capture->thread, pthread_self()))
        result = CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
    else if (capture->invalid)
        result = CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    else if (!capture->lent && !all_joined(capture))
        result = CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
    if (result == CUDA_SUCCESS && graph != NULL)
        *graph = capture->graph;
    else if (!capture->lent)
        td_object_destroy(capture->graph);
    close_capture(capture);
    return result;
}

CUresult cuStreamGetCaptureInfo_v3(CUstream handle, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                                   const CUgraphNode **dependencies, const CUgraphEdgeData **edges, size_t *count)
{
    TD_ENTER_STREAM(stream, handle);
    TD_VALID(status != NULL);
    TD_REQUIRE(implicitly_ordered(stream) == NULL, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    const td_capture *capture = stream->capture;
    if (capture == NULL || capture->invalid) {
        *status = capture == NULL ? CU_STREAM_CAPTURE_STATUS_NONE : CU_STREAM_CAPTURE_STATUS_INVALIDATED;
        return CUDA_SUCCESS;
    }
    static const CUgraphEdgeData plain_edges[256];
    TD_REQUIRE(edges == NULL || stream->capture_tails.count <= OB_COUNT(plain_edges), CUDA_ERROR_NOT_SUPPORTED);
    *status = CU_STREAM_CAPTURE_STATUS_ACTIVE;
    if (id != NULL)
        *id = capture->id;
    if (graph != NULL)
        *graph = capture->graph;
    if (dependencies != NULL)
        *dependencies = stream->capture_tails.items;
    if (edges != NULL)
        *edges = plain_edges;
    if (count != NULL)
        *count = stream->capture_tails.count;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCaptureInfo_v2(CUstream handle, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                                   const CUgraphNode **dependencies, size_t *count)
{
    return cuStreamGetCaptureInfo_v3(handle, status, id, graph, dependencies, NULL, count);
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus *status)
{
    return cuStreamGetCaptureInfo_v3(handle, status, NULL, NULL, NULL, NULL, NULL);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    TD_ENTER();
    TD_VALID(mode != NULL && (unsigned)*mode <= CU_STREAM_CAPTURE_MODE_RELAXED);
    CUstreamCaptureMode previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return CUDA_SUCCESS;
}
