/* Building, reading and changing graphs. */
#include <unistd.h>

#include "graph_support.h"

CONTRACT(edges_order_a_graph_and_can_be_listed)
{
    CUdeviceptr state = device_words(1);
    CUgraph graph = new_graph();
    CUgraphNode last = add_fold(graph, NULL, state, 2), first = add_fold(graph, NULL, state, 1), from[3], to[3];
    size_t count = 0;
    OK(cuGraphGetRootNodes(graph, NULL, &count));
    EQUAL(count, 2);
    OK(cuGraphAddDependencies(graph, &first, &last, NULL, 1));
    OK(cuGraphGetRootNodes(graph, NULL, &count));
    EQUAL(count, 1);
    EQUAL(replay(instantiate(graph), state), 33);

    count = 3;
    OK(cuGraphGetEdges(graph, from, to, NULL, &count));
    HOLDS(count == 1 && from[0] == first && to[0] == last);
    OK(cuGraphNodeGetDependencies(last, from, NULL, &count));
    OK(cuGraphNodeGetDependentNodes(first, to, NULL, &count));
    HOLDS(count == 1 && from[0] == first && to[0] == last);

    OK(cuGraphRemoveDependencies(graph, &first, &last, NULL, 1));
    RETURNS(cuGraphRemoveDependencies(graph, &first, &last, NULL, 1), CUDA_ERROR_INVALID_VALUE);
    EQUAL(node_count(graph), 2);
    OK(cuGraphDestroyNode(first));
    EQUAL(node_count(graph), 1);
    EQUAL(replay(instantiate(graph), state), 2);
}

CONTRACT(a_captured_kernel_can_be_read_changed_and_cloned)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr state = device_words(1);
    CUgraph graph, clone;
    CUgraphNode node, twin;
    MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(launch_fold(stream, state, 5));
    MUST(cuStreamEndCapture(stream, &graph));
    MUST(cuGraphGetNodes(graph, &node, &(size_t){1}));
    MUST(cuGraphClone(&clone, graph));
    MUST(cuGraphNodeFindInClone(&twin, node, clone));
    EQUAL(type_of(twin), CU_GRAPH_NODE_TYPE_KERNEL);

    CUDA_KERNEL_NODE_PARAMS kernel, again;
    MUST(cuGraphKernelNodeGetParams(twin, &kernel));
    OK(cuGraphKernelNodeGetParams(twin, &again));
    HOLDS(kernel.func == function_named("fold"));
    EQUAL(*(CUdeviceptr *)kernel.kernelParams[0], state);
    EQUAL(*(uint32_t *)kernel.kernelParams[1], 5);
    RETURNS(cuGraphMemsetNodeGetParams(twin, &(CUDA_MEMSET_NODE_PARAMS){0}), CUDA_ERROR_INVALID_VALUE);
    kernel.kernelParams = (void *[]){&state, &(uint32_t){6}};
    OK(cuGraphKernelNodeSetParams(twin, &kernel));

    CUkernelNodeAttrValue attribute = {.priority = -1};
    OK(cuGraphKernelNodeSetAttribute(twin, CU_LAUNCH_ATTRIBUTE_PRIORITY, &attribute));
    attribute.priority = 9;
    OK(cuGraphKernelNodeGetAttribute(twin, CU_LAUNCH_ATTRIBUTE_PRIORITY, &attribute));
    EQUAL(attribute.priority, -1);
    EQUAL(replay(instantiate(graph), state), 5);
    OK(cuGraphDestroy(graph));
    EQUAL(replay(instantiate(clone), state), 6);
}

