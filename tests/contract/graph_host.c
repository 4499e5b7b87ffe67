/* Graphs that meet the host: host nodes, pageable memory and user objects. */
#include <unistd.h>

#include "graph_support.h"

static void count_up(void *word)
{
    ++*(uint32_t *)word;
}

CONTRACT(a_host_node_outlives_its_graphs_until_its_launches_end)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    uint32_t counts[2] = {0};
    CUgraph graph = new_graph(), parent = new_graph();
    CUgraphNode node, nest;
    CUDA_HOST_NODE_PARAMS host = {count_up, &counts[0]}, got = {0};
    MUST(cuGraphAddHostNode(&node, graph, NULL, 0, &host));
    OK(cuGraphHostNodeGetParams(node, &got));
    HOLDS(got.fn == count_up && got.userData == &counts[0]);
    MUST(cuGraphAddChildGraphNode(&nest, parent, NULL, 0, graph));
    CUgraphExec exec = instantiate(parent);

    OK(launch_stall(stream, 50));
    OK(cuGraphLaunch(exec, stream));
    host.userData = &counts[1];
    OK(cuGraphHostNodeSetParams(node, &host));
    OK(cuGraphExecChildGraphNodeSetParams(exec, nest, graph));
    OK(cuGraphDestroy(graph));
    OK(cuGraphDestroy(parent));
    OK(cuGraphLaunch(exec, stream));
    OK(cuGraphLaunch(exec, stream));
    OK(cuGraphExecDestroy(exec));
    OK(cuStreamSynchronize(stream));
    EQUAL(counts[0], 1);
    EQUAL(counts[1], 2);
}

CONTRACT(an_upload_sees_what_a_graph_before_it_wrote)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr device = device_words(1);
    uint32_t *host = pinned_words(1);
    CUgraph graph = new_graph();
    CUgraphNode node;
    MUST(cuGraphAddHostNode(&node, graph, NULL, 0, &(CUDA_HOST_NODE_PARAMS){count_up, host}));
    CUgraphExec exec = instantiate(graph);
    *host = 40;
    OK(launch_stall(stream, 20));
    OK(cuGraphLaunch(exec, stream));
    OK(cuMemcpyHtoDAsync(device, host, 4, stream));
    EQUAL(read_word(device, stream), 41);
}

/* NVIDIA's driver does not keep a pageable copy in order with the host nodes around it. */
CONTRACT_OF_OUTBOARD(a_replay_sees_current_pageable_data)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr device = device_words(1);
    uint32_t host[2];
    CUgraph graph;
    MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(cuLaunchHostFunc(stream, count_up, &host[0]));
    OK(cuMemcpyHtoDAsync(device, &host[0], 4, stream));
    OK(launch_add(stream, device, device, 1, 10));
    OK(cuMemcpyDtoHAsync(&host[1], device, 4, stream));
    OK(cuLaunchHostFunc(stream, count_up, &host[1]));
    MUST(cuStreamEndCapture(stream, &graph));
    EQUAL(node_count(graph), 5);
    CUgraphExec exec = instantiate(graph);
    OK(cuGraphDestroy(graph));
    for (uint32_t round = 0; round < 4; round++) {
        host[0] = round / 2 * 100; /* the same result twice must arrive twice */
        host[1] = 0;
        OK(cuGraphLaunch(exec, stream));
        OK(cuStreamSynchronize(stream));
        EQUAL(host[1], round / 2 * 100 + 12);
    }
}

