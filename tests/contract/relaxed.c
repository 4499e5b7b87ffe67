/* What still holds when a synchronize does not wait. test_relaxed.py also runs these with --relaxed. */
#include <dlfcn.h>

#include "contract.h"

enum { STALL_MS = 30, WAYS = 3 };

static CUresult synchronize(unsigned way, CUstream stream)
{
    static CUevent event;
    if (way % WAYS != 0)
        return way % WAYS == 1 ? cuStreamSynchronize(stream) : cuCtxSynchronize();
    event = event != NULL ? event : new_event(CU_EVENT_DEFAULT);
    OK(cuEventRecord(event, stream));
    return cuEventSynchronize(event);
}

/* As cuBLAS keeps one. */
static uint32_t *mapped_word(CUdeviceptr *on_device)
{
    void *word;
    MUST(cuMemHostAlloc(&word, sizeof(uint32_t), CU_MEMHOSTALLOC_DEVICEMAP));
    MUST(cuMemHostGetDevicePointer(on_device, word, 0));
    return memset(word, 0, sizeof(uint32_t));
}

CONTRACT(a_synchronize_orders_other_streams_after_it)
{
    CUstream first = new_stream(CU_STREAM_NON_BLOCKING), second = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr state = device_words(1);
    uint32_t expected = 0;
    for (unsigned way = 0; way < 2 * WAYS; way++) {
        CUstream stream = way % 2 == 0 ? first : second;
        OK(launch_stall(stream, STALL_MS * (2 * WAYS - way) / WAYS));
        OK(launch_fold(stream, state, way + 1));
        OK(synchronize(way, stream));
        expected = expected * 31 + way + 1;
    }
    EQUAL(read_word(state, first), expected);
}

CONTRACT(what_a_synchronize_covered_is_done)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING), before = new_stream(CU_STREAM_NON_BLOCKING);
    CUevent own = new_event(CU_EVENT_DEFAULT), awaited = new_event(CU_EVENT_DEFAULT);
    for (unsigned way = 0; way < 2 * WAYS; way++) {
        OK(launch_stall(before, STALL_MS));
        OK(cuEventRecord(awaited, before));
        OK(cuStreamWaitEvent(stream, awaited, 0));
        OK(launch_stall(stream, 2));
        OK(cuEventRecord(own, stream));
        OK(synchronize(way, stream));
        OK(cuEventQuery(own));
        OK(way < WAYS ? cuEventQuery(awaited) : cuStreamQuery(before));
        OK(cuStreamQuery(stream));
        float milliseconds = 0;
        OK(cuEventElapsedTime(&milliseconds, awaited, own));
        HOLDS(milliseconds > 1);
    }
    OK(launch_stall(stream, STALL_MS));
    OK(cuEventRecord(own, stream));
    OK(cuStreamSynchronize(stream));
    OK(cuStreamDestroy(stream));
    OK(cuEventQuery(own));
}

CONTRACT(a_synchronize_brings_the_downloads_that_it_follows)
{
    CUstream copying = new_stream(CU_STREAM_NON_BLOCKING), following = new_stream(CU_STREAM_NON_BLOCKING);
    CUstream blocking = new_stream(CU_STREAM_DEFAULT);
    CUstream pairs[][2] = {{copying, copying}, {copying, following}, {blocking, NULL}, {NULL, blocking}};
    CUevent copied = new_event(CU_EVENT_DISABLE_TIMING);
    CUdeviceptr device = device_words(1);
    uint32_t *host = pinned_words(1);
    for (unsigned round = 0; round < WAYS * OB_COUNT(pairs); round++) {
        CUstream from = pairs[round / WAYS][0], awaited = pairs[round / WAYS][1];
        OK(launch_stall(from, STALL_MS));
        OK(launch_fill(from, device, 1, round));
        OK(cuMemcpyDtoHAsync(host, device, sizeof *host, from));
        if (awaited == following) {
            OK(cuEventRecord(copied, from));
            OK(cuStreamWaitEvent(following, copied, 0));
        }
        OK(launch_stall(awaited, 0));
        OK(synchronize(round, awaited));
        EQUAL(*host, pattern(round, 0));
    }
    OK(launch_stall(copying, STALL_MS));
    OK(cuMemcpyDtoHAsync(host, device_words(1), sizeof *host, copying));
    OK(cuStreamDestroy(copying));
    OK(cuCtxSynchronize());
    EQUAL(*host, 0);
}

