/* Streams: their properties, their order, and host functions in them. */
#include <unistd.h>

#include "contract.h"

CONTRACT(streams_report_their_properties)
{
    int least = 1, greatest = 1, priority = 1;
    unsigned flags = 9;
    CUstream stream;
    OK(cuCtxGetStreamPriorityRange(&least, &greatest));
    EQUAL(least, 0);
    WITHIN(greatest, -16, -1);
    MUST(cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, -100));
    OK(cuStreamGetPriority(stream, &priority));
    EQUAL(priority, greatest);
    OK(cuStreamGetFlags(stream, &flags));
    EQUAL(flags, CU_STREAM_NON_BLOCKING);
    OK(cuStreamGetFlags(NULL, &flags));
    EQUAL(flags, CU_STREAM_DEFAULT);
    OK(cuStreamQuery(stream));
    OK(cuStreamDestroy(stream));
    RETURNS(cuStreamCreate(&stream, 0x80), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuStreamCreate(NULL, 0), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuStreamDestroy(NULL), CUDA_ERROR_INVALID_HANDLE);
}

CONTRACT(a_long_queue_runs_in_order)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr state = device_words(1);
    uint32_t wanted = 0;
    OK(launch_stall(stream, 100));
    for (uint32_t i = 0; i < 20000; i++) {
        MUST(launch_fold(stream, state, i));
        wanted = wanted * 31 + i;
    }
    EQUAL(read_word(state, stream), wanted);
}

CONTRACT(the_legacy_stream_and_blocking_streams_follow_each_other)
{
    CUstream blocking[] = {new_stream(CU_STREAM_DEFAULT), CU_STREAM_PER_THREAD};
    for (size_t i = 0; i < OB_COUNT(blocking); i++) {
        note("blocking stream %zu", i);
        CUdeviceptr state = device_words(1);
        OK(launch_stall(blocking[i], 30));
        OK(launch_fold(blocking[i], state, 1));
        OK(launch_fold(NULL, state, 2));
        OK(launch_stall(CU_STREAM_LEGACY, 30));
        OK(launch_fold(CU_STREAM_LEGACY, state, 3));
        OK(launch_fold(blocking[i], state, 4));
        EQUAL(read_word(state, blocking[i]), ((1 * 31 + 2) * 31 + 3) * 31 + 4);

        uint32_t *seen = pinned_words(1);
        OK(launch_stall(blocking[i], 30));
        OK(cuMemcpyDtoHAsync(seen, state, 4, blocking[i]));
        OK(cuStreamSynchronize(NULL));
        EQUAL(*seen, read_word(state, NULL));
    }
}

CONTRACT(a_held_stream_holds_no_other)
{
    CUstream held = new_stream(CU_STREAM_NON_BLOCKING), other = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr state = device_words(1);
    close_gate(held);
    OK(launch_fold(held, state, 3));
    OK(launch_fold(other, state, 1));
    EQUAL(read_word(state, other), 1);
    OK(launch_fold(NULL, state, 2));
    EQUAL(read_word(state, NULL), 33);
    RETURNS(cuStreamQuery(held), CUDA_ERROR_NOT_READY);
    OK(cuStreamQuery(NULL));
    OK(cuStreamDestroy(held)); /* does not wait, and the work still runs */
    open_gate();
    OK(cuCtxSynchronize());
    EQUAL(read_word(state, NULL), 33 * 31 + 3);
}

enum { WORDS = 5000 };

static struct {
    uint32_t *words;
    uint32_t calls;
    CUstream stream;
} shared;

static void check_and_refill(void *round)
{
    EQUAL(shared.calls++, (uintptr_t)round);
    PATTERN(shared.words, WORDS, (uintptr_t)round, 1);
    usleep(2000);
    host_fill(shared.words, WORDS, (uintptr_t)round + 1);
}

static void callback(CUstream stream, CUresult status, void *round)
{
    EQUAL(stream, shared.stream);
    OK(status);
    check_and_refill(round);
}

CONTRACT(host_functions_take_their_turn_between_copies)
{
    enum { ROUNDS = 8 };
    CUstream stream = shared.stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr device = device_words(WORDS);
    shared.words = pinned_words(WORDS);
    host_fill(shared.words, WORDS, 0);
    for (uintptr_t round = 0; round < ROUNDS; round++) {
        OK(cuMemcpyHtoDAsync(device, shared.words, WORDS * 4, stream));
        OK(launch_add(stream, device, device, WORDS, 1));
        OK(cuMemcpyDtoHAsync(shared.words, device, WORDS * 4, stream));
        OK(round % 2 == 0 ? cuLaunchHostFunc(stream, check_and_refill, (void *)round)
                          : cuStreamAddCallback(stream, callback, (void *)round, 0));
    }
    OK(cuStreamSynchronize(stream));
    EQUAL(shared.calls, ROUNDS);
    PATTERN(shared.words, WORDS, ROUNDS, 0);
}

CONTRACT(streams_write_and_wait_for_host_words)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr state = device_words(1), alias;
    uint32_t *words = pinned_words(2);
    MUST(cuMemHostGetDevicePointer(&alias, words, 0));
    MUST(cuStreamWriteValue32(stream, alias, 1, 0));
    MUST(cuStreamWaitValue32(stream, alias + 4, 5, CU_STREAM_WAIT_VALUE_GEQ));
    OK(launch_fold(stream, state, 8));
    for (int polls = 0; __atomic_load_n(&words[0], __ATOMIC_ACQUIRE) == 0 && polls < 10000; polls++)
        usleep(1000);
    EQUAL(words[0], 1);
    RETURNS(cuStreamQuery(stream), CUDA_ERROR_NOT_READY);
    __atomic_store_n(&words[1], 6, __ATOMIC_RELEASE);
    EQUAL(read_word(state, stream), 8);
}

CONTRACT(a_pinned_source_may_be_filled_before_its_stream_is_let_go)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    enum { WORDS = 1 << 18 };
    CUdeviceptr words = device_words(WORDS), alias;
    uint32_t *flag = pinned_words(1), *source = pinned_words(WORDS);
    *flag = *source = 0;
    MUST(cuMemHostGetDevicePointer(&alias, flag, 0));
    MUST(cuStreamWaitValue32(stream, alias, 1, CU_STREAM_WAIT_VALUE_EQ));
    OK(cuMemcpyHtoDAsync(words, source, WORDS * sizeof *source, stream));
    RETURNS(cuStreamQuery(stream), CUDA_ERROR_NOT_READY);
    *source = 42;
    __atomic_store_n(flag, 1, __ATOMIC_RELEASE);
    EQUAL(read_word(words, stream), 42);
}

CONTRACT(a_priority_that_is_set_or_copied_is_reported)
{
    int greatest, priority;
    CUstream first = new_stream(CU_STREAM_DEFAULT), second = new_stream(CU_STREAM_DEFAULT);
    OK(cuCtxGetStreamPriorityRange(&(int){0}, &greatest));
    OK(cuStreamSetAttribute(first, CU_STREAM_ATTRIBUTE_PRIORITY, &(CUstreamAttrValue){.priority = -100}));
    OK(cuStreamCopyAttributes(second, first));
    OK(cuStreamGetPriority(second, &priority));
    EQUAL(priority, greatest);
}
