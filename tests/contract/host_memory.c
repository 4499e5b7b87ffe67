/* Host memory that kernels and streams reach in place. */
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include "contract.h"

enum { WORDS = 40000, PAGE = 4096 }; /* enough words to be watched by the page */

/* Makes no CUDA call. */
static bool becomes(const uint32_t *word, uint32_t wanted)
{
    for (int waited = 0; __atomic_load_n(word, __ATOMIC_ACQUIRE) != wanted && waited < 50000; waited++)
        usleep(200);
    return EQUAL(*word, wanted);
}

static uint32_t *managed_words(size_t count)
{
    CUdeviceptr words;
    MUST(cuMemAllocManaged(&words, count * 4, CU_MEM_ATTACH_GLOBAL));
    return memset((void *)words, 0, count * 4);
}

static uint32_t *map_pages(size_t size, int sharing)
{
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
    HOLDS(memory != MAP_FAILED);
    return memory;
}

static void talk_to_a_kernel(uint32_t *(*allocate)(size_t), bool destroy_stream)
{
    uint32_t *question = allocate(1), *answered = allocate(1), *sum = allocate(1000), *data = allocate(2000);
    size_t count = 2000;
    uint32_t rounds = 6;
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    OK(launch(function_named("answer_questions"), 1, 1, stream,
              (void *[]){&question, &data, &count, &sum, &answered, &rounds}));
    if (destroy_stream)
        OK(cuStreamDestroy(stream));
    for (uint32_t round = 1; round <= rounds; round++) {
        usleep(round == 3 ? 150000 : 0); /* long enough to look idle */
        host_fill(data, count, round);
        uint32_t total = 0;
        for (size_t i = 0; i < count; i++)
            total += data[i];
        __atomic_store_n(question, round, __ATOMIC_RELEASE);
        if (!becomes(answered, round))
            break;
        EQUAL(*sum, total);
    }
    OK(cuCtxSynchronize());
}

CONTRACT(a_host_and_a_running_kernel_talk_through_pinned_memory)
{
    talk_to_a_kernel(pinned_words, false);
}

CONTRACT(a_host_and_a_running_kernel_talk_through_managed_memory)
{
    talk_to_a_kernel(managed_words, false);
}

CONTRACT(a_kernel_is_heard_after_its_stream_is_destroyed)
{
    talk_to_a_kernel(pinned_words, true);
}

CONTRACT(streams_wait_for_and_write_host_words)
{
    uint32_t *words = pinned_words(8);
    CUdeviceptr at = (CUdeviceptr)words;
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    OK(cuStreamWaitValue32(stream, at, 5, CU_STREAM_WAIT_VALUE_GEQ));
    OK(cuStreamWriteValue32(stream, at + 4, 7, 0));
    OK(cuStreamWaitValue64(stream, at + 8, UINT64_C(1) << 32, CU_STREAM_WAIT_VALUE_EQ));
    OK(cuStreamWriteValue64(stream, at + 16, UINT64_C(9) << 32 | 8, 0));
    RETURNS(cuStreamQuery(stream), CUDA_ERROR_NOT_READY);
    EQUAL(words[1], 0);
    __atomic_store_n(&words[0], 6, __ATOMIC_RELEASE);
    becomes(&words[1], 7);
    EQUAL(words[5], 0);
    __atomic_store_n(&words[3], 1, __ATOMIC_RELEASE);
    becomes(&words[5], 9);
    EQUAL(words[4], 8);
    RETURNS(cuStreamWriteValue32(stream, at + 1, 1, 0), CUDA_ERROR_INVALID_VALUE);
    OK(cuStreamSynchronize(stream));
}

