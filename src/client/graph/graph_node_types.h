/* What the functions for one type of node are restated as, in api/cuda/graph.api. Each gives the `size` bytes of that
 * type's own struct, or of its one handle or address. The caller holds the client's lock. */
#pragma once

#include "client/session/thread.h"

/* `context` is that of a copy or a memset. */
CUresult ob_graph_add_typed(ob_thread *thread, CUgraphNode *added, CUgraph graph, const CUgraphNode *dependencies,
                            size_t count, CUgraphNodeType type, const void *given, size_t size, CUcontext context);
CUresult ob_graph_set_typed(ob_thread *thread, CUgraphNode node, CUgraphNodeType type, const void *given, size_t size);
CUresult ob_graph_set_typed_in_exec(ob_thread *thread, CUgraphExec exec, CUgraphNode node, CUgraphNodeType type,
                                    const void *given, size_t size, CUcontext context);
CUresult ob_graph_get_typed(ob_thread *thread, CUgraphNode node, CUgraphNodeType type, void *to, size_t size);

/* Where those bytes lie in the general form. Each type's newest struct begins with its older ones, except a copy's. */
static inline void *ob_graph_typed_part(CUgraphNodeParams *params, CUgraphNodeType type)
{
    return type == CU_GRAPH_NODE_TYPE_MEMCPY ? (void *)&params->memcpy.copyParams : params->reserved1;
}
