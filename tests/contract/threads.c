/* Many threads at once. */
#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

#include "contract.h"

static void on_threads(uintptr_t count, void *(*run)(void *))
{
    pthread_t threads[8];
    for (uintptr_t i = 0; i < count; i++)
        if (!EQUAL(pthread_create(&threads[i], NULL, run, (void *)i), 0))
            exit(EXIT_FAILURE);
    for (uintptr_t i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
}

static void *work_alone(void *index)
{
    enum { WORDS = 3000 };
    uint32_t host[WORDS];
    MUST(cuCtxSetCurrent(primary));
    for (uint32_t round = 0; round < 25; round++) {
        uint32_t seed = (uintptr_t)index * 100 + round;
        CUstream stream = round % 2 == 0 ? new_stream(CU_STREAM_NON_BLOCKING) : CU_STREAM_PER_THREAD;
        CUevent done = new_event(CU_EVENT_DISABLE_TIMING);
        CUdeviceptr device = device_words(WORDS);
        host_fill(host, WORDS, seed);
        OK(cuMemcpyHtoDAsync(device, host, sizeof host, stream));
        OK(launch_add(stream, device, device, WORDS, 3));
        OK(cuEventRecord(done, stream));
        OK(cuEventSynchronize(done));
        OK(cuMemcpyDtoH(host, device, sizeof host));
        PATTERN(host, WORDS, seed, 3);
        OK(cuEventDestroy(done));
        OK(cuMemFree(device));
        if (round % 2 == 0)
            OK(cuStreamDestroy(stream));
    }
    return NULL;
}

CONTRACT(threads_work_side_by_side)
{
    on_threads(8, work_alone);
}

enum { TURNS = 2000 };
static sem_t turns[2];
static CUstream shared_stream;
static CUdeviceptr state;

static void *take_turns(void *index)
{
    uintptr_t me = (uintptr_t)index;
    MUST(cuCtxSetCurrent(primary));
    for (uint32_t turn = me; turn < TURNS; turn += 2) {
        sem_wait(&turns[me]);
        OK(launch_fold(shared_stream, state, turn));
        sem_post(&turns[1 - me]);
    }
    return NULL;
}

CONTRACT(calls_from_two_threads_keep_their_order)
{
    shared_stream = new_stream(CU_STREAM_NON_BLOCKING);
    state = device_words(1);
    sem_init(&turns[0], 0, 1);
    sem_init(&turns[1], 0, 0);
    on_threads(2, take_turns);
    uint32_t wanted = 0;
    for (uint32_t turn = 0; turn < TURNS; turn++)
        wanted = wanted * 31 + turn;
    EQUAL(read_word(state, shared_stream), wanted);
}

static void *wait_or_work(void *index)
{
    MUST(cuCtxSetCurrent(primary));
    if ((uintptr_t)index == 0) {
        OK(cuStreamSynchronize(shared_stream));
    } else if ((uintptr_t)index == 1) {
        OK(cuCtxSynchronize());
    } else {
        usleep(50000); /* lets the others start waiting */
        OK(launch_fold(CU_STREAM_PER_THREAD, state, 1));
        EQUAL(read_word(state, CU_STREAM_PER_THREAD), 1);
        open_gate();
    }
    return NULL;
}

CONTRACT(a_waiting_thread_stalls_no_other)
{
    shared_stream = new_stream(CU_STREAM_NON_BLOCKING);
    state = device_words(1);
    close_gate(shared_stream);
    OK(launch_fold(shared_stream, state, 2));
    on_threads(3, wait_or_work);
    EQUAL(read_word(state, NULL), 33);
}

static void queue_and_leave(void *id)
{
    OK(cuCtxSetCurrent(primary));
    OK(cuStreamGetId(CU_STREAM_PER_THREAD, id));
    OK(launch_stall(CU_STREAM_PER_THREAD, 20));
    OK(launch_fold(CU_STREAM_PER_THREAD, state, 6));
}

CONTRACT(a_threads_own_stream_outlives_it)
{
    unsigned long long own = 0, other = 0;
    state = device_words(1);
    OK(cuStreamGetId(CU_STREAM_PER_THREAD, &own));
    on_another_thread(queue_and_leave, &other);
    HOLDS(own != other);
    OK(cuCtxSynchronize());
    EQUAL(read_word(state, NULL), 6);
}

static void *retain_use_and_release(void *index)
{
    unsigned seed = (uintptr_t)index;
    for (int round = 0; round < 150 && !any_failure(); round++) {
        CUcontext context;
        CUdeviceptr memory;
        MUST(cuDevicePrimaryCtxRetain(&context, 0));
        MUST(cuCtxSetCurrent(context));
        MUST(cuMemAlloc(&memory, 4096));
        OK(cuMemsetD8(memory, 1, 4096));
        OK(cuMemFree(memory));
        OK(cuCtxSetCurrent(NULL));
        OK(cuDevicePrimaryCtxRelease(0));
        usleep(rand_r(&seed) % 1000);
    }
    return NULL;
}

/* A real context takes too long to make. */
SUBJECT_BEFORE_INIT(threads_retain_and_release_the_primary_context)
{
    MUST(cuInit(0));
    on_threads(2, retain_use_and_release);
}

static void do_nothing(void *unused)
{
    (void)unused;
}

static atomic_bool should_stop;
static atomic_long posted;

static void *fill_the_queue(void *unused)
{
    MUST(cuCtxSetCurrent(primary));
    while (!should_stop && OK(cuMemsetD8Async(state, 1, 4, shared_stream)))
        posted++;
    return unused;
}

static CUstream doomed;

static void *ask_or_destroy(void *index)
{
    MUST(cuCtxSetCurrent(primary));
    if ((uintptr_t)index < 4) {
        OK(cuMemGetInfo(&(size_t){0}, &(size_t){0}));
    } else if ((uintptr_t)index == 4) {
        usleep(100000);
        OK(cuStreamDestroy(doomed));
    } else {
        usleep(400000);
        should_stop = true;
        open_gate();
    }
    return NULL;
}

/* Each waited call holds the doomed stream for its host function, while there is no room for a command. */
SUBJECT(a_stream_is_destroyed_while_the_queue_is_full)
{
    pthread_t filler;
    shared_stream = new_stream(CU_STREAM_DEFAULT);
    doomed = new_stream(CU_STREAM_NON_BLOCKING);
    state = device_words(1);
    close_gate(shared_stream);
    OK(cuLaunchHostFunc(doomed, do_nothing, NULL));
    pthread_create(&filler, NULL, fill_the_queue, NULL);
    for (long seen = -1; seen != posted; usleep(300000))
        seen = posted;
    on_threads(6, ask_or_destroy);
    pthread_join(filler, NULL);
    EQUAL(read_word(state, shared_stream), 0x01010101);
}

static void make_and_drop_a_graph(CUstream stream, CUdeviceptr words)
{
    CUgraph graph;
    CUgraphExec exec;
    CUgraphNode node;
    CUDA_MEMSET_NODE_PARAMS fill = {.dst = words, .value = 9, .elementSize = 4, .width = 1, .height = 1};
    MUST(cuGraphCreate(&graph, 0));
    OK(cuGraphAddMemsetNode(&node, graph, NULL, 0, &fill, primary));
    OK(cuGraphAddHostNode(&node, graph, &node, 1, &(CUDA_HOST_NODE_PARAMS){do_nothing, NULL}));
    MUST(cuGraphInstantiate(&exec, graph, 0));
    OK(cuGraphDestroy(graph));
    OK(cuGraphLaunch(exec, stream));
    OK(cuGraphExecDestroy(exec));
    EQUAL(read_word(words, stream), 9);
}

static void load_and_unload(CUstream stream, CUdeviceptr words)
{
    CUmodule own;
    CUfunction fold;
    MUST(cuModuleLoadData(&own, kernel_image));
    MUST(cuModuleGetFunction(&fold, own, "fold"));
    OK(launch(fold, 1, 1, stream, (void *[]){&words, &(uint32_t){4}}));
    EQUAL(read_word(words, stream), 4);
    OK(cuModuleUnload(own));
}

static void use_host_memory(CUstream stream, CUdeviceptr words)
{
    uint32_t *pinned = pinned_words(2);
    OK(cuMemcpyDtoHAsync(pinned, words, sizeof *pinned, stream));
    OK(launch_fold(stream, (uintptr_t)&pinned[1], 5));
    OK(cuStreamSynchronize(stream));
    EQUAL(pinned[1], 5);
    OK(cuMemFreeHost(pinned));
}

static void use_a_pool(CUstream stream, CUdeviceptr words)
{
    CUdeviceptr pooled;
    MUST(cuMemAllocAsync(&pooled, 4, stream));
    OK(cuMemsetD32Async(pooled, 6, 1, stream));
    OK(cuMemcpyDtoDAsync(words, pooled, 4, stream));
    OK(cuMemFreeAsync(pooled, stream));
    EQUAL(read_word(words, stream), 6);
}

static void *make_and_destroy(void *index)
{
    void (*const kinds[])(CUstream, CUdeviceptr) = {make_and_drop_a_graph, load_and_unload, use_host_memory,
                                                    use_a_pool};
    MUST(cuCtxSetCurrent(primary));
    for (uintptr_t round = 0; round < 16; round++) {
        CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
        CUdeviceptr words = device_words(round % 2 == 0 ? 1 : 1 << 19);
        kinds[(round + (uintptr_t)index) % OB_COUNT(kinds)](stream, words);
        OK(cuLaunchHostFunc(stream, do_nothing, NULL));
        OK(cuStreamDestroy(stream));
        OK(cuMemFree(words));
    }
    return NULL;
}

CONTRACT(threads_make_and_destroy_objects_of_each_kind)
{
    on_threads(6, make_and_destroy);
}
