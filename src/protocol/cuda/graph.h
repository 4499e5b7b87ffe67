/* Commands for graphs and for the captures that build them. */
#pragma once

#include "protocol/cuda/types.h"

/* A node's parameters, with the client's names for handles. A host node's `userData` is the id of a host call. A
 * kernel's parameters are the payload; in an answer, so are a batch's operations and an allocation's access. */
typedef struct ob_graph_node {
    CUgraphNodeParams params;
    uint64_t fetch, deliver; /* host calls that a copy of pageable memory needs before and after it; zero for none */
    uint32_t packed;         /* as in ob_launch_shape */
    uint32_t typed;          /* the program called the function for this type of node, not the general one */
} ob_graph_node;

enum { OB_MAX_NODE_PAYLOAD = 32 << 10, OB_DOT_PIECE = 4 << 20, OB_MAX_GRAPH_LOG = 4096 };

/* A bounce of `size` bytes has a word at this offset, which a launch sets unless the copy is disabled. */
static inline size_t ob_bounce_mark_offset(size_t size)
{
    return (size + 15) / 16 * 16;
}

/* The address that an operation of a batch waits on or writes, or null if it has none. */
static inline CUdeviceptr *ob_graph_operation_address(CUstreamBatchMemOpParams *operation)
{
    bool has_none = operation->operation == CU_STREAM_MEM_OP_FLUSH_REMOTE_WRITES ||
                    operation->operation == CU_STREAM_MEM_OP_BARRIER;
    return has_none ? NULL : &operation->waitValue.address;
}

CUresult obGraphCreate(ob_handle handle, unsigned flags);

/* `address` is that of an allocation node; `bodies` are the graphs of a conditional one. */
CUresult obGraphAdd(ob_handle *added, ob_handle graph, const CUgraphNode *dependencies, const CUgraphEdgeData *edges,
                    size_t count, const ob_graph_node *node, const void *payload, size_t size, CUdeviceptr *address,
                    ob_handle *bodies, unsigned body_count);

/* Appends a copy node to the capture in `stream`. */
CUresult obGraphCaptureCopy(CUstream stream, const ob_graph_node *node);

/* Changes the node in `exec`, or in its own graph if that is null. */
CUresult obGraphSet(CUgraphExec exec, ob_handle handle, const ob_graph_node *node, const void *payload, size_t size);
CUresult obGraphGet(ob_handle handle, CUgraphNodeType type, ob_graph_node *node, size_t *size, void *payload);

/* Gives four things for each of the nodes, until `list` is full or one has no type: a word with the type; wire blocks
 * with what obGraphGet gives as `node` and `payload`, which are null unless it is a kernel node; and a word with the
 * occupancy of that kernel's blocks plus one. That is zero if it is unknown, or the nodes are not few. */
enum { OB_FEW_NODES = 16, OB_MAX_DESCRIBED_NODES = 1024, OB_MAX_NODE_LIST = 512 << 10 };
CUresult obGraphDescribe(const CUgraphNode *nodes, size_t count, size_t *size, uint8_t *list);

/* cuGraphGetNodes, and then that for the nodes that it has listed. */
CUresult obGraphList(CUgraph graph, CUgraphNode *nodes, size_t *count, size_t *size, uint8_t *list);

CUresult obGraphAttribute(CUgraphNode node, int sets, CUlaunchAttribute *attribute);

typedef enum ob_instantiate_form {
    OB_INSTANTIATE_WITH_FLAGS,
    OB_INSTANTIATE_WITH_PARAMS,
    OB_INSTANTIATE_WITH_LOG
} ob_instantiate_form;

typedef struct ob_instantiation {
    ob_handle exec, error_node;
    uint32_t result;     /* a CUgraphInstantiateResult */
    uint32_t repeatable; /* no launch leaves or needs an allocation that could make the next one fail */
} ob_instantiation;

CUresult obGraphInstantiate(ob_instantiation *outcome, ob_handle graph, unsigned form, cuuint64_t flags,
                            CUstream upload_stream, char *log);
CUresult obGraphUpdate(CUgraphExec exec, ob_handle graph, CUgraphExecUpdateResultInfo *info);

/* Up to OB_DOT_PIECE bytes of the graph's DOT file, from `offset` on. */
CUresult obGraphDot(CUgraph graph, unsigned flags, uint64_t offset, size_t *size, void *text);

/* Host call `id` is its destructor. */
CUresult obUserObjectCreate(ob_handle *object, uint64_t id, unsigned references, unsigned flags);

enum { OB_MAX_CAPTURE_EDGES = 16384 };

/* Into `into`, behind `dependencies`; or if that is null, into a new graph with the name `graph`. The driver ties a
 * capture to a thread, so these two run on the caller's executor even when they are posted. */
CUresult obCaptureBegin(CUstream stream, CUstreamCaptureMode mode, CUgraph into, const CUgraphNode *dependencies,
                        const CUgraphEdgeData *edges, size_t count, ob_handle graph);
CUresult obCaptureEnd(CUstream stream, int keeps_graph, int *ended);
CUresult obCaptureInfo(CUstream stream, CUstreamCaptureStatus *status, CUgraph *graph, size_t *count, ob_handle *nodes,
                       CUgraphEdgeData *edges);
