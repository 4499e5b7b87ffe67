/* Steps that update a graph and launch it, as XLA's do, for counting round trips. STEPS says how many to take. */
#include "graph_support.h"

enum { KERNELS = 24 };

typedef struct model {
    CUdeviceptr words; /* the state, and two buffers that take turns */
    CUgraph graph, children[2];
    CUgraphNode fill, copy, kernels[KERNELS], nest;
    CUgraphExec exec;
} model;

static model build(void)
{
    model m = {.words = device_words(256), .graph = new_graph(), .children = {new_graph(), new_graph()}};
    CUDA_MEMSET_NODE_PARAMS fill = word_fill(m.words + 256, 0);
    CUDA_MEMCPY3D copy = word_copy(m.words, m.words + 256);
    MUST(cuGraphAddMemsetNode(&m.fill, m.graph, NULL, 0, &fill, primary));
    MUST(cuGraphAddMemcpyNode(&m.copy, m.graph, &m.fill, 1, &copy, primary));
    for (int i = 0; i < KERNELS; i++)
        m.kernels[i] = add_fold(m.graph, i > 0 ? m.kernels[i - 1] : m.copy, m.words, 0);
    for (uint32_t i = 0; i < 2; i++)
        add_fold(m.children[i], NULL, m.words, i);
    MUST(cuGraphAddChildGraphNode(&m.nest, m.graph, &m.kernels[KERNELS - 1], 1, m.children[0]));
    m.exec = instantiate(m.graph);
    return m;
}

/* Returns the state that the step should leave. */
static uint32_t take_step(model *m, CUfunction fold, uint32_t step, bool in_exec)
{
    CUdeviceptr buffer = m->words + 256 * (size_t)(1 + step % 2);
    CUDA_MEMSET_NODE_PARAMS fill = word_fill(buffer, step);
    CUDA_MEMCPY3D copy = word_copy(m->words, buffer);
    OK(in_exec ? cuGraphExecMemsetNodeSetParams(m->exec, m->fill, &fill, primary)
               : cuGraphMemsetNodeSetParams(m->fill, &fill));
    OK(in_exec ? cuGraphExecMemcpyNodeSetParams(m->exec, m->copy, &copy, primary)
               : cuGraphMemcpyNodeSetParams(m->copy, &copy));
    uint32_t wanted = step;
    for (uint32_t i = 0; i < KERNELS; i++) {
        uint32_t value = step + i;
        void *parameters[] = {&m->words, &value};
        CUDA_KERNEL_NODE_PARAMS kernel = {fold, 1, 1, 1, 1, 1, 1, 0, parameters, NULL, NULL, NULL};
        CUgraphNodeParams general;
        memcpy(&of_type(&general, CU_GRAPH_NODE_TYPE_KERNEL)->kernel, &kernel, sizeof kernel);
        OK(!in_exec     ? cuGraphKernelNodeSetParams(m->kernels[i], &kernel)
           : i % 2 == 0 ? cuGraphExecKernelNodeSetParams(m->exec, m->kernels[i], &kernel)
                        : cuGraphExecNodeSetParams(m->exec, m->kernels[i], &general));
        wanted = wanted * 31 + value;
    }
    OK(in_exec ? cuGraphExecChildGraphNodeSetParams(m->exec, m->nest, m->children[step % 2])
               : cuGraphExecUpdate(m->exec, m->graph, &(CUgraphExecUpdateResultInfo){0}));
    EQUAL(node_count(m->graph), KERNELS + 3);
    OK(cuGraphLaunch(m->exec, NULL));
    return wanted * 31 + (in_exec ? step % 2 : 0);
}

static uint32_t step_count(void)
{
    return steps_or(10);
}

static void take_steps(bool in_exec)
{
    model m = build();
    CUfunction fold = function_named("fold");
    uint32_t steps = step_count(), wanted = 0;
    for (uint32_t step = 0; step < steps; step++)
        wanted = take_step(&m, fold, step, in_exec);
    EQUAL(read_word(m.words, NULL), wanted);
}

/* XLA captures a library's call again whenever its buffers have moved. */
static CUgraph trace(CUstream stream, CUfunction fold, CUdeviceptr words, uint32_t step)
{
    CUgraph graph = step % 2 == 0 ? new_graph() : NULL;
    CUdeviceptr buffer = words + 256 * (size_t)(1 + step % 3);
    size_t roots = 0;
    MUST(graph != NULL ? cuStreamBeginCaptureToGraph(stream, graph, NULL, NULL, 0, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
                       : cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(cuMemsetD32Async(buffer, step, 1, stream));
    OK(cuMemcpyDtoDAsync(words, buffer, 4, stream));
    for (int i = 0; i < KERNELS; i++)
        OK(launch(fold, 1, 1, stream, (void *[]){&words, &step}));
    MUST(cuStreamEndCapture(stream, &graph));
    OK(cuGraphGetRootNodes(graph, NULL, &roots));
    EQUAL(roots, 1);
    return graph;
}

CONTRACT(steps_that_capture_a_child_again)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr words = device_words(256);
    CUfunction fold = function_named("fold");
    CUgraph graph = new_graph();
    CUgraphNode nest;
    MUST(cuGraphAddChildGraphNode(&nest, graph, NULL, 0, trace(stream, fold, words, 0)));
    CUgraphExec exec = instantiate(graph);
    uint32_t steps = step_count(), wanted = steps;
    for (uint32_t step = 1; step <= steps; step++) {
        CUgraph child = trace(stream, fold, words, step);
        OK(cuGraphExecChildGraphNodeSetParams(exec, nest, child));
        OK(cuGraphDestroy(child));
        OK(cuGraphLaunch(exec, stream));
    }
    for (int i = 0; i < KERNELS; i++)
        wanted = wanted * 31 + steps;
    EQUAL(read_word(words, stream), wanted);

    CUgraph shorter;
    MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(launch_fold(stream, words, 1));
    MUST(cuStreamEndCapture(stream, &shorter));
    EQUAL(node_count(shorter), 1);
    HOLDS(cuGraphExecChildGraphNodeSetParams(exec, nest, shorter) != CUDA_SUCCESS);
}

CONTRACT(steps_that_update_the_nodes_of_an_exec)
{
    take_steps(true);
}

CONTRACT(steps_that_update_an_exec_from_its_graph)
{
    take_steps(false);
}
