/* Reads in a row, the times of events, and the small things that autotuners do between them. test_reads.py counts the
 * round trips of the contracts that take STEPS. */
#include <math.h>

#include "contract.h"

enum { SCALARS = 200, APART = 128 /* words */, TENSOR = 4096 /* words */ };

static uint32_t step_count(void)
{
    return steps_or(5);
}

/* As PyTorch's `item` does. */
static uint32_t item(CUdeviceptr address, CUstream stream)
{
    static uint32_t *pinned;
    if (pinned == NULL)
        pinned = pinned_words(1);
    OK(cuMemcpyDtoHAsync(pinned, address, sizeof *pinned, stream));
    OK(cuStreamSynchronize(stream));
    return *pinned;
}

static void save_tensors(bool backwards)
{
    size_t count = step_count();
    CUdeviceptr all = device_words(count * TENSOR);
    uint32_t *saved = malloc(count * TENSOR * sizeof *saved);
    OK(launch_fill(NULL, all, count * TENSOR, 7));
    for (size_t i = 0; i < count; i++) {
        size_t at = (backwards ? count - 1 - i : i) * TENSOR;
        OK(cuMemcpyDtoHAsync(saved + at, all + at * sizeof *saved, TENSOR * sizeof *saved, NULL));
        OK(cuStreamSynchronize(NULL));
    }
    PATTERN(saved, count * TENSOR, 7, 0);
    free(saved);
}

CONTRACT(steps_that_save_a_tensor)
{
    save_tensors(false);
}

CONTRACT(steps_that_save_a_tensor_from_the_last)
{
    save_tensors(true);
}

CONTRACT(steps_that_log_scattered_scalars)
{
    CUdeviceptr blocks[] = {device_words(1 << 19), device_words(1 << 19), device_words(1 << 19)}, at[SCALARS];
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING), side = new_stream(CU_STREAM_NON_BLOCKING);
    CUevent joined = new_event(CU_EVENT_DISABLE_TIMING);
    for (size_t i = 0; i < SCALARS; i++)
        at[i] = blocks[i % OB_COUNT(blocks)] + i * 7919 % 4096 * APART * sizeof(uint32_t);
    OK(cuCtxSynchronize());
    OK(cuMemsetD32Async(blocks[0] + sizeof(uint32_t), 1, 1, side)); /* which nobody ever waits for */
    OK(cuEventRecord(joined, side));
    OK(cuStreamWaitEvent(stream, joined, 0));
    for (uint32_t step = 0; step < step_count(); step++) {
        for (uint32_t i = 0; i < SCALARS; i++)
            OK(cuMemsetD32Async(at[i], step * SCALARS + i, 1, stream));
        for (uint32_t i = 0; i < SCALARS; i++)
            EQUAL(item(at[i], stream), step * SCALARS + i);
    }
}

static CUdeviceptr word_of(CUdeviceptr words, size_t index)
{
    return words + index * APART * sizeof(uint32_t);
}

static void read_first_three(CUdeviceptr words, CUstream stream)
{
    for (size_t i = 0; i < 3; i++)
        item(word_of(words, i), stream);
}

CONTRACT(a_read_in_a_row_sees_each_kind_of_write)
{
    CUdeviceptr words = device_words(8 * (size_t)APART), next = word_of(words, 3), source = device_words(1);
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING), other = new_stream(CU_STREAM_NON_BLOCKING);
    OK(cuMemsetD32(source, 3, 1));
    CUgraph graph;
    CUgraphExec exec;
    MUST(cuStreamBeginCapture(other, CU_STREAM_CAPTURE_MODE_RELAXED));
    OK(cuMemsetD32Async(next, 5, 1, other));
    MUST(cuStreamEndCapture(other, &graph));
    MUST(cuGraphInstantiateWithFlags(&exec, graph, 0));
    OK(cuCtxSynchronize());
    for (uint32_t round = 0; round < 12; round++) {
        uint32_t way = round % 6 + 1;
        read_first_three(words, stream);
        OK(way == 1   ? cuMemsetD32Async(next, way, 1, other)
           : way == 2 ? cuMemcpyHtoDAsync(next, &way, sizeof way, other)
           : way == 3 ? cuMemcpyDtoDAsync(next, source, sizeof way, other)
           : way == 4 ? cuStreamWriteValue32(other, next, way, 0)
           : way == 5 ? cuGraphLaunch(exec, other)
                      : launch_add(other, next, source, 1, 3));
        OK(cuStreamSynchronize(other));
        EQUAL(item(next, stream), way);
    }
}

/* The write is queued before the reads begin, and the program learns that it is done with no call that sends anything.
 */