CONTRACT(a_batch_of_stream_operations_runs_in_order)
{
    uint32_t *gate = pinned_words(1), *host = pinned_words(2);
    CUdeviceptr device = device_words(1);
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUstreamBatchMemOpParams batch[] = {
        {.writeValue = {CU_STREAM_MEM_OP_WRITE_VALUE_32, (CUdeviceptr)host, {.value = 1}, 0, 0}},
        {.waitValue = {CU_STREAM_MEM_OP_WAIT_VALUE_32, (CUdeviceptr)gate, {.value = 3}, CU_STREAM_WAIT_VALUE_EQ, 0}},
        {.writeValue = {CU_STREAM_MEM_OP_WRITE_VALUE_32, device, {.value = 4}, 0, 0}},
        {.writeValue = {CU_STREAM_MEM_OP_WRITE_VALUE_32, (CUdeviceptr)(host + 1), {.value = 2}, 0, 0}},
    };
    OK(cuStreamBatchMemOp(stream, OB_COUNT(batch), batch, 0));
    becomes(&host[0], 1);
    EQUAL(host[1], 0);
    __atomic_store_n(gate, 3, __ATOMIC_RELEASE);
    EQUAL(read_word(device, stream), 4);
    EQUAL(host[1], 2);
}

CONTRACT(a_kernel_sees_a_download_that_was_queued_before_it)
{
    uint32_t *staged = pinned_words(WORDS), *result = pinned_words(WORDS);
    CUdeviceptr device = device_words(WORDS);
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    for (uint32_t round = 1; round <= 2; round++) {
        OK(launch_stall(stream, 30));
        OK(launch_fill(stream, device, WORDS, round));
        OK(cuMemcpyDtoHAsync(staged, device, WORDS * 4, stream));
        OK(launch_add(stream, (CUdeviceptr)result, (CUdeviceptr)staged, WORDS, 3));
        OK(cuStreamSynchronize(stream));
        PATTERN(staged, WORDS, round, 0);
        PATTERN(result, WORDS, round, 3);
    }
}

static void increment_all(void *words)
{
    for (size_t i = 0; i < WORDS; i++)
        ((uint32_t *)words)[i]++;
}

CONTRACT(host_functions_and_events_see_what_kernels_wrote)
{
    uint32_t *words = managed_words(WORDS);
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUevent event = new_event(CU_EVENT_DISABLE_TIMING);
    OK(launch_fill(stream, (CUdeviceptr)words, WORDS, 1));
    OK(cuLaunchHostFunc(stream, increment_all, words));
    OK(launch_add(stream, (CUdeviceptr)words, (CUdeviceptr)words, WORDS, 10));
    OK(cuEventRecord(event, stream));
    while (cuEventQuery(event) == CUDA_ERROR_NOT_READY)
        usleep(10);
    PATTERN(words, WORDS, 1, 11);
}

CONTRACT(copies_and_memsets_reach_managed_memory)
{
    static uint32_t pageable[WORDS];
    uint32_t *first = managed_words(WORDS), *second = managed_words(WORDS), *pinned = pinned_words(WORDS);
    host_fill(pageable, WORDS, 2);
    OK(cuMemcpy((CUdeviceptr)first, (CUdeviceptr)pageable, WORDS * 4));
    OK(cuMemcpy((CUdeviceptr)second, (CUdeviceptr)first, WORDS * 4));
    OK(cuCtxSynchronize());
    PATTERN(second, WORDS, 2, 0);
    host_fill(second, WORDS, 3);
    OK(cuMemcpy((CUdeviceptr)pinned, (CUdeviceptr)second, WORDS * 4));
    PATTERN(pinned, WORDS, 3, 0);
    OK(cuMemsetD32((CUdeviceptr)(first + 1), 77, 1));
    OK(cuCtxSynchronize());
    SAME_BYTES(first, ((uint32_t[]){pattern(2, 0), 77, pattern(2, 2)}), 12);
    RETURNS(cuMemFree((CUdeviceptr)(first + 1)), CUDA_ERROR_INVALID_VALUE);
    OK(cuMemFree((CUdeviceptr)first));
    RETURNS(cuMemFree((CUdeviceptr)first), CUDA_ERROR_INVALID_VALUE);
}

/* Making and freeing managed memory exchanges no bytes when the device is idle, and must lose none. */
CONTRACT(writes_survive_the_coming_and_going_of_other_memory)
{
    uint32_t *kept = managed_words(WORDS), *registered = map_pages(WORDS * 4, MAP_PRIVATE);
    CUdeviceptr mapped;
    MUST(cuMemHostRegister(registered, WORDS * 4, CU_MEMHOSTREGISTER_DEVICEMAP));
    MUST(cuMemHostGetDevicePointer(&mapped, registered, 0));
    MUST(cuCtxSynchronize());
    host_fill(kept, WORDS, 7);
    OK(cuMemFree((CUdeviceptr)managed_words(1)));
    OK(launch_add(NULL, mapped, (CUdeviceptr)kept, WORDS, 3));
    OK(cuCtxSynchronize());
    OK(cuMemHostUnregister(registered));
    PATTERN(registered, WORDS, 7, 3);
}

