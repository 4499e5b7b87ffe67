/* The round trips that pools cost. */
#include <dlfcn.h>

#include "pools.h"

enum { WORDS = 256, TENSORS = 80 };

static uint64_t round_trips(void)
{
    uint64_t counters[16];
    ((void (*)(uint64_t *))dlsym(RTLD_DEFAULT, "outboard_read_counters"))(counters);
    return counters[1];
}

static CUdeviceptr result;

/* As a training step: tensors of many sizes pile up with temporaries between them, and go in reverse. Some are freed in
 * `side`, which nobody waits for. It reads one word. */
static void step(CUstream stream, CUstream side, CUevent event)
{
    CUdeviceptr tensors[TENSORS], temporary;
    for (size_t i = 0; i < TENSORS; i++) {
        size_t size = sizeof(uint32_t[WORDS]) << (i * 7 % 16);
        MUST(cuMemAllocAsync(&temporary, size + 4 * i, stream));
        MUST(cuMemAllocAsync(&tensors[i], size, stream));
        OK(launch_add(stream, temporary, i > 0 ? tensors[i - 1] : result, WORDS, 0));
        OK(launch_add(stream, tensors[i], temporary, WORDS, i == 0));
        OK(cuMemFreeAsync(temporary, stream));
    }
    OK(launch_add(stream, result, tensors[TENSORS - 1], WORDS, 0));
    OK(cuEventRecord(event, stream));
    OK(cuStreamWaitEvent(side, event, 0));
    for (size_t i = TENSORS; i-- > 0;)
        OK(cuMemFreeAsync(tensors[i], i % 8 == 1 ? side : stream));
    read_word(result, stream);
}

/* Spare chunks last two seconds, so a starved machine may have to fetch them again. */
static void take_steps(uint64_t threshold, bool has_side)
{
    enum { WARM = 2, STEPS = 12, STARVED = 2 };
    CUmemoryPool pool;
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING), side = has_side ? new_stream(CU_STREAM_NON_BLOCKING) : stream;
    CUevent event = new_event(CU_EVENT_DISABLE_TIMING);
    MUST(cuDeviceGetDefaultMemPool(&pool, 0));
    OK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold));
    result = device_words(WORDS);
    OK(launch_fill(stream, result, WORDS, 1));
    for (int i = 0; i < WARM; i++)
        step(stream, side, event);
    uint64_t before = round_trips(), most = pool_attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH);
    for (int i = 0; i < STEPS; i++)
        step(stream, side, event);
    WITHIN(round_trips() - before, 0, STEPS + (threshold == 0 || has_side ? STARVED : 0));
    WITHIN(pool_attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH), most, has_side ? 3 * most : most);
    expect_filled(result, WORDS, 1, WARM + STEPS, stream);
}

CONTRACT_OF_OUTBOARD(steps_in_a_pool_wait_only_for_their_read)
{
    take_steps(UINT64_MAX, false);
}

CONTRACT_OF_OUTBOARD(steps_in_a_pool_that_keeps_nothing_wait_only_for_their_read)
{
    take_steps(0, false);
}

CONTRACT_OF_OUTBOARD(steps_that_free_in_a_side_stream_wait_only_for_their_read)
{
    take_steps(UINT64_MAX, true);
}

CONTRACT_OF_OUTBOARD(a_growing_pool_makes_few_round_trips)
{
    CUdeviceptr address;
    uint64_t before = round_trips();
    for (size_t i = 0; i < 2000; i++) /* about 1 GB */
        MUST(cuMemAllocAsync(&address, 1 + i * 500, NULL));
    WITHIN(round_trips() - before, 1, 6);
}

CONTRACT_OF_OUTBOARD(a_pools_settings_and_pointers_need_no_round_trip)
{
    CUmemoryPool pool = new_pool(CU_MEM_HANDLE_TYPE_NONE), standard, got;
    CUmemAccessDesc own = {on_device(0), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemAccess_flags access;
    CUdeviceptr address, base;
    size_t size;
    MUST(cuDeviceGetDefaultMemPool(&standard, 0));
    MUST(cuMemAllocFromPoolAsync(&address, 1000, pool, NULL));
    uint64_t before = round_trips();
    OK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &(uint64_t){77}));
    EQUAL(pool_attribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD), 77);
    EQUAL(pool_attribute(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH), 1000);
    OK(cuMemPoolSetAccess(pool, &own, 1));
    HOLDS(OK(cuMemPoolGetAccess(&access, pool, &own.location)) && access == own.flags);
    OK(cuDeviceSetMemPool(0, pool));
    HOLDS(OK(cuMemGetMemPool(&got, &own.location, CU_MEM_ALLOCATION_TYPE_PINNED)) && got == pool);
    HOLDS(OK(cuMemGetAddressRange(&base, &size, address + 8)) && base == address && size == 1000);
    OK(cuMemAllocAsync(&base, 1000, NULL));
    HOLDS(OK(cuPointerGetAttribute(&got, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, base)) && got == pool);
    OK(cuMemFree(base));
    OK(cuMemPoolTrimTo(pool, 0));
    OK(cuMemPoolDestroy(pool));
    HOLDS(OK(cuDeviceGetMemPool(&got, 0)) && got == standard);
    OK(cuMemFreeAsync(address, NULL));
    EQUAL(round_trips() - before, 0);
    OK(cuCtxSynchronize());
}

CONTRACT_OF_OUTBOARD(reads_of_a_pools_neighbouring_allocations_share_round_trips)
{
    enum { COUNT = 300, CHANGED = 200 };
    CUdeviceptr tensors[COUNT];
    uint32_t words[WORDS];
    for (uint32_t i = 0; i < COUNT; i++) {
        MUST(cuMemAllocAsync(&tensors[i], sizeof words - 4 * (i % 3), NULL));
        OK(launch_fill(NULL, tensors[i], WORDS - 2, i));
    }
    OK(cuStreamSynchronize(NULL));
    uint64_t before = round_trips();
    for (uint32_t i = 0; i < COUNT; i++) {
        if (i == CHANGED) {
            OK(cuMemFreeAsync(tensors[i], NULL));
            MUST(cuMemAllocAsync(&tensors[i], sizeof words, NULL));
            OK(launch_fill(NULL, tensors[i], WORDS, COUNT));
        }
        OK(cuMemcpyDtoH(words, tensors[i], sizeof words - 8));
        PATTERN(words, WORDS - 2, i == CHANGED ? COUNT : i, 0);
    }
    WITHIN(round_trips() - before, 1, COUNT / 10);
}
