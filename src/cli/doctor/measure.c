#include "cli/doctor/measure.h"

#include <cuda.h>
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "job/environment.h"
#include "supervisor/process/spawn.h"

enum { MOST_TRIPS = 201, FEWEST_TRIPS = 5, PATIENCE_SECONDS = 90 };
#define SMALLEST_COPY ((size_t)512 << 10)
#define LARGEST_COPY ((size_t)128 << 20)
#define LONG_ENOUGH 0.4 /* seconds */

static void *library;
static ob_measures *found; /* shared with the parent */

static _Noreturn void fail(const char *what, const char *why)
{
    snprintf(found->failure, sizeof found->failure, "%s %s", what, why);
    exit(EXIT_FAILURE);
}

static void *look_up(const char *name)
{
    void *function = dlsym(library, name);
    if (function == NULL)
        fail("the client library lacks", name);
    return function;
}

#define FUNCTION(name) ((__typeof__(name) *)look_up(#name))
#define CALL(name, ...) check(FUNCTION(name)(__VA_ARGS__), #name " gave")

static void check(CUresult result, const char *what)
{
    const char *name = "an unknown error";
    if (result != CUDA_SUCCESS) {
        FUNCTION(cuGetErrorName)(result, &name);
        fail(what, name != NULL ? name : "an unknown error");
    }
}

static double seconds_since(int64_t start)
{
    return (double)(ob_now() - start) / OB_SECOND;
}

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double time_round_trip(CUdeviceptr memory)
{
    double times[MOST_TRIPS];
    size_t count = 0;
    for (int64_t began = ob_now();
         count < MOST_TRIPS && (count < FEWEST_TRIPS || seconds_since(began) < LONG_ENOUGH);) {
        int64_t start = ob_now();
        CALL(cuMemcpyDtoH_v2, &(uint32_t){0}, memory, sizeof(uint32_t));
        times[count++] = seconds_since(start);
    }
    qsort(times, count, sizeof *times, compare);
    return times[count / 2];
}

/* Bytes that neither compress nor repeat, so the figures are the link's own. */
static void fill(uint64_t *words, size_t size)
{
    uint64_t state = (uint64_t)ob_now() | 1;
    for (size_t i = 0; i < size / sizeof *words; i++) {
        state ^= state << 13;
        state ^= state >> 7;
        words[i] = state ^= state << 17;
    }
}

static double rate(size_t size, double seconds)
{
    return (double)size / (seconds > 2 * found->round_trip ? seconds - found->round_trip : seconds / 2);
}

/* Ever larger, so that a slow link is not kept long and a distant one gets up to speed. */
static void time_copies(CUdeviceptr memory, size_t capacity)
{
    uint64_t *sent = malloc(capacity), *back = malloc(capacity);
    if (sent == NULL || back == NULL)
        fail("this process is", "out of memory");
    double longest = 0;
    for (size_t size = SMALLEST_COPY; size <= capacity && longest < LONG_ENOUGH + 10 * found->round_trip; size *= 4) {
        fill(sent, size);
        memset(back, 1, size);
        int64_t start = ob_now();
        CALL(cuMemcpyHtoD_v2, memory, sent, size);
        CALL(cuMemcpyDtoH_v2, back, memory, sizeof(uint32_t)); /* an upload alone returns before it has arrived */
        double up = seconds_since(start);
        start = ob_now();
        CALL(cuMemcpyDtoH_v2, back, memory, size);
        double down = seconds_since(start);
        if (memcmp(sent, back, size) != 0)
            fail("a copy to the GPU and back", "changed the bytes");
        found->upload = rate(size, up);
        found->download = rate(size, down);
        longest = up > down ? up : down;
    }
    free(sent);
    free(back);
}

static void measure(const char *shim)
{
    if ((library = dlopen(shim, RTLD_NOW)) == NULL)
        fail("cannot load the client library:", dlerror());
    CUdevice device;
    CUcontext context;
    CUdeviceptr memory;
    CALL(cuInit, 0);
    CALL(cuDriverGetVersion, &found->cuda_version);
    CALL(cuDeviceGetCount, &found->gpu_count);
    CALL(cuDeviceGet, &device, 0);
    CALL(cuDeviceGetName, found->gpu_name, sizeof found->gpu_name - 1, device);
    CALL(cuDevicePrimaryCtxRetain, &context, device);
    CALL(cuCtxSetCurrent, context);
    CALL(cuMemGetInfo_v2, &found->free_memory, &found->total_memory);
    size_t capacity = ob_max(SMALLEST_COPY, ob_min(LARGEST_COPY, found->free_memory / 4));
    CALL(cuMemAlloc_v2, &memory, capacity);
    found->round_trip = time_round_trip(memory);
    time_copies(memory, capacity);
}

/* In a child, because a process has one session, and waits out a cut for longer than we want to. */
ob_measures ob_measure(const ob_address *server, const ob_key *key, const char *shim)
{
    ob_measures result = {.failure = "cannot start a process"};
    found = mmap(NULL, sizeof *found, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (found == MAP_FAILED)
        return result;
    signal(SIGCHLD, SIG_DFL);
    pid_t parent = getpid(), child = fork();
    if (child == 0 && ob_die_with_parent(parent)) {
        alarm(PATIENCE_SECONDS);
        setenv(OB_ENV_SERVER, ob_address_format(server).text, 1);
        setenv(OB_ENV_KEY, ob_key_format(&key->secret).text, 1);
        setenv(OB_ENV_NO_CACHE, "1", 1);
        measure(shim);
    }
    if (child == 0)
        exit(EXIT_SUCCESS);
    int status;
    if (child > 0 && waitpid(child, &status, 0) == child) {
        result = *found;
        if (WIFSIGNALED(status))
            snprintf(result.failure, sizeof result.failure, "the trial %s",
                     WTERMSIG(status) == SIGALRM ? "stalled" : "crashed");
    }
    munmap(found, sizeof *found);
    return result;
}
