/* Living in a process: fork, exit, signals, and what Outboard's client must not touch. */
#include <dirent.h>
#include <limits.h>
#include <signal.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "contract.h"

static void expect_clean_exit(pid_t child)
{
    int status = -1;
    EQUAL(waitpid(child, &status, 0), child);
    EQUAL(status, 0);
}

static void expect_a_working_device(void)
{
    CUdeviceptr state = device_words(1);
    OK(launch_fold(NULL, state, 5));
    EQUAL(read_word(state, NULL), 5);
}

CONTRACT(a_forked_child_is_refused_and_disturbs_nothing)
{
    CUdeviceptr state = device_words(1), address;
    OK(launch_stall(NULL, 50));
    OK(launch_fold(NULL, state, 1));
    pid_t child = fork();
    if (child == 0) {
        alarm(20);
        RETURNS(cuMemAlloc(&address, 4), CUDA_ERROR_NOT_INITIALIZED);
        RETURNS(launch_fold(NULL, state, 9), CUDA_ERROR_NOT_INITIALIZED);
        RETURNS(cuMemFree(state), CUDA_ERROR_NOT_INITIALIZED);
        RETURNS(cuInit(0), CUDA_ERROR_NOT_INITIALIZED);
        exit(any_failure());
    }
    expect_clean_exit(child);
    OK(launch_fold(NULL, state, 2));
    EQUAL(read_word(state, NULL), 33);
}

CONTRACT_BEFORE_INIT(a_child_forked_before_init_starts_afresh)
{
    int version;
    OK(cuDriverGetVersion(&version));
    pid_t child = fork();
    set_up();
    expect_a_working_device();
    if (child == 0)
        exit(any_failure());
    expect_clean_exit(child);
    expect_a_working_device();
}

CONTRACT(exit_with_work_in_flight)
{
    enum { WORDS = 1 << 18 };
    CUdeviceptr device = device_words(WORDS);
    uint32_t *host = pinned_words(WORDS);
    OK(launch_stall(NULL, 100));
    OK(cuMemcpyDtoHAsync(host, device, WORDS * 4, NULL));
}

static void ignore(int number)
{
    (void)number;
}

CONTRACT(signals_do_not_cut_waits_short)
{
    CUdeviceptr state = device_words(1);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL);
    for (uint32_t round = 1; round <= 5; round++) {
        OK(launch_stall(NULL, 20));
        OK(cuMemsetD32Async(state, round, 1, NULL));
        EQUAL(read_word(state, NULL), round);
    }
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
}

CONTRACT_OF_OUTBOARD(the_client_never_touches_a_driver)
{
    expect_a_working_device();
    char line[PATH_MAX];
    int own_mappings = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    DIR *descriptors = opendir("/proc/self/fd");
    if (maps == NULL || descriptors == NULL)
        abort();
    while (fgets(line, sizeof line, maps) != NULL) {
        note("%.150s", line);
        bool own = strstr(line, "/lib/outboard/") != NULL;
        own_mappings += own;
        HOLDS(own || (!strstr(line, "libcuda.so") && !strstr(line, "libnvidia") && !strstr(line, "/dev/nvidia")));
    }
    HOLDS(own_mappings > 0);
    for (const struct dirent *entry; (entry = readdir(descriptors)) != NULL;) {
        memset(line, 0, sizeof line);
        if (readlinkat(dirfd(descriptors), entry->d_name, line, sizeof line - 1) > 0) {
            note("%.150s", line);
            HOLDS(strstr(line, "/dev/nvidia") == NULL);
        }
    }
    fclose(maps);
    closedir(descriptors);
}

#define REFUSED(call) HOLDS((call) != CUDA_SUCCESS)

static void expect_refusals(void *stream, void *event, void *function, void *loaded, void *context)
{
    int value;
    CUfunction found;
    REFUSED(cuStreamSynchronize(stream));
    REFUSED(cuStreamQuery(stream));
    REFUSED(launch(function_named("nothing"), 1, 1, stream, NULL));
    REFUSED(cuStreamDestroy(stream));
    REFUSED(cuEventRecord(event, NULL));
    REFUSED(cuEventQuery(event));
    REFUSED(cuStreamWaitEvent(NULL, event, 0));
    REFUSED(cuEventDestroy(event));
    REFUSED(launch(function, 1, 1, NULL, NULL));
    REFUSED(cuFuncGetAttribute(&value, CU_FUNC_ATTRIBUTE_NUM_REGS, function));
    REFUSED(cuModuleGetFunction(&found, loaded, "nothing"));
    REFUSED(cuModuleUnload(loaded));
    REFUSED(cuCtxDestroy(context));
    REFUSED(cuGraphLaunch(context, NULL));
    expect_a_working_device();
}

CONTRACT_OF_OUTBOARD(bad_handles_are_refused)
{
    CUstream stream = new_stream(CU_STREAM_DEFAULT);
    CUevent event = new_event(CU_EVENT_DEFAULT);
    CUcontext context;
    CUmodule loaded;
    CUfunction function;
    MUST(cuModuleLoadData(&loaded, kernel_image));
    MUST(cuModuleGetFunction(&function, loaded, "nothing"));
    OK(launch(function, 1, 1, stream, NULL));
    MUST(cuCtxCreate(&context, NULL, 0, 0));
    OK(cuCtxDestroy(context));

    note("of the wrong kind");
    expect_refusals(event, stream, loaded, function, stream);
    void *garbage[] = {(void *)3, (void *)0x1234567, (void *)UINTPTR_MAX, &context};
    for (size_t i = 0; i < OB_COUNT(garbage); i++) {
        note("garbage %zu", i);
        expect_refusals(garbage[i], garbage[i], garbage[i], garbage[i], garbage[i]);
    }
    note("stale");
    OK(cuStreamDestroy(stream));
    OK(cuEventDestroy(event));
    OK(cuModuleUnload(loaded));
    expect_refusals(stream, event, function, loaded, context);
}
