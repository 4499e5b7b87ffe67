/* Adding nodes of any type to graphs, and changing them. The caller holds the client's lock. */
#pragma once

#include "client/model/stream.h"

/* `typed` is as in ob_graph_node. */
CUresult ob_graph_add(ob_thread *thread, CUgraphNode *added, CUgraph graph, const CUgraphNode *dependencies,
                      const CUgraphEdgeData *edges, size_t count, CUgraphNodeParams *params, bool typed);
CUresult ob_graph_set(ob_thread *thread, CUgraphNode node, const CUgraphNodeParams *params, bool typed);
CUresult ob_graph_set_in_exec(ob_thread *thread, CUgraphExec exec, CUgraphNode node, const CUgraphNodeParams *params,
                              bool typed);

/* For a stream that is being captured: a copy with a pageable end, and a host function. */
CUresult ob_graph_capture_copy(ob_thread *thread, ob_stream *stream, const CUDA_MEMCPY3D *copy);
CUresult ob_graph_capture_host_function(ob_thread *thread, ob_stream *stream, CUhostFn function, void *data);
