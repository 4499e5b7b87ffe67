/* A program with something of every kind that moves. Each kind is made once, and checked and changed after each move.
 */
#include <unistd.h>

#include "traveller.h"

enum { WORDS = 1000, SLOT = 2 << 20 };

/* ---- Memory, wherever it came from ---- */

static struct {
    CUdeviceptr words;
    size_t count;
} stretches[128];
static size_t stretch_count;

static void keep(CUdeviceptr words, size_t bytes)
{
    stretches[stretch_count].words = words;
    stretches[stretch_count].count = bytes / 4;
    MUST(launch_fill(NULL, words, bytes / 4, (uint32_t)stretch_count++));
}

static void check_memory(uint32_t round)
{
    for (size_t i = 0; i < stretch_count; i++) {
        note("stretch %zu in round %u", i, round);
        expect_on_device(stretches[i].words, stretches[i].count, (uint32_t)i, round);
        MUST(launch_add(NULL, stretches[i].words, stretches[i].words, stretches[i].count, 1));
    }
    note("round %u", round);
}

static void make_blocks(void)
{
    const size_t sizes[] = {4, 516, 4096, 100000, 1 << 20, (1 << 20) + 4, 3 << 19, 700, SLOT, (3 << 20) + 4, 8};
    CUdeviceptr gaps[OB_COUNT(sizes)], words;
    for (size_t i = 0; i < OB_COUNT(sizes); i++) {
        MUST(cuMemAlloc(&gaps[i], sizes[OB_COUNT(sizes) - 1 - i]));
        MUST(cuMemAlloc(&words, sizes[i]));
        keep(words, sizes[i]);
    }
    for (size_t i = 0; i < OB_COUNT(sizes); i++)
        MUST(cuMemFree(gaps[i]));
    size_t pitch;
    MUST(cuMemAllocPitch(&words, &pitch, 100, 10, 4));
    keep(words, pitch * 10);
}

static CUmemGenericAllocationHandle held_allocation, unmapped_allocation;
static CUdeviceptr reserved;

static void map(CUdeviceptr address, CUmemGenericAllocationHandle allocation)
{
    MUST(cuMemMap(address, SLOT, 0, allocation, 0));
    MUST(cuMemSetAccess(address, SLOT,
                        &(CUmemAccessDesc){{CU_MEM_LOCATION_TYPE_DEVICE, 0}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}, 1));
}

static void make_mappings(void)
{
    CUmemAllocationProp properties = {CU_MEM_ALLOCATION_TYPE_PINNED, .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
    CUmemGenericAllocationHandle released;
    MUST(cuMemAddressReserve(&reserved, (size_t)8 * SLOT, 0, 0, 0));
    MUST(cuMemCreate(&held_allocation, SLOT, &properties, 0));
    MUST(cuMemCreate(&unmapped_allocation, SLOT, &properties, 0));
    MUST(cuMemCreate(&released, SLOT, &properties, 0));
    map(reserved, held_allocation);
    map(reserved + SLOT, released);
    MUST(cuMemRelease(released));
    keep(reserved, sizeof(uint32_t[WORDS]));
    keep(reserved + SLOT, sizeof(uint32_t[WORDS]));
}

static void check_mappings(void)
{
    CUdeviceptr alias = reserved + (size_t)4 * SLOT;
    map(alias, held_allocation);
    EQUAL(read_word(alias, NULL), read_word(reserved, NULL));
    MUST(cuMemUnmap(alias, SLOT));
}

static void make_pools(void)
{
    CUmemoryPool pool;
    CUdeviceptr words;
    MUST(cuMemPoolCreate(
        &pool, &(CUmemPoolProps){CU_MEM_ALLOCATION_TYPE_PINNED, .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}}));
    MUST(cuMemAllocFromPoolAsync(&words, 40000, pool, NULL));
    keep(words, 40000);
    MUST(cuMemAllocAsync(&words, 40000, NULL));
    keep(words, 40000);
}

/* ---- Variables ---- */

static CUdeviceptr tally;

static void keep_variables(CUmodule holder)
{
    static const char *const names[] = {"first", "second"};
    for (size_t i = 0; i < OB_COUNT(names); i++) {
        CUdeviceptr words;
        size_t size;
        MUST(cuModuleGetGlobal(&words, &size, holder, names[i]));
        keep(words, size);
    }
}