CONTRACT(a_copy_node_takes_rows_of_pageable_memory)
{
    CUdeviceptr device = device_words(2);
    uint32_t rows[2][3] = {{1, 2, 3}, {4, 5, 6}}, other[2] = {7, 8};
    CUgraph graph = new_graph(), clone;
    CUgraphNode node, twin;
    CUDA_MEMCPY3D copy = {.srcMemoryType = CU_MEMORYTYPE_HOST,
                          .srcHost = rows,
                          .srcXInBytes = 4,
                          .srcPitch = sizeof rows[0],
                          .srcHeight = 2,
                          .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                          .dstDevice = device,
                          .dstPitch = 4,
                          .dstHeight = 2,
                          .WidthInBytes = 4,
                          .Height = 2,
                          .Depth = 1},
                  got = {0};
    MUST(cuGraphAddMemcpyNode(&node, graph, NULL, 0, &copy, primary));
    MUST(cuGraphClone(&clone, graph));
    MUST(cuGraphNodeFindInClone(&twin, node, clone));
    EQUAL(type_of(twin), CU_GRAPH_NODE_TYPE_MEMCPY);
    OK(cuGraphMemcpyNodeGetParams(twin, &got));
    HOLDS(got.srcHost == rows && got.srcXInBytes == 4 && got.srcPitch == sizeof rows[0]);

    copy = word_copy(device, 0);
    copy.srcMemoryType = CU_MEMORYTYPE_HOST;
    copy.srcHost = &other[0];
    OK(cuGraphMemcpyNodeSetParams(node, &copy));
    EQUAL(replay(instantiate(clone), device), 2);
    EQUAL(read_word(device + 4, NULL), 5);
    CUgraphExec exec = instantiate(graph);
    EQUAL(replay(exec, device), 7);
    copy.srcHost = &other[1];
    OK(cuGraphExecMemcpyNodeSetParams(exec, node, &copy, primary));
    EQUAL(replay(exec, device), 8);
}

/* Pinned memory of its own is what Outboard keeps for a copy of pageable memory. */
CONTRACT_OF_OUTBOARD(what_a_graph_holds_is_freed_with_it)
{
    enum { SIZE = 4 << 20, ROUNDS = 40 };
    CUdeviceptr device = device_words(SIZE / 4);
    void *host = memset(malloc(SIZE), 1, SIZE);
    long pages[2] = {0};
    for (int round = 0; round < ROUNDS; round++) {
        CUgraph graph = new_graph();
        CUgraphNode node;
        CUDA_MEMCPY3D copy = word_copy(device, 0);
        copy.srcMemoryType = CU_MEMORYTYPE_HOST;
        copy.srcHost = host;
        copy.WidthInBytes = SIZE;
        MUST(cuGraphAddMemcpyNode(&node, graph, NULL, 0, &copy, primary));
        CUgraphExec exec = instantiate(graph);
        EQUAL(replay(exec, device), 0x01010101);
        OK(cuGraphExecDestroy(exec));
        OK(cuGraphDestroy(graph));
        FILE *file = fopen("/proc/self/statm", "r");
        char line[128] = "";
        if (HOLDS(file != NULL && fgets(line, sizeof line, file) != NULL))
            pages[round >= ROUNDS / 4] = strtol(strchr(line, ' '), NULL, 10);
        if (file != NULL)
            fclose(file);
    }
    WITHIN((pages[1] - pages[0]) * sysconf(_SC_PAGESIZE), -ROUNDS * SIZE, ROUNDS / 2 * SIZE);
    free(host);
}

static void note_destruction(void *count)
{
    ++*(_Atomic int *)count;
}

CONTRACT(a_user_object_dies_with_its_last_graph)
{
    static _Atomic int destroyed;
    CUuserObject object;
    CUgraph graph = new_graph(), clone;
    add_fold(graph, NULL, device_words(1), 1);
    MUST(cuUserObjectCreate(&object, (void *)&destroyed, note_destruction, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
    OK(cuUserObjectRetain(object, 2));
    OK(cuGraphRetainUserObject(graph, object, 2, CU_GRAPH_USER_OBJECT_MOVE));
    OK(cuGraphReleaseUserObject(graph, object, 1));
    OK(cuUserObjectRelease(object, 1));
    MUST(cuGraphClone(&clone, graph));
    CUgraphExec exec = instantiate(clone);
    OK(cuGraphDestroy(graph));
    OK(cuGraphDestroy(clone));
    OK(cuGraphLaunch(exec, NULL));
    OK(cuCtxSynchronize());
    EQUAL(destroyed, 0);
    OK(cuGraphExecDestroy(exec));
    for (int tries = 0; destroyed == 0 && tries < 1000; tries++) {
        OK(cuCtxSynchronize());
        usleep(10000);
    }
    EQUAL(destroyed, 1);
}
