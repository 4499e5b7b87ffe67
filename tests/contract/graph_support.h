/* What the contracts of graphs share. */
#pragma once

#include "contract.h"

static inline CUgraph new_graph(void)
{
    CUgraph graph;
    MUST(cuGraphCreate(&graph, 0));
    return graph;
}

static inline CUgraphExec instantiate(CUgraph graph)
{
    CUgraphExec exec;
    MUST(cuGraphInstantiate(&exec, graph, 0));
    return exec;
}

/* `parameters` point at the state and the value. */
static inline CUDA_KERNEL_NODE_PARAMS fold_node(void **parameters)
{
    return (CUDA_KERNEL_NODE_PARAMS){function_named("fold"), 1, 1, 1, 1, 1, 1, 0, parameters, NULL, NULL, NULL};
}

/* `after` may be null. */
static inline CUgraphNode add_fold(CUgraph graph, CUgraphNode after, CUdeviceptr state, uint32_t value)
{
    CUgraphNode node;
    void *parameters[] = {&state, &value};
    CUDA_KERNEL_NODE_PARAMS kernel = fold_node(parameters);
    MUST(cuGraphAddKernelNode(&node, graph, after != NULL ? &after : NULL, after != NULL, &kernel));
    return node;
}

static inline CUgraphNode add_node(CUgraph graph, CUgraphNode after, CUgraphNodeParams *params)
{
    CUgraphNode node;
    MUST(cuGraphAddNode(&node, graph, after != NULL ? &after : NULL, NULL, after != NULL, params));
    return node;
}

/* Unlike braces, this zeroes the whole union. */
static inline CUgraphNodeParams *of_type(CUgraphNodeParams *params, CUgraphNodeType type)
{
    memset(params, 0, sizeof *params);
    params->type = type;
    return params;
}

static inline CUDA_MEMCPY3D word_copy(CUdeviceptr to, CUdeviceptr from)
{
    return (CUDA_MEMCPY3D){.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                           .srcDevice = from,
                           .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                           .dstDevice = to,
                           .WidthInBytes = sizeof(uint32_t),
                           .Height = 1,
                           .Depth = 1};
}

static inline CUDA_MEMSET_NODE_PARAMS word_fill(CUdeviceptr to, uint32_t value)
{
    return (CUDA_MEMSET_NODE_PARAMS){to, 0, value, sizeof value, 1, 1};
}

static inline CUgraphNodeType type_of(CUgraphNode node)
{
    CUgraphNodeType type = (CUgraphNodeType)-1;
    OK(cuGraphNodeGetType(node, &type));
    return type;
}

static inline size_t node_count(CUgraph graph)
{
    size_t count = 0;
    OK(cuGraphGetNodes(graph, NULL, &count));
    return count;
}

/* Launches with `*state` zeroed, and gives what the graph leaves there. */
static inline uint32_t replay(CUgraphExec exec, CUdeviceptr state)
{
    OK(cuMemsetD32Async(state, 0, 1, NULL));
    OK(cuGraphLaunch(exec, NULL));
    return read_word(state, NULL);
}
