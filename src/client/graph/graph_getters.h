/* The caller holds the client's lock. */
#pragma once

#include "client/session/thread.h"

/* cuGraphGetNodes with room for a few nodes, whose types and kernels come with the answer. */
CUresult ob_graph_list_and_describe(ob_thread *thread, CUgraph graph, CUgraphNode *nodes, size_t *count);
