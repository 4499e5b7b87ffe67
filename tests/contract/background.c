/* Long uploads beside other work. test_background.py also runs these over a slow link, where the bytes come late. */
#include <pthread.h>
#include <unistd.h>

#include "base/clock.h"
#include "contract.h"

enum { MIB = 1 << 20, WORDS = (MIB + MIB / 2) / 4 };

static uint32_t *with_pattern(uint32_t *words, size_t count, uint32_t seed)
{
    host_fill(words, count, seed);
    return words;
}

static bool is(const char *text, const char *wanted)
{
    return text != NULL && strcmp(text, wanted) == 0;
}

typedef struct batch {
    CUdeviceptr to;
    const uint32_t *from;
    size_t size, pieces;
    CUstream stream;
    bool has_gaps; /* it goes in rows, with a gap after each */
    _Atomic bool has_begun, is_loaded;
} batch;

static void send_batch(batch *next)
{
    enum { PITCH = 4096 };
    if (next->has_gaps) {
        const CUDA_MEMCPY2D rows = {.srcMemoryType = CU_MEMORYTYPE_HOST,
                                    .srcHost = next->from,
                                    .srcPitch = PITCH,
                                    .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                                    .dstDevice = next->to,
                                    .dstPitch = PITCH,
                                    .WidthInBytes = PITCH - 4,
                                    .Height = next->size / PITCH};
        MUST(cuMemcpy2DAsync(&rows, next->stream));
        return;
    }
    for (size_t done = 0; done < next->size; done += next->size / next->pieces)
        MUST(cuMemcpyHtoDAsync(next->to + done, next->from + done / 4, next->size / next->pieces, next->stream));
}

static void *load_and_wait(void *argument)
{
    batch *next = argument;
    MUST(cuCtxSetCurrent(primary));
    send_batch(next);
    next->has_begun = true;
    MUST(cuStreamSynchronize(next->stream));
    next->is_loaded = true;
    return NULL;
}

/* Takes steps for as long as a batch of 16 MiB is being uploaded in the way that WAY names. Each step uploads a little
 * too. Prints how many finished before the batch, the longest one's milliseconds, the batch's, and those until the
 * first had finished. */
SUBJECT(steps_beside_an_upload)
{
    enum { BATCH = 16 * MIB / 4, LABELS = 40000 };
    const char *way = getenv("WAY");
    bool is_pageable = is(way, "pageable") || is(way, "loader");
    uint32_t *source = with_pattern(is_pageable ? malloc(BATCH * sizeof *source) : pinned_words(BATCH), BATCH, 1);
    uint32_t *labels = pinned_words(LABELS);
    CUstream side = new_stream(CU_STREAM_NON_BLOCKING), compute = is(way, "legacy") ? side : NULL;
    batch next = {device_words(BATCH),
                  source,
                  BATCH * sizeof *source,
                  is(way, "many") ? 64 : 1,
                  is(way, "legacy") ? NULL : side,
                  is(way, "rows"),
                  false,
                  false};
    CUdeviceptr state = device_words(1), target = device_words(LABELS);
    CUevent ready = new_event(CU_EVENT_DISABLE_TIMING);
    if (is(way, "two-uploads"))
        compute = new_stream(CU_STREAM_NON_BLOCKING);
    MUST(launch_fold(compute, state, 0));
    MUST(cuCtxSynchronize());

    int64_t started = ob_now(), longest = 0, first = 0;
    pthread_t loader = 0;
    if (is(way, "loader")) {
        EQUAL(pthread_create(&loader, NULL, load_and_wait, &next), 0);
        while (!next.has_begun)
            usleep(1000);
        usleep(50000); /* so that its synchronize finds the device idle */
    } else {
        send_batch(&next);
        MUST(cuEventRecord(ready, next.stream));
    }
    int steps = -1;
    uint32_t expected = 0;
    do {
        int64_t began = ob_now();
        size_t count = is(way, "two-uploads") ? LABELS : 64;
        OK(cuMemcpyHtoDAsync(target, with_pattern(labels, count, (uint32_t)(++steps + 2)), count * 4, compute));
        OK(launch_fold(compute, state, 7));
        expected = expected * 31 + 7;
        EQUAL(read_word(state, compute), expected);
        longest = ob_now() - began > longest ? ob_now() - began : longest;
        first = steps == 0 ? ob_now() - started : first;
    } while (is(way, "loader") ? !next.is_loaded : cuEventQuery(ready) == CUDA_ERROR_NOT_READY);
    printf("%d %d %d %d\n", steps, (int)(longest / OB_MILLISECOND), (int)((ob_now() - started) / OB_MILLISECOND),
           (int)(first / OB_MILLISECOND));

    if (is(way, "loader"))
        pthread_join(loader, NULL);
    for (size_t at = 0; at < BATCH; at += BATCH / 4 - 2)
        EQUAL(read_word(next.to + at * 4, compute), pattern(1, at));
    if (is_pageable)
        free(source);
}

/* Returns the last word, which `*last` is about to hold. */
static uint32_t upload_anew(CUdeviceptr words, CUstream stream, CUdeviceptr *last)
{
    static uint32_t seed = 100, source[WORDS];
    MUST(cuMemcpyHtoDAsync(words, with_pattern(source, WORDS, ++seed), sizeof source, stream));
    memset(source, 0, sizeof source);
    *last = words + (WORDS - 1) * sizeof *source;
    return pattern(seed, WORDS - 1);
}

static void count_call(void *count)
{
    ++*(_Atomic int *)count;
}