CONTRACT(a_synchronize_gives_back_the_source_of_an_upload)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    const size_t counts[] = {1, 1 << 14, 3 << 18};
    CUdeviceptr device = device_words(counts[2]), unused;
    uint32_t *source = pinned_words(counts[2]);
    for (unsigned round = 0; round < 2 * OB_COUNT(counts); round++) {
        size_t count = counts[round % OB_COUNT(counts)];
        if (round == OB_COUNT(counts))
            mapped_word(&unused);
        host_fill(source, count, round);
        OK(launch_stall(stream, STALL_MS));
        OK(cuMemcpyHtoDAsync(device, source, count * sizeof *source, stream));
        OK(cuStreamSynchronize(stream));
        memset(source, 0, count * sizeof *source);
        EQUAL(read_word(device + (count - 1) * sizeof *source, stream), pattern(round, count - 1));
    }
}

CONTRACT(a_synchronize_brings_what_was_written_to_a_mapped_word)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr device = device_words(1), address;
    OK(launch_fill(stream, device, 1, 7));
    for (unsigned way = 0; way < WAYS; way++) {
        uint32_t *word = mapped_word(&address);
        OK(launch_stall(stream, STALL_MS));
        OK(way == 0   ? launch_fill(stream, address, 1, 7)
           : way == 1 ? cuMemsetD32Async(address, pattern(7, 0), 1, stream)
                      : cuMemcpyDtoDAsync(address, device, sizeof *word, stream));
        OK(synchronize(way, stream));
        EQUAL(*word, pattern(7, 0));
        OK(cuMemFreeHost(word));
    }
}

static void count_call(void *count)
{
    ++*(atomic_uint *)count;
}

CONTRACT(a_synchronize_follows_the_host_functions_before_it)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    atomic_uint count = 0;
    for (unsigned way = 0; way < WAYS; way++) {
        OK(launch_stall(stream, STALL_MS));
        OK(cuLaunchHostFunc(stream, count_call, &count));
        OK(synchronize(way, stream));
        EQUAL(count, way + 1);
    }
}

/* With a library's word, an upload, and a download that it does not follow. */
SUBJECT(steps_that_only_synchronize)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING), other = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr state = device_words(2), unused, apart = device_words(1);
    uint32_t *host = pinned_words(1), expected = 0;
    mapped_word(&unused);
    for (uint32_t step = 0; step < steps_or(10); step++) {
        OK(launch_fold(stream, state, step));
        OK(cuMemcpyHtoDAsync(state + sizeof step, &step, sizeof step, stream));
        OK(synchronize(step, stream));
        OK(synchronize(step, stream));
        expected = expected * 31 + step;
    }
    for (uint32_t step = 0; step < steps_or(10); step++) {
        OK(cuMemcpyDtoHAsync(host, apart, sizeof *host, other));
        OK(launch_stall(stream, 0));
        OK(cuStreamSynchronize(stream));
    }
    EQUAL(read_word(state, stream), expected);
    OK(cuCtxSynchronize());
}

/* The address is in a parameter that the kernel does not follow. */
SUBJECT(steps_beside_memory_that_is_only_for_copies)
{
    void (*note_copy_only)(const void *, size_t) = dlsym(RTLD_DEFAULT, "outboard_note_copy_only");
    uint32_t *host = pinned_words(4);
    const char *bytes = getenv("BYTES");
    note_copy_only(host, bytes != NULL ? strtoul(bytes, NULL, 10) : 0);
    for (uint32_t step = 0; step < 20; step++) {
        OK(launch_fill(NULL, (uintptr_t)host, 0, step));
        OK(cuCtxSynchronize());
    }
}

SUBJECT(steps_that_outrun_the_gpu)
{
    for (uint32_t step = 0; step < steps_or(10); step++) {
        OK(launch_stall(NULL, STALL_MS));
        OK(cuCtxSynchronize());
    }
}

SUBJECT(a_fault_behind_a_relaxed_synchronize)
{
    uint32_t word;
    CUdeviceptr device = device_words(1);
    OK(launch_fill(NULL, device, 1, 0));
    OK(launch_stall(NULL, 10 * STALL_MS));
    OK(launch_fill(NULL, 8, 1, 0));
    cuCtxSynchronize();
    if (getenv("READS") != NULL) {
        RETURNS(cuMemcpyDtoH(&word, device, sizeof word), CUDA_ERROR_ILLEGAL_ADDRESS);
        RETURNS(cuCtxSynchronize(), CUDA_ERROR_ILLEGAL_ADDRESS);
    }
}

SUBJECT(a_kernel_prints_just_before_the_exit)
{
    CUfunction say = function_named("say");
    for (int number = 0; number < 2; number++) {
        OK(launch_stall(NULL, 3 * STALL_MS));
        OK(launch(say, 1, 1, NULL, (void *[]){&number}));
        OK(cuCtxSynchronize());
    }
}
