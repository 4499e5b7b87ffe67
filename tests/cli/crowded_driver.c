/* The test driver and its NVML with a small GPU that all processes share, as a real one is. Each process shows what it
 * holds as the length of a lock on a file in OUTBOARD_TEST_GPU_FIGURES, so that its share is freed when it ends. */
#include <cuda.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <nvml.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "../nvml/values.h"
#include "base/compiler.h"

#define CAPACITY (INT64_C(8) << 30)
#define NEXT(function) ((__typeof__(&(function)))dlsym(RTLD_NEXT, #function))

static off_t held, shown;

static int open_gpu(void)
{
    static int file = -1;
    char path[4096];
    snprintf(path, sizeof path, "%s/gpu", getenv("OUTBOARD_TEST_GPU_FIGURES"));
    return file >= 0 ? file : (file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600));
}

static void show(off_t bytes)
{
    fcntl(open_gpu(), F_SETLK, &(struct flock){.l_type = F_UNLCK, .l_start = getpid() * CAPACITY + bytes});
    if ((shown = bytes) > 0)
        fcntl(open_gpu(), F_SETLK, &(struct flock){.l_type = F_RDLCK, .l_start = getpid() * CAPACITY, .l_len = bytes});
}

static off_t held_by_others(off_t start, off_t end)
{
    struct flock found = {.l_type = F_WRLCK, .l_start = start, .l_len = end - start};
    if (start == end || fcntl(open_gpu(), F_GETLK, &found) != 0 || found.l_type == F_UNLCK)
        return 0;
    return held_by_others(start, found.l_start) + found.l_len + held_by_others(found.l_start + found.l_len, end);
}

static size_t room(void)
{
    return (size_t)(CAPACITY - shown - held_by_others(0, INT64_MAX));
}

#ifdef IS_NVML

OB_EXPORT nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory)
{
    (void)held, (void)show;
    nvmlReturn_t result = NEXT(nvmlDeviceGetMemoryInfo_v2)(device, memory);
    memory->free = room();
    return result;
}

#else

OB_EXPORT CUresult cuMemGetInfo_v2(size_t *available, size_t *total)
{
    *available = room();
    *total = CAPACITY;
    return CUDA_SUCCESS;
}

/* What is freed stays taken, which these tests do not mind. */
OB_EXPORT CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t size)
{
    CUresult result = size <= room() ? NEXT(cuMemAlloc_v2)(address, size) : CUDA_ERROR_OUT_OF_MEMORY;
    if (result == CUDA_SUCCESS)
        show(held += (off_t)size);
    return result;
}

OB_EXPORT CUresult cuCheckpointProcessCheckpoint(int pid, CUcheckpointCheckpointArgs *arguments)
{
    CUresult result = NEXT(cuCheckpointProcessCheckpoint)(pid, arguments);
    if (result == CUDA_SUCCESS)
        show(0);
    return result;
}

/* It takes the memory only once the figure "restoring" lets it. */
OB_EXPORT CUresult cuCheckpointProcessRestore(int pid, CUcheckpointRestoreArgs *arguments)
{
    dprintf(STDERR_FILENO, "restoring\n");
    while (test_gpu_figure("restoring", 1) == 0)
        usleep(1000);
    if ((size_t)held > room())
        return CUDA_ERROR_OPERATING_SYSTEM;
    show(held);
    return NEXT(cuCheckpointProcessRestore)(pid, arguments);
}

#endif
