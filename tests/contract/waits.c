/* Making, asking about and destroying things, over and over. test_waits.py counts the round trips of the contracts
 * that take STEPS. */
#define CUDA_ENABLE_DEPRECATED
#include <unistd.h>

#include "graph_support.h"

static uint32_t step_count(void)
{
    const char *setting = getenv("STEPS");
    return setting != NULL ? strtoul(setting, NULL, 10) : 5;
}

static size_t root_count(CUgraph graph)
{
    size_t count = 0;
    OK(cuGraphGetRootNodes(graph, NULL, &count));
    return count;
}

static CUgraph captured_fold(CUstream stream, CUdeviceptr state, uint32_t value)
{
    CUgraph graph;
    MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    OK(cuMemsetD32Async(state + 256, value, 1 + value % 7, stream));
    OK(cuMemcpyDtoDAsync(state + 512, state + 256, 4 + value % 7 * 4, stream));
    OK(launch_fold(stream, state, value));
    MUST(cuStreamEndCapture(stream, &graph));
    return graph;
}

CONTRACT(steps_that_build_a_new_graph)
{
    CUdeviceptr state = device_words(1024);
    uint32_t wanted = 0;
    for (uint32_t step = 1; step <= step_count(); step++) {
        CUstream stream = new_stream(CU_STREAM_DEFAULT);
        CUgraph graph = new_graph(), child = captured_fold(stream, state, step), clone;
        CUgraphNode fill, copy, join, nest;
        CUDA_MEMSET_NODE_PARAMS filled = word_fill(state + 1024, step);
        CUDA_MEMCPY3D copied = word_copy(state + 2048, state + 1024);
        filled.width = step;
        copied.WidthInBytes *= step;
        EQUAL(node_count(child), 3);
        EQUAL(root_count(child), 1);
        MUST(cuGraphAddMemsetNode(&fill, graph, NULL, 0, &filled, primary));
        MUST(cuGraphAddMemcpyNode(&copy, graph, &fill, 1, &copied, primary));
        CUgraphNode kernel = add_fold(graph, NULL, state, 0);
        OK(cuGraphKernelNodeSetAttribute(kernel, CU_LAUNCH_ATTRIBUTE_PRIORITY,
                                         &(CUlaunchAttributeValue){.priority = 0}));
        MUST(cuGraphAddEmptyNode(&join, graph, (CUgraphNode[]){copy, kernel}, 2));
        MUST(cuGraphAddChildGraphNode(&nest, graph, &join, 1, child));
        EQUAL(node_count(graph), 5);
        EQUAL(root_count(graph), 2);
        EQUAL(type_of(nest), CU_GRAPH_NODE_TYPE_GRAPH);
        MUST(cuGraphClone(&clone, graph));
        EQUAL(node_count(clone), 5);

        CUgraphExec exec = instantiate(graph), twin = instantiate(clone);
        cuuint64_t flags = 1;
        OK(cuGraphExecGetFlags(exec, &flags));
        EQUAL(flags, 0);
        void *parameters[] = {&state, &step};
        CUDA_KERNEL_NODE_PARAMS changed = fold_node(parameters);
        OK(cuGraphExecKernelNodeSetParams(exec, kernel, &changed));
        OK(cuGraphExecUpdate(twin, clone, &(CUgraphExecUpdateResultInfo){0}));
        OK(cuGraphUpload(exec, NULL));
        OK(cuGraphLaunch(exec, NULL));
        OK(cuGraphLaunch(twin, NULL));
        wanted = ((wanted * 31 + step) * 31 + step) * 31 * 31 + step;
        OK(cuGraphExecDestroy(exec));
        OK(cuGraphExecDestroy(twin));
        OK(cuGraphDestroy(graph));
        OK(cuGraphDestroy(child));
        OK(cuGraphDestroy(clone));
        OK(cuStreamDestroy(stream));
    }
    EQUAL(read_word(state, NULL), wanted);
    EQUAL(read_word(state + 2048 + (step_count() - 1) * 4, NULL), step_count());
}

