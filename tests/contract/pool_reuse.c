/* When a pool hands freed memory out again, and what it says of its size. */
#include <pthread.h>

#include "pools.h"

enum { WORDS = 4096, BYTES = WORDS * 4 };

/* Queues, behind a closed gate, a copy of new pool memory to `kept`. */
static CUdeviceptr use_behind_gate(CUmemoryPool pool, size_t size, CUstream stream, CUdeviceptr kept)
{
    CUdeviceptr address;
    MUST(cuMemAllocFromPoolAsync(&address, size, pool, stream));
    OK(launch_fill(stream, address, WORDS, 1));
    OK(launch_add(stream, kept, address, WORDS, 0));
    OK(cuStreamSynchronize(stream));
    close_gate(stream);
    OK(launch_add(stream, kept, address, WORDS, 5));
    return address;
}

static void overwrite_new_memory(CUmemoryPool pool, CUstream stream)
{
    CUdeviceptr address;
    MUST(cuMemAllocFromPoolAsync(&address, BYTES, pool, stream));
    OK(launch_fill(stream, address, WORDS, 2));
    expect_filled(address, WORDS, 2, 0, stream);
}

static void expect_undisturbed(CUdeviceptr kept)
{
    open_gate();
    OK(cuCtxSynchronize());
    expect_filled(kept, WORDS, 1, 5, NULL);
}

CONTRACT(a_free_that_is_still_queued_gives_another_stream_nothing)
{
    CUdeviceptr kept = device_words(WORDS);
    CUevent earlier = new_event(CU_EVENT_DISABLE_TIMING);
    for (int destroys = 0; destroys < 2; destroys++) {
        CUmemoryPool pool = new_pool(CU_MEM_HANDLE_TYPE_NONE);
        CUstream first = new_stream(CU_STREAM_NON_BLOCKING), second = new_stream(CU_STREAM_NON_BLOCKING);
        CUdeviceptr other;
        MUST(cuMemAllocFromPoolAsync(&other, BYTES, pool, first));
        OK(launch_fill(first, other, WORDS, 9));
        OK(cuEventRecord(earlier, first));
        OK(cuMemFreeAsync(use_behind_gate(pool, BYTES, first, kept), first));
        OK(cuStreamWaitEvent(second, earlier, 0));
        if (destroys)
            OK(cuStreamDestroy(first));
        for (int i = 0; i < 3; i++)
            overwrite_new_memory(pool, second);
        OK(cuMemPoolTrimTo(pool, 0));
        expect_undisturbed(kept);
    }
}

CONTRACT(a_free_comes_after_the_default_streams_implicit_work)
{
    CUstream blocking = new_stream(CU_STREAM_DEFAULT), apart = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr kept = device_words(WORDS);
    for (int in_default = 0; in_default < 2; in_default++) {
        CUmemoryPool pool = new_pool(CU_MEM_HANDLE_TYPE_NONE);
        CUdeviceptr address = use_behind_gate(pool, BYTES, in_default ? blocking : NULL, kept);
        OK(cuMemFreeAsync(address, in_default ? NULL : blocking));
        overwrite_new_memory(pool, apart);
        expect_undisturbed(kept);
    }
}

CONTRACT(a_trim_and_a_destroy_leave_what_queued_work_uses)
{
    CUmemoryPool pool = new_pool(CU_MEM_HANDLE_TYPE_NONE);
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING), other = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr kept = device_words(WORDS);
    OK(cuMemFreeAsync(use_behind_gate(pool, 2 * POOL_STEP, stream, kept), stream));
    OK(cuMemPoolTrimTo(pool, 0));
    OK(cuMemPoolDestroy(pool));
    overwrite_new_memory(new_pool(CU_MEM_HANDLE_TYPE_NONE), other);
    expect_undisturbed(kept);
}

CONTRACT(a_pool_stops_at_its_greatest_size)
{
    CUmemoryPool pool = new_limited_pool(2 * POOL_STEP);
    CUdeviceptr first, second, third;
    RETURNS(cuMemAllocFromPoolAsync(&first, 3 * POOL_STEP, pool, NULL), CUDA_ERROR_OUT_OF_MEMORY);
    MUST(cuMemAllocFromPoolAsync(&first, POOL_STEP, pool, NULL));
    MUST(cuMemAllocFromPoolAsync(&second, POOL_STEP, pool, NULL));
    RETURNS(cuMemAllocFromPoolAsync(&third, BYTES, pool, NULL), CUDA_ERROR_OUT_OF_MEMORY);
    OK(launch_fill(NULL, first, WORDS, 1));
    OK(cuMemFreeAsync(first, NULL));
    OK(cuMemFreeAsync(second, NULL));
    OK(cuMemAllocFromPoolAsync(&third, 2 * POOL_STEP, pool, NULL));
}

