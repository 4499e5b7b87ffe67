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
