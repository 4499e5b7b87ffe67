/* Making, asking about and destroying things, over and over. test_waits.py counts the round trips of the contracts
 * that take STEPS. */
#define CUDA_ENABLE_DEPRECATED
#include <unistd.h>

#include "graph_support.h"

static uint32_t step_count(void)
{
    return steps_or(5);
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

CONTRACT(each_captured_call_is_one_node)
{
    CUdeviceptr words = device_words(1 << 20);
    uint32_t *pinned = pinned_words(64);
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUgraph graph;
    CUgraphNode nodes[8];
    size_t listed = OB_COUNT(nodes);
    MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(cuMemsetD8Async(words + 1, 1, (1 << 20) + 7, stream));
    OK(cuMemsetD2D8Async(words, 32, 1, 20, 70000, stream));
    OK(cuMemcpyAsync(words, (CUdeviceptr)pinned, 99, stream));
    OK(cuMemcpyAsync((CUdeviceptr)pinned, words, 99, stream));
    MUST(cuStreamEndCapture(stream, &graph));
    EQUAL(node_count(graph), 4);
    OK(cuGraphGetNodes(graph, nodes, &listed));
    EQUAL(listed, 4);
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

/* As XLA tunes a kernel: it reaches pinned memory, and only its stream is waited for. */
SUBJECT(unloads_after_each_stream_has_finished)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    uint32_t *pinned = pinned_words(1);
    OK(cuCtxSynchronize());
    for (uint32_t step = 0; step < 20; step++) {
        CUmodule loaded;
        MUST(cuModuleLoadData(&loaded, kernel_image));
        OK(launch_fill(stream, (CUdeviceptr)pinned, 1, step));
        OK(cuStreamSynchronize(stream));
        OK(cuModuleUnload(loaded));
    }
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

/* Programs that use code for the first time. test_waits.py counts their round trips by function. */

/* PTX that differs with `serial`, and has the kernels nothing_0, nothing_1 and so on. */
static const char *new_code(unsigned serial, unsigned kernels, const char *directive)
{
    static char text[8192];
    int size = snprintf(text, sizeof text,
                        ".version 8.0\n.target sm_90\n.address_size 64\n.visible .global .u32 own_%u;\n", serial);
    for (unsigned i = 0; i < kernels; i++)
        size += snprintf(text + size, sizeof text - size, ".visible .entry nothing_%u() %s { ret; }\n", i, directive);
    return text;
}

static CUresult launch_in_clusters(CUfunction function, unsigned grid, unsigned block)
{
    CUlaunchAttribute attributes[] = {{.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value.clusterDim = {2, 1, 1}},
                                      {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                       .value.programmaticStreamSerializationAllowed = 1}};
    return cuLaunchKernelEx(&(CUlaunchConfig){grid, 1, 1, block, 1, 1, 0, NULL, attributes, 2}, function, NULL, NULL);
}

static CUresult launch_in_cluster_of(CUfunction function, unsigned x, unsigned y, unsigned grid_y)
{
    CUlaunchAttribute cluster = {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value.clusterDim = {x, y, 1}};
    return cuLaunchKernelEx(&(CUlaunchConfig){2 * x, grid_y, 1, 128, 1, 1, 0, NULL, &cluster, 1}, function, NULL, NULL);
}

/* As cuDNN's are tuned. */
SUBJECT(clusters_of_every_shape)
{
    CUmodule loaded;
    CUfunction function;
    MUST(cuModuleLoadData(&loaded, new_code(1, 1, "")));
    MUST(cuModuleGetFunction(&function, loaded, "nothing_0"));
    for (unsigned x = 1; x <= 8; x++)
        for (unsigned y = 1; x * y <= 8; y++)
            OK(launch_in_cluster_of(function, x, y, 3 * y));
    RETURNS(launch_in_cluster_of(function, 2, 3, 4), CUDA_ERROR_INVALID_CLUSTER_SIZE);
    OK(cuCtxSynchronize());
}

SUBJECT(steps_that_run_new_code)
{
    for (uint32_t step = 0; step < step_count(); step++) {
        CUmodule loaded;
        CUfunction first, last;
        MUST(cuModuleLoadData(&loaded, new_code(step_count() * 1000 + step, 3, ".reqntid 128")));
        MUST(cuModuleGetFunction(&first, loaded, "nothing_0"));
        MUST(cuModuleGetFunction(&last, loaded, "nothing_2"));
        OK(cuFuncSetAttribute(last, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100));
        OK(cuFuncSetAttribute(last, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1));
        OK(launch(first, 1, 128, NULL, NULL));
        OK(launch_in_clusters(last, 2 + 2 * step, 128));
        if (step == step_count() - 1) {
            RETURNS(launch(first, 1, 64, NULL, NULL), CUDA_ERROR_INVALID_VALUE);
            HOLDS(launch_in_clusters(first, 2, 64) != CUDA_SUCCESS);
            RETURNS(launch_in_clusters(first, 3, 128), CUDA_ERROR_INVALID_CLUSTER_SIZE);
            RETURNS(cuFuncSetAttribute(first, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 101),
                    CUDA_ERROR_INVALID_VALUE);
        }
        OK(cuModuleUnload(loaded));
    }
    OK(cuCtxSynchronize());
}

/* Prints the driver's verdicts, each after a launch of the same family has succeeded. */
SUBJECT(describe_launch_bounds)
{
    const char *directives[] = {
        "", ".maxclusterrank 1", ".reqnctapercluster 4", ".explicitcluster", ".reqntid 16, 8", ".reqntid 96"};
    for (size_t i = 0; i < OB_COUNT(directives); i++) {
        CUmodule loaded;
        CUfunction function;
        MUST(cuModuleLoadData(&loaded, new_code(0, 1, directives[i])));
        MUST(cuModuleGetFunction(&function, loaded, "nothing_0"));
        printf("%s: %d", directives[i], launch_in_clusters(function, 4, 128));
        printf(" %d", launch(function, 4, 128, NULL, NULL));
        printf(" %d", cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1));
        printf(" %d", cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE, 1));
        printf(" %d\n", cuCtxSynchronize());
    }
}