CONTRACT(a_page_is_registered_in_parts_again_and_again)
{
    uint32_t *page = map_pages(PAGE, MAP_PRIVATE), *left = page + 3, *right = page + 13;
    MUST(cuMemHostRegister(left, 40, CU_MEMHOSTREGISTER_DEVICEMAP));
    for (uint32_t round = 1; round <= 3; round++) {
        memset(right, 0, 40);
        MUST(cuMemHostRegister(right, 40, CU_MEMHOSTREGISTER_DEVICEMAP));
        OK(launch_add(NULL, (CUdeviceptr)left, (CUdeviceptr)right, 10, round));
        OK(launch_fill(NULL, (CUdeviceptr)right, 10, round));
        OK(cuCtxSynchronize());
        OK(cuMemHostUnregister(right));
        EQUAL(left[9], round);
        PATTERN(right, 10, round, 0);
        EQUAL(page[2] | page[23], 0);
    }
}

CONTRACT(a_kernel_reaches_the_registered_neighbour_on_its_page)
{
    uint32_t *page = map_pages(PAGE, MAP_PRIVATE), *result = pinned_words(30);
    host_fill(page, 30, 1);
    MUST(cuMemHostRegister(page, 40, 0));
    MUST(cuMemHostRegister(page + 10, 40, 0));
    OK(launch_add(NULL, (CUdeviceptr)result, (CUdeviceptr)page, 20, 0));
    MUST(cuMemHostRegister(page + 20, 40, 0));
    OK(launch_add(NULL, (CUdeviceptr)result, (CUdeviceptr)page, 30, 1));
    OK(cuCtxSynchronize());
    PATTERN(result, 30, 1, 1);
}

CONTRACT(a_kernel_sees_writes_through_another_mapping)
{
    uint32_t *words = map_pages(WORDS * 4, MAP_SHARED), *result = pinned_words(WORDS);
    uint32_t *other_view = mremap(words, 0, WORDS * 4, MREMAP_MAYMOVE);
    MUST(cuMemHostRegister(words, WORDS * 4, 0));
    for (uint32_t round = 1; round <= 3; round++) {
        host_fill(other_view != MAP_FAILED ? other_view : words, WORDS, round); /* some sandboxes refuse */
        OK(launch_add(NULL, (CUdeviceptr)result, (CUdeviceptr)words, WORDS, 1));
        OK(cuCtxSynchronize());
        PATTERN(result, WORDS, round, 1);
    }
}

static char *guarded_page;
static volatile sig_atomic_t faults;

static void lift_guard(int number)
{
    (void)number;
    faults++;
    // NOLINTNEXTLINE(bugprone-signal-handler,cert-sig30-c): a bare system call
    mprotect(guarded_page, PAGE, PROT_READ | PROT_WRITE);
}

CONTRACT(a_segv_handler_sees_only_the_programs_own_faults)
{
    guarded_page = (char *)map_pages(PAGE, MAP_PRIVATE);
    mprotect(guarded_page, PAGE, PROT_NONE);
    signal(SIGSEGV, lift_guard);
    uint32_t *words = managed_words(WORDS);
    for (uint32_t round = 1; round <= 2; round++) {
        host_fill(words, WORDS, round);
        OK(launch_add(NULL, (CUdeviceptr)words, (CUdeviceptr)words, WORDS, 1));
        OK(cuCtxSynchronize());
        PATTERN(words, WORDS, round, 1);
    }
    *(volatile char *)guarded_page = 1;
    EQUAL(faults, 1);
}

CONTRACT(registered_memory_starts_afresh_after_a_reset)
{
    uint32_t *words = map_pages(WORDS * 4, MAP_PRIVATE);
    for (uint32_t round = 1; round <= 2; round++) {
        MUST(cuMemHostRegister(words, WORDS * 4, 0));
        OK(launch_fill(NULL, (CUdeviceptr)words, WORDS, round));
        OK(launch_fill(NULL, (CUdeviceptr)managed_words(10), 10, round));
        OK(cuCtxSynchronize());
        PATTERN(words, WORDS, round, 0);
        MUST(cuDevicePrimaryCtxReset(0));
        set_up();
    }
}