CONTRACT(a_bad_node_is_refused_after_good_ones)
{
    CUdeviceptr state = device_words(64);
    CUgraph graph = new_graph(), other = new_graph();
    CUgraphNode node, first = add_fold(graph, NULL, state, 1), second = add_fold(graph, first, state, 2);
    CUgraphNode stranger = add_fold(other, NULL, state, 3);
    void *parameters[] = {&state, &(uint32_t){4}};
    CUDA_KERNEL_NODE_PARAMS kernel = fold_node(parameters);
    RETURNS(cuGraphAddKernelNode(&node, graph, &stranger, 1, &kernel), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuGraphAddKernelNode(&node, graph, (CUgraphNode[]){first, first}, 2, &kernel), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuGraphAddKernelNode(&node, graph, NULL, 1, &kernel), CUDA_ERROR_INVALID_VALUE);
    kernel.blockDimX = 2048;
    RETURNS(cuGraphAddKernelNode(&node, graph, NULL, 0, &kernel), CUDA_ERROR_INVALID_VALUE);
    CUDA_MEMSET_NODE_PARAMS fill = word_fill(state + 16, 0);
    MUST(cuGraphAddMemsetNode(&node, other, NULL, 0, &fill, primary));
    fill.elementSize = 3;
    RETURNS(cuGraphAddMemsetNode(&node, graph, NULL, 0, &fill, primary), CUDA_ERROR_INVALID_VALUE);
    EQUAL(node_count(graph), 2);
    EQUAL(replay(instantiate(graph), state), 33);

    CUgraphExec exec = instantiate(graph);
    kernel.blockDimX = 1;
    OK(cuGraphExecKernelNodeSetParams(exec, first, &kernel));
    RETURNS(cuGraphExecKernelNodeSetParams(exec, stranger, &kernel), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuGraphExecKernelNodeSetParams(exec, add_fold(graph, second, state, 5), &kernel), CUDA_ERROR_INVALID_VALUE);
    OK(cuGraphAddDependencies(graph, &second, &first, NULL, 1));
    RETURNS(cuGraphInstantiate(&exec, graph, 0), CUDA_ERROR_INVALID_VALUE);
    OK(cuCtxSynchronize());
}

CONTRACT(steps_that_load_and_unload)
{
    CUdeviceptr state = device_words(1);
    uint32_t wanted = 0;
    for (uint32_t step = 0; step < step_count(); step++) {
        CUmodule loaded;
        CUlibrary library;
        CUfunction function;
        CUkernel kernel;
        MUST(cuModuleLoadData(&loaded, kernel_image));
        MUST(cuLibraryLoadData(&library, kernel_image, NULL, NULL, 0, NULL, NULL, 0));
        MUST(cuModuleGetFunction(&function, loaded, "fold"));
        MUST(cuLibraryGetKernel(&kernel, library, "fold"));
        OK(launch(function, 1, 1, NULL, (void *[]){&state, &step}));
        OK(launch((CUfunction)kernel, 1, 1, NULL, (void *[]){&state, &step}));
        OK(cuModuleUnload(loaded));
        OK(cuLibraryUnload(library));
        wanted = (wanted * 31 + step) * 31 + step;
    }
    EQUAL(read_word(state, NULL), wanted);
}

/* NVIDIA's driver does not promise this wait, but a program may have come to rely on it. */
CONTRACT_OF_OUTBOARD(an_unload_shows_the_downloads_that_the_driver_waited_for)
{
    CUdeviceptr state = device_words(1);
    uint32_t *seen = pinned_words(1);
    CUmodule loaded;
    CUfunction fold;
    MUST(cuModuleLoadData(&loaded, kernel_image));
    MUST(cuModuleGetFunction(&fold, loaded, "fold"));
    OK(launch_stall(NULL, 50));
    OK(launch(fold, 1, 1, NULL, (void *[]){&state, &(uint32_t){7}}));
    OK(cuMemcpyDtoHAsync(seen, state, sizeof *seen, NULL));
    OK(cuModuleUnload(loaded));
    EQUAL(*seen, 7);
}