static void make_variables(void)
{
    CUmodule gap = load_variables(2000, 4), of_library;
    keep_variables(load_variables(4, 300));
    MUST(cuModuleUnload(gap));
    keep_variables(load_variables(1000, 70000));
    keep_variables(load_variables(1024, 600)); /* in two gaps */
    keep_variables(load_variables(8, 3 << 20));
    MUST(cuLibraryGetModule(&of_library, load_library_of_variables(600, 12)));
    keep_variables(of_library);
    MUST(cuModuleGetGlobal(&tally, NULL, module, "tally"));
    MUST(cuMemcpyHtoD(tally, (uint32_t[]){1, 20, 0, 0}, sizeof(uint32_t[4])));
}

/* The kernel finds the variable by itself. */
static void check_variables(uint32_t round)
{
    MUST(cuMemsetD32(tally + 8, round * 100, 1));
    MUST(launch(function_named("sum_tally"), 1, 1, NULL, NULL));
    EQUAL(read_word(tally + 12, NULL), 21 + round * 100);
}

/* ---- Host memory ---- */

static struct {
    uint32_t *words;
    size_t count;
} shared[] = {{NULL, WORDS}, {NULL, 4 << 20}, {NULL, WORDS}, {NULL, 100000}, {NULL, 1 << 20}, {NULL, 9 << 20}};

enum { FIRST_MANAGED = 2 };

static void make_host_memory(void)
{
    CUdeviceptr gaps[2];
    MUST(cuMemAllocManaged(&gaps[0], 300000, CU_MEM_ATTACH_GLOBAL));
    MUST(cuMemAllocManaged(&gaps[1], (size_t)3 * SLOT, CU_MEM_ATTACH_GLOBAL));
    for (size_t i = 0; i < OB_COUNT(shared); i++) {
        if (i < FIRST_MANAGED)
            MUST(cuMemHostAlloc((void **)&shared[i].words, shared[i].count * 4, CU_MEMHOSTALLOC_DEVICEMAP));
        else
            MUST(cuMemAllocManaged((CUdeviceptr *)&shared[i].words, shared[i].count * 4, CU_MEM_ATTACH_GLOBAL));
        MUST(launch_fill(NULL, (CUdeviceptr)shared[i].words + (shared[i].count - WORDS) * 4, WORDS, 50));
    }
    MUST(cuMemFree(gaps[0]));
    MUST(cuMemFree(gaps[1]));
}

/* What the last round's kernel wrote is first read now, after the move. */
static void check_host_memory(uint32_t round)
{
    MUST(cuCtxSynchronize());
    for (size_t i = 0; i < OB_COUNT(shared); i++) {
        uint32_t *words = shared[i].words + shared[i].count - WORDS;
        PATTERN(words, WORDS, 50, round * 3);
        for (size_t j = 0; j < WORDS; j++)
            words[j]++;
        MUST(launch_add(NULL, (CUdeviceptr)words, (CUdeviceptr)words, WORDS, 2));
    }
    MUST(cuCtxSynchronize());
}

/* ---- Streams, events and settings ---- */

static CUstream stream;
static CUevent earlier, later;

static void make_streams(void)
{
    MUST(cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, -1));
    earlier = new_event(CU_EVENT_DEFAULT);
    later = new_event(CU_EVENT_DEFAULT);
    MUST(cuEventRecord(earlier, stream));
    MUST(launch_stall(stream, 30));
    MUST(cuEventRecord(later, stream));
    MUST(cuFuncSetAttribute(function_named("nothing"), CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 60 << 10));
}

static void check_streams(void)
{
    float stalled = 0, since = 0;
    CUevent now = new_event(CU_EVENT_DEFAULT);
    OK(cuLaunchKernel(function_named("nothing"), 1, 1, 1, 1, 1, 1, 60 << 10, stream, NULL, NULL));
    MUST(launch_stall(stream, 10));
    MUST(cuEventRecord(now, stream));
    MUST(cuEventSynchronize(now));
    OK(cuEventElapsedTime(&stalled, earlier, later));
    OK(cuEventElapsedTime(&since, earlier, now));
    WITHIN(stalled, 29, 20000);
    WITHIN(since - stalled, 9, 200000);
    MUST(cuEventDestroy(now));
}