CONTRACT(a_read_in_a_row_sees_what_another_stream_wrote_meanwhile)
{
    CUdeviceptr words = device_words(8 * (size_t)APART);
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING), other = new_stream(CU_STREAM_NON_BLOCKING);
    CUevent written = new_event(CU_EVENT_DISABLE_TIMING);
    item(words, stream);
    OK(launch_stall(other, 0));
    OK(cuCtxSynchronize());
    for (uint32_t round = 1; round <= 3; round++) {
        OK(launch_stall(other, 100));
        OK(cuMemsetD32Async(word_of(words, 3), round, 1, other));
        OK(cuEventRecord(written, other));
        read_first_three(words, stream);
        while (cuEventQuery(written) == CUDA_ERROR_NOT_READY) {
        }
        EQUAL(item(word_of(words, 3), stream), round);
    }
}

CONTRACT(a_read_in_a_row_past_its_allocation_is_refused)
{
    CUdeviceptr words = device_words(4 * (size_t)APART);
    uint32_t two[2];
    read_first_three(words, NULL);
    RETURNS(cuMemcpyDtoH(two, word_of(words, 4) - sizeof *two, sizeof two), CUDA_ERROR_INVALID_VALUE);
    EQUAL(item(word_of(words, 3), NULL), 0);
}

static float elapsed(CUevent start, CUevent end)
{
    float milliseconds = NAN;
    OK(cuEventElapsedTime(&milliseconds, start, end));
    return milliseconds;
}

static CUgraph graph_that_records(CUevent event)
{
    CUgraph graph;
    CUgraphNode node;
    CUgraphNodeParams record = {.type = CU_GRAPH_NODE_TYPE_EVENT_RECORD, .eventRecord = {event}};
    MUST(cuGraphCreate(&graph, 0));
    MUST(cuGraphAddNode(&node, graph, NULL, NULL, 0, &record));
    return graph;
}

CONTRACT(steps_that_are_timed_by_events)
{
    size_t count = step_count() + 1;
    CUevent *events = calloc(count, sizeof(CUevent));
    float *times = calloc(count, sizeof *times);
    CUstream streams[] = {new_stream(CU_STREAM_DEFAULT), new_stream(CU_STREAM_NON_BLOCKING)};
    for (size_t i = 0; i < count; i++) {
        events[i] = new_event(CU_EVENT_DEFAULT);
        OK(launch_stall(streams[i % 2], i == 2));
        OK(cuEventRecord(events[i], streams[i % 2]));
    }
    OK(cuCtxSynchronize());
    for (size_t i = 0; i < count; i++)
        times[i] = elapsed(events[0], events[i]);
    HOLDS(times[2] >= 0.9F && elapsed(events[2], events[0]) == -times[2]);
    OK(cuGraphDestroy(graph_that_records(events[0]))); /* from now on, the driver reads that one */
    for (size_t i = 0; i < 5; i++)
        HOLDS(fabsf(elapsed(events[0], events[i]) - times[i]) <= fabsf(times[i]) * 2e-6F + 3e-4F);
    free(events);
    free(times);
}

CONTRACT(an_event_has_the_time_of_its_last_record)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUevent start = new_event(0), end = new_event(0), later = new_event(0);
    float milliseconds, before = 0;
    OK(cuEventRecord(start, stream));
    for (int round = 0; round < 3; round++) {
        OK(launch_stall(stream, 2));
        OK(cuEventRecord(end, stream));
        OK(cuEventSynchronize(end));
        HOLDS(elapsed(start, end) >= before + 1.8F);
        before = elapsed(start, end);
    }
    close_gate(stream);
    OK(cuEventRecord(end, stream));
    RETURNS(cuEventElapsedTime(&milliseconds, start, end), CUDA_ERROR_NOT_READY);
    open_gate();
    OK(cuStreamSynchronize(stream));
    before = elapsed(start, end);

    /* Nothing that is read after the graph has recorded `end` anew may be read against that. */
    CUgraphExec exec;
    MUST(cuGraphInstantiateWithFlags(&exec, graph_that_records(end), 0));
    OK(launch_stall(stream, 20));
    OK(cuGraphLaunch(exec, stream));
    OK(cuEventRecord(later, stream));
    OK(cuStreamSynchronize(stream));
    HOLDS(elapsed(start, end) >= before + 18 && elapsed(start, later) >= elapsed(start, end));
    OK(cuEventDestroy(later));
    RETURNS(cuEventElapsedTime(&milliseconds, start, new_event(0)), CUDA_ERROR_INVALID_HANDLE);
}

