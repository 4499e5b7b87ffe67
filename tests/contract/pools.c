/* Stream-ordered pools. */
#include "pools.h"

enum { WORDS = 4096, BYTES = WORDS * 4 };

CONTRACT(pool_memory_is_used_and_freed_in_stream_order)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUmemoryPool pool, owner = NULL;
    CUdeviceptr kept = device_words(WORDS), scratch;
    MUST(cuDeviceGetDefaultMemPool(&pool, 0));
    OK(launch_fill(stream, kept, WORDS, 1));
    for (uint32_t round = 1; round <= 20; round++) {
        MUST(cuMemAllocAsync(&scratch, BYTES, stream));
        OK(cuPointerGetAttribute(&owner, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, scratch));
        HOLDS(owner == pool);
        OK(launch_add(stream, scratch, kept, WORDS, 1));
        OK(cuMemcpyDtoDAsync(kept, scratch, BYTES, stream));
        OK(cuMemFreeAsync(scratch, stream));
    }
    expect_filled(kept, WORDS, 1, 20, stream);
    MUST(cuMemAllocAsync(&scratch, BYTES, stream));
    OK(cuStreamSynchronize(stream));
    EQUAL(pool_attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT), BYTES);
    OK(cuMemFreeAsync(scratch, stream));
    OK(cuStreamSynchronize(stream));
    EQUAL(pool_attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT), 0);
    EQUAL(pool_attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT), 0);
}

CONTRACT(a_pool_runs_out_of_memory_at_the_call)
{
    size_t total;
    CUdeviceptr address;
    MUST(cuDeviceTotalMem(&total, 0));
    RETURNS(cuMemAllocAsync(&address, 4 * total, NULL), CUDA_ERROR_OUT_OF_MEMORY);
    MUST(cuMemAllocAsync(&address, BYTES, NULL));
    OK(launch_fill(NULL, address, WORDS, 2));
    expect_filled(address, WORDS, 2, 0, NULL);
    OK(cuMemFree(address));
}

CONTRACT(pools_have_settings_and_their_memory_outlives_them)
{
    CUmemoryPool pool = new_pool(CU_MEM_HANDLE_TYPE_NONE), current, standard;
    CUmemAccess_flags access;
    CUmemLocation location = on_device(0);
    CUdeviceptr address;
    int flag[2] = {0, 77};
    OK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &(uint64_t){UINT64_MAX - 1}));
    EQUAL(pool_attribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD), UINT64_MAX - 1);
    OK(cuMemPoolGetAttribute(pool, CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC, flag));
    EQUAL(flag[0], 1);
    EQUAL(flag[1], 77);
    OK(cuMemPoolGetAccess(&access, pool, &location));
    EQUAL(access, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    OK(cuDeviceSetMemPool(0, pool));
    OK(cuDeviceGetMemPool(&current, 0));
    HOLDS(current == pool);
    MUST(cuMemAllocFromPoolAsync(&address, BYTES, pool, NULL));
    OK(launch_fill(NULL, address, WORDS, 3));
    OK(cuMemPoolTrimTo(pool, 0));
    OK(cuMemPoolDestroy(pool));
    OK(cuDeviceGetMemPool(&current, 0));
    OK(cuDeviceGetDefaultMemPool(&standard, 0));
    HOLDS(current == standard);
    RETURNS(cuMemPoolDestroy(standard), CUDA_ERROR_INVALID_VALUE);
    expect_filled(address, WORDS, 3, 0, NULL);
    OK(cuMemFreeAsync(address, NULL));
    OK(cuCtxSynchronize());
}

static void use_from_both_sides(CUmemAllocationType type, CUmemLocation location)
{
    CUmemoryPool pool;
    CUdeviceptr address;
    if (!OK(cuMemPoolCreate(&pool, &(CUmemPoolProps){type, .location = location})))
        return;
    if (type == CU_MEM_ALLOCATION_TYPE_PINNED)
        OK(cuMemPoolSetAccess(pool, &(CUmemAccessDesc){on_device(0), CU_MEM_ACCESS_FLAGS_PROT_READWRITE}, 1));
    if (!OK(cuMemAllocFromPoolAsync(&address, BYTES, pool, NULL)))
        return;
    OK(cuStreamSynchronize(NULL));
    host_fill((uint32_t *)address, WORDS, 7);
    OK(launch_add(NULL, address, address, WORDS, 2));
    OK(cuStreamSynchronize(NULL));
    PATTERN((uint32_t *)address, WORDS, 7, 2);
    EQUAL(pool_attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT), BYTES);
    OK(cuMemFreeAsync(address, NULL));
    OK(cuStreamSynchronize(NULL));
    EQUAL(pool_attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT), 0);
    OK(cuMemPoolDestroy(pool));
}

CONTRACT(host_and_kernels_use_a_pool_of_host_memory)
{
    use_from_both_sides(CU_MEM_ALLOCATION_TYPE_PINNED, on_host());
}

