/* A program whose graphs allocate: memory that they free again, that they leave, and that outlasts them. */
#include "traveller.h"

enum { WORDS = 1000, BYTES = WORDS * 4, LARGE = 40 << 20 };

static CUstream stream;
static CUdeviceptr result;
static atomic_uint host_runs;

static void count_run(void *unused)
{
    (void)unused;
    host_runs++;
}

static void begin(void)
{
    MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
}

static CUgraph end(void)
{
    CUgraph graph;
    MUST(cuStreamEndCapture(stream, &graph));
    return graph;
}

static CUgraphExec instantiate_and_destroy(CUgraph graph, unsigned flags)
{
    CUgraphExec exec;
    MUST(cuGraphInstantiate(&exec, graph, flags));
    MUST(cuGraphDestroy(graph));
    return exec;
}

static CUdeviceptr allocate_and_fill(size_t size, uint32_t seed)
{
    CUdeviceptr words;
    MUST(cuMemAllocAsync(&words, size, stream));
    MUST(launch_fill(stream, words, WORDS, seed));
    return words;
}

static void run(CUgraphExec exec)
{
    MUST(cuGraphLaunch(exec, stream));
    MUST(cuStreamSynchronize(stream));
}

/* It reuses an address, and outgrows its first step. */
static CUgraph capture_scratch(void)
{
    begin();
    MUST(cuMemFreeAsync(allocate_and_fill(BYTES, 0), stream));
    CUdeviceptr small = allocate_and_fill(BYTES, 1), large = allocate_and_fill(LARGE, 2);
    MUST(launch_add(stream, large, small, WORDS, 5));
    MUST(cuMemcpyDtoDAsync(result, large, BYTES, stream));
    MUST(cuMemFreeAsync(large, stream));
    MUST(cuMemFreeAsync(small, stream));
    return end();
}

static void check_scratch(CUgraphExec exec)
{
    MUST(cuMemsetD32Async(result, 0, WORDS, stream));
    run(exec);
    expect_on_device(result, WORDS, 1, 5);
}

static void check_and_change(CUdeviceptr words, uint32_t seed, uint32_t round)
{
    expect_on_device(words, WORDS, seed, round);
    MUST(launch_add(stream, words, words, WORDS, 1));
    MUST(cuStreamSynchronize(stream));
}

/* The graph has gone, and so has the allocation between the two. */
static void make_orphans(CUdeviceptr orphans[2])
{
    begin();
    CUdeviceptr gap = allocate_and_fill(BYTES, 0);
    orphans[0] = allocate_and_fill(BYTES, 20);
    CUdeviceptr between = allocate_and_fill(3 << 20, 0);
    orphans[1] = allocate_and_fill(LARGE, 21);
    CUgraphExec exec = instantiate_and_destroy(end(), 0);
    run(exec);
    MUST(cuGraphExecDestroy(exec));
    MUST(cuMemFreeAsync(gap, stream));
    MUST(cuMemFreeAsync(between, stream));
}

SUBJECT(has_graph_memory)
{
    MUST(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    MUST(cuMemAllocAsync(&result, BYTES, stream)); /* a pool's addresses lie beside graph memory's */
    CUgraph gap = capture_scratch(), kept = capture_scratch();
    CUgraphExec scratch = instantiate_and_destroy(capture_scratch(), 0), of_kept;
    MUST(cuGraphInstantiate(&of_kept, kept, 0));

    begin();
    CUdeviceptr left = allocate_and_fill(BYTES, 10);
    MUST(cuLaunchHostFunc(stream, count_run, NULL));
    MUST(cuMemsetD32Async(result, 0, 1, stream));
    CUgraphExec leaves = instantiate_and_destroy(end(), CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
    run(leaves);

    begin();
    CUdeviceptr handed_on = allocate_and_fill(BYTES, 30), orphans[2];
    CUgraphExec gives = instantiate_and_destroy(end(), 0);
    make_orphans(orphans);
    begin();
    MUST(cuMemcpyDtoDAsync(result, handed_on, BYTES, stream));
    MUST(cuMemFreeAsync(handed_on, stream));
    MUST(cuMemFreeAsync(orphans[0], stream));
    CUgraphExec takes = instantiate_and_destroy(end(), 0);
    MUST(cuGraphDestroy(gap));
    check_scratch(scratch);

    for (uint32_t round = 0; !any_failure() && await_the_test(); round++) {
        note("round %u", round);
        expect_on_device(result, WORDS, 1, 5); /* no launch ran for the move */
        EQUAL(host_runs, 1);
        check_and_change(left, 10, round);
        check_and_change(orphans[0], 20, round);
        check_and_change(orphans[1], 21, round);
        CUgraphExec fresh = instantiate_and_destroy(capture_scratch(), 0);
        check_scratch(fresh);
        check_scratch(scratch);
        check_scratch(of_kept);
        if (round % 2 == 1)
            MUST(cuGraphExecDestroy(fresh));
    }
    run(leaves);
    expect_on_device(left, WORDS, 10, 0);
    run(gives);
    run(takes);
    expect_on_device(result, WORDS, 30, 0);
    OK(cuMemFree(orphans[1]));
    OK(cuMemFree(left));
}