CONTRACT(what_is_ordered_after_a_long_upload_sees_it)
{
    CUstream side = new_stream(CU_STREAM_NON_BLOCKING), other = new_stream(CU_STREAM_NON_BLOCKING);
    CUstream blocking = new_stream(CU_STREAM_DEFAULT), doomed = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr words = device_words(WORDS), flag = device_words(1), last;
    CUevent event = new_event(CU_EVENT_DEFAULT);
    MUST(cuCtxSynchronize());

    uint32_t wanted = upload_anew(words, side, &last);
    EQUAL(read_word(last, side), wanted);

    wanted = upload_anew(words, side, &last);
    OK(cuEventRecord(event, side));
    OK(cuStreamWaitEvent(other, event, 0));
    OK(cuEventRecord(event, blocking)); /* the wait is for the earlier record */
    EQUAL(read_word(last, other), wanted);

    wanted = upload_anew(words, blocking, &last);
    EQUAL(read_word(last, NULL), wanted);

    wanted = upload_anew(words, side, &last);
    OK(cuStreamSynchronize(side));
    EQUAL(read_word(last, other), wanted);

    wanted = upload_anew(words, doomed, &last);
    OK(cuStreamDestroy(doomed));
    OK(cuCtxSynchronize());
    EQUAL(read_word(last, other), wanted);

    wanted = upload_anew(words, side, &last);
    OK(cuStreamWriteValue32(side, flag, 1, 0));
    OK(cuStreamWaitValue32(other, flag, 1, CU_STREAM_WAIT_VALUE_EQ));
    EQUAL(read_word(last, other), wanted);

    _Atomic int calls = 0;
    wanted = upload_anew(words, side, &last);
    OK(cuLaunchHostFunc(side, count_call, &calls));
    while (calls == 0)
        usleep(1000);
    EQUAL(read_word(last, other), wanted);

    upload_anew(words, side, &last);
    OK(cuMemsetD32Async(last, 5, 1, side));
    OK(cuCtxSynchronize());
    EQUAL(read_word(last, other), 5);
}

/* Each of these blocks in the driver until the upload is over, so its bytes must not need the driver to arrive. */
CONTRACT(calls_that_block_behind_a_long_upload_return)
{
    CUstream side = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr words = device_words(WORDS), state = device_words(1), spare = device_words(WORDS), last;
    MUST(cuCtxSynchronize());
    uint32_t expected = 0;
    upload_anew(words, side, &last);
    for (uint32_t i = 0; i < 3000; expected = expected * 31 + i++)
        OK(launch_fold(side, state, i));
    uint32_t wanted = upload_anew(words, side, &last);
    CUmodule another;
    OK(cuModuleLoadData(&another, kernel_image));
    OK(cuModuleUnload(another));
    upload_anew(spare, side, &spare);
    OK(cuMemFree(spare - (WORDS - 1) * sizeof wanted));
    EQUAL(read_word(last, side), wanted);
    EQUAL(read_word(state, side), expected);
}

CONTRACT(a_capture_leaves_a_long_upload_alone)
{
    CUstream side = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr words = device_words(WORDS), copy = device_words(1), last;
    MUST(launch_add(side, copy, copy, 1, 0));
    MUST(cuCtxSynchronize());
    CUgraph graph;
    CUgraphExec exec;
    uint32_t wanted = upload_anew(words, side, &last);
    MUST(cuStreamBeginCapture(side, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(launch_add(side, copy, last, 1, 1));
    MUST(cuStreamEndCapture(side, &graph));
    MUST(cuGraphInstantiate(&exec, graph, 0));
    OK(cuGraphLaunch(exec, side));
    EQUAL(read_word(copy, side), wanted + 1);
}

/* The worker's buffers go with the context, while bytes for them are still on their way. */
CONTRACT(a_fault_beside_a_long_upload_is_reported)
{
    CUstream side = new_stream(CU_STREAM_NON_BLOCKING), other = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr words = device_words(WORDS), last;
    MUST(launch_fill(other, words, 1, 0));
    MUST(cuCtxSynchronize());
    for (int i = 0; i < 3; i++)
        upload_anew(words, side, &last);
    OK(launch_fill(other, 16, 1, 0));
    RETURNS(cuStreamSynchronize(other), CUDA_ERROR_ILLEGAL_ADDRESS);
    RETURNS(cuStreamSynchronize(side), CUDA_ERROR_ILLEGAL_ADDRESS);
    cuDevicePrimaryCtxReset(0);
}

/* More pieces than may be under way at once, in two streams. */
CONTRACT(many_long_uploads_in_two_streams_arrive)
{
    enum { PIECE = 128 << 10, PIECES = 500, COUNT = PIECE / 4 * PIECES };
    CUstream streams[] = {new_stream(CU_STREAM_NON_BLOCKING), new_stream(CU_STREAM_DEFAULT)};
    CUdeviceptr words = device_words(COUNT);
    uint32_t *source = pinned_words(COUNT), *back = pinned_words(COUNT);
    MUST(cuCtxSynchronize());
    for (size_t i = 0; i < COUNT; i++)
        source[i] = (uint32_t)(i / 1024);
    for (size_t i = 0; i < PIECES; i++)
        OK(cuMemcpyHtoDAsync(words + i * PIECE, source + i * PIECE / 4, PIECE, streams[i % 3 == 0]));
    OK(cuCtxSynchronize());
    OK(cuMemcpyDtoH(back, words, COUNT * sizeof *back));
    SAME_BYTES(back, source, COUNT * sizeof *back);
}