CONTRACT(steps_that_set_and_get)
{
    CUtexref reference;
    MUST(cuTexRefCreate(&reference));
    for (uint32_t step = 0; step < step_count(); step++) {
        CUstream stream = new_stream(CU_STREAM_DEFAULT), other = new_stream(CU_STREAM_DEFAULT);
        int priority = 1;
        OK(cuStreamSetAttribute(stream, CU_STREAM_ATTRIBUTE_PRIORITY, &(CUstreamAttrValue){.priority = -1}));
        OK(cuStreamCopyAttributes(other, stream));
        OK(cuStreamGetPriority(other, &priority));
        EQUAL(priority, -1);
        OK(cuStreamDestroy(stream));
        OK(cuStreamDestroy(other));
        OK(cuCtxSetCacheConfig(step % 2 == 0 ? CU_FUNC_CACHE_PREFER_L1 : CU_FUNC_CACHE_PREFER_NONE));
        OK(cuTexRefSetFilterMode(reference, (CUfilter_mode)(step % 2)));
    }
    RETURNS(cuTexRefSetFilterMode(reference, (CUfilter_mode)7), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuCtxSetCacheConfig((CUfunc_cache)7), CUDA_ERROR_INVALID_VALUE);
    for (int set = 0; set < 3; set++) {
        OK(cuTexRefSetFilterMode(reference, (CUfilter_mode)(set % 2)));
        OK(cuStreamSetAttribute(NULL, CU_STREAM_ATTRIBUTE_SYNCHRONIZATION_POLICY,
                                &(CUstreamAttrValue){.syncPolicy = 1 + set}));
        for (uint32_t step = 0; step < step_count(); step++) {
            CUfilter_mode mode;
            CUstreamAttrValue value;
            OK(cuTexRefGetFilterMode(&mode, reference));
            EQUAL(mode, set % 2);
            OK(cuStreamGetAttribute(NULL, CU_STREAM_ATTRIBUTE_SYNCHRONIZATION_POLICY, &value));
            EQUAL(value.syncPolicy, 1 + set);
        }
    }
    OK(cuTexRefDestroy(reference));
    OK(cuCtxSynchronize());
}

/* Each step waits to make an array and a texture, and once to ask about the texture. */
CONTRACT(steps_that_make_a_texture)
{
    for (uint32_t step = 0; step < step_count(); step++) {
        CUtexObject texture;
        CUDA_RESOURCE_DESC resource = {.resType = CU_RESOURCE_TYPE_ARRAY}, found;
        MUST(cuArrayCreate(&resource.res.array.hArray, &(CUDA_ARRAY_DESCRIPTOR){8, 8, CU_AD_FORMAT_FLOAT, 1}));
        MUST(cuTexObjectCreate(&texture, &resource, &(CUDA_TEXTURE_DESC){0}, NULL));
        for (int i = 0; i < 3; i++) {
            OK(cuTexObjectGetResourceDesc(&found, texture));
            HOLDS(found.res.array.hArray == resource.res.array.hArray);
        }
        OK(cuTexObjectDestroy(texture));
        OK(cuArrayDestroy(resource.res.array.hArray));
    }
    OK(cuCtxSynchronize());
}

static void count_call(void *count)
{
    ++*(atomic_uint *)count;
}

CONTRACT(steps_that_give_a_graph_a_user_object)
{
    static atomic_uint destroyed;
    for (uint32_t step = 0; step < step_count(); step++) {
        CUgraph graph = new_graph();
        CUuserObject object;
        MUST(cuUserObjectCreate(&object, &destroyed, count_call, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
        OK(cuUserObjectRetain(object, 2));
        OK(cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE));
        OK(cuUserObjectRelease(object, 2));
        WITHIN(destroyed, 0, step);
        OK(cuGraphDestroy(graph));
    }
    for (int tries = 0; tries < 6000 && destroyed < step_count(); tries++)
        usleep(10000);
    EQUAL(destroyed, step_count());
}