CONTRACT(copies_fills_and_children_can_be_read_and_changed)
{
    CUdeviceptr words = device_words(3);
    CUgraph graph = new_graph(), child = new_graph(), inside;
    CUgraphNode fill, copy, nest;
    CUDA_MEMSET_NODE_PARAMS filling = word_fill(words + 4, 1);
    CUDA_MEMCPY3D copying = word_copy(words, words + 4);
    add_fold(child, NULL, words, 1);
    MUST(cuGraphAddMemsetNode(&fill, graph, NULL, 0, &filling, primary));
    MUST(cuGraphAddMemcpyNode(&copy, graph, &fill, 1, &copying, primary));
    MUST(cuGraphAddChildGraphNode(&nest, graph, &copy, 1, child));
    OK(cuGraphDestroy(child));
    EQUAL(replay(instantiate(graph), words), 32);

    OK(cuGraphMemsetNodeGetParams(fill, &filling));
    OK(cuGraphMemcpyNodeGetParams(copy, &copying));
    HOLDS(filling.dst == words + 4 && filling.value == 1 && copying.srcDevice == words + 4);
    filling = word_fill(words + 8, 2);
    copying.srcDevice = words + 8;
    OK(cuGraphMemsetNodeSetParams(fill, &filling));
    OK(cuGraphMemcpyNodeSetParams(copy, &copying));
    CUgraphNode inner;
    MUST(cuGraphChildGraphNodeGetGraph(nest, &inside));
    MUST(cuGraphGetNodes(inside, &inner, &(size_t){1}));
    add_fold(inside, inner, words, 3);
    EQUAL(replay(instantiate(graph), words), 63 * 31 + 3);
}

CONTRACT(an_update_spares_launches_already_queued)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr state = device_words(1);
    CUgraph graph = new_graph();
    CUgraphNode node = add_fold(graph, NULL, state, 0);
    CUgraphExec exec = instantiate(graph);
    uint32_t value, wanted = 0;
    void *parameters[] = {&state, &value};
    CUDA_KERNEL_NODE_PARAMS kernel = fold_node(parameters);
    OK(launch_stall(stream, 20));
    for (value = 1; value <= 6; value++) {
        unsigned enabled = 9;
        OK(cuGraphExecKernelNodeSetParams(exec, node, &kernel));
        OK(cuGraphNodeSetEnabled(exec, node, value % 3 != 0));
        OK(cuGraphNodeGetEnabled(exec, node, &enabled));
        EQUAL(enabled, value % 3 != 0);
        OK(cuGraphLaunch(exec, stream));
        wanted = enabled ? wanted * 31 + value : wanted;
    }
    kernel.blockDimX = 4096;
    HOLDS(cuGraphExecKernelNodeSetParams(exec, node, &kernel) != CUDA_SUCCESS);
    EQUAL(read_word(state, stream), wanted);
}

CONTRACT(an_update_from_another_graph_needs_its_topology)
{
    CUdeviceptr state = device_words(1);
    CUgraph graph = new_graph(), other = new_graph();
    add_fold(graph, NULL, state, 1);
    CUgraphNode node = add_fold(other, NULL, state, 2);
    CUgraphExec exec = instantiate(graph);
    CUgraphExecUpdateResultInfo info;
    for (int round = 0; round < 2; round++) {
        info.result = CU_GRAPH_EXEC_UPDATE_ERROR;
        OK(cuGraphExecUpdate(exec, other, &info));
        EQUAL(info.result, CU_GRAPH_EXEC_UPDATE_SUCCESS);
    }
    EQUAL(replay(exec, state), 2);

    CUgraphNode fill;
    CUDA_MEMSET_NODE_PARAMS filling = word_fill(state, 7);
    MUST(cuGraphAddMemsetNode(&fill, other, &node, 1, &filling, primary));
    RETURNS(cuGraphExecUpdate(exec, other, &info), CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE);
    EQUAL(info.result, CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED);
    OK(cuGraphDestroyNode(node));
    RETURNS(cuGraphExecUpdate(exec, other, &info), CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE);
    EQUAL(info.result, CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED);
    HOLDS(info.errorNode == fill);
    EQUAL(replay(exec, state), 2);
}

CONTRACT_OF_OUTBOARD(what_was_destroyed_is_refused_at_once)
{
    CUdeviceptr state = device_words(1);
    CUgraph graph = new_graph();
    CUgraphNode node = add_fold(graph, NULL, state, 1);
    CUgraphExec exec = instantiate(graph);
    void *parameters[] = {&state, &(uint32_t){2}};
    CUDA_KERNEL_NODE_PARAMS kernel = fold_node(parameters);
    OK(cuGraphExecKernelNodeSetParams(exec, node, &kernel));
    OK(cuGraphDestroy(graph));
    RETURNS(cuGraphExecKernelNodeSetParams(exec, node, &kernel), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuGraphDestroy(graph), CUDA_ERROR_INVALID_VALUE);
    EQUAL(replay(exec, state), 2);
    OK(cuGraphExecDestroy(exec));
    RETURNS(cuGraphLaunch(exec, NULL), CUDA_ERROR_INVALID_VALUE);
    OK(cuCtxSynchronize());
}

