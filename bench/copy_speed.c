/* Long copies, and reads of managed memory, through whichever CUDA driver is loaded: their rates, and the cores that
 * each kind of thread used.
 *
 *   copy_speed [MIB [SERVER_PID]]    with the id of `outboard serve` on this host, also its workers' threads
 */
#include <cuda.h>
#include <glob.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/compiler.h"

enum { MAX_KINDS = 64, PAGE = 4096 };
#define TRIAL_TIME (500 * OB_MILLISECOND)

#define CHECK(call) check(call, #call)

/* All threads of one name at one end. */
typedef struct kind {
    char name[32];
    long ticks;
} kind;

static kind kinds[MAX_KINDS];
static size_t kind_count;
static const char *server;

static void check(int result, const char *what)
{
    if (result != 0) {
        fprintf(stderr, "copy_speed: %s gave %d\n", what, result);
        exit(EXIT_FAILURE);
    }
}

typedef struct process_facts {
    char name[16], parent[16];
    long ticks;
} process_facts;

static bool read_stat(const char *path, process_facts *facts)
{
    char user[24], system[24];
    FILE *file = fopen(path, "re");
    if (file == NULL)
        return false;
    int fields = fscanf(file, "%*s (%15[^)]) %*s %15s %*s %*s %*s %*s %*s %*s %*s %*s %*s %23s %23s", facts->name,
                        facts->parent, user, system);
    fclose(file);
    if (fields == 4)
        facts->ticks = strtol(user, NULL, 10) + strtol(system, NULL, 10);
    return fields == 4;
}

/* Adds the time so far of the threads that `pattern` finds, or of those among them with this `parent`. */
static void add_threads(const char *pattern, const char *parent, const char *end, long sign)
{
    glob_t found = {0};
    glob(pattern, 0, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        process_facts facts;
        kind named = {0}, *each = kinds;
        if (!read_stat(found.gl_pathv[i], &facts) || (parent != NULL && strcmp(facts.parent, parent) != 0))
            continue;
        snprintf(named.name, sizeof named.name, "%s%s", end, facts.name);
        while (each < kinds + kind_count && strcmp(each->name, named.name) != 0)
            each++;
        if (each == kinds + MAX_KINDS)
            continue;
        if (each == kinds + kind_count)
            kinds[kind_count++] = named;
        each->ticks += sign * facts.ticks;
    }
    globfree(&found);
}

static void add_all_threads(long sign)
{
    add_threads("/proc/self/task/*/stat", NULL, "", sign);
    if (server != NULL)
        add_threads("/proc/[0-9]*/task/*/stat", server, "worker/", sign);
}

/* So that no cache of uploads can know the bytes. */
static void change_every_page(unsigned char *bytes, size_t size)
{
    static uint64_t version;
    uint64_t mark = ++version << 32 | (uint32_t)getpid();
    for (size_t i = 0; i < size; i += PAGE)
        memcpy(bytes + i, &mark, sizeof mark);
}

static int64_t time_copy(bool is_up, unsigned char *host, CUdeviceptr device, size_t size)
{
    if (is_up)
        change_every_page(host, size);
    int64_t start = ob_now();
    unsigned char last;
    CHECK(is_up ? cuMemcpyHtoDAsync(device, host, size, NULL) : cuMemcpyDtoHAsync(host, device, size, NULL));
    CHECK(cuMemcpyDtoH(&last, device + size - 1, 1)); /* a synchronize may return before an upload has arrived */
    return ob_now() - start;
}

static void print_trial(const char *name, size_t size, int64_t total, int64_t best, int64_t copies)
{
    printf("%-14s %5.2f GB/s, best %5.2f; cores:", name, (double)size * (double)copies / (double)total,
           (double)size / (double)best);
    for (const kind *each = kinds; each < kinds + kind_count; each++) {
        double cores = (double)each->ticks / (double)sysconf(_SC_CLK_TCK) * OB_SECOND / (double)total;
        if (cores >= 0.03)
            printf(" %s %.2f", each->name, cores);
    }
    putchar('\n');
    fflush(stdout);
}

static void measure(const char *name, bool is_up, unsigned char *host, CUdeviceptr device, size_t size)
{
    time_copy(is_up, host, device, size);
    kind_count = 0;
    add_all_threads(-1);
    int64_t total = 0, best = INT64_MAX, copies = 0;
    for (; total < TRIAL_TIME; copies++) {
        int64_t time = time_copy(is_up, host, device, size);
        total += time;
        best = time < best ? time : best;
    }
    add_all_threads(1);
    print_trial(name, size, total, best, copies);
}

/* The device fills managed memory from `device`, at a new offset each time, and the host reads a byte of each page.
 * `same` has what `device` has. */
static void measure_paging(const unsigned char *same, CUdeviceptr device, size_t size)
{
    CUdeviceptr managed;
    CHECK(cuMemAllocManaged(&managed, size, CU_MEM_ATTACH_GLOBAL));
    const volatile unsigned char *bytes = (const unsigned char *)managed; // NOLINT(performance-no-int-to-ptr)
    int64_t total = 0, best = INT64_MAX, reads = -1;
    for (size_t offset = 0; total < TRIAL_TIME; offset = (offset + 1) % PAGE, reads++) {
        CHECK(cuMemcpyDtoD(managed, device + offset, size - PAGE));
        CHECK(cuCtxSynchronize());
        add_all_threads(-1);
        int64_t start = ob_now();
        for (size_t i = 0; i < size - PAGE; i += PAGE)
            CHECK(bytes[i] != same[offset + i]);
        int64_t time = ob_now() - start;
        add_all_threads(1);
        best = time < best ? time : best;
        total += reads >= 0 ? time : 0;
        kind_count = reads >= 0 ? kind_count : 0;
    }
    print_trial("down, managed", size, total, best, reads);
    CHECK(cuMemFree(managed));
}

int main(int count, char **arguments)
{
    size_t mebibytes = count > 1 ? strtoul(arguments[1], NULL, 10) : 256, size = mebibytes << 20;
    server = count > 2 ? arguments[2] : NULL;
    if (mebibytes == 0 || mebibytes > 1 << 16 || count > 3) {
        fprintf(stderr, "usage: copy_speed [MIB [SERVER_PID]], with 1 to 65536 MiB\n");
        return EXIT_FAILURE;
    }
    CUcontext context;
    CUdeviceptr device;
    unsigned char *pinned, *pageable = malloc(size);
    CHECK(pageable == NULL);
    CHECK(cuInit(0));
    CHECK(cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(cuCtxSetCurrent(context));
    CHECK(cuMemAlloc(&device, size));
    CHECK(cuMemAllocHost((void **)&pinned, size));
    uint64_t noise = 1;
    for (size_t i = 0; i < size; i += sizeof noise) {
        noise ^= noise << 13, noise ^= noise >> 7, noise ^= noise << 17;
        memcpy(pinned + i, &noise, sizeof noise);
    }

    measure("up, pinned", true, pinned, device, size);
    measure("down, pageable", false, pageable, device, size);
    CHECK(memcmp(pinned, pageable, size));
    measure("up, pageable", true, pageable, device, size);
    measure("down, pinned", false, pinned, device, size);
    CHECK(memcmp(pinned, pageable, size));
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    printf("most memory beside the two buffers: %ld MiB\n", usage.ru_maxrss / 1024 - 2 * (long)mebibytes);
    measure_paging(pageable, device, size);
    free(pageable);
    return EXIT_SUCCESS;
}
