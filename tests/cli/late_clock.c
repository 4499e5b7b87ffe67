/* Preloaded, it moves the monotonic clock on by the seconds in the file "clock" of OUTBOARD_TEST_GPU_FIGURES. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "base/compiler.h"

static int (*real)(clockid_t, struct timespec *);
static const volatile int64_t *seconds;

__attribute__((constructor)) static void map_seconds(void)
{
    char path[4096];
    snprintf(path, sizeof path, "%s/clock", getenv("OUTBOARD_TEST_GPU_FIGURES"));
    int file = open(path, O_RDONLY | O_CLOEXEC);
    seconds = mmap(NULL, sizeof *seconds, PROT_READ, MAP_SHARED, file, 0);
    close(file);
    real = dlsym(RTLD_NEXT, "clock_gettime");
}

OB_EXPORT int clock_gettime(clockid_t clock, struct timespec *now)
{
    if (real == NULL)
        map_seconds();
    int result = real(clock, now);
    now->tv_sec += clock == CLOCK_MONOTONIC ? *seconds : 0;
    return result;
}
