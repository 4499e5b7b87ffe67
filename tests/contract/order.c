/* Stream order where the host can see it: flags that it polls, and sources that it writes while a stream is held. */
#include <sys/mman.h>
#include <unistd.h>

#include "contract.h"

enum { WORDS = 1 << 20, ROUNDS = 6 };

static void await_flag(const uint32_t *flag, uint32_t value)
{
    while (__atomic_load_n(flag, __ATOMIC_ACQUIRE) != value) {
    }
}

static CUdeviceptr on_device(const void *host)
{
    CUdeviceptr address;
    MUST(cuMemHostGetDevicePointer(&address, (void *)host, 0));
    return address;
}

/* From the end, which arrives last. */
static void expect_at_once(const uint32_t *words, size_t count, uint32_t seed, const uint32_t *flag)
{
    size_t stale = 0;
    for (size_t i = count; i-- > 0;)
        stale += &words[i] != flag && __atomic_load_n(&words[i], __ATOMIC_RELAXED) != pattern(seed, i);
    EQUAL(stale, 0);
}

CONTRACT(a_flag_follows_a_download_that_was_queued_before_any_kernel_could_reach_the_host)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr device = device_words(WORDS);
    uint32_t *data = pinned_words(WORDS), *flag = pinned_words(1);
    OK(launch_fill(stream, device, WORDS, 1));
    OK(launch_stall(stream, 20));
    OK(cuMemcpyDtoHAsync(data, device, WORDS * sizeof *data, stream));
    OK(launch_fill(stream, on_device(flag), 1, 2));
    await_flag(flag, pattern(2, 0));
    expect_at_once(data, WORDS, 1, NULL);
}

CONTRACT(a_download_does_not_overtake_the_one_before_it)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr device = device_words(WORDS);
    uint32_t *first = pinned_words(WORDS), *second = pinned_words(WORDS);
    for (uint32_t round = 1; round <= 4 * ROUNDS; round++) {
        size_t count = round % 2 == 0 ? WORDS : 16;
        OK(launch_fill(stream, device, WORDS / 8, round));
        OK(cuMemcpyDtoHAsync(first, device, ob_min(count, WORDS / 8) * sizeof *first, stream));
        OK(cuMemcpyDtoHAsync(second, device, WORDS * sizeof *second, stream));
        await_flag(second, pattern(round, 0));
        expect_at_once(first, ob_min(count, WORDS / 8), round, NULL);
        OK(cuStreamSynchronize(stream));
    }
}

CONTRACT(a_stream_sets_a_flag_amid_the_data_that_it_wrote)
{
    enum { COUNT = 1 << 16 };
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr device = device_words(COUNT);
    uint32_t *words = pinned_words(COUNT), *flag = &words[COUNT / 2];
    CUdeviceptr mapped = on_device(words), mapped_flag = mapped + COUNT / 2 * sizeof *flag;
    for (uint32_t round = 1; round <= ROUNDS; round++) {
        note("round %u", round);
        OK(launch_fill(stream, mapped, COUNT, round));
        OK(cuMemsetD32Async(device, round, 1, stream));
        OK(round % 3 == 0   ? cuStreamWriteValue32(stream, mapped_flag, round, 0)
           : round % 3 == 1 ? cuMemsetD32Async(mapped_flag, round, 1, stream)
                            : cuMemcpyDtoHAsync(flag, device, sizeof *flag, stream));
        await_flag(flag, round);
        expect_at_once(words, COUNT, round, flag);
        OK(cuStreamSynchronize(stream));
    }
}

CONTRACT(a_stream_waits_for_a_flag_amid_the_data_that_the_host_wrote)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr device = device_words(1);
    uint32_t *words = pinned_words(WORDS);
    CUdeviceptr mapped = on_device(words);
    OK(launch_add(stream, device, device, 1, 0));
    for (uint32_t round = 1; round <= ROUNDS; round++) {
        OK(cuStreamWaitValue32(stream, mapped + WORDS / 8 * sizeof *words, round, CU_STREAM_WAIT_VALUE_EQ));
        OK(launch_add(stream, device, mapped + (WORDS - 100) * sizeof *words, 1, 0));
        host_fill(words, WORDS, round);
        __atomic_store_n(&words[WORDS / 8], round, __ATOMIC_RELEASE);
        EQUAL(read_word(device, stream), pattern(round, WORDS - 100));
    }
}

