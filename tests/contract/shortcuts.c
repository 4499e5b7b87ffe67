/* What must still hold where Outboard spares a round trip: a synchronize after uploads, and host functions that do not
 * hold their stream. */
#include <dlfcn.h>
#include <unistd.h>

#include "contract.h"

enum { LARGE = 3 << 20, ROUNDS = 8 };

CONTRACT(a_synchronized_upload_is_there_for_every_stream)
{
    CUstream up = new_stream(CU_STREAM_NON_BLOCKING), down = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr device = device_words(LARGE);
    uint32_t *sources[] = {malloc(LARGE * sizeof(uint32_t)), pinned_words(LARGE)};
    for (uint32_t round = 0; round < ROUNDS; round++) {
        uint32_t *source = sources[round % 2];
        host_fill(source, LARGE, round);
        uint32_t last = source[LARGE - 1];
        OK(cuMemcpyHtoDAsync(device, source, LARGE * sizeof *source, up));
        OK(round < ROUNDS / 2 ? cuStreamSynchronize(up) : cuCtxSynchronize());
        source[LARGE - 1] = ~last;
        OK(cuStreamQuery(up));
        EQUAL(read_word(device + (LARGE - 1) * sizeof *source, down), last);
    }
    free(sources[0]);
}

CONTRACT(an_event_behind_an_upload_is_done_after_a_synchronize)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUevent event = new_event(CU_EVENT_DEFAULT);
    CUdeviceptr device = device_words(16);
    uint32_t *source = pinned_words(16);
    for (int round = 0; round < ROUNDS; round++) {
        OK(cuMemcpyHtoDAsync(device, source, 16 * sizeof *source, stream));
        OK(cuEventRecord(event, stream));
        OK(cuStreamSynchronize(stream));
        OK(cuEventQuery(event));
    }
}

/* The wait is for another stream, which follows the upload because one of the two is the legacy stream. */
CONTRACT(an_upload_is_done_after_a_synchronize_that_implies_it)
{
    CUstream stream = new_stream(CU_STREAM_DEFAULT);
    CUevent event = new_event(CU_EVENT_DEFAULT);
    CUdeviceptr device = device_words(16);
    uint32_t *source = pinned_words(16);
    for (int round = 0; round < 8 * ROUNDS; round++) {
        OK(cuMemcpyHtoDAsync(device, source, 16 * sizeof *source, stream));
        OK(cuStreamSynchronize(CU_STREAM_LEGACY));
        if (round % 2 == 0) {
            OK(cuStreamQuery(stream));
        } else {
            OK(cuEventRecord(event, stream));
            OK(cuCtxSynchronize());
            OK(cuEventQuery(event));
        }
    }
}

/* On the server, managed memory is pinned, and NVIDIA's driver reads a small pinned source early. */
CONTRACT_OF_OUTBOARD(a_small_copy_of_managed_memory_follows_the_legacy_stream)
{
    CUstream streams[] = {new_stream(CU_STREAM_DEFAULT), CU_STREAM_LEGACY};
    CUdeviceptr managed, device = device_words(1);
    MUST(cuMemAllocManaged(&managed, 4, CU_MEM_ATTACH_GLOBAL));
    const CUDA_MEMCPY2D row = {.srcMemoryType = CU_MEMORYTYPE_UNIFIED,
                               .srcDevice = managed,
                               .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
                               .dstDevice = device,
                               .WidthInBytes = 4,
                               .Height = 1};
    for (uint32_t round = 0; round < ROUNDS; round++) {
        CUstream writer = streams[round % 2], reader = streams[1 - round % 2];
        OK(launch_stall(writer, 20));
        OK(launch_fill(writer, managed, 1, round));
        OK(round < ROUNDS / 2 ? cuMemcpyAsync(device, managed, 4, reader) : cuMemcpy2DAsync(&row, reader));
        EQUAL(read_word(device, reader), pattern(round, 0));
    }
}

static void count_slowly(void *count)
{
    usleep(20000);
    ++*(atomic_int *)count;
}

CONTRACT(a_synchronize_after_an_upload_still_waits_for_other_work)
{
    CUdeviceptr device = device_words(1);
    atomic_int count = 0;
    for (int round = 1; round <= 2; round++) {
        CUstream other = new_stream(CU_STREAM_NON_BLOCKING);
        OK(cuLaunchHostFunc(other, count_slowly, &count));
        if (round == 2)
            OK(cuStreamDestroy(other));
        OK(cuMemcpyHtoDAsync(device, &round, sizeof round, NULL));
        OK(cuCtxSynchronize());
        EQUAL(count, round);
    }
}

CONTRACT(a_stream_stays_done_after_a_wait_for_its_host_function)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING), other = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr device = device_words(1);
    atomic_int count = 0;
    for (int round = 0; round < 12; round++) {
        OK(cuLaunchHostFunc(stream, count_slowly, &count));
        OK(round % 2 ? cuCtxSynchronize() : cuStreamSynchronize(stream));
        OK(cuMemcpyHtoDAsync(device, &round, sizeof round, other));
        OK(cuStreamSynchronize(other));
        OK(cuStreamQuery(stream));
    }
}