CONTRACT(a_capture_can_go_into_a_graph_and_take_explicit_nodes)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr state = device_words(1);
    CUgraph graph = new_graph(), seen;
    CUgraphNode first = add_fold(graph, NULL, state, 1);
    CUstreamCaptureStatus status;
    const CUgraphNode *tails;
    size_t count;
    MUST(cuStreamBeginCaptureToGraph(stream, graph, &first, NULL, 1, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    EQUAL(node_count(graph), 1);
    OK(launch_fold(stream, state, 2));
    EQUAL(node_count(graph), 2);
    MUST(cuStreamGetCaptureInfo(stream, &status, NULL, &seen, &tails, NULL, &count));
    HOLDS(seen == graph && count == 1);
    EQUAL(type_of(tails[0]), CU_GRAPH_NODE_TYPE_KERNEL);
    CUgraphNode third = add_fold(graph, tails[0], state, 3);
    OK(cuStreamUpdateCaptureDependencies(stream, &third, NULL, 1, CU_STREAM_SET_CAPTURE_DEPENDENCIES));
    OK(launch_fold(stream, state, 4));
    MUST(cuStreamEndCapture(stream, &seen));
    HOLDS(seen == graph);
    EQUAL(node_count(graph), 4);
    EQUAL(replay(instantiate(graph), state), (33 * 31 + 3) * 31 + 4);
}

CONTRACT(a_condition_picks_a_body)
{
    CUdeviceptr state = device_words(1);
    for (unsigned value = 0; value < 2; value++) {
        CUgraph graph = new_graph();
        CUgraphNodeParams params;
        of_type(&params, CU_GRAPH_NODE_TYPE_CONDITIONAL)->conditional.type = CU_GRAPH_COND_TYPE_IF;
        params.conditional.size = 2;
        params.conditional.ctx = primary;
        MUST(cuGraphConditionalHandleCreate(&params.conditional.handle, graph, primary, value,
                                            CU_GRAPH_COND_ASSIGN_DEFAULT));
        add_node(graph, NULL, &params);
        add_fold(params.conditional.phGraph_out[0], NULL, state, 11);
        add_fold(params.conditional.phGraph_out[1], NULL, state, 22);
        EQUAL(replay(instantiate(graph), state), value ? 11 : 22);
    }
}

CONTRACT(a_graph_allocates_memory_for_its_nodes)
{
    CUdeviceptr state = device_words(1), freed = 0;
    CUgraph graph = new_graph();
    CUgraphNodeParams params;
    of_type(&params, CU_GRAPH_NODE_TYPE_MEM_ALLOC)->alloc.bytesize = 4096;
    params.alloc.poolProps.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    params.alloc.poolProps.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    CUgraphNode allocation = add_node(graph, NULL, &params), fill, copy;
    CUdeviceptr address = params.alloc.dptr;
    fprintf(stderr, "the graph has memory at %#llx\n", address);
    CUDA_MEMSET_NODE_PARAMS filling = word_fill(address, 77);
    CUDA_MEMCPY3D copying = word_copy(state, address);
    copying.srcMemoryType = CU_MEMORYTYPE_UNIFIED;
    MUST(cuGraphAddMemsetNode(&fill, graph, &allocation, 1, &filling, primary));
    MUST(cuGraphAddMemcpyNode(&copy, graph, &fill, 1, &copying, primary));
    of_type(&params, CU_GRAPH_NODE_TYPE_MEM_FREE)->free.dptr = address;
    OK(cuGraphMemFreeNodeGetParams(add_node(graph, copy, &params), &freed));
    CUDA_MEM_ALLOC_NODE_PARAMS got = {0};
    OK(cuGraphMemAllocNodeGetParams(allocation, &got));
    HOLDS(got.dptr == address && got.bytesize == 4096 && freed == address);
    CUgraphExec exec = instantiate(graph);
    for (int round = 0; round < 3; round++)
        EQUAL(replay(exec, state), 77);
}

CONTRACT(an_allocation_node_is_judged_by_its_list_of_accesses)
{
    CUgraphNode node;
    CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, 0}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUDA_MEM_ALLOC_NODE_PARAMS wanted = {
        {CU_MEM_ALLOCATION_TYPE_PINNED, .location = access.location}, &access, 1, 4096, 0};
    OK(cuGraphAddMemAllocNode(&node, new_graph(), NULL, 0, &wanted));
    access.location.id = 1000;
    HOLDS(cuGraphAddMemAllocNode(&node, new_graph(), NULL, 0, &wanted) != CUDA_SUCCESS);
}