CONTRACT(a_pool_at_its_greatest_size_joins_up_its_gaps)
{
    CUmemoryPool pool = new_limited_pool(3 * POOL_STEP - 1);
    CUdeviceptr blocks[3], large = 1;
    for (size_t i = 0; i < OB_COUNT(blocks); i++) {
        MUST(cuMemAllocFromPoolAsync(&blocks[i], POOL_STEP, pool, NULL));
        OK(launch_fill(NULL, blocks[i], WORDS, 1));
    }
    OK(cuMemFreeAsync(blocks[0], NULL));
    RETURNS(cuMemAllocFromPoolAsync(&large, 2 * POOL_STEP, pool, NULL), CUDA_ERROR_OUT_OF_MEMORY);
    OK(cuMemFreeAsync(blocks[2], NULL));
    OK(cuStreamSynchronize(NULL));
    MUST(cuMemAllocFromPoolAsync(&large, 2 * POOL_STEP, pool, NULL));
    OK(launch_fill(NULL, large + POOL_STEP, WORDS, 2));
    expect_filled(blocks[1], WORDS, 1, 0, NULL);
    EQUAL(pool_attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT), 3 * POOL_STEP);
    RETURNS(cuMemAllocFromPoolAsync(&large, 1, pool, NULL), CUDA_ERROR_OUT_OF_MEMORY);
}

CONTRACT(a_capture_decides_whether_other_streams_may_use_a_pool)
{
    CUstream captured = new_stream(CU_STREAM_NON_BLOCKING), other = new_stream(CU_STREAM_NON_BLOCKING);
    CUgraph graph;
    for (int call = 0; call < 6; call++) {
        bool is_relaxed = call % 2;
        CUdeviceptr address;
        note("call %d", call);
        MUST(cuMemAllocAsync(&address, BYTES, other));
        OK(cuStreamSynchronize(other));
        MUST(cuStreamBeginCapture(captured,
                                  is_relaxed ? CU_STREAM_CAPTURE_MODE_RELAXED : CU_STREAM_CAPTURE_MODE_GLOBAL));
        CUresult result = call < 2   ? cuMemAllocAsync(&address, BYTES, other)
                          : call < 4 ? cuMemFreeAsync(address, other)
                                     : cuMemFree(address);
        RETURNS(result, is_relaxed ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        RETURNS(cuStreamEndCapture(captured, &graph),
                is_relaxed ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
        if (call < 2 || !is_relaxed)
            OK(cuMemFreeAsync(address, other));
    }
}

CONTRACT(pool_memory_is_no_mapping_of_the_programs)
{
    CUdeviceptr address;
    CUmemGenericAllocationHandle handle;
    MUST(cuMemAllocAsync(&address, POOL_STEP, NULL));
    RETURNS(cuMemRetainAllocationHandle(&handle, (void *)address), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuIpcGetMemHandle(&(CUipcMemHandle){0}, address), CUDA_ERROR_INVALID_VALUE);
    OK(cuPointerSetAttribute(&(unsigned){1}, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address));
}

/* The test driver's pools keep nothing in reserve, so they have nothing to hand from stream to stream. */
CONTRACT_OF_OUTBOARD(a_full_pool_makes_one_stream_wait_for_anothers_free)
{
    CUmemoryPool pool = new_limited_pool(POOL_STEP);
    CUstream first = new_stream(CU_STREAM_NON_BLOCKING), second = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr kept = device_words(WORDS), address;
    OK(cuMemFreeAsync(use_behind_gate(pool, POOL_STEP, first, kept), first));
    OK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, &(int){0}));
    RETURNS(cuMemAllocFromPoolAsync(&address, POOL_STEP, pool, second), CUDA_ERROR_OUT_OF_MEMORY);
    OK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, &(int){1}));
    MUST(cuMemAllocFromPoolAsync(&address, POOL_STEP, pool, second));
    OK(launch_fill(second, address, WORDS, 2));
    RETURNS(cuStreamQuery(second), CUDA_ERROR_NOT_READY);
    expect_undisturbed(kept);
    expect_filled(address, WORDS, 2, 0, second);
}

CONTRACT_OF_OUTBOARD(an_event_hands_freed_memory_to_another_stream)
{
    CUstream first = new_stream(CU_STREAM_NON_BLOCKING), second = new_stream(CU_STREAM_NON_BLOCKING);
    CUevent freed = new_event(CU_EVENT_DISABLE_TIMING);
    CUdeviceptr kept = device_words(WORDS), again;
    for (int follows = 0; follows < 2; follows++) {
        CUmemoryPool pool = new_pool(CU_MEM_HANDLE_TYPE_NONE);
        OK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES, &follows));
        CUdeviceptr address = use_behind_gate(pool, BYTES, first, kept);
        OK(cuMemFreeAsync(address, first));
        OK(cuEventRecord(freed, first));
        OK(cuStreamWaitEvent(second, freed, 0));
        MUST(cuMemAllocFromPoolAsync(&again, BYTES, pool, second));
        EQUAL(again == address, follows);
        OK(launch_fill(second, again, WORDS, 2));
        expect_undisturbed(kept);
    }
}

