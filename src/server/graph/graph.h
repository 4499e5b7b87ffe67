/* What the worker's graph files share. */
#pragma once

#include "generated/calls.h"

/* A node's parameters as the driver takes them. They may point into this struct, and into the command. */
typedef struct ob_graph_import {
    CUgraphNodeParams params;
    void *extra[5];
    size_t packed_size;
} ob_graph_import;

CUresult ob_graph_import_node(const ob_graph_node *node, const void *payload, size_t size, ob_graph_import *imported);

/* A copy of the client's pageable memory is a child graph here: a host node that has the client fill a pinned bounce,
 * the copy, and a host node that has it empty one. Either host node may be missing. The client sees one copy node.
 *
 * The driver cannot disable a host node. So the chain begins with a memset of each bounce's mark, which is disabled
 * along with the copy, and the client leaves the program's memory alone if it finds no mark. */
typedef struct ob_staged_copy {
    CUgraphNode marks[2], fetch, copy, deliver;
    size_t mark_count;
    uint64_t fetch_id, deliver_id;
} ob_staged_copy;

/* The function of its host nodes. Its address tells them from the program's own. */
void ob_staged_copy_stage(void *id);

/* False, and all zeroes, if `node` is anything else. */
bool ob_staged_copy_find(CUgraphNode node, ob_staged_copy *staged);

/* The caller destroys `*graph` if it is not null. */
CUresult ob_staged_copy_build(const CUDA_MEMCPY_NODE_PARAMS *copy, uint64_t fetch, uint64_t deliver, CUgraph *graph);
CUresult ob_staged_copy_change(const ob_staged_copy *staged, const CUDA_MEMCPY3D *copy, uint64_t fetch,
                               uint64_t deliver);

/* Gives the node called `handle` the new body that `add` makes, with the same edges. */
CUresult ob_graph_rebuild_node(ob_handle handle, CUresult (*add)(CUgraphNode *added, CUgraph graph, void *argument),
                               void *argument);

/* What the driver keeps for a user object's destructor. */
typedef struct ob_user_object {
    ob_handle handle;
    uint64_t destructor; /* the client's host call */
} ob_user_object;