/* The test driver has no such nodes. */
SUBJECT(a_batch_node_runs_and_gives_back_its_operations)
{
    CUdeviceptr state = device_words(1);
    CUgraph graph = new_graph();
    CUgraphNode node;
    CUstreamBatchMemOpParams write;
    memset(&write, 0, sizeof write);
    write.operation = CU_STREAM_MEM_OP_WRITE_VALUE_32;
    write.writeValue.address = state;
    write.writeValue.value = 5;
    CUDA_BATCH_MEM_OP_NODE_PARAMS batch = {primary, 1, &write, 0}, got = {0};
    MUST(cuGraphAddBatchMemOpNode(&node, graph, NULL, 0, &batch));
    CUgraphExec exec = instantiate(graph);
    EQUAL(replay(exec, state), 5);
    MUST(cuGraphBatchMemOpNodeGetParams(node, &got));
    HOLDS(got.ctx == primary);
    if (EQUAL(got.count, 1))
        EQUAL(got.paramArray[0].writeValue.value, 5);
    write.writeValue.value = 6;
    OK(cuGraphExecBatchMemOpNodeSetParams(exec, node, &batch));
    EQUAL(replay(exec, state), 6);
}

CONTRACT(a_captured_allocation_is_copied_by_its_address_alone)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr state = device_words(1), address;
    CUgraph graph;
    MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    MUST(cuMemAllocAsync(&address, 4096, stream));
    fprintf(stderr, "the capture has memory at %#llx\n", address);
    OK(cuMemsetD32Async(address, 78, 1024, stream));
    CUDA_MEMCPY3D copying = word_copy(state, address + 4092);
    copying.srcMemoryType = CU_MEMORYTYPE_UNIFIED;
    OK(cuMemcpy3DAsync(&copying, stream));
    OK(cuMemFreeAsync(address, stream));
    MUST(cuStreamEndCapture(stream, &graph));
    EQUAL(replay(instantiate(graph), state), 78);
}

CONTRACT(a_graph_records_its_events_at_each_launch)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUevent event = new_event(CU_EVENT_DISABLE_TIMING), got = NULL;
    CUgraph graph = new_graph();
    CUgraphNodeParams params;
    of_type(&params, CU_GRAPH_NODE_TYPE_EVENT_RECORD)->eventRecord.event = event;
    OK(cuGraphEventRecordNodeGetEvent(add_node(graph, add_fold(graph, NULL, device_words(1), 1), &params), &got));
    HOLDS(got == event);
    CUgraphExec exec = instantiate(graph);
    OK(cuGraphLaunch(exec, stream));
    OK(cuEventRecord(event, stream));
    OK(cuEventSynchronize(event));
    close_gate(stream);
    OK(cuGraphLaunch(exec, stream));
    RETURNS(cuEventQuery(event), CUDA_ERROR_NOT_READY);
    open_gate();
    OK(cuEventSynchronize(event));
}