CONTRACT(host_and_kernels_use_a_pool_of_managed_memory)
{
    use_from_both_sides(CU_MEM_ALLOCATION_TYPE_MANAGED, on_device(0));
}

CONTRACT(a_capture_allocates_and_frees)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr kept = device_words(WORDS), scratch;
    CUgraph graph;
    CUgraphExec runnable;
    OK(launch_fill(stream, kept, WORDS, 4));
    OK(launch_add(stream, kept, kept, WORDS, 0));
    MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    MUST(cuMemAllocAsync(&scratch, BYTES, stream));
    OK(launch_add(stream, scratch, kept, WORDS, 5));
    OK(cuMemcpyAsync(kept, scratch, BYTES, stream));
    OK(cuMemFreeAsync(scratch, stream));
    MUST(cuStreamEndCapture(stream, &graph));
    MUST(cuGraphInstantiate(&runnable, graph, 0));
    for (int replay = 0; replay < 3; replay++)
        OK(cuGraphLaunch(runnable, stream));
    expect_filled(kept, WORDS, 4, 15, stream);
}

void describe_pointer(const char *what, CUdeviceptr address, CUdeviceptr base)
{
    static const CUpointer_attribute asked[] = {
        CU_POINTER_ATTRIBUTE_CONTEXT,      CU_POINTER_ATTRIBUTE_MEMORY_TYPE,     CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
        CU_POINTER_ATTRIBUTE_HOST_POINTER, CU_POINTER_ATTRIBUTE_IS_MANAGED,      CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE,   CU_POINTER_ATTRIBUTE_RANGE_START_ADDR};
    for (size_t i = 0; i < 2 * OB_COUNT(asked); i++) {
        CUpointer_attribute attribute = asked[i / 2];
        uint64_t value = 0;
        CUresult result = i % 2 ? cuPointerGetAttributes(1, &attribute, (void *[]){&value}, address)
                                : cuPointerGetAttribute(&value, attribute, address);
        bool is_primary = value == (uintptr_t)primary, is_near = value - base < UINT32_MAX;
        printf("%s: attribute %d%s: %d, %s%llu\n", what, attribute, i % 2 ? " among several" : "", result,
               is_primary ? "primary+" : (is_near ? "base+" : ""), is_primary ? 0 : value - (is_near ? base : 0));
    }
    CUdeviceptr start = base;
    size_t size = 0;
    CUresult result = cuMemGetAddressRange(&start, &size, address);
    printf("%s: range: %d, base+%llu, %zu bytes\n", what, result, result == CUDA_SUCCESS ? start - base : 0, size);
}

SUBJECT(describe_pool_memory)
{
    CUdeviceptr address, other = device_words(2 * WORDS), nothing = 1;
    MUST(cuMemAllocAsync(&address, BYTES, NULL));
    OK(cuStreamSynchronize(NULL));
    describe_pointer("pooled", address + 8, address);
    printf("copy past its end: %d\n", cuMemcpyDtoDAsync(other, address, BYTES + 1024, NULL));
    printf("free inside it: %d\n", cuMemFreeAsync(address + 512, NULL));
    printf("free of null: %d\n", cuMemFreeAsync(0, NULL));
    printf("free of plain memory: %d\n", cuMemFreeAsync(other, NULL));
    CUresult result = cuMemAllocAsync(&nothing, 0, NULL);
    printf("no bytes: %d, %s\n", result, result != CUDA_SUCCESS || nothing == 0 ? "null" : "an address");
    printf("then: %d\n", cuCtxSynchronize());
}

CONTRACT(steps_in_pooled_and_mapped_memory)
{
    uint32_t steps = steps_to_take(), type;
    CUdeviceptr *pooled = calloc(200, sizeof *pooled), mapped;
    MUST(cuMemAddressReserve(&mapped, 2 * (size_t)GRANULE, 0, 0, 0));
    for (size_t i = 0; i < 2; i++)
        MUST(cuMemMap(mapped + i * GRANULE, GRANULE, 0, new_physical(GRANULE, CU_MEM_HANDLE_TYPE_NONE), 0));
    MUST(set_access(mapped, 2 * (size_t)GRANULE, CU_MEM_ACCESS_FLAGS_PROT_READWRITE));
    CUdeviceptr across = mapped + GRANULE - BYTES / 2;
    for (size_t i = 0; i < 200; i++)
        MUST(cuMemAllocAsync(&pooled[i], BYTES, NULL));
    OK(launch_fill(NULL, across, WORDS, 6));
    for (uint32_t step = 0; step < steps && step < 200; step++) {
        OK(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, pooled[step]));
        OK(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, across));
        OK(launch_add(NULL, pooled[step], across, WORDS, 1));
        OK(cuMemsetD8Async(across, 0, BYTES, NULL));
        OK(step % 2 ? cuMemcpyAsync(across, pooled[step], BYTES, NULL)
                    : cuMemcpyPeerAsync(across, primary, pooled[step], primary, BYTES, NULL));
        OK(cuMemFreeAsync(pooled[step], NULL));
    }
    expect_filled(across, WORDS, 6, steps, NULL);
    free(pooled);
}
