/* Programs whose time goes to known causes, for tests/cli/test_stats.py. */
#include <poll.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/random.h>
#include <unistd.h>

#include "contract.h"

SUBJECT(a_stall_and_a_pause)
{
    usleep(200000);
    OK(launch_stall(NULL, 0));
    OK(launch_stall(NULL, 400));
    OK(cuCtxSynchronize());
}

SUBJECT(a_long_copy_each_way)
{
    enum { SIZE = 8 << 20 };
    static uint8_t sent[SIZE], received[SIZE];
    for (ssize_t done = 0, size = 1; done < SIZE && size > 0; done += size) /* so that they do not compress */
        HOLDS((size = getrandom(sent + done, (size_t)(SIZE - done), 0)) > 0);
    CUdeviceptr words = device_words(SIZE / 4);
    OK(cuMemcpyHtoD(words, sent, SIZE));
    read_word(words, NULL);
    OK(cuMemcpyDtoH(received, words, SIZE));
    SAME_BYTES(received, sent, SIZE);
}

/* ---- Ways to wait outside any call. Each runs 20 steps. ---- */

enum { STEPS = 20 };

static void post(void *semaphore)
{
    sem_post(semaphore);
}

static void wait_for_host_functions(unsigned stall, bool sleeps_anyway)
{
    static sem_t done;
    sem_init(&done, 0, 0);
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    for (int step = 0; step < STEPS; step++) {
        OK(launch_stall(stream, stall));
        OK(cuLaunchHostFunc(stream, post, &done));
        if (sleeps_anyway)
            usleep(100000);
        sem_wait(&done);
    }
}

SUBJECT(sleeps_until_host_functions)
{
    wait_for_host_functions(0, false);
}

SUBJECT(sleeps_until_slow_kernels)
{
    wait_for_host_functions(80, false);
}

static void doze(int signal_number)
{
    (void)signal_number;
    poll(NULL, 0, 200);
}

/* The last round trip before them seems ten times as long as the link's, as after a lost packet. */
SUBJECT(sleeps_until_slow_kernels_after_a_hiccup)
{
    OK(launch_stall(NULL, 0));
    OK(cuCtxSynchronize());
    OK(launch_stall(NULL, 0));
    signal(SIGALRM, doze);
    ualarm(5000, 0);
    OK(cuCtxSynchronize());
    wait_for_host_functions(80, false);
}

SUBJECT(sleeps_past_host_functions)
{
    wait_for_host_functions(0, true);
}

SUBJECT(polls_events)
{
    CUevent event = new_event(CU_EVENT_DISABLE_TIMING);
    for (int step = 0; step < STEPS; step++) {
        OK(launch_stall(NULL, 0));
        OK(cuEventRecord(event, NULL));
        while (cuEventQuery(event) == CUDA_ERROR_NOT_READY)
            usleep(50);
    }
}

static void do_nothing(void *unused)
{
    (void)unused;
}

SUBJECT(synchronizes_behind_host_functions)
{
    for (int step = 0; step < STEPS; step++) {
        OK(cuLaunchHostFunc(NULL, do_nothing, NULL));
        OK(launch_stall(NULL, 0));
    }
    OK(cuCtxSynchronize());
}
