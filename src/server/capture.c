/* Stream capture. */
#include "server/call.h"
#include "server/driver.h"
#include "server/handles.h"

CUresult ob_serve_obCaptureBegin(CUstream stream, CUstreamCaptureMode mode, cuuint64_t *id, CUgraph *graph)
{
    CUstreamCaptureStatus status;
    CUresult result = ob_driver.cuStreamBeginCapture_v2(stream, mode);
    return result == CUDA_SUCCESS ? ob_driver.cuStreamGetCaptureInfo_v2(stream, &status, id, graph, NULL, NULL)
                                  : result;
}

CUresult ob_serve_obCaptureInfo(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                                size_t *count, ob_handle *nodes, CUgraphEdgeData *edges)
{
    if (status == NULL || graph == NULL || count == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    const CUgraphNode *found_nodes = NULL;
    const CUgraphEdgeData *found_edges = NULL;
    CUresult result = ob_driver.cuStreamGetCaptureInfo_v3(stream, status, id, graph, nodes ? &found_nodes : NULL,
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