CONTRACT(all_that_follows_a_host_function_waits_for_it)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING), other = new_stream(CU_STREAM_NON_BLOCKING);
    CUevent before = new_event(CU_EVENT_DEFAULT), after = new_event(CU_EVENT_DEFAULT);
    CUdeviceptr device = device_words(1);
    atomic_int count = 0;
    OK(cuEventRecord(before, other));
    for (int way = 0; way < 5; way++) {
        OK(cuLaunchHostFunc(stream, count_slowly, &count));
        OK(cuStreamWaitEvent(stream, before, 0));
        if (way == 0) {
            OK(cuStreamSynchronize(stream));
        } else if (way == 1) {
            OK(cuCtxSynchronize());
        } else if (way == 2) {
            read_word(device, stream);
        } else if (way == 3) {
            while (cuStreamQuery(stream) == CUDA_ERROR_NOT_READY)
                usleep(100);
        } else {
            OK(cuEventRecord(after, stream));
            OK(cuStreamWaitEvent(other, after, 0));
            OK(cuStreamSynchronize(other));
        }
        note("way %d", way);
        EQUAL(count, way + 1);
    }
}

static atomic_int may_return;

static void wait_for_permission(void *unused)
{
    (void)unused;
    while (!may_return)
        usleep(100);
}

/* As JAX does, to learn of errors. */
static void find_busy(void *stream)
{
    CUstreamCaptureStatus status;
    OK(cuStreamIsCapturing(stream, &status));
    RETURNS(cuStreamQuery(stream), CUDA_ERROR_NOT_READY);
}

/* Were each function to hold the stream, the worker would send no notice of the second before the first returned. */
SUBJECT(host_functions_behind_event_waits)
{
    void (*read_counters)(uint64_t[7]) = dlsym(RTLD_DEFAULT, "outboard_read_counters");
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUevent event = new_event(CU_EVENT_DEFAULT);
    enum { BYTES_RECEIVED = 3, NOTICE_SIZE = 32, FUNCTIONS = 50 };
    uint64_t before[7], now[7];
    read_counters(before);
    for (int i = 0; i < FUNCTIONS; i++) {
        OK(cuStreamWaitEvent(stream, event, 0));
        OK(cuLaunchHostFunc(stream, wait_for_permission, NULL));
        if (i == 0)
            on_another_thread(find_busy, stream);
    }
    do {
        usleep(1000);
        read_counters(now);
    } while (now[BYTES_RECEIVED] - before[BYTES_RECEIVED] < FUNCTIONS * NOTICE_SIZE);
    may_return = true;
    OK(cuStreamSynchronize(stream));
}

SUBJECT(a_hundred_blocking_uploads)
{
    CUdeviceptr device = device_words(1), scratch = device_words(1);
    OK(cuCtxSynchronize());
    /* Work that nobody waits for, as cuDNN leaves it. */
    CUstream kept = new_stream(CU_STREAM_NON_BLOCKING), destroyed = new_stream(CU_STREAM_NON_BLOCKING);
    OK(cuMemsetD8Async(scratch, 0, 1, kept));
    OK(cuMemsetD8Async(scratch + 1, 0, 1, destroyed));
    OK(cuStreamDestroy(destroyed));
    for (uint32_t i = 1; i <= 100; i++) {
        OK(cuMemcpyHtoD(device, &i, sizeof i));
        usleep(5000); /* so that those streams get their turn on a busy machine */
    }
    EQUAL(read_word(device, NULL), 100);
}

CONTRACT(a_blocking_upload_to_managed_memory_is_there_on_return)
{
    CUdeviceptr managed;
    MUST(cuMemAllocManaged(&managed, sizeof(uint32_t), CU_MEM_ATTACH_GLOBAL));
    for (uint32_t round = 1; round <= ROUNDS; round++) {
        OK(cuMemcpyHtoDAsync(managed, &round, sizeof round, NULL));
        OK(cuStreamSynchronize(NULL));
        EQUAL(*(uint32_t *)managed, round);
    }
}

/* Over a long link, so that the upload is still on its way. */
SUBJECT(synchronize_in_each_way_after_an_upload)
{
    void (*read_counters)(uint64_t[7]) = dlsym(RTLD_DEFAULT, "outboard_read_counters");
    enum { ROUND_TRIPS = 1 };
    enum { STREAM, PINNED, PINNED_AND_PAGEABLE, CONTEXT, STREAM_AGAIN, CONTEXT_AFTER, EVENT_AFTER, WAYS };
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUevent event = new_event(CU_EVENT_DEFAULT);
    CUdeviceptr device = device_words(1);
    uint32_t pageable = 0, *pinned = pinned_words(1);
    for (int way = STREAM; way < WAYS; way++) {
        uint64_t before[7], after[7];
        OK(cuCtxSynchronize());
        read_counters(before);
        if (way == PINNED || way == PINNED_AND_PAGEABLE)
            OK(cuMemcpyHtoDAsync(device, pinned, sizeof *pinned, stream));
        if (way != PINNED)
            OK(cuMemcpyHtoDAsync(device, &pageable, sizeof pageable, stream));
        OK(way == CONTEXT ? cuCtxSynchronize() : cuStreamSynchronize(stream));
        if (way == EVENT_AFTER)
            OK(cuEventRecord(event, stream));
        if (way >= STREAM_AGAIN)
            OK(way == STREAM_AGAIN    ? cuStreamSynchronize(stream)
               : way == CONTEXT_AFTER ? cuCtxSynchronize()
                                      : cuEventSynchronize(event));
        read_counters(after);
        note("way %d", way);
        EQUAL(after[ROUND_TRIPS] - before[ROUND_TRIPS], way != STREAM);
    }
}