SUBJECT(a_sweep_through_a_library)
{
    enum { KERNELS = 40, ALLOWED = 60 << 10 };
    for (int round = 0; round < 2; round++) {
        CUlibrary library;
        MUST(cuLibraryLoadData(&library, new_code(0, KERNELS, ""), NULL, NULL, 0, NULL, NULL, 0));
        for (int i = 0; i < KERNELS; i++) {
            char name[32];
            CUkernel kernel;
            int allowed;
            snprintf(name, sizeof name, "nothing_%d", i);
            MUST(cuLibraryGetKernel(&kernel, library, name));
            OK(cuKernelGetAttribute(&allowed, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel, 0));
            EQUAL(allowed, 48 << 10);
            OK(cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, ALLOWED, kernel, 0));
        }
    }
    OK(cuCtxSynchronize());
}

SUBJECT(a_module_that_is_loaded_again_and_again)
{
    enum { LOADS = 40 };
    CUmodule loaded[LOADS];
    CUdeviceptr variables[LOADS];
    for (uint32_t i = 0; i < LOADS; i++) {
        MUST(cuModuleLoadData(&loaded[i], new_code(7, 0, "")));
        MUST(cuModuleGetGlobal(&variables[i], NULL, loaded[i], "own_7"));
        EQUAL(read_word(variables[i], NULL), 0);
        OK(cuMemsetD32(variables[i], i + 1, 1));
        if (i % 2 == 1)
            OK(cuModuleUnload(loaded[i]));
    }
    for (uint32_t i = 0; i < LOADS; i += 2)
        EQUAL(read_word(variables[i], NULL), i + 1);
    for (int i = 0; i < 10; i++)
        RETURNS(cuModuleGetGlobal(variables, NULL, loaded[LOADS - 2], "absent"), CUDA_ERROR_NOT_FOUND);
}

SUBJECT(a_walk_through_a_captured_graph)
{
    enum { NODES = 50 };
    CUdeviceptr state = device_words(1);
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUgraph graph;
    CUgraphNode nodes[NODES];
    MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    for (uint32_t i = 0; i < NODES; i++)
        OK(launch_fold(stream, state, i));
    MUST(cuStreamEndCapture(stream, &graph));
    MUST(cuGraphGetNodes(graph, nodes, &(size_t){node_count(graph)}));
    uint32_t sum = 0;
    CUDA_KERNEL_NODE_PARAMS kernel;
    for (int i = 0; i < NODES; i++) {
        EQUAL(type_of(nodes[i]), CU_GRAPH_NODE_TYPE_KERNEL);
        MUST(cuGraphKernelNodeGetParams(nodes[i], &kernel));
        sum += *(uint32_t *)kernel.kernelParams[1];
    }
    EQUAL(sum, NODES * (NODES - 1) / 2);
    void *parameters[] = {&state, &(uint32_t){99}};
    kernel = fold_node(parameters);
    OK(cuGraphKernelNodeSetParams(nodes[3], &kernel));
    MUST(cuGraphKernelNodeGetParams(nodes[3], &kernel));
    EQUAL(*(uint32_t *)kernel.kernelParams[1], 99);
}

