/* Events, and the ways of learning that work has finished. */
#include <math.h>
#include <unistd.h>

#include "contract.h"

CONTRACT(events_check_their_arguments)
{
    CUevent fresh = new_event(CU_EVENT_DEFAULT), timed = new_event(CU_EVENT_BLOCKING_SYNC), refused;
    CUevent untimed = new_event(CU_EVENT_DISABLE_TIMING);
    float milliseconds;
    OK(cuEventQuery(fresh));
    OK(cuEventSynchronize(fresh));
    OK(cuStreamWaitEvent(NULL, fresh, 0));
    OK(cuEventRecord(timed, NULL));
    OK(cuEventRecord(untimed, NULL));
    OK(cuCtxSynchronize());
    RETURNS(cuEventElapsedTime(&milliseconds, fresh, timed), CUDA_ERROR_INVALID_HANDLE);
    RETURNS(cuEventElapsedTime(&milliseconds, timed, untimed), CUDA_ERROR_INVALID_HANDLE);
    RETURNS(cuEventCreate(&refused, 0x80), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuEventCreate(&refused, CU_EVENT_INTERPROCESS), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuEventQuery(NULL), CUDA_ERROR_INVALID_HANDLE);
    OK(cuEventDestroy(fresh));
}

CONTRACT(elapsed_time_covers_the_work_between)
{
    CUevent start = new_event(CU_EVENT_DEFAULT), end = new_event(CU_EVENT_DEFAULT);
    for (unsigned stalled = 20; stalled <= 60; stalled += 40) {
        float forward = 0, backward = 0;
        OK(cuEventRecord(start, NULL));
        OK(launch_stall(NULL, stalled));
        OK(cuEventRecord(end, NULL));
        OK(cuEventSynchronize(end));
        OK(cuEventElapsedTime(&forward, start, end));
        OK(cuEventElapsedTime(&backward, end, start));
        WITHIN(forward, stalled - 1, 60000);
        WITHIN((forward + backward) * 1000, -10, 10);
    }
}

CONTRACT(a_wait_binds_to_the_latest_record)
{
    CUstream held = new_stream(CU_STREAM_NON_BLOCKING), waiter = new_stream(CU_STREAM_NON_BLOCKING);
    CUevent start = new_event(CU_EVENT_DEFAULT), event = new_event(CU_EVENT_DEFAULT);
    CUdeviceptr state = device_words(1);
    float milliseconds;
    OK(cuEventRecord(start, held));
    close_gate(held);
    OK(launch_fold(held, state, 1));
    OK(cuEventRecord(event, held));
    RETURNS(cuEventQuery(event), CUDA_ERROR_NOT_READY);
    RETURNS(cuEventElapsedTime(&milliseconds, start, event), CUDA_ERROR_NOT_READY);
    OK(cuStreamWaitEvent(waiter, event, 0));
    OK(launch_fold(waiter, state, 2));

    OK(cuEventRecord(event, NULL));
    OK(cuEventSynchronize(event));
    OK(cuEventDestroy(event));
    RETURNS(cuStreamQuery(waiter), CUDA_ERROR_NOT_READY);
    open_gate();
    EQUAL(read_word(state, waiter), 33);
}

enum way {
    EVENT_QUERY,
    EVENT_SYNC,
    STREAM_QUERY,
    STREAM_SYNC,
    CONTEXT_SYNC,
    DEPENDENT_SYNC,
    DEPENDENT_QUERY,
    DEPENDENT_EVENT,
    LEGACY_COPY,
    LEGACY_QUERY,
    WAY_COUNT
};

static CUresult observe(enum way way, CUstream stream, CUevent done, CUdeviceptr device)
{
    static CUstream other;
    static CUevent relay;
    uint32_t word;
    if (other == NULL) {
        other = new_stream(CU_STREAM_NON_BLOCKING);
        relay = new_event(CU_EVENT_DISABLE_TIMING);
    }
    switch (way) {
    case EVENT_QUERY:
        return cuEventQuery(done);
    case EVENT_SYNC:
        return cuEventSynchronize(done);
    case STREAM_QUERY:
        return cuStreamQuery(stream);
    case STREAM_SYNC:
        return cuStreamSynchronize(stream);
    case CONTEXT_SYNC:
        return cuCtxSynchronize();
    case LEGACY_COPY:
        return cuMemcpyDtoH(&word, device, sizeof word);
    case LEGACY_QUERY:
        return cuStreamQuery(NULL);
    default:
        break;
    }
    static enum way prepared;
    if (prepared != way) {
        prepared = way;
        OK(cuStreamWaitEvent(other, done, 0));
        OK(cuEventRecord(relay, other));
    }
    if (way == DEPENDENT_EVENT)
        return cuEventQuery(relay);
    return way == DEPENDENT_SYNC ? cuStreamSynchronize(other) : cuStreamQuery(other);
}

CONTRACT(completion_seen_one_way_is_seen_every_way)
{
    enum { WORDS = 70001 };
    CUstream stream = new_stream(CU_STREAM_DEFAULT);
    CUevent done = new_event(CU_EVENT_DEFAULT);
    CUdeviceptr device = device_words(WORDS);
    uint32_t *host = pinned_words(WORDS);
    for (enum way way = 0; way < WAY_COUNT; way++) {
        note("way %d", way);
        OK(launch_stall(stream, 10));
        OK(launch_fill(stream, device, WORDS, way));
        OK(cuMemcpyDtoHAsync(host, device, WORDS * 4, stream));
        OK(cuEventRecord(done, stream));
        CUresult result;
        for (int polls = 0; (result = observe(way, stream, done, device)) == CUDA_ERROR_NOT_READY && polls < 50000;
             polls++)
            usleep(200);
        OK(result);
        PATTERN(host, WORDS, way, 0);
        OK(cuEventQuery(done));
        OK(cuStreamQuery(stream));

        host_fill(host, WORDS, 99); /* a second wait must not deliver the download again */
        OK(cuCtxSynchronize());
        PATTERN(host, WORDS, 99, 0);
    }
}

/* As XLA's autotuner and nvbench do. Prints the least time of four empty steps, in microseconds. */
SUBJECT(timing_behind_a_delay_kernel)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUevent start = new_event(CU_EVENT_DEFAULT), stop = new_event(CU_EVENT_DEFAULT);
    CUdeviceptr state = device_words(1);
    CUfunction delay = function_named("await_word");
    OK(launch_fold(stream, state, 0)); /* a first launch may wait for the context */
    float least = INFINITY;
    for (uint32_t round = 0, released = 1; round < 10; round++) {
        uint32_t *word = pinned_words(1);
        *word = 0;
        OK(launch(delay, 1, 1, stream, (void *[]){&word, &released}));
        OK(cuEventRecord(start, stream));
        for (int step = 0; step < 4; step++)
            OK(launch_fold(stream, state, round));
        OK(cuEventRecord(stop, stream));
        __atomic_store_n(word, released, __ATOMIC_RELEASE);
        float milliseconds;
        MUST(cuEventSynchronize(stop));
        MUST(cuEventElapsedTime(&milliseconds, start, stop));
        least = milliseconds < least ? milliseconds : least;
        OK(cuMemFreeHost(word));
    }
    printf("%.1f\n", (double)least * 1000);
}
