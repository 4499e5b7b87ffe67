/* Stream capture. */
#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/core/handles.h"

static ob_handle name_of(CUstream stream)
{
    return ob_handles_export(OB_HANDLE_CUstream, stream, 0, false);
}

/* The driver destroys a capture's own graph unless the capture ends well, so until then its name is the stream's. */
CUresult ob_serve_obCaptureBegin(CUstream stream, CUstreamCaptureMode mode, CUgraph into,
                                 const CUgraphNode *dependencies, const CUgraphEdgeData *edges, size_t count,
                                 ob_handle graph)
{
    if (into != NULL)
        return dependencies != NULL || count == 0
                   ? ob_driver.cuStreamBeginCaptureToGraph(stream, into, dependencies, edges, count, mode)
                   : CUDA_ERROR_INVALID_VALUE;
    CUstreamCaptureStatus status;
    CUgraph real = NULL;
    CUresult result =
        ob_handles_is_free(graph) ? ob_driver.cuStreamBeginCapture_v2(stream, mode) : CUDA_ERROR_INVALID_HANDLE;
    if (result == CUDA_SUCCESS)
        result = ob_driver.cuStreamGetCaptureInfo_v2(stream, &status, NULL, &real, NULL, NULL);
    return real != NULL ? ob_handles_adopt(OB_HANDLE_CUgraph, graph, real, name_of(stream)) : result;
}

CUresult ob_serve_obCaptureEnd(CUstream stream, int keeps_graph, int *ended)
{
    if (ended == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    CUgraph graph = NULL;
    CUresult result = ob_driver.cuStreamEndCapture(stream, keeps_graph ? &graph : NULL);
    CUstreamCaptureStatus status;
    *ended = result == CUDA_SUCCESS || (ob_driver.cuStreamIsCapturing(stream, &status) == CUDA_SUCCESS &&
                                        status == CU_STREAM_CAPTURE_STATUS_NONE);
    ob_handle kept = result == CUDA_SUCCESS ? ob_handles_export(OB_HANDLE_CUgraph, graph, 0, false) : 0;
    if (ob_handles_owner(kept) == name_of(stream))
        ob_handles_disown(kept);
    if (*ended)
        ob_handles_remove_owned(name_of(stream));
    return result;
}

CUresult ob_serve_obCaptureInfo(CUstream stream, CUstreamCaptureStatus *status, CUgraph *graph, size_t *count,
                                ob_handle *nodes, CUgraphEdgeData *edges)
{
    if (status == NULL || graph == NULL || count == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    const CUgraphNode *found_nodes = NULL;
    const CUgraphEdgeData *found_edges = NULL;
    CUresult result = ob_driver.cuStreamGetCaptureInfo_v3(stream, status, NULL, graph, nodes ? &found_nodes : NULL,
                                                          edges ? &found_edges : NULL, count);
    if (result != CUDA_SUCCESS || nodes == NULL || found_nodes == NULL)
        return result;
    if (*count > OB_MAX_CAPTURE_EDGES)
        return CUDA_ERROR_NOT_SUPPORTED;
    memcpy(nodes, found_nodes, *count * sizeof *nodes);
    ob_call_export_all(ob_call_current(), OB_HANDLE_CUgraphNode, nodes, *count * sizeof *nodes,
                       ob_handles_export(OB_HANDLE_CUgraph, *graph, 0, false), false);
    if (edges != NULL && found_edges != NULL)
        memcpy(edges, found_edges, *count * sizeof *edges);
    return CUDA_SUCCESS;
}
