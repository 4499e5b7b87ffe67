/* Events cannot be put into an executable graph. To time its nodes, the worker launches an instrumented one in its
 * place: made from the same graph, with an event before and after each node. Any thread may call these. */
#pragma once

#include "protocol/cuda/types.h"
#include "protocol/wire.h"

/* Call after each instantiation. Keeps a copy of the graph, unless the server has CUPTI, until `executable` changes. */
void ob_instrumented_graph_prepare(CUgraphExec executable, CUgraph graph, cuuint64_t flags);

/* False if there is none for it, and so nothing has run. */
bool ob_instrumented_graph_launch(CUgraphExec executable, CUstream stream, CUresult (*launch)(CUgraphExec, CUstream));

void ob_instrumented_graph_forget_context(ob_handle context);