CONTRACT(a_pool_counts_what_is_used_and_reserved)
{
    CUmemoryPool pool = new_pool(CU_MEM_HANDLE_TYPE_NONE);
    CUdeviceptr small, large;
    MUST(cuMemAllocFromPoolAsync(&large, 3 * POOL_STEP, pool, NULL));
    MUST(cuMemAllocFromPoolAsync(&small, 1000, pool, NULL));
    EQUAL(pool_attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT), 3 * POOL_STEP + 1000);
    WITHIN(pool_attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT), 3 * POOL_STEP + 1000, 4 * POOL_STEP);
    OK(launch_fill(NULL, large, WORDS, 1));
    OK(cuMemFreeAsync(large, NULL));
    OK(cuStreamSynchronize(NULL));
    EQUAL(pool_attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT), 1000);
    EQUAL(pool_attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH), 3 * POOL_STEP + 1000);
    WITHIN(pool_attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT), 1000, POOL_STEP);
    WITHIN(pool_attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH), 3 * POOL_STEP + 1000, 4 * POOL_STEP);
    for (int high = CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH; high <= CU_MEMPOOL_ATTR_USED_MEM_HIGH; high += 2) {
        RETURNS(cuMemPoolSetAttribute(pool, high, &(uint64_t){1}), CUDA_ERROR_INVALID_VALUE);
        RETURNS(cuMemPoolSetAttribute(pool, high - 1, &(uint64_t){0}), CUDA_ERROR_INVALID_VALUE);
        OK(cuMemPoolSetAttribute(pool, high, &(uint64_t){0}));
        EQUAL(pool_attribute(pool, high), pool_attribute(pool, high - 1));
    }
}

CONTRACT_OF_OUTBOARD(a_pool_keeps_its_threshold_until_it_is_trimmed)
{
    CUmemoryPool pool = new_pool(CU_MEM_HANDLE_TYPE_NONE);
    CUdeviceptr address;
    OK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &(uint64_t){5 * POOL_STEP - 1}));
    MUST(cuMemAllocFromPoolAsync(&address, 6 * POOL_STEP, pool, NULL));
    OK(cuMemFreeAsync(address, NULL));
    OK(cuStreamQuery(NULL));
    EQUAL(pool_attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT), 6 * POOL_STEP);
    OK(cuStreamSynchronize(NULL));
    EQUAL(pool_attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT), 4 * POOL_STEP);
    OK(cuMemPoolTrimTo(pool, POOL_STEP + 1));
    EQUAL(pool_attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT), 2 * POOL_STEP);
    OK(cuMemPoolTrimTo(pool, 0));
    EQUAL(pool_attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT), 0);
}

CONTRACT(freed_pool_memory_is_refused)
{
    CUdeviceptr kept, freed, plain = device_words(WORDS);
    unsigned type;
    MUST(cuMemAllocAsync(&kept, BYTES, NULL));
    MUST(cuMemAllocAsync(&freed, 2 * POOL_STEP, NULL));
    RETURNS(cuMemFreeAsync(freed + 512, NULL), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuMemFree(freed + 512), CUDA_ERROR_INVALID_VALUE);
    OK(cuMemFreeAsync(freed, NULL));
    OK(cuCtxSynchronize());
    RETURNS(cuMemFreeAsync(freed, NULL), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuMemFree(freed), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuMemcpyDtoDAsync(plain, freed + POOL_STEP, BYTES, NULL), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, freed + POOL_STEP),
            CUDA_ERROR_INVALID_VALUE);
    OK(cuMemFree(kept));
}

CONTRACT(pool_memory_outlives_a_context)
{
    CUcontext context;
    CUdeviceptr kept, freed, again;
    uint32_t word = 0;
    MUST(cuCtxCreate(&context, NULL, 0, 0));
    MUST(cuMemAllocAsync(&kept, BYTES, NULL));
    MUST(cuMemAllocAsync(&freed, 2 * POOL_STEP, NULL));
    OK(cuMemsetD32Async(kept, 7, WORDS, NULL));
    OK(cuCtxSynchronize());
    OK(cuMemsetD32Async(freed, 8, WORDS, NULL));
    OK(cuMemFreeAsync(freed, NULL));
    MUST(cuCtxDestroy(context));
    MUST(cuCtxSetCurrent(primary));
    MUST(cuMemAllocAsync(&again, 2 * POOL_STEP, NULL));
    OK(launch_fill(NULL, again, WORDS, 1));
    expect_filled(again, WORDS, 1, 0, NULL);
    OK(cuMemcpyDtoH(&word, kept, sizeof word));
    EQUAL(word, 7);
    OK(cuMemFreeAsync(kept, NULL));
}

