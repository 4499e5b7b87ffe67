/* Pools of host and managed memory, where they meet captures and graphs. */
#include "graph_support.h"

enum { BYTES = 4096 };

static const CUmemAccessDesc device_access = {{CU_MEM_LOCATION_TYPE_DEVICE, 0}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};

static CUmemPoolProps properties_of(bool managed)
{
    return (CUmemPoolProps){managed ? CU_MEM_ALLOCATION_TYPE_MANAGED : CU_MEM_ALLOCATION_TYPE_PINNED,
                            .location = {managed ? CU_MEM_LOCATION_TYPE_DEVICE : CU_MEM_LOCATION_TYPE_HOST_NUMA, 0}};
}

static CUmemoryPool new_pool(bool managed)
{
    CUmemoryPool pool;
    CUmemPoolProps properties = properties_of(managed);
    MUST(cuMemPoolCreate(&pool, &properties));
    if (!managed)
        OK(cuMemPoolSetAccess(pool, &device_access, 1));
    return pool;
}

CONTRACT(a_host_pool_is_freed_beside_a_capture_but_not_in_it)
{
    CUstream captured = new_stream(CU_STREAM_NON_BLOCKING), other = new_stream(CU_STREAM_NON_BLOCKING);
    for (int managed = 0; managed < 2; managed++) {
        note("managed: %d", managed);
        CUmemoryPool pool = new_pool(managed);
        CUdeviceptr address;
        CUgraph graph;
        cuuint64_t used = 1;
        MUST(cuMemAllocFromPoolAsync(&address, BYTES, pool, other));
        OK(cuStreamSynchronize(other));
        MUST(cuStreamBeginCapture(captured, CU_STREAM_CAPTURE_MODE_RELAXED));
        RETURNS(cuMemFreeAsync(address, captured), CUDA_ERROR_INVALID_VALUE);
        cuStreamEndCapture(captured, &graph);
        *(uint32_t *)address = 1;

        MUST(cuStreamBeginCapture(captured, CU_STREAM_CAPTURE_MODE_RELAXED));
        OK(cuMemFreeAsync(address, other));
        OK(cuStreamEndCapture(captured, &graph));
        OK(cuStreamSynchronize(other));
        OK(cuMemPoolGetAttribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, &used));
        EQUAL(used, 0);
    }
}

static void describe_capture(CUmemoryPool pool, CUdeviceptr result)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr address = 0;
    CUgraph graph = NULL;
    MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    CUresult allocated = cuMemAllocFromPoolAsync(&address, BYTES, pool, stream);
    if (allocated == CUDA_SUCCESS) {
        OK(cuMemsetD32Async(address, 41, 1, stream));
        OK(launch_add(stream, result, address, 1, 1));
        OK(cuMemFreeAsync(address, stream));
    }
    printf("  captured: %d, end: %d\n", allocated, cuStreamEndCapture(stream, &graph));
    CUgraphExec exec = allocated == CUDA_SUCCESS ? instantiate(graph) : NULL;
    for (int round = 0; exec != NULL && round < 2; round++)
        EQUAL(replay(exec, result), 42);
}

static void describe_nodes(bool managed, CUdeviceptr result)
{
    CUgraph graph = new_graph();
    CUgraphNode nodes[4];
    CUdeviceptr freed = 0;
    CUDA_MEM_ALLOC_NODE_PARAMS wanted = {properties_of(managed), .bytesize = BYTES}, got = {0};
    CUresult added = cuGraphAddMemAllocNode(&nodes[0], graph, NULL, 0, &wanted);
    printf("  node: %d\n", added);
    if (added != CUDA_SUCCESS)
        return;
    CUDA_MEMCPY3D copy = word_copy(result, wanted.dptr);
    copy.srcMemoryType = CU_MEMORYTYPE_UNIFIED;
    MUST(cuGraphAddMemsetNode(&nodes[1], graph, &nodes[0], 1, &(CUDA_MEMSET_NODE_PARAMS){wanted.dptr, 0, 42, 4, 1, 1},
                              primary));
    MUST(cuGraphAddMemcpyNode(&nodes[2], graph, &nodes[1], 1, &copy, primary));
    MUST(cuGraphAddMemFreeNode(&nodes[3], graph, &nodes[2], 1, wanted.dptr));
    OK(cuGraphMemAllocNodeGetParams(nodes[0], &got));
    OK(cuGraphMemFreeNodeGetParams(nodes[3], &freed));
    EQUAL(got.dptr, wanted.dptr);
    EQUAL(freed, wanted.dptr);
    EQUAL(replay(instantiate(graph), result), 42);
}

/* cuda.h does not say whether a graph may allocate such memory. Driver 580 refuses host memory, and gives "managed"
 * memory that the host cannot reach. */
SUBJECT(describe_host_pools_in_graphs)
{
    CUdeviceptr result = device_words(1), address;
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (int managed = 0; managed < 2; managed++) {
        printf("managed: %d\n", managed);
        CUmemoryPool pool = new_pool(managed);
        MUST(cuMemAllocFromPoolAsync(&address, BYTES, pool, NULL));
        printf("  exported with no handle type: %d\n", cuMemPoolExportPointer(&(CUmemPoolPtrExportData){0}, address));
        describe_capture(pool, result);
        describe_nodes(managed, result);
    }
}