static void step_managed_variables(CUfunction step, CUdeviceptr total, CUdeviceptr increment)
{
    EQUAL(*(uint32_t *)total, 40);
    OK(launch(step, 1, 1, NULL, NULL));
    OK(cuCtxSynchronize());
    EQUAL(*(uint32_t *)total, 42);
    *(uint32_t *)increment = 100;
    OK(launch(step, 1, 1, NULL, NULL));
    OK(cuCtxSynchronize());
    EQUAL(*(uint32_t *)total, 142);
    unsigned managed = 0;
    OK(cuPointerGetAttribute(&managed, CU_POINTER_ATTRIBUTE_IS_MANAGED, total));
    EQUAL(managed, 1);
}

CONTRACT(managed_variables_of_a_module_are_used_in_place)
{
    CUdeviceptr total, increment;
    size_t size;
    MUST(cuModuleGetGlobal(&total, &size, module, "managed_total"));
    MUST(cuModuleGetGlobal(&increment, NULL, module, "managed_step"));
    EQUAL(size, 4);
    step_managed_variables(function_named("step_managed_total"), total, increment);
    OK(cuModuleUnload(module));
    EQUAL(read_word(device_words(1), NULL), 0);
}

CONTRACT(managed_variables_of_a_library_are_used_in_place)
{
    CUlibrary library;
    CUkernel step;
    CUdeviceptr total, increment;
    MUST(cuLibraryLoadData(&library, kernel_image, NULL, NULL, 0, NULL, NULL, 0));
    MUST(cuLibraryGetManaged(&total, NULL, library, "managed_total"));
    MUST(cuLibraryGetManaged(&increment, NULL, library, "managed_step"));
    MUST(cuLibraryGetKernel(&step, library, "step_managed_total"));
    step_managed_variables((CUfunction)step, total, increment);
    OK(cuLibraryUnload(library));
    EQUAL(read_word(device_words(1), NULL), 0);
}

/* ---- For test_host_memory.py ---- */

SUBJECT(a_kernel_reaches_pinned_memory_by_a_hidden_address)
{
    uint32_t *word = pinned_words(1), value = 9;
    uint64_t disguised = ~(uintptr_t)word;
    OK(launch(function_named("write_through_disguise"), 1, 1, NULL, (void *[]){&disguised, &value}));
    OK(cuCtxSynchronize());
    EQUAL(*word, 9);
}

SUBJECT(steps_in_host_memory)
{
    uint32_t *managed = managed_words(WORDS), *pinned = pinned_words(WORDS), *flag = pinned_words(1);
    uint32_t steps = steps_or(0);
    for (uint32_t step = 1; step <= steps; step++) {
        host_fill(managed, WORDS, step);
        OK(cuMemPrefetchAsync((CUdeviceptr)managed, WORDS * 4, (CUmemLocation){CU_MEM_LOCATION_TYPE_DEVICE, 0}, 0,
                              NULL));
        OK(launch_add(NULL, (CUdeviceptr)pinned, (CUdeviceptr)managed, WORDS, 1));
        OK(cuStreamWriteValue32(NULL, (CUdeviceptr)flag, step, 0));
        OK(cuStreamSynchronize(NULL));
        PATTERN(pinned, WORDS, step, 1);
        EQUAL(*flag, step);
    }
}

/* Never synchronizes, so only Outboard can find out that the work is over. Ends with its standard input. */
SUBJECT(rests_after_work_in_host_memory)
{
    uint32_t *words = managed_words(WORDS);
    OK(launch_fill(NULL, (CUdeviceptr)words, WORDS / 2, 1));
    OK(launch_fill(new_stream(CU_STREAM_NON_BLOCKING), (CUdeviceptr)(words + WORDS / 2), WORDS / 2, 2));
    becomes(&words[WORDS - 1], pattern(2, WORDS / 2 - 1));
    printf("%d\n", (int)getpid());
    fflush(stdout);
    EQUAL(getchar(), EOF);
}