/* ---- Graphs ---- */

static CUgraphExec orphan, changed;
static CUgraphNode fold_node;
static CUdeviceptr states;
static atomic_uint host_runs;

static void count_run(void *unused)
{
    (void)unused;
    host_runs++;
}

static CUgraph capture(uint32_t value)
{
    CUgraph graph;
    MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    MUST(cuMemsetD32Async(states, 1, 1, stream));
    MUST(launch_fold(stream, states, value));
    MUST(cuLaunchHostFunc(stream, count_run, NULL));
    MUST(cuMemcpyDtoDAsync(states + 4, states, 4, stream));
    MUST(cuStreamEndCapture(stream, &graph));
    return graph;
}

static CUDA_KERNEL_NODE_PARAMS fold_into_third(uint32_t value)
{
    static CUdeviceptr third;
    static uint32_t kept;
    static void *parameters[] = {&third, &kept};
    third = states + 8;
    kept = value;
    return (CUDA_KERNEL_NODE_PARAMS){function_named("fold"), 1, 1, 1, 1, 1, 1, .kernelParams = parameters};
}

static void make_graphs(void)
{
    states = device_words(3);
    CUgraph first = capture(1), second = capture(2), built;
    MUST(cuGraphInstantiate(&orphan, first, 0));
    MUST(cuGraphExecUpdate(orphan, second, &(CUgraphExecUpdateResultInfo){0}));
    MUST(cuGraphDestroy(first));

    CUgraphNode child, disabled;
    CUDA_KERNEL_NODE_PARAMS folding = fold_into_third(1000);
    MUST(cuGraphCreate(&built, 0));
    MUST(cuGraphAddChildGraphNode(&child, built, NULL, 0, second));
    MUST(cuGraphAddKernelNode(&fold_node, built, &child, 1, &folding));
    MUST(cuGraphAddKernelNode(&disabled, built, &fold_node, 1, &folding));
    MUST(cuGraphInstantiate(&changed, built, 0));
    MUST(cuGraphNodeSetEnabled(changed, disabled, false));
    folding = fold_into_third(0);
    MUST(cuGraphExecKernelNodeSetParams(changed, fold_node, &folding));
}

static void check_graphs(uint32_t round)
{
    MUST(cuMemsetD32Async(states, 0, 3, stream));
    MUST(cuGraphLaunch(orphan, stream));
    EQUAL(read_word(states + 4, stream), 31 + 2);
    MUST(cuGraphLaunch(changed, stream));
    EQUAL(read_word(states + 8, stream), round);
    EQUAL(host_runs, 2 * (round + 1));
    CUDA_KERNEL_NODE_PARAMS folding = fold_into_third(round + 1);
    OK(cuGraphExecKernelNodeSetParams(changed, fold_node, &folding));
}

/* ---- User objects ---- */

enum { OF_PROGRAM, OF_GRAPH, OF_EXEC, OF_BOTH, OBJECTS };
static CUuserObject objects[OBJECTS];
static atomic_uint ends[OBJECTS];
static CUgraph holding_graph;
static CUgraphExec holding_execs[2];

static void count_end(void *count)
{
    ++*(atomic_uint *)count;
}

