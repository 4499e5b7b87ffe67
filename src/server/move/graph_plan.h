/* A graph as data: read from the driver, sent, and built again. Handles in it are the session's names. */
#pragma once

#include "server/handover/record.h"

typedef struct ob_plan ob_plan;

typedef struct ob_node_settings {
    uint32_t type;
    uint32_t form; /* a kernel's parameters are packed; a host node is part of a staged copy */
    union {
        CUDA_KERNEL_NODE_PARAMS kernel;
        CUDA_MEMCPY3D copy;
        CUDA_MEMSET_NODE_PARAMS fill;
        CUDA_HOST_NODE_PARAMS host;
        CUevent event;
        CUDA_BATCH_MEM_OP_NODE_PARAMS batch;
        CUDA_MEM_ALLOC_NODE_PARAMS_v2 allocation;
        CUdeviceptr freed;
    };
} ob_node_settings;

typedef struct ob_plan_edge {
    uint64_t from;
    CUgraphEdgeData data;
} ob_plan_edge;

typedef struct ob_plan_node {
    CUgraphNode real; /* null once it is not known */
    ob_handle name;
    bool is_disabled;
    ob_node_settings settings;
    ob_draft payload;    /* a kernel's parameters, a batch's operations, or who may access an allocation */
    ob_draft attributes; /* of a kernel */
    ob_draft edges;      /* from the nodes that it follows, in their order */
    ob_plan *child;
} ob_plan_node;

struct ob_plan {
    ob_handle name;
    CUgraph real;
    size_t count;
    ob_plan_node nodes[];
};

/* These return null on success, and else what the graph has that cannot move. */
const char *ob_plan_read(CUgraph graph, ob_plan **plan);
const char *ob_plan_set_node(ob_plan_node *node, const CUgraphNodeParams *params);

bool ob_plan_keeps_attribute(CUlaunchAttributeID id);
bool ob_plan_keeps_pool(const CUmemPoolProps *properties);
void ob_plan_free(ob_plan *plan);

/* Searches child graphs too. */
ob_plan_node *ob_plan_find(ob_plan *plan, CUgraphNode real);

/* Whether both have the same types of node, with the same edges, in the same order. */
bool ob_plan_is_alike(const ob_plan *a, const ob_plan *b);

/* Of two that are alike: whether the nodes do the same, and whether they are the same nodes. */
bool ob_plan_does_the_same(const ob_plan *a, const ob_plan *b);
bool ob_plan_has_same_nodes(const ob_plan *a, const ob_plan *b);

/* Gives `*plan` the contents of `update`, which it takes over, as cuGraphExecUpdate would. False if they are not
 * alike, so that it is no longer known which node is which. */
bool ob_plan_update(ob_plan **plan, ob_plan *update);

void ob_plan_write(const ob_plan *plan, ob_draft *draft);

/* For the worker that arrives. */
ob_plan *ob_plan_parse(ob_reader *record);

/* graph_build.c */
CUgraph ob_plan_build(const ob_plan *plan, CUcontext context);
