/* A node's parameters on their way to the worker. The caller holds the client's lock, and these may pause. */
#pragma once

#include "client/model/graph_holds.h"

typedef struct ob_graph_draft {
    ob_graph_node wire;
    const void *payload; /* a kernel's parameters */
    size_t size;
    uint64_t form;   /* see graph_record.h; zero if only the driver can judge these parameters */
    uint64_t family; /* likewise; zero if each node must be judged by itself */
    uint64_t life;   /* of the context whose plain graphs may have this node; zero for none */
    ob_holds holds;  /* what the node will need; the caller clears it */
} ob_graph_draft;

/* Completes a draft whose `wire.params` are the program's, and shares the host memory that they name. */
CUresult ob_graph_draft_complete(ob_thread *thread, ob_graph_draft *draft);

/* Undoes that for a copy node that the worker has described: puts its pageable ends back. */
CUresult ob_graph_draft_restore_copy(ob_graph_node *wire);
