/* What must still hold where allocations and frees do not wait. */
#include <pthread.h>

#include "allocations.h"

#define MIB ((size_t)1 << 20)

static const size_t granule = GRANULE;

static size_t free_memory(void)
{
    size_t free, total;
    MUST(cuMemGetInfo(&free, &total));
    return free;
}

/* PyTorch's expandable segments. */
CONTRACT(a_segment_of_four_gibibytes_comes_and_goes)
{
    enum { PIECES = 205 };
    const size_t piece = 20 * MIB, reserved = (size_t)160 << 30;
    CUmemGenericAllocationHandle handles[PIECES];
    CUdeviceptr segment;
    MUST(cuMemAddressReserve(&segment, reserved, 0, 0, 0));
    for (size_t i = 0; i < PIECES; i++)
        handles[i] = new_physical(piece, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    for (size_t i = 0; i < PIECES; i++)
        MUST(cuMemMap(segment + i * piece, piece, 0, handles[i], 0));
    MUST(set_access(segment, PIECES * piece, CU_MEM_ACCESS_FLAGS_PROT_READWRITE));
    CUdeviceptr seam = segment + (PIECES - 1) * piece - 64;
    OK(launch_fill(NULL, seam, 32, 9));
    expect_filled(seam, 32, 9, 0, NULL);
    for (size_t i = 0; i < PIECES; i++) {
        OK(cuMemUnmap(segment + i * piece, piece));
        OK(cuMemRelease(handles[i]));
    }
    OK(cuMemAddressFree(segment, reserved));
    OK(cuCtxSynchronize());
}

/* NCCL's start and end. */
CONTRACT(many_small_mappings_come_and_go)
{
    enum { BUFFERS = 194 };
    CUdeviceptr buffers[BUFFERS];
    CUmemGenericAllocationHandle handles[BUFFERS], found;
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    for (uint32_t i = 0; i < BUFFERS; i++) {
        handles[i] = new_physical(granule, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
        buffers[i] = map_physical(handles[i], granule);
        OK(cuMemsetD32Async(buffers[i], i, 4, stream));
    }
    EQUAL(read_word(buffers[BUFFERS - 1], stream), BUFFERS - 1);
    for (size_t i = 0; i < BUFFERS; i++) {
        CUmemAllocationProp properties;
        CUmemLocation location = on_device(0);
        unsigned long long access;
        CUdeviceptr start;
        size_t size;
        MUST(cuMemRetainAllocationHandle(&found, (void *)buffers[i]));
        EQUAL(found, handles[i]);
        OK(cuMemGetAllocationPropertiesFromHandle(&properties, found));
        EQUAL(properties.requestedHandleTypes, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
        OK(cuMemRelease(found));
        OK(cuMemGetAccess(&access, &location, buffers[i]));
        EQUAL(access, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
        OK(cuPointerGetAttribute(&start, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, buffers[i] + 8));
        EQUAL(start, buffers[i]);
        uint64_t types;
        OK(cuPointerGetAttribute(&types, CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES, buffers[i]));
        EQUAL(types, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
        OK(cuMemGetAddressRange(NULL, &size, buffers[i]));
        EQUAL(size, granule);
        OK(cuMemUnmap(buffers[i], size));
        OK(cuMemRelease(found));
        OK(cuMemAddressFree(buffers[i], size));
    }
    OK(cuCtxSynchronize());
}

CONTRACT(wrong_virtual_memory_calls_fail_at_the_call)
{
    CUmemGenericAllocationHandle small = new_physical(granule, CU_MEM_HANDLE_TYPE_NONE), found;
    CUmemGenericAllocationHandle large = new_physical(2 * granule, CU_MEM_HANDLE_TYPE_NONE);
    CUmemAllocationProp properties = {CU_MEM_ALLOCATION_TYPE_PINNED, .location = on_device(0)};
    CUdeviceptr base, other;
    MUST(cuMemAddressReserve(&base, 32 * granule, 0, 0, 0));
    RETURNS(cuMemCreate(&found, 0, &properties, 0), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuMemCreate(&found, granule, &properties, 1), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuMemAddressReserve(&other, granule, 3, 0, 0), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuMemMap(base + 4096, granule, 0, small, 0), CUDA_ERROR_INVALID_VALUE);
    MUST(cuMemMap(base, 2 * granule, 0, large, 0));
    RETURNS(cuMemMap(base + granule, granule, 0, small, 0), CUDA_ERROR_INVALID_VALUE);
    RETURNS(set_access(base, 3 * granule, CU_MEM_ACCESS_FLAGS_PROT_READWRITE), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuMemRetainAllocationHandle(&found, (void *)(base + 2 * granule)), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuMemUnmap(base, granule), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuMemAddressFree(base, 32 * granule), CUDA_ERROR_INVALID_VALUE);
    OK(cuMemUnmap(base, 2 * granule));
    RETURNS(cuMemAddressFree(base, 2 * granule), CUDA_ERROR_INVALID_VALUE);
    OK(cuMemAddressFree(base, 32 * granule));
    RETURNS(cuMemAddressFree(base, 32 * granule), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuMemMap(base, granule, 0, small, 0), CUDA_ERROR_INVALID_VALUE);
    OK(cuCtxSynchronize());
}

CONTRACT(neither_an_unmap_nor_a_free_of_nothing_waits_for_work)
{
    CUdeviceptr address = map_physical(new_physical(granule, CU_MEM_HANDLE_TYPE_NONE), granule);
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    close_gate(stream);
    OK(cuMemUnmap(address, granule));
    OK(cuMemFree(0));
    RETURNS(cuStreamQuery(stream), CUDA_ERROR_NOT_READY);
    open_gate();
    OK(cuCtxSynchronize());
}

/* A framework's start. */
CONTRACT(blocks_of_mixed_sizes_are_each_what_was_asked_for)
{
    enum { BLOCKS = 135 };
    CUdeviceptr blocks[BLOCKS];
    size_t sizes[BLOCKS];
    for (uint32_t i = 0; i < BLOCKS; i++) {
        size_t least = (size_t)1 << (2 + pattern(1, i) % 23);
        sizes[i] = (least + pattern(2, i) % least) / 4 * 4;
        MUST(cuMemAlloc(&blocks[i], sizes[i]));
        OK(cuMemsetD32(blocks[i] + sizes[i] - 4, i, 1));
    }
    for (uint32_t i = 0; i < BLOCKS; i++) {
        CUdeviceptr start;
        size_t size;
        uint64_t id;
        note("block %u, of %zu bytes", i, sizes[i]);
        OK(cuMemGetAddressRange(&start, &size, blocks[i] + sizes[i] - 1));
        EQUAL(start, blocks[i]);
        EQUAL(size, sizes[i]);
        EQUAL(blocks[i] % 256, 0);
        RETURNS(cuMemsetD8(blocks[i], 0, sizes[i] + 1), CUDA_ERROR_INVALID_VALUE);
        if (i < BLOCKS - 3)
            continue;
        CUpointer_attribute attributes[] = {CU_POINTER_ATTRIBUTE_BUFFER_ID, CU_POINTER_ATTRIBUTE_RANGE_SIZE};
        OK(cuPointerGetAttributes(2, attributes, (void *[]){&id, &size}, blocks[i]));
        EQUAL(size, sizes[i]);
        EQUAL(read_word(blocks[i] + sizes[i] - 4, NULL), i);
    }
    OK(cuCtxSynchronize());
    for (uint32_t i = 0; i < BLOCKS; i++)
        OK(cuMemFree(blocks[i]));
    RETURNS(cuMemFree(blocks[0]), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuMemsetD8(blocks[1], 0, 4), CUDA_ERROR_INVALID_VALUE);
    OK(cuCtxSynchronize());
}

/* A library's scratch memory. */
CONTRACT(scratch_blocks_come_and_go)
{
    for (uint32_t i = 0; i < 100; i++) {
        CUdeviceptr plain, pitched;
        size_t pitch;
        MUST(cuMemAlloc(&plain, 40 * MIB + 12));
        MUST(cuMemAllocPitch(&pitched, &pitch, 1000, 10, 4));
        EQUAL(pitch, 1024);
        OK(cuPointerSetAttribute(&(unsigned){1}, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, plain));
        OK(cuMemsetD2D32(pitched, pitch, i, 250, 10));
        OK(cuCtxSynchronize());
        OK(cuMemFree(plain));
        OK(cuMemFree(pitched));
    }
    OK(cuCtxSynchronize());
}

CONTRACT(a_free_still_waits_for_pending_work)
{
    CUdeviceptr blocks[4], source = device_words(16);
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUevent event = new_event(0);
    uint32_t *words = pinned_words(16);
    for (size_t i = 0; i < OB_COUNT(blocks); i++)
        MUST(cuMemAlloc(&blocks[i], 64 * MIB));
    for (uint32_t i = 0; i < OB_COUNT(blocks); i++) {
        OK(launch_stall(stream, 20));
        OK(launch_fill(stream, source, 16, i));
        OK(cuMemcpyDtoHAsync(words, source, 64, stream));
        OK(cuEventRecord(event, stream));
        OK(cuMemFree(blocks[i]));
        OK(cuEventQuery(event));
        PATTERN(words, 16, i, 0);
    }
}

/* These count bytes, and so need the device to themselves. */

SUBJECT(headroom_counts_as_free_and_gives_way)
{
    enum { PIECES = 40 };
    CUmemAllocationProp properties = {CU_MEM_ALLOCATION_TYPE_PINNED, .location = on_device(0)};
    CUmemGenericAllocationHandle rest;
    size_t before = free_memory();
    for (size_t i = 0; i < PIECES; i++)
        new_physical(20 * MIB, CU_MEM_HANDLE_TYPE_NONE);
    size_t after = free_memory(), most = after / granule * granule;
    EQUAL(before - after, PIECES * 20 * MIB);
    OK(cuMemCreate(&rest, most, &properties, 0));
    RETURNS(cuMemCreate(&rest, granule, &properties, 0), CUDA_ERROR_OUT_OF_MEMORY);
    OK(cuCtxSynchronize());
}

SUBJECT(memory_runs_out_at_the_call_that_lacks_it)
{
    CUmemAllocationProp properties = {CU_MEM_ALLOCATION_TYPE_PINNED, .location = on_device(0)};
    CUmemGenericAllocationHandle handle;
    const size_t piece = 256 * MIB;
    size_t fit = free_memory() / piece, made = 0;
    CUresult result;
    while ((result = cuMemCreate(&handle, piece, &properties, 0)) == CUDA_SUCCESS)
        made++;
    RETURNS(result, CUDA_ERROR_OUT_OF_MEMORY);
    EQUAL(made, fit);
    OK(cuCtxSynchronize());
}

/* A graph's memory is taken with no word to the client, as another process's is. */
SUBJECT(headroom_is_there_when_the_device_is_full)
{
    CUgraph graph;
    CUgraphNode node;
    new_physical(granule, CU_MEM_HANDLE_TYPE_NONE);
    CUDA_MEM_ALLOC_NODE_PARAMS filler = {{CU_MEM_ALLOCATION_TYPE_PINNED, .location = on_device(0)},
                                         .bytesize = free_memory() - 32 * MIB};
    MUST(cuGraphCreate(&graph, 0));
    MUST(cuGraphAddMemAllocNode(&node, graph, NULL, 0, &filler));
    for (uint32_t i = 0; i < 4; i++) {
        CUdeviceptr address = map_physical(new_physical(8 * MIB, CU_MEM_HANDLE_TYPE_NONE), 8 * MIB);
        OK(launch_fill(NULL, address, 16, i));
        expect_filled(address, 16, i, 0, NULL);
    }
    WITHIN(free_memory(), 0, granule - 1);
}

/* ---- Large blocks, each of a new size ---- */

static CUdeviceptr use_large_block(size_t size, uint32_t seed, CUstream stream)
{
    CUdeviceptr block, start;
    size_t found;
    MUST(cuMemAlloc(&block, size));
    OK(cuMemGetAddressRange(&start, &found, block + size - 1));
    EQUAL(start, block);
    EQUAL(found, size);
    OK(cuMemsetD32Async(block, seed, 1, stream));
    OK(cuMemsetD32Async(block + size - 4, ~seed, 1, stream));
    return block;
}

/* Both its ends hold what was put there, and it is a block of the driver's own kind. */
static void check_large_block(CUdeviceptr block, size_t size, uint32_t seed)
{
    CUipcMemHandle handle;
    EQUAL(read_word(block, NULL), seed);
    EQUAL(read_word(block + size - 4, NULL), ~seed);
    OK(cuIpcGetMemHandle(&handle, block));
}

CONTRACT(large_blocks_of_new_sizes_are_each_what_was_asked_for)
{
    enum { BLOCKS = 40 };
    CUdeviceptr blocks[BLOCKS];
    size_t sizes[BLOCKS];
    for (uint32_t i = 0; i < BLOCKS; i++)
        blocks[i] = use_large_block(sizes[i] = 32 * MIB + 4 + i * (2 * MIB + 512), i, NULL);
    for (uint32_t i = 0; i < BLOCKS; i++)
        check_large_block(blocks[i], sizes[i], i);
    for (uint32_t i = 0; i < BLOCKS; i++)
        OK(cuMemFree(blocks[i]));
}

CONTRACT(blocks_of_gibibytes_come_and_go)
{
    for (uint32_t i = 0; i < 16; i++) {
        size_t size = (130 + i % 4 * 710 + 2 * i) * MIB;
        CUdeviceptr block = use_large_block(size, i, NULL);
        EQUAL(read_word(block + size - 4, NULL), ~i);
        OK(cuMemFree(block));
    }
}

SUBJECT(large_blocks_run_out_at_the_call_that_lacks_memory)
{
    size_t left = free_memory(), size = 33 * MIB, taken = 0;
    CUdeviceptr block, last = 0;
    CUresult result;
    for (; (result = cuMemAlloc(&block, size)) == CUDA_SUCCESS; size += 6 * MIB) {
        taken += ob_align_up(size, granule);
        last = block;
    }
    RETURNS(result, CUDA_ERROR_OUT_OF_MEMORY);
    WITHIN(left - taken, 0, size + 128 * MIB); /* a real driver's page tables take some */
    OK(cuMemsetD32(last, 7, 1));
    EQUAL(read_word(last, NULL), 7);
}

/* Small neighbours keep the driver from giving a freed block's addresses back, and it would use those first. */
CONTRACT(large_blocks_beside_gaps_wait_for_no_stream)
{
    enum { GAPS = 6, SMALL = 14, BLOCKS = 8 };
    CUdeviceptr gaps[GAPS], small, blocks[BLOCKS];
    for (uint32_t i = 0; i < GAPS; i++) {
        gaps[i] = use_large_block((66 + 32 * i) * MIB, i, NULL);
        for (size_t j = 0; j < SMALL; j++)
            MUST(cuMemAlloc(&small, (2 + 2 * (j % 2)) * MIB));
    }
    for (size_t i = 0; i < GAPS; i++)
        OK(cuMemFree(gaps[i]));
    CUstream held = new_stream(CU_STREAM_NON_BLOCKING), other = new_stream(CU_STREAM_NON_BLOCKING);
    close_gate(held);
    for (uint32_t i = 0; i < BLOCKS; i++)
        blocks[i] = use_large_block((34 + 8 * i) * MIB, i, other);
    EQUAL(read_word(blocks[BLOCKS - 1], other), BLOCKS - 1);
    open_gate();
    for (uint32_t i = 0; i < BLOCKS; i++)
        check_large_block(blocks[i], (34 + 8 * i) * MIB, i);
}

typedef struct churner {
    CUcontext context;
    uint32_t seed;
} churner;

static void *churn_blocks(void *argument)
{
    enum { KEPT = 6, STEPS = 60 };
    const churner *own = argument;
    MUST(cuCtxSetCurrent(own->context));
    CUdeviceptr blocks[KEPT] = {0};
    size_t sizes[KEPT] = {0};
    uint32_t state = own->seed;
    for (uint32_t step = 0; step < STEPS; step++) {
        state = state * 1664525 + 1013904223;
        uint32_t which = (state >> 8) % KEPT;
        if (blocks[which] != 0) {
            EQUAL(read_word(blocks[which] + sizes[which] - 4, NULL), ~(own->seed + which));
            OK(cuMemFree(blocks[which]));
        }
        sizes[which] = (1 + (state >> 16) % (which % 2 == 0 ? 120 : 20)) * MIB;
        blocks[which] = use_large_block(sizes[which], own->seed + which, NULL);
    }
    return NULL;
}

CONTRACT(threads_allocate_and_free_large_blocks_at_once)
{
    enum { THREADS = 4 };
    pthread_t threads[THREADS];
    churner churners[THREADS];
    for (uint32_t i = 0; i < THREADS; i++) {
        churners[i].seed = 1000 * (i + 1);
        MUST(cuCtxGetCurrent(&churners[i].context));
        EQUAL(pthread_create(&threads[i], NULL, churn_blocks, &churners[i]), 0);
    }
    for (size_t i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
}
