// Device code is handed an executable graph, a conditional handle and a node, so each must be the driver's own value.
// Also the nodes and edges that only a real driver has.
#include <initializer_list>

#include "check.h"

static cudaStream_t stream;
static uint32_t *state;
static int failures;

static void expect(const char *what, uint32_t got, uint32_t wanted)
{
    if (got != wanted)
        fprintf(stderr, "FAIL %s: got %u, wanted %u\n", what, got, wanted);
    failures += got != wanted;
}

// Gives up on one check, and lets the others run.
#define TRY(call)                                                                                                      \
    do {                                                                                                               \
        int got_ = (int)(call);                                                                                        \
        expect(#call, got_, 0);                                                                                        \
        if (got_ != 0)                                                                                                 \
            return;                                                                                                    \
    } while (0)

__global__ void count_to_five(uint32_t *word, cudaGraphConditionalHandle more)
{
    cudaGraphSetConditional(more, ++*word < 5);
}

__global__ void launch_after(cudaGraphExec_t exec)
{
    cudaGraphLaunch(exec, cudaStreamGraphTailLaunch);
}

__global__ void set_value(cudaGraphDeviceNode_t node, uint32_t value)
{
    cudaGraphKernelNodeSetParam(node, sizeof(uint32_t *), value);
}

template <typename Work> static cudaGraph_t captured(Work work)
{
    cudaGraph_t graph;
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    work();
    OK(cudaStreamEndCapture(stream, &graph));
    return graph;
}

static void expect_replay(const char *what, cudaGraphExec_t exec, uint32_t wanted)
{
    uint32_t got = 0;
    TRY(cudaMemsetAsync(state, 0, sizeof got, stream));
    TRY(cudaGraphLaunch(exec, stream));
    TRY(cudaMemcpyAsync(&got, state, sizeof got, cudaMemcpyDeviceToHost, stream));
    TRY(cudaStreamSynchronize(stream));
    expect(what, got, wanted);
}

static void expect_replays(const char *what, cudaGraph_t graph, uint32_t wanted)
{
    cudaGraphExec_t exec;
    TRY(cudaGraphInstantiate(&exec, graph, 0));
    for (int round = 0; round < 2; round++)
        expect_replay(what, exec, wanted);
    TRY(cudaGraphExecDestroy(exec));
    TRY(cudaGraphDestroy(graph));
}

static void a_loop()
{
    cudaGraph_t graph;
    cudaGraphNode_t node;
    cudaGraphNodeParams params = {cudaGraphNodeTypeConditional};
    TRY(cudaGraphCreate(&graph, 0));
    TRY(cudaGraphConditionalHandleCreate(&params.conditional.handle, graph, 1, cudaGraphCondAssignDefault));
    params.conditional.type = cudaGraphCondTypeWhile;
    params.conditional.size = 1;
    TRY(cudaGraphAddNode(&node, graph, nullptr, nullptr, 0, &params));
    TRY(cudaStreamBeginCaptureToGraph(stream, params.conditional.phGraph_out[0], nullptr, nullptr, 0,
                                      cudaStreamCaptureModeGlobal));
    count_to_five<<<1, 1, 0, stream>>>(state, params.conditional.handle);
    TRY(cudaStreamEndCapture(stream, nullptr));
    expect_replays("loop", graph, 5);
}

static void a_device_launch()
{
    cudaGraphExec_t inner, outer;
    cudaGraph_t graph = captured([] { fold<<<1, 1, 0, stream>>>(state, 7); });
    TRY(cudaGraphInstantiate(&inner, graph, cudaGraphInstantiateFlagDeviceLaunch));
    TRY(cudaGraphUpload(inner, stream));
    unsigned long long flags = 0;
    TRY(cudaGraphExecGetFlags(inner, &flags));
    expect("flags", flags, cudaGraphInstantiateFlagDeviceLaunch);
    graph = captured([=] { launch_after<<<1, 1, 0, stream>>>(inner); });
    TRY(cudaGraphInstantiate(&outer, graph, cudaGraphInstantiateFlagDeviceLaunch));
    expect_replay("device launch", outer, 7);
    TRY(cudaGraphExecDestroy(outer));
    TRY(cudaGraphExecDestroy(inner));
}

static void a_device_update()
{
    cudaGraph_t graph = captured([] { fold<<<1, 1, 0, stream>>>(state, 1); });
    cudaGraphNode_t node;
    size_t count = 1;
    cudaLaunchAttributeValue attribute = {};
    attribute.deviceUpdatableKernelNode.deviceUpdatable = 1;
    TRY(cudaGraphGetNodes(graph, &node, &count));
    TRY(cudaGraphKernelNodeSetAttribute(node, cudaLaunchAttributeDeviceUpdatableKernelNode, &attribute));
    TRY(cudaGraphKernelNodeGetAttribute(node, cudaLaunchAttributeDeviceUpdatableKernelNode, &attribute));
    cudaGraphExec_t exec;
    TRY(cudaGraphInstantiate(&exec, graph, 0));
    TRY(cudaGraphUpload(exec, stream));
    set_value<<<1, 1, 0, stream>>>(attribute.deviceUpdatableKernelNode.devNode, 9);
    expect_replay("device update", exec, 9);
}

static void a_batch()
{
    CUgraph graph;
    CUgraphNode node;
    CUstreamBatchMemOpParams write = {};
    write.writeValue.operation = CU_STREAM_MEM_OP_WRITE_VALUE_32;
    write.writeValue.address = (CUdeviceptr)state;
    write.writeValue.value = 12;
    CUDA_BATCH_MEM_OP_NODE_PARAMS batch = {nullptr, 1, &write, 0}, got = {};
    TRY(cuCtxGetCurrent(&batch.ctx));
    TRY(cuGraphCreate(&graph, 0));
    TRY(cuGraphAddBatchMemOpNode(&node, graph, nullptr, 0, &batch));
    write.writeValue.value = 13;
    TRY(cuGraphBatchMemOpNodeSetParams(node, &batch));
    TRY(cuGraphBatchMemOpNodeGetParams(node, &got));
    expect("batch's value", got.count == 1 ? got.paramArray[0].writeValue.value : 0, 13);
    expect_replays("batch", graph, 13);
}

static void a_moved_child_with_memory()
{
    cudaGraph_t graph, child = captured([] {
                           uint32_t *scratch;
                           OK(cudaMallocAsync(&scratch, 4, stream));
                           OK(cudaMemsetAsync(scratch, 1, 4, stream));
                           OK(cudaMemcpyAsync(state, scratch, 4, cudaMemcpyDefault, stream));
                           OK(cudaFreeAsync(scratch, stream));
                       });
    cudaGraphNode_t node;
    cudaGraphNodeParams params = {cudaGraphNodeTypeGraph};
    params.graph.graph = child;
    params.graph.ownership = cudaGraphChildGraphOwnershipMove;
    TRY(cudaGraphCreate(&graph, 0));
    TRY(cudaGraphAddNode(&node, graph, nullptr, nullptr, 0, &params));
    expect_replays("moved child", graph, 0x01010101);
    uint64_t bytes = 0;
    TRY(cudaDeviceGetGraphMemAttribute(0, cudaGraphMemAttrReservedMemHigh, &bytes));
    expect("memory was reserved", bytes > 0, true);
    TRY(cudaDeviceGraphMemTrim(0));
}

static void an_edge_with_data()
{
    cudaGraph_t graph = captured([] {
        for (int i = 0; i < 2; i++)
            nothing<<<1, 1, 0, stream>>>();
    });
    cudaGraphNode_t from, to;
    cudaGraphEdgeData edge = {}, got = {};
    size_t count = 1;
    edge.from_port = cudaGraphKernelNodePortLaunchCompletion;
    edge.type = cudaGraphDependencyTypeProgrammatic;
    TRY(cudaGraphGetEdges(graph, &from, &to, nullptr, &count));
    TRY(cudaGraphRemoveDependencies(graph, &from, &to, nullptr, 1));
    TRY(cudaGraphAddDependencies(graph, &from, &to, &edge, 1));
    TRY(cudaGraphNodeGetDependencies(to, &from, &got, &count));
    expect("edge's port", got.from_port, edge.from_port);
    expect("lossy query", cudaGraphGetEdges(graph, &from, &to, nullptr, &count), cudaErrorLossyQuery);
}

int main()
{
    fail_after(60);
    OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    OK(cudaMalloc(&state, sizeof *state));
    for (auto check : {a_batch, a_moved_child_with_memory, an_edge_with_data, a_loop, a_device_launch, a_device_update})
        check();
    return failures == 0 ? pass() : 1;
}