/* ---- Random programs. Each block carries its own pattern to a place of its own, just before it is freed. ---- */

enum { THREADS = 2, STREAMS = 4, SLOTS = 24, FREES = 150, SAMPLE = 64 };

typedef struct block {
    CUdeviceptr address;
    size_t size;
    int stream;
    uint32_t seed;
} block;

static size_t random_size(unsigned *state)
{
    static const size_t scales[] = {1 << 10, 1 << 16, 1 << 20, POOL_STEP};
    return 2 * sizeof(uint32_t[SAMPLE]) + (size_t)rand_r(state) % scales[rand_r(state) % 4] / 4 * 4;
}

static CUdeviceptr end_of(const block *each, int end)
{
    return each->address + (end ? each->size - sizeof(uint32_t[SAMPLE]) : 0);
}

static void disturb(unsigned *state, CUstream streams[STREAMS], CUevent event, CUmemoryPool pool)
{
    int one = rand_r(state) % STREAMS, other = rand_r(state) % STREAMS, choice = rand_r(state) % 24;
    if (choice < 4)
        OK(launch_stall(streams[one], 1));
    else if (choice < 8 && OK(cuEventRecord(event, streams[one])))
        OK(cuStreamWaitEvent(streams[other], event, 0));
    else if (choice == 8)
        OK(cuStreamSynchronize(streams[one]));
    else if (choice == 9)
        OK(cuMemPoolTrimTo(pool, 0));
    else if (choice == 10)
        OK(cuEventSynchronize(event));
}

static void *churn(void *seed)
{
    unsigned state = (unsigned)(uintptr_t)seed;
    MUST(cuCtxSetCurrent(primary));
    CUstream streams[STREAMS] = {NULL, new_stream(CU_STREAM_DEFAULT), new_stream(CU_STREAM_NON_BLOCKING),
                                 new_stream(CU_STREAM_NON_BLOCKING)};
    CUevent event = new_event(CU_EVENT_DISABLE_TIMING);
    CUdeviceptr seen = device_words((size_t)2 * FREES * SAMPLE);
    CUmemoryPool pool;
    block blocks[SLOTS] = {0};
    uint32_t seeds[FREES], words[FREES][2][SAMPLE];
    MUST(cuDeviceGetMemPool(&pool, 0));
    OK(cuStreamSynchronize(NULL));
    for (size_t frees = 0; frees < FREES; disturb(&state, streams, event, pool)) {
        block *each = &blocks[rand_r(&state) % SLOTS];
        int stream = rand_r(&state) % STREAMS;
        if (each->address == 0) {
            *each = (block){0, random_size(&state), stream, (uint32_t)rand_r(&state)};
            MUST(cuMemAllocAsync(&each->address, each->size, streams[stream]));
            for (int end = 0; end < 2; end++)
                OK(launch_fill(streams[stream], end_of(each, end), SAMPLE, each->seed));
            continue;
        }
        OK(cuEventRecord(event, streams[each->stream]));
        OK(cuStreamWaitEvent(streams[stream], event, 0));
        for (int end = 0; end < 2; end++)
            OK(launch_add(streams[stream], seen + (2 * frees + end) * sizeof **words, end_of(each, end), SAMPLE, 0));
        OK(cuMemFreeAsync(each->address, streams[stream]));
        each->address = 0;
        seeds[frees++] = each->seed;
    }
    OK(cuCtxSynchronize());
    OK(cuMemcpyDtoH(words, seen, sizeof words));
    note("seed %u", (unsigned)(uintptr_t)seed);
    for (size_t i = 0; i < (size_t)2 * FREES && PATTERN(words[i / 2][i % 2], SAMPLE, seeds[i / 2], 0);)
        i++;
    for (size_t i = 0; i < SLOTS; i++)
        OK(cuMemFreeAsync(blocks[i].address, NULL));
    return NULL;
}

CONTRACT(threads_and_streams_share_a_pool_at_random)
{
    CUmemoryPool pool;
    pthread_t threads[THREADS];
    for (uintptr_t round = 0; round < 3; round++) {
        for (size_t i = 0; i < THREADS; i++)
            pthread_create(&threads[i], NULL, churn, (void *)(round * THREADS + i));
        for (size_t i = 0; i < THREADS; i++)
            pthread_join(threads[i], NULL);
    }
    MUST(cuDeviceGetMemPool(&pool, 0));
    OK(cuCtxSynchronize());
    EQUAL(pool_attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT), 0);
    EQUAL(pool_attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT), 0);
}
