/* Changing and disabling a graph's copies of pageable memory. */
#include "graph_support.h"

static CUDA_MEMCPY3D upload_of(CUdeviceptr to, const uint32_t *from)
{
    CUDA_MEMCPY3D copy = word_copy(to, 0);
    copy.srcMemoryType = CU_MEMORYTYPE_HOST;
    copy.srcHost = from;
    return copy;
}

static CUDA_MEMCPY3D download_of(uint32_t *to, CUdeviceptr from)
{
    CUDA_MEMCPY3D copy = word_copy(0, from);
    copy.dstMemoryType = CU_MEMORYTYPE_HOST;
    copy.dstHost = to;
    return copy;
}

static CUgraphNode add_copy(CUgraph graph, CUgraphNode after, CUDA_MEMCPY3D copy)
{
    CUgraphNode node;
    MUST(cuGraphAddMemcpyNode(&node, graph, after != NULL ? &after : NULL, after != NULL, &copy, primary));
    return node;
}

CONTRACT(a_copy_node_changes_to_and_from_pageable_memory)
{
    CUdeviceptr middle = device_words(1), last = device_words(1);
    uint32_t pageable = 0, *pinned = pinned_words(1);
    CUgraph graph = new_graph();
    CUgraphNode first, neighbour = NULL;
    CUDA_MEMSET_NODE_PARAMS fill = word_fill(middle, 99);
    MUST(cuGraphAddMemsetNode(&first, graph, NULL, 0, &fill, primary));
    CUgraphNode node = add_copy(graph, first, upload_of(middle, pinned));
    CUgraphNode after = add_copy(graph, node, word_copy(last, middle));
    for (uint32_t round = 1; round <= 4; round++) {
        note("round %u", round);
        uint32_t *source = round % 2 == 1 ? &pageable : pinned;
        CUDA_MEMCPY3D copy = upload_of(middle, source), got = {0};
        OK(cuGraphMemcpyNodeSetParams(node, &copy));
        OK(cuGraphMemcpyNodeGetParams(node, &got));
        EQUAL(got.srcHost, source);
        EQUAL(type_of(node), CU_GRAPH_NODE_TYPE_MEMCPY);
        EQUAL(node_count(graph), 3);
        OK(cuGraphNodeGetDependencies(node, &neighbour, NULL, &(size_t){1}));
        EQUAL(neighbour, first);
        OK(cuGraphNodeGetDependencies(after, &neighbour, NULL, &(size_t){1}));
        EQUAL(neighbour, node);
        CUgraphExec exec = instantiate(graph);
        *source = round;
        EQUAL(replay(exec, last), round);
    }
    CUDA_MEMCPY3D copy = upload_of(middle, &pageable);
    RETURNS(cuGraphMemcpyNodeSetParams(first, &copy), CUDA_ERROR_INVALID_VALUE);
}

/* cuda.h refuses this. Driver 580 accepts it all the same. */
CONTRACT_OF_OUTBOARD(an_exec_is_unharmed_by_a_refused_change_between_pageable_and_pinned)
{
    CUdeviceptr device = device_words(1);
    uint32_t pageable = 1, *sources[] = {&pageable, pinned_words(1)};
    *sources[1] = 2;
    for (int from = 0; from < 2; from++) {
        CUgraph graph = new_graph();
        CUgraphNode node = add_copy(graph, NULL, upload_of(device, sources[from]));
        CUgraphExec exec = instantiate(graph);
        CUDA_MEMCPY3D copy = upload_of(device, sources[!from]);
        RETURNS(cuGraphExecMemcpyNodeSetParams(exec, node, &copy, primary), CUDA_ERROR_INVALID_VALUE);
        EQUAL(replay(exec, device), *sources[from]);
    }
}

static unsigned is_enabled(CUgraphExec exec, CUgraphNode node)
{
    unsigned enabled = 7;
    OK(cuGraphNodeGetEnabled(exec, node, &enabled));
    return enabled;
}

CONTRACT(copies_of_pageable_memory_can_be_disabled)
{
    CUdeviceptr device = device_words(1);
    uint32_t in[2] = {5, 6}, out = 0;
    CUgraph graph = new_graph();
    CUgraphNode up = add_copy(graph, NULL, upload_of(device, &in[0]));
    CUgraphNode down = add_copy(graph, up, download_of(&out, device));
    CUgraphExec exec = instantiate(graph), other = instantiate(graph);
    EQUAL(replay(exec, device), 5);
    EQUAL(out, 5);

    OK(cuGraphNodeSetEnabled(exec, down, 0));
    EQUAL(is_enabled(exec, down), 0);
    EQUAL(is_enabled(other, down), 1);
    out = 77;
    EQUAL(replay(exec, device), 5);
    EQUAL(out, 77);
    EQUAL(replay(other, device), 5);
    EQUAL(out, 5);

    OK(cuGraphNodeSetEnabled(exec, down, 1));
    OK(cuGraphNodeSetEnabled(exec, up, 0));
    CUDA_MEMCPY3D copy = upload_of(device, &in[1]);
    OK(cuGraphExecMemcpyNodeSetParams(exec, up, &copy, primary));
    EQUAL(replay(exec, device), 0);
    EQUAL(out, 0);
    OK(cuGraphNodeSetEnabled(exec, up, 1));
    EQUAL(replay(exec, device), 6);
    EQUAL(out, 6);

    OK(cuGraphNodeSetEnabled(exec, down, 0));
    OK(cuGraphExecUpdate(exec, graph, &(CUgraphExecUpdateResultInfo){0}));
    EQUAL(is_enabled(exec, down), 0);
    EQUAL(replay(exec, device), 5);
    EQUAL(out, 6);
}

CONTRACT(a_peer_copy_of_pageable_memory_cannot_be_captured)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr device = device_words(1);
    uint32_t word = 1;
    CUgraph graph = NULL;
    CUDA_MEMCPY3D plain = upload_of(device, &word);
    CUDA_MEMCPY3D_PEER copy;
    memcpy(&copy, &plain, sizeof copy);
    copy.srcContext = copy.dstContext = primary;
    MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    RETURNS(cuMemcpy3DPeerAsync(&copy, stream), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    RETURNS(cuStreamEndCapture(stream, &graph), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}