static void make_user_objects(void)
{
    for (int i = 0; i < OBJECTS; i++)
        MUST(cuUserObjectCreate(&objects[i], &ends[i], count_end, 2, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
    CUgraph captured;
    MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    MUST(cuStreamGetCaptureInfo(stream, &(CUstreamCaptureStatus){0}, NULL, &captured, NULL, NULL, NULL));
    MUST(cuGraphRetainUserObject(captured, objects[OF_EXEC], 2, CU_GRAPH_USER_OBJECT_MOVE));
    MUST(launch_fold(stream, states, 0));
    MUST(cuStreamEndCapture(stream, &captured));
    MUST(cuGraphInstantiate(&holding_execs[0], captured, 0));
    MUST(cuGraphDestroy(captured));

    holding_graph = capture(0);
    MUST(cuGraphRetainUserObject(holding_graph, objects[OF_BOTH], 2, CU_GRAPH_USER_OBJECT_MOVE));
    MUST(cuGraphInstantiate(&holding_execs[1], holding_graph, 0));
    MUST(cuGraphRetainUserObject(holding_graph, objects[OF_GRAPH], 2, CU_GRAPH_USER_OBJECT_MOVE));
}

/* They end in the order of their numbers, each when its last reference goes. */
static void expect_ends(int count)
{
    MUST(cuCtxSynchronize());
    for (int naps = 0; count > 0 && ends[count - 1] == 0 && naps < 30000; naps++)
        usleep(1000);
    usleep(10000);
    for (int i = 0; i < OBJECTS; i++)
        EQUAL(ends[i], i < count);
}

static void end_user_objects(void)
{
    OK(cuUserObjectRelease(objects[OF_PROGRAM], 1));
    expect_ends(0);
    OK(cuUserObjectRelease(objects[OF_PROGRAM], 1));
    expect_ends(1);
    OK(cuGraphDestroy(holding_graph));
    expect_ends(2);
    OK(cuGraphExecDestroy(holding_execs[0]));
    expect_ends(3);
    OK(cuGraphExecDestroy(holding_execs[1]));
    expect_ends(4);
}

/* ---- Arrays and textures ---- */

static CUarray array;
static CUtexObject texture;

static CUDA_MEMCPY2D whole_array(void)
{
    return (CUDA_MEMCPY2D){
        .srcArray = array, .dstArray = array, .srcPitch = 400, .dstPitch = 400, .WidthInBytes = 400, .Height = 10};
}

static void make_textures(void)
{
    uint32_t words[WORDS];
    host_fill(words, WORDS, 60);
    MUST(cuArrayCreate(&array, &(CUDA_ARRAY_DESCRIPTOR){100, 10, CU_AD_FORMAT_UNSIGNED_INT32, 1}));
    CUDA_MEMCPY2D copy = whole_array();
    copy.srcMemoryType = CU_MEMORYTYPE_HOST;
    copy.srcHost = words;
    copy.dstMemoryType = CU_MEMORYTYPE_ARRAY;
    MUST(cuMemcpy2D(&copy));
    CUtexObject gap;
    CUDA_RESOURCE_DESC resource = {.resType = CU_RESOURCE_TYPE_ARRAY, .res.array.hArray = array};
    MUST(cuTexObjectCreate(&gap, &resource, &(CUDA_TEXTURE_DESC){.flags = CU_TRSF_READ_AS_INTEGER}, NULL));
    MUST(cuTexObjectCreate(&texture, &resource, &(CUDA_TEXTURE_DESC){.flags = CU_TRSF_READ_AS_INTEGER}, NULL));
    MUST(cuTexObjectDestroy(gap));
}

static void check_array(void)
{
    uint32_t words[WORDS] = {0};
    CUDA_MEMCPY2D copy = whole_array();
    copy.srcMemoryType = CU_MEMORYTYPE_ARRAY;
    copy.dstMemoryType = CU_MEMORYTYPE_HOST;
    copy.dstHost = words;
    MUST(cuMemcpy2D(&copy));
    PATTERN(words, WORDS, 60, 0);
}

SUBJECT(has_everything)
{
    make_blocks();
    make_mappings();
    make_pools();
    make_variables();
    make_host_memory();
    make_streams();
    make_graphs();
    make_user_objects();
    make_textures();
    for (uint32_t round = 0; !any_failure() && await_the_test(); round++) {
        check_memory(round);
        check_mappings();
        check_variables(round);
        check_host_memory(round);
        check_streams();
        check_graphs(round);
        check_array();
    }

    /* These are asked only once, since the client would remember the answers. */
    CUDA_RESOURCE_DESC resource = {0};
    OK(cuTexObjectGetResourceDesc(&resource, texture));
    HOLDS(resource.res.array.hArray == array);
    map(reserved + (size_t)2 * SLOT, unmapped_allocation);
    OK(cuMemRelease(held_allocation));
    end_user_objects();
    for (size_t i = FIRST_MANAGED; i < OB_COUNT(shared); i++)
        OK(cuMemFree((CUdeviceptr)shared[i].words));
    OK(cuCtxSynchronize());
}