CONTRACT(steps_that_wait_for_an_event_and_then_its_stream)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUevent event = new_event(CU_EVENT_DEFAULT);
    CUdeviceptr word = device_words(1);
    uint32_t *got = pinned_words(1);
    OK(cuCtxSynchronize());
    for (uint32_t step = 0; step <= step_count(); step++) {
        OK(launch_add(stream, word, word, 1, 1));
        OK(cuEventRecord(event, stream));
        if (step == step_count()) { /* work after the event is still waited for */
            OK(launch_stall(stream, 20));
            OK(cuMemcpyDtoHAsync(got, word, sizeof *got, stream));
        }
        OK(cuEventSynchronize(event));
        OK(cuStreamSynchronize(stream));
    }
    EQUAL(*got, step_count() + 1);
}

/* As XLA does for each candidate: a kernel counts into a new word of pinned memory. */
CONTRACT(steps_that_check_a_result_in_a_new_pinned_word)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    for (uint32_t step = 1; step <= step_count(); step++) {
        uint32_t *word;
        MUST(cuMemHostAlloc((void **)&word, sizeof *word, CU_MEMHOSTALLOC_PORTABLE));
        *word = step % 2;
        OK(launch_add(stream, (CUdeviceptr)word, (CUdeviceptr)word, 1, step));
        OK(cuStreamSynchronize(stream));
        EQUAL(*word, step + step % 2);
        OK(cuMemFreeHost(word));
        RETURNS(cuMemHostGetFlags(&(unsigned){0}, word), CUDA_ERROR_INVALID_VALUE);
    }
}

CONTRACT(freed_pinned_words_go_with_their_context)
{
    for (uint32_t round = 1; round <= 3; round++) {
        CUcontext context;
        uint32_t *word;
        MUST(cuCtxCreate(&context, NULL, 0, 0));
        for (int again = 0; again < 2; again++) {
            MUST(cuMemHostAlloc((void **)&word, sizeof *word, 0));
            OK(cuMemsetD32Async((CUdeviceptr)word, round, 1, NULL));
            OK(cuStreamSynchronize(NULL));
            EQUAL(*word, round);
            OK(cuMemFreeHost(word));
        }
        OK(cuCtxDestroy(context));
    }
}

static void count_call(void *calls)
{
    ++*(_Atomic uint32_t *)calls;
}

SUBJECT(steps_that_wait_for_a_host_function)
{
    _Atomic uint32_t calls = 0;
    for (uint32_t step = 0; step < step_count(); step++)
        OK(cuLaunchHostFunc(NULL, count_call, &calls));
    OK(cuCtxSynchronize());
    EQUAL(calls, step_count());
}

/* As JAX does: kernels can reach a word of host memory, and a stream of its own has the completion callbacks. */
CONTRACT(steps_that_upload_a_batch_among_callbacks)
{
    uint32_t count = step_count(), *batches = pinned_words(count), *mapped = pinned_words(1), *got = calloc(count, 4);
    CUdeviceptr all = device_words(count), unused;
    CUstream work = new_stream(CU_STREAM_NON_BLOCKING), callbacks = new_stream(CU_STREAM_NON_BLOCKING);
    CUevent done = new_event(CU_EVENT_DISABLE_TIMING);
    _Atomic uint32_t calls = 0;
    OK(cuMemHostGetDevicePointer(&unused, mapped, 0));
    OK(cuCtxSynchronize());
    for (uint32_t step = 0; step < count; step++) {
        CUdeviceptr word = all + step * sizeof *batches;
        batches[step] = step;
        OK(cuMemcpyHtoDAsync(word, &batches[step], sizeof *batches, work));
        OK(launch_add(work, word, word, 1, 1));
        OK(cuEventRecord(done, work));
        OK(cuStreamWaitEvent(callbacks, done, 0));
        OK(cuLaunchHostFunc(callbacks, count_call, &calls));
    }
    OK(cuCtxSynchronize());
    OK(cuMemcpyDtoH(got, all, count * sizeof *got));
    for (uint32_t step = 0; step < count; step++)
        EQUAL(got[step], step + 1);
    EQUAL(calls, count);
    free(got);
}

SUBJECT(reads_that_skip_far)
{
    enum { WORDS = 16 << 10, PLACES = 1021 };
    static uint32_t got[WORDS];
    CUdeviceptr all = device_words((size_t)WORDS * PLACES);
    OK(launch_fill(NULL, all, (size_t)WORDS * PLACES, 1));
    for (size_t step = 0; step < step_count(); step++)
        OK(cuMemcpyDtoH(got, all + step * 389 % PLACES * sizeof got, sizeof got));
}