/* Through Outboard this needs userfaultfd, with the right to handle the kernel's faults. */
SUBJECT(a_kernel_sets_a_flag_amid_the_data_that_it_wrote)
{
    CUfunction kernel = function_named("fill_then_flag_the_middle");
    for (size_t count = 64; count <= 1 << 16; count *= 32) {
        uint32_t *words = pinned_words(count);
        for (uint32_t round = 1; round <= 4 * ROUNDS; round++) {
            OK(launch(kernel, 1, 32, NULL, (void *[]){&words, &count, &round}));
            await_flag(&words[count / 2], round);
            expect_at_once(words, count, round, &words[count / 2]);
        }
    }
}

/* ---- Uploads behind all that can hold a stream ---- */

static void upload_while_held(void (*hold)(CUstream, CUdeviceptr word, uint32_t round), bool is_word_on_host)
{
    enum { COUNT = 1 << 16 };
    CUstream held = new_stream(CU_STREAM_NON_BLOCKING), follower = new_stream(CU_STREAM_NON_BLOCKING);
    CUstream opener = new_stream(CU_STREAM_NON_BLOCKING);
    CUevent event = new_event(CU_EVENT_DISABLE_TIMING);
    CUdeviceptr device = device_words(COUNT);
    uint32_t *source = pinned_words(COUNT), *flag = pinned_words(1), back[COUNT];
    CUdeviceptr word = is_word_on_host ? on_device(flag) : device_words(1);
    for (uint32_t round = 1; round <= 2; round++) {
        CUstream uploader = round == 1 ? held : follower;
        hold(held, word, round);
        OK(cuEventRecord(event, held));
        OK(cuStreamWaitEvent(follower, event, 0));
        OK(cuMemcpyHtoDAsync(device, source, sizeof back, uploader));
        usleep(20000); /* time to read it too early */
        host_fill(source, COUNT, round);
        if (is_word_on_host)
            __atomic_store_n(flag, round, __ATOMIC_RELEASE);
        else
            OK(cuStreamWriteValue32(opener, word, round, 0));
        OK(cuMemcpyDtoHAsync(back, device, sizeof back, uploader));
        OK(cuCtxSynchronize());
        PATTERN(back, COUNT, round, 0);
    }
}

static void hold_by_kernel(CUstream stream, CUdeviceptr word, uint32_t round)
{
    MUST(launch(function_named("await_word"), 1, 1, stream, (void *[]){&word, &round}));
}

static void hold_by_value(CUstream stream, CUdeviceptr word, uint32_t round)
{
    MUST(cuStreamWaitValue32(stream, word, round, CU_STREAM_WAIT_VALUE_EQ));
}

static void hold_by_graph(CUstream stream, CUdeviceptr word, uint32_t round)
{
    CUgraph graph;
    CUgraphExec exec;
    MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    hold_by_value(stream, word, round);
    MUST(cuStreamEndCapture(stream, &graph));
    MUST(cuGraphInstantiate(&exec, graph, 0));
    MUST(cuGraphLaunch(exec, stream));
}

CONTRACT(an_upload_reads_its_source_after_a_kernel_that_polls_the_host)
{
    upload_while_held(hold_by_kernel, true);
}

CONTRACT(an_upload_reads_its_source_after_a_wait_for_a_value)
{
    upload_while_held(hold_by_value, false);
}

CONTRACT(an_upload_reads_its_source_after_a_graph_that_waits_for_a_value)
{
    upload_while_held(hold_by_graph, false);
}

CONTRACT(an_upload_reads_what_a_download_wrote_through_another_mapping)
{
    const size_t size = WORDS / 4 * sizeof(uint32_t);
    int file = memfd_create("aliased", MFD_CLOEXEC);
    EQUAL(ftruncate(file, (off_t)size), 0);
    void *views[2];
    for (int i = 0; i < 2; i++) {
        views[i] = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        MUST(cuMemHostRegister(views[i], size, 0));
    }
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr from = device_words(WORDS / 4), to = device_words(WORDS / 4);
    OK(launch_stall(stream, 20));
    OK(launch_fill(stream, from, WORDS / 4, 5));
    OK(cuMemcpyDtoHAsync(views[0], from, size, stream));
    OK(cuMemcpyHtoDAsync(to, views[1], size, stream));
    EQUAL(read_word(to + size - sizeof(uint32_t), stream), pattern(5, WORDS / 4 - 1));
}

CONTRACT(an_upload_into_an_idle_stream_does_not_wait_for_anothers_host_function)
{
    CUstream held = new_stream(CU_STREAM_NON_BLOCKING), idle = new_stream(CU_STREAM_NON_BLOCKING);
    CUdeviceptr device = device_words(1);
    uint32_t *source = pinned_words(1);
    *source = 7;
    close_gate(held);
    OK(cuMemcpyHtoDAsync(device, source, sizeof *source, idle));
    EQUAL(read_word(device, idle), 7);
    open_gate();
    OK(cuStreamSynchronize(held));
}