/* As cuDNN does for each plan. The last answer must not outlive the setting that it was given under. */
SUBJECT(the_occupancy_of_each_kernel_in_a_small_graph)
{
    enum { NODES = 2, SHARED = 20000 };
    CUdeviceptr state = device_words(1);
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUgraph graph;
    CUgraphNode nodes[NODES];
    MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(launch_fill(stream, state, 1, 0));
    OK(cuLaunchKernel(function_named("fold"), 1, 1, 1, 8, 4, 3, SHARED, stream, (void *[]){&state, &(uint32_t){1}},
                      NULL));
    MUST(cuStreamEndCapture(stream, &graph));
    MUST(cuGraphGetNodes(graph, nodes, &(size_t){NODES}));
    for (int i = 0; i <= NODES; i++) {
        CUDA_KERNEL_NODE_PARAMS kernel;
        int blocks;
        EQUAL(type_of(nodes[i % NODES]), CU_GRAPH_NODE_TYPE_KERNEL);
        MUST(cuGraphKernelNodeGetParams(nodes[i == NODES ? NODES - 1 : i], &kernel));
        if (i == NODES)
            OK(cuFuncSetAttribute(kernel.func, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 20));
        OK(cuOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel.func,
                                                       (int)(kernel.blockDimX * kernel.blockDimY * kernel.blockDimZ),
                                                       kernel.sharedMemBytes));
        printf("%d\n", blocks);
    }
}

__asm__(".section .rodata\n.balign 16\nkernels_90:\n.incbin \"" IMAGES "/kernels_90.fatbin\"\n"
        ".balign 16\nbasic_90:\n.incbin \"" IMAGES "/basic_90.fatbin\"\n.previous");
extern const unsigned char kernels_90[], basic_90[];

/* Both have a cubin for sm_90. */
SUBJECT(two_libraries_that_are_built_in)
{
    CUdeviceptr state = device_words(1);
    for (uint32_t value = 1; value <= 2; value++) {
        CUlibrary library;
        CUkernel fold;
        MUST(cuLibraryLoadData(&library, value == 1 ? kernels_90 : basic_90, NULL, NULL, 0, NULL, NULL, 0));
        MUST(cuLibraryGetKernel(&fold, library, "fold"));
        OK(launch((CUfunction)fold, 1, 1, NULL, (void *[]){&state, &value}));
    }
    EQUAL(read_word(state, NULL), 33);
}

/* As cudaOccupancyMaxPotentialBlockSize does. */
SUBJECT(a_search_for_a_block_size)
{
    CUfunction count = function_named("count");
    for (int size = 1024, blocks; size > 0; size -= 32) {
        OK(cuOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, count, size, 4096));
        printf("%d\n", blocks);
    }
}

static void end_after_work(bool synchronizes)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr state = device_words(1);
    OK(cuCtxSynchronize());
    OK(launch_fold(stream, state, 1));
    if (synchronizes)
        OK(cuStreamSynchronize(stream));
    OK(cuStreamDestroy(stream));
    OK(cuDevicePrimaryCtxRelease(0));
}

SUBJECT(an_end_after_finished_work)
{
    end_after_work(true);
}

SUBJECT(an_end_amid_work)
{
    end_after_work(false);
}

CONTRACT(work_goes_on_in_one_context_after_another_has_ended)
{
    CUcontext other;
    CUdeviceptr state = device_words(1);
    MUST(cuCtxCreate(&other, NULL, 0, 0));
    MUST(cuCtxPopCurrent(&other));
    OK(launch_fold(NULL, state, 1));
    OK(cuCtxDestroy(other));
    OK(launch_fold(NULL, state, 2));
    EQUAL(read_word(state, NULL), 33);
}

/* As cuDNN does. Nobody waits for the other stream, and nothing follows its last wait. */
SUBJECT(steps_that_free_after_joining_a_stream)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING), other = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr words = device_words(16);
    CUevent event;
    MUST(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    for (uint32_t step = 0; step < step_count(); step++) {
        void *scratch;
        MUST(cuMemAllocHost(&scratch, 8));
        OK(launch_fill(stream, words, 16, step));
        OK(cuEventRecord(event, stream));
        OK(cuStreamWaitEvent(other, event, 0));
        OK(launch_fill(stream, words, 16, step));
        OK(cuStreamSynchronize(stream));
        OK(cuMemFreeHost(scratch));
    }
}
