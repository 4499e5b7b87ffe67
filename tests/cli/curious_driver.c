/* The test driver with a few functions replaced. Asked for its version, it does what a confined worker may or may not:
 * it tries each line of the file OUTBOARD_TEST_ERRANDS, and logs what came of it. It also has fabric handles, which
 * any process can import. */
#include <cuda.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include "base/compiler.h"

static int try_errand(const char *verb, const char *subject)
{
    if (strcmp(verb, "read") == 0 || strcmp(verb, "write") == 0) {
        int fd = open(subject, verb[0] == 'r' ? O_RDONLY : O_WRONLY | O_CREAT, 0600);
        return fd >= 0 && close(fd) == 0;
    }
    if (strcmp(verb, "load") == 0)
        return dlopen(subject, RTLD_LAZY) != NULL;
    if (strcmp(verb, "cache") == 0) {
        char path[4096];
        snprintf(path, sizeof path, "%s/%s", getenv("CUDA_CACHE_PATH"), subject);
        return try_errand("write", path) && unlink(path) == 0;
    }
    char byte = 0;
    struct iovec own = {&byte, 1};
    return process_vm_readv(getpid(), &own, 1, &own, 1, 0) == 1;
}

OB_EXPORT CUresult cuDriverGetVersion(int *version)
{
    char verb[16], subject[4096];
    const char *path = getenv("OUTBOARD_TEST_ERRANDS");
    FILE *errands = path != NULL ? fopen(path, "re") : NULL;
    while (errands != NULL && fscanf(errands, "%15s %4095s", verb, subject) == 2)
        dprintf(STDERR_FILENO, "%s %s %s\n", try_errand(verb, subject) ? "could" : "could not", verb, subject);
    if (errands != NULL)
        fclose(errands);
    *version = 13000;
    return CUDA_SUCCESS;
}

#define USUAL(function) ((__typeof__(&(function)))dlsym(RTLD_NEXT, #function))

static const CUmemFabricHandle fabric = {"the driver's own bytes"};

OB_EXPORT CUresult cuMemExportToShareableHandle(void *out, CUmemGenericAllocationHandle handle,
                                                CUmemAllocationHandleType type, unsigned long long flags)
{
    if (type != CU_MEM_HANDLE_TYPE_FABRIC)
        return USUAL(cuMemExportToShareableHandle)(out, handle, type, flags);
    memcpy(out, &fabric, sizeof fabric);
    return CUDA_SUCCESS;
}

OB_EXPORT CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *shared,
                                                  CUmemAllocationHandleType type)
{
    if (type != CU_MEM_HANDLE_TYPE_FABRIC)
        return USUAL(cuMemImportFromShareableHandle)(handle, shared, type);
    CUmemAllocationProp properties = {CU_MEM_ALLOCATION_TYPE_PINNED, .location.type = CU_MEM_LOCATION_TYPE_DEVICE};
    return memcmp(shared, &fabric, sizeof fabric) == 0 ? cuMemCreate(handle, 2 << 20, &properties, 0)
                                                       : CUDA_ERROR_UNKNOWN;
}