CONTRACT(a_dot_file_lands_beside_the_program)
{
    char folder[] = "/tmp/outboard-dot-XXXXXX", text[64] = "";
    CUgraph graph = new_graph();
    add_fold(graph, NULL, device_words(1), 1);
    if (!HOLDS(mkdtemp(folder) != NULL && chdir(folder) == 0))
        return;
    OK(cuGraphDebugDotPrint(graph, "a graph.dot", 0));
    RETURNS(cuGraphDebugDotPrint(graph, "no folder/graph.dot", 0), CUDA_ERROR_OPERATING_SYSTEM);
    FILE *file = fopen("a graph.dot", "r");
    if (HOLDS(file != NULL)) {
        HOLDS(fread(text, 1, sizeof text - 1, file) > 0 && strstr(text, "digraph") != NULL);
        fclose(file);
    }
    unlink("a graph.dot");
    rmdir(folder);
}

/* The version of a function that a program built with CUDA 11 gets. */
#define OLD(name, ...) ((CUresult(*)(__VA_ARGS__))old_version(#name))

static void *old_version(const char *name)
{
    void *function = NULL;
    MUST(cuGetProcAddress(name, &function, 11030, CU_GET_PROC_ADDRESS_DEFAULT, NULL));
    return function;
}

CONTRACT_OF_OUTBOARD(old_versions_build_and_update_graphs)
{
    typedef CUDA_KERNEL_NODE_PARAMS_v1 old_kernel;
    CUdeviceptr state = device_words(1);
    CUgraph graph = new_graph();
    CUgraphNode first, last = add_fold(graph, NULL, state, 2), from = NULL, to = NULL;
    struct {
        old_kernel kernel;
        uint64_t after; /* where the newer struct goes on */
    } given = {{function_named("fold"), 1, 1, 1, 1, 1, 1, 0, (void *[]){&state, &(uint32_t){1}}, NULL}, 99};
    MUST(OLD(cuGraphAddKernelNode, CUgraphNode *, CUgraph, void *, size_t, old_kernel *)(&first, graph, NULL, 0,
                                                                                         &given.kernel));
    OK(OLD(cuGraphKernelNodeGetParams, CUgraphNode, old_kernel *)(last, &given.kernel));
    EQUAL(*(uint32_t *)given.kernel.kernelParams[1], 2);
    EQUAL(given.after, 99);
    OK(OLD(cuGraphAddDependencies, CUgraph, CUgraphNode *, CUgraphNode *, size_t)(graph, &first, &last, 1));
    OK(OLD(cuGraphGetEdges, CUgraph, CUgraphNode *, CUgraphNode *, size_t *)(graph, &from, &to, &(size_t){1}));
    HOLDS(from == first && to == last);

    CUgraphExec exec;
    char log[8];
    MUST(OLD(cuGraphInstantiate, CUgraphExec *, CUgraph, CUgraphNode *, char *, size_t)(&exec, graph, &from, log,
                                                                                        sizeof log));
    OK(OLD(cuGraphExecKernelNodeSetParams, CUgraphExec, CUgraphNode, old_kernel *)(exec, first, &given.kernel));
    EQUAL(replay(exec, state), 64);
    CUgraphExecUpdateResult verdict = CU_GRAPH_EXEC_UPDATE_ERROR;
    OK(OLD(cuGraphExecUpdate, CUgraphExec, CUgraph, CUgraphNode *, CUgraphExecUpdateResult *)(exec, graph, &from,
                                                                                              &verdict));
    EQUAL(verdict, CU_GRAPH_EXEC_UPDATE_SUCCESS);
    EQUAL(replay(exec, state), 33);
}

CONTRACT(a_device_graph_can_be_launched_from_the_host)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr state = device_words(1);
    CUgraph graph = new_graph();
    add_fold(graph, NULL, state, 4);
    for (int round = 0; round < 3; round++) { /* the driver may give a device graph's handle out again */
        CUgraphExec exec;
        cuuint64_t flags = 0;
        CUDA_GRAPH_INSTANTIATE_PARAMS params = {CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH |
                                                    CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD,
                                                stream, NULL, CUDA_GRAPH_INSTANTIATE_ERROR};
        MUST(cuGraphInstantiateWithParams(&exec, graph, &params));
        EQUAL(params.result_out, CUDA_GRAPH_INSTANTIATE_SUCCESS);
        OK(cuGraphExecGetFlags(exec, &flags));
        EQUAL(flags, CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH);
        OK(cuStreamSynchronize(stream));
        EQUAL(replay(exec, state), 4);
        OK(cuGraphExecDestroy(exec));
    }
}
