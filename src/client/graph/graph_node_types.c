/* The functions that add or change one type of node. Each restates its arguments in the general form. */
#include "client/graph/graph_nodes.h"
#include "generated/client_calls.h"

/* Each of these fills in `params`, which is all zeroes, and returns it; or null for a null argument. */

static CUgraphNodeParams *restate(CUgraphNodeParams *params, CUgraphNodeType type, const void *given, size_t size)
{
    if (given == NULL)
        return NULL;
    params->type = type;
    memcpy(params->reserved1, given, size); /* each type's newest struct begins with its older ones */
    return params;
}

static CUgraphNodeParams *restate_copy(CUgraphNodeParams *params, const CUDA_MEMCPY3D *copy, CUcontext context)
{
    if (copy == NULL)
        return NULL;
    params->type = CU_GRAPH_NODE_TYPE_MEMCPY;
    params->memcpy.copyCtx = context;
    params->memcpy.copyParams = *copy;
    return params;
}

static CUgraphNodeParams *restate_fill(CUgraphNodeParams *params, const CUDA_MEMSET_NODE_PARAMS *fill,
                                       CUcontext context)
{
    params->memset.ctx = context;
    return restate(params, CU_GRAPH_NODE_TYPE_MEMSET, fill, sizeof *fill);
}

#define BLANK (&(CUgraphNodeParams){.reserved1 = {0}})
#define FROM_STRUCT(type) restate(BLANK, CU_GRAPH_NODE_TYPE_##type, given, sizeof *given)
#define FROM_WORD(type) restate(BLANK, CU_GRAPH_NODE_TYPE_##type, &given, sizeof(uint64_t))

/* After the name and the restated parameters come the function's own last arguments. */
#define DEFINE_ADD(name, params, ...)                                                                                  \
    CUresult ob_##name(ob_thread *thread, CUgraphNode *added, CUgraph graph, const CUgraphNode *dependencies,          \
                       size_t count, ##__VA_ARGS__)                                                                    \
    {                                                                                                                  \
        return ob_graph_add(thread, added, graph, dependencies, NULL, count, params, true);                            \
    }
#define DEFINE_SET(name, params, ...)                                                                                  \
    CUresult ob_##name(ob_thread *thread, CUgraphNode node, __VA_ARGS__)                                               \
    {                                                                                                                  \
        return ob_graph_set(thread, node, params, true);                                                               \
    }
#define DEFINE_EXEC_SET(name, params, ...)                                                                             \
    CUresult ob_##name(ob_thread *thread, CUgraphExec exec, CUgraphNode node, __VA_ARGS__)                             \
    {                                                                                                                  \
        return ob_graph_set_in_exec(thread, exec, node, params, true);                                                 \
    }
#define DEFINE_ALL(type, setter, version, params, argument)                                                            \
    DEFINE_ADD(cuGraphAdd##type##Node##version, params, argument)                                                      \
    DEFINE_SET(cuGraph##type##Node##setter##version, params, argument)                                                 \
    DEFINE_EXEC_SET(cuGraphExec##type##Node##setter##version, params, argument)

DEFINE_ALL(Kernel, SetParams, , FROM_STRUCT(KERNEL), const CUDA_KERNEL_NODE_PARAMS_v1 *given)
DEFINE_ALL(Kernel, SetParams, _v2, FROM_STRUCT(KERNEL), const CUDA_KERNEL_NODE_PARAMS *given)
DEFINE_ALL(Host, SetParams, , FROM_STRUCT(HOST), const CUDA_HOST_NODE_PARAMS *given)
DEFINE_ALL(BatchMemOp, SetParams, , FROM_STRUCT(BATCH_MEM_OP), const CUDA_BATCH_MEM_OP_NODE_PARAMS *given)
DEFINE_ALL(EventRecord, SetEvent, , FROM_WORD(EVENT_RECORD), CUevent given)
DEFINE_ALL(EventWait, SetEvent, , FROM_WORD(WAIT_EVENT), CUevent given)

DEFINE_ADD(cuGraphAddMemcpyNode, restate_copy(BLANK, given, context), const CUDA_MEMCPY3D *given, CUcontext context)
DEFINE_SET(cuGraphMemcpyNodeSetParams, restate_copy(BLANK, given, NULL), const CUDA_MEMCPY3D *given)
DEFINE_EXEC_SET(cuGraphExecMemcpyNodeSetParams, restate_copy(BLANK, given, context), const CUDA_MEMCPY3D *given,
                CUcontext context)

DEFINE_ADD(cuGraphAddMemsetNode, restate_fill(BLANK, given, context), const CUDA_MEMSET_NODE_PARAMS *given,
           CUcontext context)
DEFINE_SET(cuGraphMemsetNodeSetParams, restate_fill(BLANK, given, NULL), const CUDA_MEMSET_NODE_PARAMS *given)
DEFINE_EXEC_SET(cuGraphExecMemsetNodeSetParams, restate_fill(BLANK, given, context),
                const CUDA_MEMSET_NODE_PARAMS *given, CUcontext context)

DEFINE_ADD(cuGraphAddChildGraphNode, FROM_WORD(GRAPH), CUgraph given)
DEFINE_EXEC_SET(cuGraphExecChildGraphNodeSetParams, FROM_WORD(GRAPH), CUgraph given)

DEFINE_ADD(cuGraphAddEmptyNode, &(CUgraphNodeParams){.type = CU_GRAPH_NODE_TYPE_EMPTY})
DEFINE_ADD(cuGraphAddMemFreeNode, FROM_WORD(MEM_FREE), CUdeviceptr given)

CUresult ob_cuGraphAddMemAllocNode(ob_thread *thread, CUgraphNode *added, CUgraph graph,
                                   const CUgraphNode *dependencies, size_t count, CUDA_MEM_ALLOC_NODE_PARAMS *given)
{
    CUgraphNodeParams *params = FROM_STRUCT(MEM_ALLOC);
    CUresult result = ob_graph_add(thread, added, graph, dependencies, NULL, count, params, true);
    if (result == CUDA_SUCCESS && given != NULL)
        given->dptr = params->alloc.dptr;
    return result;
}
